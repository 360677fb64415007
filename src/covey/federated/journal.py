"""What a run has committed: a SQLite database, and the files that its rows name.

A file is written and synced before the row that names it is committed, and no file that a row
names is ever written to. So a crash at any moment leaves the last commit whole. The rows and each
of the files have a checksum, and what does not match it is never used.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey.core import codec, files, linux, sqlite
from covey.core.errors import Damaged
from covey.core.values import Value
from covey.federated import journal_format
from covey.federated.journal_format import damaged
from covey.federated.moment import Moment
from covey.federated.spool import Spool

DATABASE, CLIENTS, VAULTS, SECRET = "journal.db", "clients", "vaults", "secret.key"
SAVED_MODEL = "saved model"  # the key of what is known of model.safetensors
FORCED = "forced"  # the key of how often the user has forced a resume
_SECRET_CHECKSUM, _LAST_TURNOUTS = "secret's checksum", "turnouts after the last commit"


class Checkpoint(NamedTuple):
    """How far one `run.rounds` loop has got."""

    loop: int
    round: int
    left_early: bool
    site: str | None  # where the loop stands in the user's code
    checksum: int


@dataclass(frozen=True)
class Turnout:
    """How one client has fared in the exchanges of one task."""

    heard: bool = False  # a result of its has been used
    needed: bool = False  # it has been missing from an exchange that the app had not allowed to do without it
    left_out: int = 0
    reason: str | None = None  # why it was left out the last time

    def __add__(self, later: "Turnout") -> "Turnout":
        heard, needed = self.heard or later.heard, self.needed or later.needed
        return Turnout(heard, needed, self.left_out + later.left_out, later.reason or self.reason)


@dataclass
class Changes:
    """What becomes final with the next commit, besides `run.state`."""

    versions: dict[int, bytes] = field(default_factory=dict)
    superseded: list[bytes] = field(default_factory=list)  # versions that later ones of the same round replaced
    exchanges: dict[str, Spool | None] = field(default_factory=dict)  # None drops one
    notes: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    turnouts: dict[tuple[str, str], Turnout] = field(default_factory=dict)  # by client's name and task


class Journal:
    """Opens the journal in `folder`, or starts one. `is_expected` says that files beside it show there to be one."""

    def __init__(self, folder: Path, is_expected: bool = False) -> None:
        self.folder = folder
        self.spools = folder / "spools"
        self._seals = folder / "seals"
        self._states = folder / "states"
        has_files = any(folder.glob("*/*")) or (folder / SECRET).exists()
        self._db, found = journal_format.open_database(folder / DATABASE, self.spools, is_expected or has_files)
        self.was_migrated = 0 < found < journal_format.VERSION
        self._count = sqlite.CountFile(folder / DATABASE)
        try:
            for part in (self.spools, self._states, self._seals, folder / CLIENTS, folder / VAULTS):
                part.mkdir(exist_ok=True)
            if found < journal_format.VERSION:
                files.sync(folder, *folder.parents[:2])
        except BaseException:
            self._db.close()
            raise

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            yield
        self._count.record(self._db)

    def close(self) -> None:
        self._db.close()

    def recall(self, key: str) -> Any:
        row = self._db.execute("SELECT value FROM run WHERE key = ?", (key,)).fetchone()
        return row and json.loads(row[0])

    def record(self, key: str, value: Any) -> None:
        self.record_all({key: value})

    def record_all(self, records: Mapping[str, Any]) -> None:
        """As `record`, for several keys in one commit."""
        with self._transaction():
            rows = [(key, json.dumps(value)) for key, value in records.items()]
            self._db.executemany("REPLACE INTO run VALUES (?, ?)", rows)

    def secret(self) -> bytes:
        """The run's own key, made when it is first needed."""
        if not (path := self.folder / SECRET).exists():
            if self.recall(_SECRET_CHECKSUM) is not None:
                raise damaged(path)
            files.write_secret(path, os.urandom(32).hex())
        secret = path.read_bytes()
        checksum = self.recall(_SECRET_CHECKSUM)
        if checksum is None:
            self.record(_SECRET_CHECKSUM, zlib.crc32(secret))
        elif checksum != zlib.crc32(secret):
            raise damaged(path)
        return secret

    def seal(self, key: str, value: Value) -> None:
        """Keep a value, at once, until the next commit."""
        with files.replacing(self._seals / key) as draft:
            files.write(draft, files.with_checksum(codec.encode(value)), durable=False)

    def sealed(self, key: str) -> Value:
        return load_checked(self._seals / key) if (self._seals / key).exists() else None

    def unseal(self, key: str) -> None:
        (self._seals / key).unlink(missing_ok=True)

    def has_seals(self) -> bool:
        return any(self._seals.iterdir())

    def charge(self, key: str, loop: int, round: int, charge: Sequence[Any]) -> int:
        with self._transaction():
            self._db.execute("INSERT INTO charges VALUES (NULL, ?, ?, ?, ?)", (key, loop, round, json.dumps(charge)))
        return self.charge_number(key)

    def charge_number(self, key: str) -> int:
        """From 1, or 0 if there is no such charge."""
        row = self._db.execute("SELECT number FROM charges WHERE key = ?", (key,)).fetchone()
        return row[0] if row else 0

    def charges(self, *loop_and_round: int) -> list[Any]:
        where = "WHERE loop = ? AND round = ?" if loop_and_round else ""
        rows = self._db.execute(f"SELECT charge FROM charges {where} ORDER BY number", loop_and_round)
        return [json.loads(charge) for (charge,) in rows]

    def arrive(self, moment: Moment, staleness: Mapping[int, int]) -> None:
        with self._transaction():
            rows = [(*moment[1:], *arrival) for arrival in staleness.items()]
            self._db.executemany("INSERT INTO arrivals VALUES (NULL, ?, ?, ?, ?, ?)", rows)

    def arrivals(self, moment: Moment) -> list[int]:
        query = "SELECT client FROM arrivals WHERE loop = ? AND round = ? AND call = ? ORDER BY id"
        return [client for (client,) in self._db.execute(query, moment[1:])]

    def noted(self, key: str, loop: int) -> Any:
        """As it was at the last commit of `loop`."""
        query = "SELECT value FROM notes WHERE key = ? AND loop <= ? ORDER BY loop DESC"
        row = self._db.execute(query, (key, loop)).fetchone()
        return row and json.loads(row[0])

    def checkpoints(self) -> dict[int, Checkpoint]:
        return {row[0]: Checkpoint(*row) for row in self._db.execute("SELECT * FROM loops ORDER BY loop")}

    def last_commit(self) -> str:
        """Names the last commit."""
        return name_of_last(self.checkpoints())

    def last_commit_time(self) -> float:
        """When the state of the last commit was written, by its file's time. 0 without a commit."""
        paths = [self._states_path(point.loop, point.round) for point in self.checkpoints().values()]
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)

    def lines(self) -> Iterator[str]:
        return (line for (line,) in self._db.execute("SELECT line FROM metrics ORDER BY id"))

    def exchange(self, key: str) -> Spool | None:
        """The spool that was committed under this key, if any."""
        row = self._db.execute("SELECT spool, checksum FROM exchanges WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        spool = Spool(self.spools, row[0])
        if spool.checksum() != row[1]:
            raise spool.damaged()
        return spool

    def turnouts(self) -> Iterator[tuple[str, str, Turnout]]:
        """Each with its client's name and its task, earliest first. A pair of those may come several times."""
        query = "SELECT name, task, heard, needed, left_out, reason FROM turnouts ORDER BY loop"
        for name, task, *fields in (*self._db.execute(query), *(self.recall(_LAST_TURNOUTS) or ())):
            yield name, task, Turnout(*fields)

    def record_last_turnouts(self, turnouts: Mapping[tuple[str, str], Turnout]) -> None:
        """Keep those of the code after the last commit, in place of what that code counted when it last ran."""
        if turnouts or self.recall(_LAST_TURNOUTS):
            self.record(_LAST_TURNOUTS, [(*key, *astuple(turnout)) for key, turnout in turnouts.items()])

    def versions(self, clients: Sequence[int] | None, loop: int) -> dict[int, bytes]:
        """These clients' states as they were at the last commit of `loop`."""
        if not self._db.execute("SELECT 1 FROM client_states LIMIT 1").fetchone():
            return {}
        if clients is None:
            query = "SELECT client, version FROM client_states WHERE loop <= ? ORDER BY loop"
            return dict(self._db.execute(query, (loop,)))
        return dict(
            self._db.execute(
                "SELECT client, version FROM client_states"
                " WHERE client IN (SELECT value FROM json_each(?)) AND loop <= ? ORDER BY loop",
                (json.dumps(clients), loop),
            )
        )

    def all_versions(self) -> Iterator[bytes]:
        return (version for (version,) in self._db.execute("SELECT version FROM client_states"))

    def stage(self, loop: int, round: int, states: Value) -> int:
        """Write the states for a coming commit, and return their checksum."""
        chunks = codec.encode(states)
        with files.overwriting(self._states_path(loop, round), durable=True) as fd:
            files.trim(fd, files.write_chunks(fd, chunks))
            linux.start_writeback(fd)
            return files.checksum_of(chunks)  # while the disk works

    def is_staged_as(self, checkpoint: Checkpoint, states: Value) -> bool:
        """Whether these are the states that were committed."""
        return files.checksum_of(codec.encode(states)) == checkpoint.checksum

    def states(self, checkpoint: Checkpoint) -> Value:
        path = self._states_path(checkpoint.loop, checkpoint.round)
        data = np.fromfile(path, np.uint8).data if path.exists() else None
        if data is None or files.checksum_of([data]) != checkpoint.checksum:
            raise damaged(path)
        return codec.decode(data)

    def commit(self, checkpoint: Checkpoint, changes: Changes) -> list[bytes]:
        """Make a staged round final, and return the client states that it has replaced."""
        dropped: list[tuple[str]] = []
        spools = list(filter(None, changes.exchanges.values()))
        for spool in spools:
            spool.keep()
            files.sync(*spool.path.iterdir(), spool.path)
        if spools:
            files.sync(self.spools)
        loop, replaced = checkpoint.loop, list(changes.superseded)
        with self._transaction():
            self._db.execute("REPLACE INTO loops VALUES (?, ?, ?, ?, ?)", checkpoint)
            for client, version in changes.versions.items():
                query = "SELECT version FROM client_states WHERE client = ? AND loop = ?"
                replaced += [old for (old,) in self._db.execute(query, (client, loop))]
                self._db.execute("REPLACE INTO client_states VALUES (?, ?, ?)", (client, loop, version))
            for key, kept in changes.exchanges.items():
                if kept:
                    row = (key, loop, kept.path.name, kept.checksum())
                    self._db.execute("REPLACE INTO exchanges VALUES (?, ?, ?, ?)", row)
                else:
                    dropped += self._db.execute("SELECT spool FROM exchanges WHERE key = ?", (key,))
                    self._db.execute("DELETE FROM exchanges WHERE key = ?", (key,))
            for key, note in changes.notes.items():
                self._db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (key, loop, json.dumps(note)))
            for line in changes.lines:
                self._db.execute("INSERT INTO metrics VALUES (NULL, ?, ?)", (loop, line))
            for (name, task), turnout in changes.turnouts.items():
                self._add_turnout((name, task, loop), turnout)
        for (name,) in dropped:
            shutil.rmtree(self.spools / name, ignore_errors=True)
        for path in (*self._seals.iterdir(), *(self.folder / VAULTS).iterdir()):
            path.unlink()
        return replaced

    def add_progress(self, lines: Sequence[str], after: int, turnouts: Mapping[tuple[str, str], Turnout]) -> None:
        """For a run that has no state to commit. The lines take the place of all but the first `after`."""
        with self._transaction():
            self._db.execute("DELETE FROM metrics WHERE id > ?", (after,))
            self._db.executemany("INSERT INTO metrics VALUES (NULL, 1, ?)", [(line,) for line in lines])
            for (name, task), turnout in turnouts.items():
                self._add_turnout((name, task, 1), turnout)

    def _add_turnout(self, key: tuple[str, str, int], turnout: Turnout) -> None:
        query = "SELECT heard, needed, left_out, reason FROM turnouts WHERE name = ? AND task = ? AND loop = ?"
        before = Turnout(*self._db.execute(query, key).fetchone() or ())
        self._db.execute("REPLACE INTO turnouts VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, *astuple(before + turnout)))

    def rewind(self, loop: int) -> None:
        """Drop all that was committed after `loop`."""
        with self._transaction():
            for table in ("loops", "client_states", "exchanges", "metrics", "notes", "arrivals", "turnouts"):
                self._db.execute(f"DELETE FROM {table} WHERE loop > ?", (loop,))
            self._db.execute("DELETE FROM run WHERE key = ?", (SAVED_MODEL,))  # its commit's name will come again
            # What is spent stays spent, and what is asked again is charged again.
            self._db.execute("UPDATE charges SET key = NULL, loop = CASE WHEN loop <= ? THEN loop END", (loop,))

    def forget_sites(self) -> None:
        """The code has changed, so its loops may have moved."""
        with self._transaction():
            self._db.execute("UPDATE loops SET site = NULL")

    def sweep(self) -> None:
        """Delete the files that no row names."""
        current = {self._states_path(point.loop, point.round) for point in self.checkpoints().values()}
        for path in set(self._states.iterdir()) - current:
            path.unlink()
        kept = {name for (name,) in self._db.execute("SELECT spool FROM exchanges")}
        for path in self.spools.iterdir():
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def _states_path(self, loop: int, round: int) -> Path:
        """Rounds take turns at two files, so staging one never touches the last that was committed."""
        return self._states / f"{loop}-{'odd' if round % 2 else 'even'}"


def name_of_last(checkpoints: Mapping[int, Checkpoint]) -> str:
    """The name of the latest of these commits, such as "2-15" for round 15 of loop 2."""
    last = checkpoints[max(checkpoints)] if checkpoints else None
    return f"{last.loop}-{last.round}" if last else "0-0"


def load_checked(path: Path) -> Value:
    """Read a value that was written with a checksum, or by format 2 without one."""
    try:
        return codec.decode(files.verified(np.fromfile(path, np.uint8).data, path, may_lack=True))
    except (FileNotFoundError, Damaged, codec.Undecodable):
        raise damaged(path) from None
