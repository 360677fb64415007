"""What a node keeps on disk: blobs that it has fetched, and each job's client state."""

import logging
import os
import shutil
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from covey.core import files
from covey.core.blobs import Blobs, DamagedBlob
from covey.core.errors import Damaged
from covey.protocol.link import Link
from covey.protocol.messages import Assignment
from covey.protocol.transfers import download

logger = logging.getLogger("covey")

LOST_STATE = "has lost its client.state; was the node's folder replaced?"
DAMAGED_STATE = "has a damaged client.state in the node's folder"
DAMAGED_VAULT = "has a damaged secret or key share in the node's folder"
_BUNDLE_SECONDS = 30 * 24 * 3600


class Cache:
    """Shared by all jobs, so that a blob that the node holds is never fetched again, unless it is damaged."""

    def __init__(self, folder: Path) -> None:
        self._bundles, self._arguments = Blobs(folder / "bundles"), Blobs(folder / "arguments")
        self._recent: dict[str, deque[str]] = {}  # by job
        self._fetching: set[str] = set()
        self._turn = threading.Condition()
        self._bundles.sweep(older_than=_BUNDLE_SECONDS)

    def bundle(self, link: Link, uri: str, digest: str, stop: threading.Event) -> Path:
        path = self._fetch(self._bundles, link, uri, digest, stop)
        path.touch()
        return path

    def arguments(self, link: Link, job: str, uri: str, digest: str, stop: threading.Event) -> Path:
        with self._turn:
            recent = self._recent.setdefault(job, deque(maxlen=2))
            if digest not in recent:
                recent.append(digest)
        return self._fetch(self._arguments, link, uri, digest, stop)

    def sweep(self, ended_job: str | None = None) -> None:
        """Keep the two latest arguments of each job."""
        with self._turn:
            self._recent.pop(ended_job or "", None)
            self._arguments.sweep(
                {digest for recent in self._recent.values() for digest in recent}, as_spares=not ended_job
            )

    def _fetch(self, blobs: Blobs, link: Link, uri: str, digest: str, stop: threading.Event) -> Path:
        with self._turn:
            self._turn.wait_for(lambda: digest not in self._fetching)
            self._fetching.add(digest)
        try:
            try:
                return blobs.verified_path(digest)
            except DamagedBlob as error:
                logger.warning("%s; fetching it again", error)
                blobs.path(digest).unlink(missing_ok=True)
            except FileNotFoundError:
                pass
            download(link, uri, digest, blobs.path(digest), stop, reuse=True)
            return blobs.path(digest)
        finally:
            with self._turn:
                self._fetching.remove(digest)
                self._turn.notify_all()


class JobFolder:
    """A version of the client's state is a file named `EPOCH-RANDOM`, for the commit that its round followed.

    States and vaults end in the trailer of `files.with_checksum`.
    """

    def __init__(self, path: Path, job: str = "") -> None:
        """The jobs of one run share its folder. `job` keeps apart the one that ends and the one that resumes it."""
        self.path = path
        self.value = path / f"value{job}"  # of the latest task; overwriting it is quicker than making a new one
        self._started_from: dict[str, set[str | None]] = {}  # by epoch

    def create(self) -> None:
        if not (self.path / "states").exists():
            (self.path / "states").mkdir(parents=True)
            files.sync(self.path, *self.path.parents[:2])

    def state(self, version: str) -> Path:
        return self.path / "states" / version

    def new_version(self, epoch: str) -> str:
        return f"{epoch}-{os.urandom(8).hex()}"

    def has_lost(self, version: str | None) -> bool:
        return bool(version and not self.state(version).exists())

    def prune(self, task: Assignment) -> None:
        """Delete the versions that no call can start from any more.

        A task of a round that starts from an earlier epoch's version shows that one to be the committed
        one. Versions of this epoch stay, since the round may yet commit any of them, or be played again.
        So do those of the epochs in which a stream's tasks are still out, and of any later one.
        """
        now, kept = _place(task.call.epoch), set(map(_place, task.call.keeps))
        needed = self._note_start(task)
        if task.call.moment[2] and not (task.state and _place(task.state) >= now):
            for path in (self.path / "states").iterdir():
                if path.name not in needed and _place(path.name) < now and _place(path.name) not in kept:
                    path.unlink()

    def _note_start(self, task: Assignment) -> set[str | None]:
        """Return the versions from which a resumed run may start a task, this one among them.

        Those are where a stream's uncommitted tasks have started, and where each loop has, since the loop before
        it may be given more rounds. An empty file `loop-NUMBER-VERSION` marks the latter.
        """
        call, (_, loop, round, _) = task.call, task.call.moment
        self._started_from = {epoch: self._started_from.get(epoch, set()) for epoch in (call.epoch, *call.keeps)}
        self._started_from[call.epoch].add(task.state)
        coming, starts = loop if round else loop + 1, {}
        for mark in list(self.path.glob("loop-*")):
            _, number, version = mark.name.split("-", 2)
            if round and int(number) > loop:  # that loop will run again
                mark.unlink()
            else:
                starts[int(number)] = version
        if task.state and coming > 1 and coming not in starts:
            (self.path / f"loop-{coming}-{task.state}").touch()
        return set(starts.values()).union(*self._started_from.values())

    def vault(self, name: str) -> Path:
        """What the client must never lose or take back, whatever becomes of the round."""
        return self.path / f"vault-{name}"

    def trim(self) -> None:
        """Delete what a resume does not need. If the client has kept nothing, that is the whole folder."""
        if not any(self.path.glob("states/*")) and not any(self.path.glob("vault-*")):
            self.delete()
        for path in list(self.path.glob("value*")):
            path.unlink(missing_ok=True)

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def add_checksums(jobs: Path) -> None:
    """Bring the states and vaults of a folder of format 1 to format 2. After a crash it can be done again."""
    for path in [*jobs.glob("*/states/[!.]*"), *jobs.glob("*/vault-*")]:
        stored = path.read_bytes()
        with suppress(Damaged):
            stored = bytes(files.verified(stored, path))
        with files.replacing(path) as draft:
            draft.touch(0o600)
            files.write(draft, files.with_checksum([stored]), durable=False)


def _place(epoch_or_version: str) -> tuple[tuple[int, str], ...]:
    """The loop and the round, in a form that sorts as numbers do."""
    return tuple((len(part), part) for part in epoch_or_version.split("-")[:2])
