"""The tables of a run's journal, and opening its database: checked for damage, and migrated if it is older."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from covey.core.errors import Damaged, UsageError
from covey.core.storage import sqlite, wal
from covey.federated.aggregate.spool import Spool
from covey.federated.journal import ledger_migration

# Among the keys of the table `run`, each before a client's name: it has been asked with privacy, or without.
PROTECTED, UNPROTECTED = "protected/", "unprotected/"
_RESTORE = "restore the run's folder from a copy"
_OLDEST = 2  # the first format that was released
_OLDEST_TABLES = """
CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE loops (
    loop INTEGER PRIMARY KEY, round INTEGER NOT NULL, left_early INTEGER NOT NULL,
    site TEXT, checksum INTEGER NOT NULL);
CREATE TABLE client_states (
    client INTEGER, loop INTEGER, version BLOB NOT NULL, PRIMARY KEY (client, loop)) WITHOUT ROWID;
CREATE TABLE exchanges (key TEXT PRIMARY KEY, loop INTEGER NOT NULL, spool TEXT NOT NULL);
CREATE TABLE metrics (id INTEGER PRIMARY KEY, loop INTEGER NOT NULL, line TEXT NOT NULL);
CREATE TABLE notes (key TEXT, loop INTEGER, value TEXT NOT NULL, PRIMARY KEY (key, loop)) WITHOUT ROWID;
CREATE TABLE charges (number INTEGER PRIMARY KEY, key TEXT UNIQUE, loop INTEGER, round INTEGER, charge TEXT NOT NULL);
CREATE TABLE arrivals (
    id INTEGER PRIMARY KEY, loop INTEGER NOT NULL, round INTEGER NOT NULL, call INTEGER NOT NULL,
    client INTEGER NOT NULL, staleness INTEGER NOT NULL);
CREATE INDEX arrivals_by_call ON arrivals (loop, round, call);
"""
# Each takes a journal from one format to the next.
_MIGRATIONS = (
    """
ALTER TABLE exchanges ADD COLUMN checksum INTEGER;
CREATE TABLE turnouts (
    name TEXT, task TEXT, loop INTEGER, heard INTEGER NOT NULL, needed INTEGER NOT NULL, left_out INTEGER NOT NULL,
    reason TEXT, PRIMARY KEY (name, task, loop)) WITHOUT ROWID;
""",
)
VERSION = _OLDEST + len(_MIGRATIONS)


def open_database(path: Path, spools: Path, is_expected: bool) -> tuple[sqlite3.Connection, int]:
    """Connect to a journal in the latest format. Also gives the format that it had, which is 0 for a new one."""
    sqlite.check(path, is_expected=is_expected, advice=_RESTORE)
    if path.exists():
        _refuse_unreleased_format(path)
    db = sqlite3.connect(path)
    try:
        # An exclusive lock does without shared memory, which network file systems lack.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise UsageError(f"{path.parent} has format {version}, which needs a newer Covey than this one")
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "wal_autocheckpoint = 32"):
            db.execute(f"PRAGMA {pragma}")
        if version < VERSION:
            _migrate(db, path, spools, version)
        sqlite.track(db)
    except BaseException:
        db.close()
        raise
    return db, version


def damaged(path: Path) -> Damaged:
    """Return the error to raise when a file of the journal is missing or damaged."""
    return Damaged(f"{path} is missing or damaged; {_RESTORE}")


def _refuse_unreleased_format(path: Path) -> None:
    """Raise `UsageError` for format 1. It only reads, since closing a writable connection changes the file."""
    real_path = path.resolve()
    has_log = wal.survey(real_path.with_name(f"{real_path.name}-wal")).has_commits
    with closing(sqlite.read_only(real_path, has_log)) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version and version < _OLDEST and not sqlite.has_checksum(db):  # with one, the number itself is damaged
            raise UsageError(
                f"{path.parent} has format {version}, from before Covey's first release, and cannot be resumed; "
                "start a new run with another --out"
            )


def _migrate(db: sqlite3.Connection, path: Path, spools: Path, version: int) -> None:
    """An earlier format has few checksums, so they are taken now, once it has been found to make sense."""
    if sqlite.has_checksum(db):  # it is the format's number that has changed
        raise damaged(path)
    db.executescript(f"BEGIN; {_script_from(version)} PRAGMA user_version = {VERSION};")
    if version and not _is_whole(db):
        raise damaged(path)
    for key, name in db.execute("SELECT key, spool FROM exchanges").fetchall():
        db.execute("UPDATE exchanges SET checksum = ? WHERE key = ?", (Spool(spools, name).checksum(), key))
    if ledger_migration.has_charges(db):
        ledger_migration.charge_for_adaptive_clipping(db, spools.with_name("seals"))
        db.execute("INSERT INTO run VALUES (?, 'null')", (PROTECTED,))
    if ledger_migration.has_rounds_without_charge(db):
        db.execute("INSERT INTO run VALUES (?, 'null')", (UNPROTECTED,))
    sqlite.start_checksum(db)
    db.commit()


def _script_from(version: int) -> str:
    """The SQL that takes a journal from this format to the latest. A new journal has format 0."""
    return "".join(_MIGRATIONS[version - _OLDEST :] if version else (_OLDEST_TABLES, *_MIGRATIONS))


def _is_whole(db: sqlite3.Connection) -> bool:
    """Whether the tables are the ones that they should be, and hold what they should."""
    with closing(sqlite3.connect(":memory:")) as new, suppress(ValueError, TypeError):
        new.executescript(_script_from(0))
        for (table,) in new.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            columns = new.execute(f"PRAGMA table_info({table})").fetchall()
            odd = " OR ".join(f"typeof({name}) NOT IN ('{kind.lower()}', 'null')" for _, name, kind, *_ in columns)
            if columns != db.execute(f"PRAGMA table_info({table})").fetchall():
                return False
            if db.execute(f"SELECT 1 FROM {table} WHERE {odd}").fetchone():
                return False
        for table, column in (("run", "value"), ("metrics", "line"), ("notes", "value"), ("charges", "charge")):
            for (text,) in db.execute(f"SELECT {column} FROM {table}"):
                json.loads(text)
        return True
    return False
