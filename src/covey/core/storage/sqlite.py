"""Noticing damage to an SQLite database, which SQLite itself often does not.

SQLite has no checksums on its pages, takes an empty file for a new database, and silently drops a write-ahead log from
the first bad frame on. So two things are kept with a database:

- In its table `checksum`: the sum of the CRC-32s of all rows, and a count of the changes so far. Triggers update both
  in the transaction that changes a row, so a crash cannot set them apart from the rows.
- In the file `NAME-count` beside it: that count, written after a commit. It is never synced, so it may be behind the
  database but is never ahead of it, unless the database has lost a commit.

Call `check` before connecting, `start_checksum` in the transaction that makes or migrates the tables, `track` on each
connection that writes, and `CountFile.record` after each commit that has been synced.
"""

import os
import sqlite3
import zlib
from contextlib import closing, suppress
from pathlib import Path

from covey.core.errors import Damaged
from covey.core.storage import files, wal

# Alembic's table is left out so that a database of a newer Covey is refused as such.
_TABLES = """
SELECT name, sql FROM main.sqlite_master
WHERE type = 'table' AND name NOT IN ('checksum', 'alembic_version') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'
"""


def check(path: Path, *, is_expected: bool, advice: str, syncs_each_commit: bool = True) -> None:
    """Raise `Damaged` unless the database holds all that was committed to it, or is a new one. Nothing is written.

    `is_expected` says that other files show that the database has been in use. `advice` ends the message, and says
    what to do. No process may have the database open for writing. Without `syncs_each_commit`, a power cut may cost
    any commit since the last that was recorded, and that is no damage.
    """
    try:
        fault = _find_fault(path, is_expected, syncs_each_commit)
    except UnicodeDecodeError:  # SQLite's complaint quotes the damage
        fault = f"{path} is damaged"
    except sqlite3.DatabaseError as error:
        # An error without a code is Python's own, about text that is not UTF-8.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        if not (is_damage(error) or code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)):
            raise
        fault = f"{path} is damaged"
    if fault:
        raise Damaged(f"{fault}; {advice}")


def is_damage(error: BaseException | None) -> bool:
    """Whether SQLite has come upon damage, and not upon a full disk or a lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def start_checksum(db: sqlite3.Connection) -> None:
    """Take the checksum of the rows as they are. Call it in a transaction that has made or migrated the tables."""
    db.execute("CREATE TABLE IF NOT EXISTS checksum (changes INTEGER NOT NULL, total INTEGER NOT NULL)")
    db.execute("INSERT INTO checksum SELECT 0, 0 WHERE NOT EXISTS (SELECT 1 FROM checksum)")
    db.execute("UPDATE checksum SET changes = changes + 1, total = ?", (_total(db),))


def has_checksum(db: sqlite3.Connection) -> bool:
    """False for a database that was written before Covey kept checksums."""
    return bool(db.execute("SELECT 1 FROM main.sqlite_master WHERE name = 'checksum'").fetchone())


def track(db: sqlite3.Connection) -> None:
    """Have this connection keep the checksum up to date. Call it outside any transaction."""
    db.create_function("row_crc", -1, _crc, deterministic=True)
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("PRAGMA recursive_triggers = ON")  # or REPLACE would delete rows unseen
    for table, _ in db.execute(_TABLES).fetchall():
        columns = [column[1] for column in db.execute(f"PRAGMA main.table_info({_quoted(table)})")]
        new, old = (", ".join(f"{row}.{_quoted(column)}" for column in columns) for row in ("NEW", "OLD"))
        added, removed = f"+ row_crc({new})", f"- row_crc({old})"
        for event, change in (("INSERT", added), ("DELETE", removed), ("UPDATE", added + removed)):
            db.execute(
                f"CREATE TEMP TRIGGER {_quoted(f'{event} {table}')} AFTER {event} ON main.{_quoted(table)}"
                f" BEGIN UPDATE checksum SET changes = changes + 1, total = total {change}; END"
            )


class CountFile:
    """The file beside a database that says how many changes the database must at least hold."""

    def __init__(self, database: Path) -> None:
        self.path = database.with_name(f"{database.name}-count")
        self._recorded = 0

    def record(self, db: sqlite3.Connection) -> None:
        """Call it after a commit that is on the disk. It never fails, since that commit has been made."""
        with suppress(OSError, sqlite3.Error):
            ((changes,),) = db.execute("SELECT changes FROM checksum").fetchall()
            if changes > self._recorded:
                fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    os.write(fd, b"".join(files.with_checksum([changes.to_bytes(8, "little")])))
                finally:
                    os.close(fd)
                self._recorded = changes

    def read(self) -> int:
        """0 if the file is missing or torn, as it may be after a power cut."""
        try:
            return int.from_bytes(files.verified(self.path.read_bytes(), self.path), "little")
        except (FileNotFoundError, Damaged):
            return 0


def _find_fault(path: Path, is_expected: bool, syncs_each_commit: bool) -> str | None:
    recorded = CountFile(path).read()
    real_path = path.resolve()  # SQLite keeps the log beside the file that a link leads to
    log_path = real_path.with_name(f"{real_path.name}-wal")
    log = wal.survey(log_path)
    if not path.exists() or not path.stat().st_size:
        was_used = is_expected or recorded or log.has_commits
        return f"{path} is missing or damaged: it has been in use, and is now empty" if was_used else None
    if log.has_lost_commits and syncs_each_commit:
        return f"{log_path} is damaged, and holds commits that {path.name} lacks"

    with closing(read_only(real_path, log.has_commits)) as db:
        is_summed = has_checksum(db)
        row = db.execute("SELECT changes, total FROM checksum").fetchone() if is_summed else (0, 0)
        if not (row and all(isinstance(number, int) for number in row)):
            return f"{path} is damaged"
        changes, total = row
        if changes < recorded:
            return f"{path} has lost commits: {log_path.name} is damaged, cut or missing, or this is an older copy"
        if is_expected and not db.execute(_TABLES).fetchall():
            return f"{path} is damaged: it has been in use, and is now empty"
        if db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            return f"{path} is damaged"
        if is_summed and total != _total(db):
            return f"{path} is damaged, or was changed by another program: its rows do not match their checksum"
    return None


def read_only(path: Path, with_log: bool) -> sqlite3.Connection:
    """A connection that can neither checkpoint nor delete the log, and makes no file of its own."""
    options = "mode=ro&vfs=unix-none" if with_log else "immutable=1"
    db = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)
    db.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
    return db


def _total(db: sqlite3.Connection) -> int:
    total = 0
    for table, definition in db.execute(_TABLES).fetchall():
        total += _crc(definition) + sum(_crc(*row) for row in db.execute(f"SELECT * FROM main.{_quoted(table)}"))
    return total


def _crc(*row: str | bytes | float | None) -> int:
    """The CRC-32 of a row's values and their types."""
    crc = 0
    for value in row:
        if isinstance(value, str):
            crc = zlib.crc32(value.partition("\0")[0].encode(), crc ^ 1)  # a trigger's function sees no further
        elif isinstance(value, bytes):
            crc = zlib.crc32(value, crc ^ 2)
        elif value is None:
            crc = zlib.crc32(b"null", crc)
        else:  # SQLite stores a whole float as an integer, and a trigger may see either
            crc = zlib.crc32(b"%r" % (value if value % 1 else int(value)), crc ^ 3)
    return crc


def _quoted(name: str) -> str:
    return '"{}"'.format(str(name).replace('"', '""'))
