"""The durable record of a run: a SQLite database, and the files that its rows name.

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

from covey.core import linux
from covey.core.errors import Damaged
from covey.core.storage import files, sqlite
from covey.core.values import codec
from covey.core.values.nested import Value
from covey.federated.aggregate.spool import Spool
from covey.federated.journal import schema
from covey.federated.journal.schema import damaged
from covey.federated.position import RunPosition

DATABASE, CLIENTS, VAULTS, SECRET = "journal.db", "clients", "vaults", "secret.key"
SAVED_MODEL = "saved model"  # the key of what is known of model.safetensors
RESULTS_ERASED = "results-erased"  # a seal: clients no longer hold their results for a secure exchange under way
FORCED = "forced"  # the key of how often the user has forced a resume
_SECRET_CHECKSUM, _LAST_TURNOUTS = "secret's checksum", "turnouts after the last commit"


class LoopCheckpoint(NamedTuple):
    """How far one `run.rounds` loop has got."""

    loop: int
    round: int
    left_early: bool
    site: str | None  # where the loop stands in the user's code
    checksum: int


@dataclass(frozen=True)
class ParticipationCount:
    """How one client has fared in the exchanges of one task. The journal stores it in the table `turnouts`."""

    heard: bool = False  # a result of its has been used
    needed: bool = False  # it has been missing from an exchange that the app had not allowed to do without it
    left_out: int = 0
    reason: str | None = None  # why it was left out the last time

    def __add__(self, later: "ParticipationCount") -> "ParticipationCount":
        heard, needed = self.heard or later.heard, self.needed or later.needed
        return ParticipationCount(heard, needed, self.left_out + later.left_out, later.reason or self.reason)


@dataclass
class PendingChanges:
    """The changes that become final with the next commit, besides those to `run.state`."""

    versions: dict[int, bytes] = field(default_factory=dict)
    superseded: list[bytes] = field(default_factory=list)  # versions that later ones of the same round replaced
    exchanges: dict[str, Spool | None] = field(default_factory=dict)  # None drops one
    notes: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    turnouts: dict[tuple[str, str], ParticipationCount] = field(default_factory=dict)  # by client's name and task


class Journal:
    """A run's database and the files that belong to it, from which the run can be resumed.

    It opens the journal in `folder`, or starts one. `is_expected` says that other files show that there has been one,
    so that its absence is damage.
    """

    def __init__(self, folder: Path, is_expected: bool = False) -> None:
        self.folder = folder
        self.spools = folder / "spools"
        self._seals = folder / "seals"
        self._states = folder / "states"
        has_files = any(folder.glob("*/*")) or (folder / SECRET).exists()
        self._db, found = schema.open_database(folder / DATABASE, self.spools, is_expected or has_files)
        self.was_migrated = 0 < found < schema.VERSION
        self._count = sqlite.CountFile(folder / DATABASE)
        try:
            for part in (self.spools, self._states, self._seals, folder / CLIENTS, folder / VAULTS):
                part.mkdir(exist_ok=True)
            if found < schema.VERSION:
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
        """Close the database."""
        self._db.close()

    def recall(self, key: str) -> Any:
        """Return the value that was recorded under a key, or None."""
        row = self._db.execute("SELECT value FROM run WHERE key = ?", (key,)).fetchone()
        return row and json.loads(row[0])

    def recall_all(self, prefix: str) -> dict[str, Any]:
        """Return the values whose keys start with `prefix`, by the rest of their keys."""
        rows = self._db.execute("SELECT key, value FROM run WHERE instr(key, ?) = 1", (prefix,))
        return {key.removeprefix(prefix): json.loads(value) for key, value in rows}

    def record(self, key: str, value: Any) -> None:
        """Store a JSON value under a key, durably and at once, whether or not the round commits."""
        self.record_all({key: value})

    def record_all(self, records: Mapping[str, Any]) -> None:
        """As `record`, for several keys in one commit."""
        with self._transaction():
            rows = [(key, json.dumps(value)) for key, value in records.items()]
            self._db.executemany("REPLACE INTO run VALUES (?, ?)", rows)

    def secret(self) -> bytes:
        """Return the run's secret key, which is made when it is first needed."""
        path = self.folder / SECRET
        if not path.exists():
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
        """Write a seal: a value that survives a crash in the middle of a round, and is deleted by the next commit."""
        with files.replacing(self._seals / key) as draft:
            files.write(draft, files.with_checksum(codec.encode(value)), durable=False)

    def sealed(self, key: str) -> Value:
        """Return the value that was sealed under a key, or None."""
        return load_checked(self._seals / key) if self.is_sealed(key) else None

    def is_sealed(self, key: str) -> bool:
        """Whether a value has been sealed under this key since the last commit."""
        return (self._seals / key).exists()

    def unseal(self, key: str) -> None:
        """Delete the seal under this key, if there is one."""
        (self._seals / key).unlink(missing_ok=True)

    def has_seals(self) -> bool:
        """Whether any value has been sealed since the last commit."""
        return any(self._seals.iterdir())

    def charge(self, key: str | None, loop: int, round: int, charge: Sequence[Any]) -> int:
        """Add a charge to the privacy ledger at once, and return its number. One without a key is never looked up."""
        with self._transaction():
            row = (key, loop, round, json.dumps(charge))
            return self._db.execute("INSERT INTO charges VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0

    def charge_number(self, key: str) -> int:
        """Return the number of the charge with this key, from 1, or 0 if there is none."""
        row = self._db.execute("SELECT number FROM charges WHERE key = ?", (key,)).fetchone()
        return row[0] if row else 0

    def charges(self, *loop_and_round: int) -> dict[int, Any]:
        """Return the privacy charges of the run, of one loop or of one round, by their numbers."""
        where = ("", "WHERE loop = ?", "WHERE loop = ? AND round = ?")[len(loop_and_round)]
        rows = self._db.execute(f"SELECT number, charge FROM charges {where} ORDER BY number", loop_and_round)
        return {number: json.loads(charge) for number, charge in rows}

    def arrive(self, position: RunPosition, staleness: Mapping[int, int]) -> None:
        """Record, at once, which clients' results a stream's call has taken, in order, and how stale each was."""
        with self._transaction():
            rows = [(*position[1:], *arrival) for arrival in staleness.items()]
            self._db.executemany("INSERT INTO arrivals VALUES (NULL, ?, ?, ?, ?, ?)", rows)

    def arrivals(self, position: RunPosition) -> list[int]:
        """Return the clients that `arrive` has recorded for a call, in the same order."""
        query = "SELECT client FROM arrivals WHERE loop = ? AND round = ? AND call = ? ORDER BY id"
        return [client for (client,) in self._db.execute(query, position[1:])]

    def noted(self, key: str, loop: int) -> Any:
        """Return a note, a JSON value that commits with a round, as it was at the last commit of `loop`; or None."""
        query = "SELECT value FROM notes WHERE key = ? AND loop <= ? ORDER BY loop DESC"
        row = self._db.execute(query, (key, loop)).fetchone()
        return row and json.loads(row[0])

    def checkpoints(self) -> dict[int, LoopCheckpoint]:
        """Return each loop's last commit, by the loop's number."""
        return {row[0]: LoopCheckpoint(*row) for row in self._db.execute("SELECT * FROM loops ORDER BY loop")}

    def last_commit(self) -> str:
        """Return the name of the last commit, such as "2-15" for round 15 of loop 2."""
        return name_of_last(self.checkpoints())

    def last_commit_time(self) -> float:
        """When the state of the last commit was written, by its file's time. 0 without a commit."""
        paths = [self._states_path(point.loop, point.round) for point in self.checkpoints().values()]
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)

    def lines(self) -> Iterator[str]:
        """Iterate over the committed lines of metrics.jsonl, in order."""
        return (line for (line,) in self._db.execute("SELECT line FROM metrics ORDER BY id"))

    def exchange(self, key: str) -> Spool | None:
        """Return the spool that was committed under this key, if any. Raise `Damaged` if its checksum is wrong."""
        row = self._db.execute("SELECT spool, checksum FROM exchanges WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        spool = Spool(self.spools, row[0])
        if spool.checksum() != row[1]:
            raise spool.damaged()
        return spool

    def turnouts(self) -> Iterator[tuple[str, str, ParticipationCount]]:
        """Yield the participation counts with their client's name and task, earliest first.

        A pair may come several times.
        """
        query = "SELECT name, task, heard, needed, left_out, reason FROM turnouts ORDER BY loop"
        for name, task, *fields in (*self._db.execute(query), *(self.recall(_LAST_TURNOUTS) or ())):
            yield name, task, ParticipationCount(*fields)

    def record_last_turnouts(self, turnouts: Mapping[tuple[str, str], ParticipationCount]) -> None:
        """Record the participation counts of the code after the last commit, replacing those of its previous run."""
        if turnouts or self.recall(_LAST_TURNOUTS):
            self.record(_LAST_TURNOUTS, [(*key, *astuple(counts)) for key, counts in turnouts.items()])

    def versions(self, clients: Sequence[int] | None, loop: int) -> dict[int, bytes]:
        """Return the versions of these clients' states, or of all with None, as of the last commit of `loop`."""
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
        """Iterate over every committed version of a client's state, in all loops."""
        return (version for (version,) in self._db.execute("SELECT version FROM client_states"))

    def stage(self, loop: int, round: int, states: Value) -> int:
        """Write the states for a coming commit, and return their checksum."""
        chunks = codec.encode(states)
        with files.overwriting(self._states_path(loop, round), durable=True) as fd:
            files.trim(fd, files.write_chunks(fd, chunks))
            linux.start_writeback(fd)
            return files.checksum_of(chunks)  # while the disk works

    def is_staged_as(self, checkpoint: LoopCheckpoint, states: Value) -> bool:
        """Whether these are the states that were committed."""
        return files.checksum_of(codec.encode(states)) == checkpoint.checksum

    def states(self, checkpoint: LoopCheckpoint) -> Value:
        """Read the snapshot of `run.state` that was committed with a checkpoint. Raise `Damaged` if it has changed."""
        path = self._states_path(checkpoint.loop, checkpoint.round)
        data = np.fromfile(path, np.uint8).data if path.exists() else None
        if data is None or files.checksum_of([data]) != checkpoint.checksum:
            raise damaged(path)
        return codec.decode(data)

    def commit(self, checkpoint: LoopCheckpoint, changes: PendingChanges) -> list[bytes]:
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
            for (name, task), counts in changes.turnouts.items():
                self._add_turnout((name, task, loop), counts)
        for (name,) in dropped:
            shutil.rmtree(self.spools / name, ignore_errors=True)
        for path in (*self._seals.iterdir(), *(self.folder / VAULTS).iterdir()):
            path.unlink()
        return replaced

    def add_progress(
        self, lines: Sequence[str], after: int, turnouts: Mapping[tuple[str, str], ParticipationCount]
    ) -> None:
        """Store metrics and participation for a run that has no state to commit, such as a Flower app.

        The lines take the place of all but the first `after`.
        """
        with self._transaction():
            self._db.execute("DELETE FROM metrics WHERE id > ?", (after,))
            self._db.executemany("INSERT INTO metrics VALUES (NULL, 1, ?)", [(line,) for line in lines])
            for (name, task), counts in turnouts.items():
                self._add_turnout((name, task, 1), counts)

    def _add_turnout(self, key: tuple[str, str, int], counts: ParticipationCount) -> None:
        query = "SELECT heard, needed, left_out, reason FROM turnouts WHERE name = ? AND task = ? AND loop = ?"
        before = ParticipationCount(*self._db.execute(query, key).fetchone() or ())
        self._db.execute("REPLACE INTO turnouts VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, *astuple(before + counts)))

    def rewind(self, loop: int) -> None:
        """Drop all that was committed after `loop`."""
        with self._transaction():
            for table in ("loops", "client_states", "exchanges", "metrics", "notes", "arrivals", "turnouts"):
                self._db.execute(f"DELETE FROM {table} WHERE loop > ?", (loop,))
            self._db.execute("DELETE FROM run WHERE key = ?", (SAVED_MODEL,))  # its commit's name will come again
            # What is spent stays spent, and what is asked again is charged again.
            self._db.execute("UPDATE charges SET key = NULL, loop = CASE WHEN loop <= ? THEN loop END", (loop,))

    def forget_sites(self) -> None:
        """Forget where each loop stands in the user's code, which has changed."""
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

    def erase_held_results(self) -> None:
        """Delete the results that simulated clients hold between the stages of a secure exchange."""
        for path in (self.folder / VAULTS).glob("*-result*"):
            path.unlink()

    def erase_updates(self) -> None:
        """Delete what clients have sent for a round that will not commit now. A resume asks them again."""
        self.sweep()
        if self.has_seals():
            self.seal(RESULTS_ERASED, True)
        self.erase_held_results()

    def _states_path(self, loop: int, round: int) -> Path:
        """Rounds take turns at two files, so staging one never touches the last that was committed."""
        return self._states / f"{loop}-{'odd' if round % 2 else 'even'}"


def name_of_last(checkpoints: Mapping[int, LoopCheckpoint]) -> str:
    """The name of the latest of these commits, such as "2-15" for round 15 of loop 2."""
    last = checkpoints[max(checkpoints)] if checkpoints else None
    return f"{last.loop}-{last.round}" if last else "0-0"


def load_checked(path: Path) -> Value:
    """Read a value that was written with a checksum, or by format 2 without one."""
    try:
        return codec.decode(files.verified(np.fromfile(path, np.uint8).data, path, may_lack=True))
    except (FileNotFoundError, Damaged, codec.Undecodable):
        raise damaged(path) from None
