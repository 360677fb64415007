"""What a device must remember between passes: their events, its contributions, and a result that is yet to be sent."""

import errno
import json
import os
import sqlite3
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from covey.core.errors import Damaged, UsageError
from covey.core.storage import files, private_files, sqlite
from covey.node.storage import NodeJobFolder
from covey.protocol.devices.messages import MAX_PASSES, PassRecord
from covey.protocol.devices.participation import ParticipationHistory
from covey.protocol.messages import TaskReport

FORMAT = 2
_KEPT_PASSES = 1000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS passes (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, trace TEXT NOT NULL, sent INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS contributions (task TEXT PRIMARY KEY, job TEXT NOT NULL, turn INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


class PendingResult(BaseModel):
    """A result that has been recorded, and that the coordinator has neither accepted nor refused."""

    task: str
    job: str
    opening: str
    round: int
    has_sequel: bool
    report: TaskReport
    is_secret: bool = False  # no copy of it is kept once it is settled


class Diary:
    """A device's SQLite database.

    A damaged diary is set aside and begun anew, as the coordinator keeps its own count of contributions.
    """

    def __init__(self, path: Path) -> None:
        self.damage: str | None = None
        self._folder = path.parent
        aside, has_run = path.with_suffix(".damaged"), path.with_name("jobs").exists()
        try:
            sqlite.check(path, is_expected=has_run, advice=f"it is set aside as {aside.name}", syncs_each_commit=False)
        except Damaged as error:
            self.damage = str(error)
            for ending in ("-shm", "-wal", "", "-count"):
                with suppress(FileNotFoundError):
                    Path(f"{path}{ending}").replace(f"{aside}{ending}")
        self._unfiled: deque[PassRecord] = deque(maxlen=_KEPT_PASSES)
        self._count = sqlite.CountFile(path)
        private_files.private_file(path)
        self._db = sqlite3.connect(path)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}, which needs a newer Covey than this one")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        if version < FORMAT:
            with self._db:
                self._db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {FORMAT};")
                sqlite.start_checksum(self._db)
            self._count.record(self._db)
        sqlite.track(self._db)
        self._db.execute("PRAGMA synchronous = NORMAL")  # spares a memory card

    def close(self) -> None:
        """Close the database."""
        self._db.close()

    def noted(self, key: str) -> Any:
        """The value that `note` has stored under a key, or None."""
        row = self._db.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return row and json.loads(row[0])

    def note(self, key: str, value: Any) -> None:
        """Store a JSON value. A note only spares work after a restart, so a full disk may cost it."""
        with suppress(OSError), self._writing():
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))

    def file(self, trace: PassRecord) -> None:
        """Store a finished pass, to be sent at a check-in. While the disk is full, passes wait in memory."""
        self._unfiled.append(trace)
        with suppress(OSError):
            while self._unfiled:
                self._file(self._unfiled[0])
                self._unfiled.popleft()

    def _file(self, trace: PassRecord) -> None:
        """A pass that went just like the last takes its place, so a week without a network fills nothing."""
        row = self._db.execute("SELECT number, trace FROM passes WHERE NOT sent ORDER BY number DESC").fetchone()
        last = PassRecord.model_validate_json(row[1]) if row else None
        if last and _course(last) == _course(trace):
            number, trace = row[0], trace.model_copy(update={"id": last.id, "times": last.times + 1})
        else:
            number = None
        with self._writing():
            self._db.execute("REPLACE INTO passes VALUES (?, ?, ?, 0)", (number, trace.id, trace.model_dump_json()))
            self._db.execute("DELETE FROM passes WHERE number <= (SELECT max(number) FROM passes) - ?", (_KEPT_PASSES,))
            self._db.execute("DELETE FROM notes WHERE key = 'pass'")

    def unsent(self) -> list[PassRecord]:
        """The oldest passes that the coordinator has yet to get, as many as fit in a check-in."""
        rows = self._db.execute("SELECT trace FROM passes WHERE NOT sent ORDER BY number LIMIT ?", (MAX_PASSES,))
        return [PassRecord.model_validate_json(trace) for (trace,) in rows]

    def mark_sent(self, passes: Collection[PassRecord]) -> None:
        """Record that the coordinator has these passes. The idle ones are deleted."""
        with self._writing():
            for one in passes:
                change = "DELETE FROM passes" if one.is_idle() else "UPDATE passes SET sent = 1"
                self._db.execute(f"{change} WHERE id = ?", (one.id,))

    def history(self, job: str) -> ParticipationHistory:
        """How often this device has contributed to a job, and in which turn last."""
        return ParticipationHistory(
            *self._db.execute("SELECT count(*), max(turn) FROM contributions WHERE job = ?", (job,)).fetchone()
        )

    def record(self, result: PendingResult, turn: int | None) -> None:
        """Store a result durably, before it leaves. `turn` is given where eligibility counts the contribution."""
        self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._writing():
                if turn is not None:
                    self._db.execute("REPLACE INTO contributions VALUES (?, ?, ?)", (result.task, result.job, turn))
                self._db.execute("REPLACE INTO notes VALUES ('parcel', ?)", (result.model_dump_json(),))
            self._count.record(self._db)
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")

    def pending_result(self) -> PendingResult | None:
        """The result that has been recorded and not yet settled, if there is one."""
        noted = self.noted("parcel")
        return PendingResult(**noted) if noted else None

    def settle(self, result: PendingResult, counts: bool) -> None:
        """Drop the pending result.

        Its contribution is taken back only if the coordinator has said that it is not used.
        """
        with self._writing():
            self._db.execute("DELETE FROM notes WHERE key = 'parcel'")
            self._db.execute("DELETE FROM contributions WHERE task = ? AND NOT ?", (result.task, counts))
        if result.is_secret:
            with self._writing():
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            NodeJobFolder(self._folder / "jobs" / result.job).value.unlink(missing_ok=True)

    def forget(self, job: str) -> None:
        """Delete the contributions to a job that has ended."""
        with self._writing():
            self._db.execute("DELETE FROM contributions WHERE job = ?", (job,))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A transaction, in which a full disk raises the same `OSError` as for any other file."""
        try:
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise
            number = errno.ENOSPC if files.is_disk_full(error, self._folder) else errno.EIO
            raise OSError(number, os.strerror(number)) from None


def _course(trace: PassRecord) -> object:
    return trace.opening, [(event.phase, event.outcome, event.detail) for event in trace.events]
