"""The tables of a run's journal, and opening its database: checked for damage, and migrated if it is older."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from covey.core import sqlite
from covey.core.errors import Damaged, UsageError
from covey.federated.spool import Spool

_RESTORE = "restore the run's folder from a copy"
# Each takes a journal from one format to the next.
_MIGRATIONS = (
    """
CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE loops (
    loop INTEGER PRIMARY KEY, round INTEGER NOT NULL, left_early INTEGER NOT NULL,
    site TEXT, checksum INTEGER NOT NULL);
CREATE TABLE client_states (
    client INTEGER, loop INTEGER, version BLOB NOT NULL, PRIMARY KEY (client, loop)) WITHOUT ROWID;
CREATE TABLE exchanges (key TEXT PRIMARY KEY, loop INTEGER NOT NULL, spool TEXT NOT NULL);
CREATE TABLE metrics (id INTEGER PRIMARY KEY, loop INTEGER NOT NULL, line TEXT NOT NULL);
""",
    """
CREATE TABLE notes (key TEXT, loop INTEGER, value TEXT NOT NULL, PRIMARY KEY (key, loop)) WITHOUT ROWID;
CREATE TABLE charges (number INTEGER PRIMARY KEY, key TEXT UNIQUE, loop INTEGER, round INTEGER, charge TEXT NOT NULL);
CREATE TABLE arrivals (
    id INTEGER PRIMARY KEY, loop INTEGER NOT NULL, round INTEGER NOT NULL, call INTEGER NOT NULL,
    client INTEGER NOT NULL, staleness INTEGER NOT NULL);
CREATE INDEX arrivals_by_call ON arrivals (loop, round, call);
""",
    """
ALTER TABLE exchanges ADD COLUMN checksum INTEGER;
CREATE TABLE turnouts (
    name TEXT, task TEXT, loop INTEGER, heard INTEGER NOT NULL, needed INTEGER NOT NULL, left_out INTEGER NOT NULL,
    reason TEXT, PRIMARY KEY (name, task, loop)) WITHOUT ROWID;
""",
)
VERSION = len(_MIGRATIONS)


def open_database(path: Path, spools: Path, is_expected: bool) -> tuple[sqlite3.Connection, int]:
    """Connect to a journal in the latest format. Also gives the format that it had, which is 0 for a new one."""
    sqlite.check(path, is_expected=is_expected, advice=_RESTORE)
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
    """The error for a file of the journal."""
    return Damaged(f"{path} is missing or damaged; {_RESTORE}")


def _migrate(db: sqlite3.Connection, path: Path, spools: Path, version: int) -> None:
    """An earlier format has few checksums, so they are taken now, once it has been found to make sense."""
    if sqlite.has_checksum(db):  # it is the format's number that has changed
        raise damaged(path)
    db.executescript(f"BEGIN; {''.join(_MIGRATIONS[version:])} PRAGMA user_version = {VERSION};")
    if version and not _is_whole(db):
        raise damaged(path)
    for key, name in db.execute("SELECT key, spool FROM exchanges").fetchall():
        db.execute("UPDATE exchanges SET checksum = ? WHERE key = ?", (Spool(spools, name).checksum(), key))
    sqlite.start_checksum(db)
    db.commit()


def _is_whole(db: sqlite3.Connection) -> bool:
    """Whether the tables are the ones that they should be, and hold what they should."""
    with closing(sqlite3.connect(":memory:")) as new, suppress(ValueError, TypeError):
        new.executescript("".join(_MIGRATIONS))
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
