"""What a node keeps on disk: blobs that it has fetched, and each job's client state."""

import hmac
import logging
import os
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from covey.core.errors import Damaged
from covey.core.storage import files
from covey.core.storage.blobs import BlobStore, DamagedBlob
from covey.protocol.client.link import Link
from covey.protocol.client.transfers import download
from covey.protocol.messages import Assignment

logger = logging.getLogger("covey")

LOST_STATE = "has lost its client.state; was the node's folder replaced?"
DAMAGED_STATE = "has a damaged client.state in the node's folder"
DAMAGED_VAULT = "has a damaged secret or key share in the node's folder"
_BUNDLE_SECONDS = 30 * 24 * 3600
_SECRET = "secret"  # an empty file `secret JOB COMMIT_ID` marks an exchange under central privacy


class BlobCache:
    """The bundles and arguments that a node has fetched.

    All jobs share it, so that a blob that the node holds is never fetched again, unless it is damaged.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # so that a folder that cannot be used shows before any job
        self._bundles, self._arguments = BlobStore(folder / "bundles"), BlobStore(folder / "arguments")
        self._recent: dict[str, deque[str]] = {}  # by job
        self._fetching: set[str] = set()
        self._turn = threading.Condition()
        self._bundles.sweep(older_than=_BUNDLE_SECONDS)

    def bundle(self, link: Link, uri: str, digest: str, stop: threading.Event) -> Path:
        """The path of a bundle, which is fetched unless it is here. An unused one is kept for 30 days."""
        path = self._fetch(self._bundles, link, uri, digest, stop)
        path.touch()
        return path

    def arguments(self, link: Link, job: str, uri: str, digest: str, stop: threading.Event) -> Path:
        """The path of a task's arguments, which are fetched unless they are here."""
        with self._turn:
            recent = self._recent.setdefault(job, deque(maxlen=2))
            if digest not in recent:
                recent.append(digest)
        return self._fetch(self._arguments, link, uri, digest, stop)

    def sweep(self, ended_job: str | None = None) -> None:
        """Delete all arguments but the two latest of each running job."""
        with self._turn:
            self._recent.pop(ended_job or "", None)
            self._arguments.sweep(
                {digest for recent in self._recent.values() for digest in recent}, as_spares=not ended_job
            )

    def _fetch(self, blobs: BlobStore, link: Link, uri: str, digest: str, stop: threading.Event) -> Path:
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


class NodeJobFolder:
    """A run's folder on a node, with its client's states, vaults and latest result.

    A version of the client's state is a file named `COMMIT_ID-RANDOM-TAG`, for the commit that its round followed.

    The tag stands for the content. It is the same when a call is played again and leaves the same state.
    States and vaults end in the trailer of `files.with_checksum`.
    """

    def __init__(self, path: Path, job: str = "") -> None:
        """The jobs of one run share its folder. `job` keeps apart the one that ends and the one that resumes it."""
        self.path = path
        self._job = job
        self.value = path / f"value{job}"  # of the latest task; overwriting it is quicker than making a new one
        self._started_from: dict[str, set[str | None]] = {}  # by commit

    def create(self) -> None:
        """Make the folder durably, unless it is there."""
        if not (self.path / "states").exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            (self.path / "states").mkdir(parents=True)
            files.sync(self.path, *self.path.parents[:2])

    def state(self, version: str) -> Path:
        """The file of a version of the client's state."""
        return self.path / "states" / version

    def new_version(self, commit_id: str, secret: bytes, digest: str) -> str:
        """Name a state with this digest. The coordinator sees the name, so the call's secret hides the digest."""
        tag = hmac.digest(secret, f"state {digest}".encode(), "sha256")[:8]
        return f"{commit_id}-{os.urandom(4).hex()}-{tag.hex()}"

    def has_lost(self, version: str | None) -> bool:
        """Whether a task starts from a version whose file is gone."""
        return bool(version and not self.state(version).exists())

    def prune(self, task: Assignment) -> None:
        """Delete the versions that no call can start from any more.

        A task of a round that starts from an earlier commit's version shows that one to be the committed
        one. Versions of this commit stay, since the round may yet commit any of them, or be played again.
        So do those of the commits in which a stream's tasks are still out, and of any later one.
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
        self._started_from = {
            commit_id: self._started_from.get(commit_id, set()) for commit_id in (call.epoch, *call.keeps)
        }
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
        """The file for a secret that the client must never lose or take back, whatever becomes of the round."""
        return self.path / f"vault-{name}"

    def mark_secret(self, commit_id: str) -> None:
        """Record that the vault may hold an update of this commit, which must not outlast it. A restart needs that."""
        (self.path / f"{_SECRET} {self._job} {commit_id}").touch()

    def erase_secret_result(self, unless_in: Collection[str] = ()) -> None:
        """Delete an update under central privacy from the vault, unless its commit is in `unless_in`.

        A client that drops out of a secure exchange is never told so, and its result would stay there.
        """
        for mark in self._matching(f"{_SECRET} {self._job} *"):
            if mark.name.split(" ")[2] not in unless_in:
                for path in self._matching("vault-result*"):  # also the draft that a crash has left
                    path.unlink(missing_ok=True)
                mark.unlink(missing_ok=True)

    def trim(self) -> None:
        """Delete what a resume does not need. If the client has kept nothing, that is the whole folder."""
        if not self._matching("states/*") and not self._matching("vault-*"):
            self.delete()
        for path in self._matching("value*"):
            path.unlink(missing_ok=True)

    def delete(self) -> None:
        """Delete the folder, with the client's states and vaults."""
        files.remove_tree(self.path, ignore_errors=True)

    def _matching(self, pattern: str) -> list[Path]:
        """Another thread may delete the folder at any moment once the job has ended."""
        try:
            return list(self.path.glob(pattern))
        except FileNotFoundError:
            return []


def secret_jobs(jobs: Path) -> list[tuple[str, str]]:
    """The jobs for which a vault may hold an update under central privacy, each with its run."""
    return [(mark.name.split(" ")[1], mark.parent.name) for mark in jobs.glob(f"*/{_SECRET} *")]


def state_tag(version: str) -> str:
    """The part of a version's name that stands for its content."""
    return version.rpartition("-")[2]


def add_checksums(jobs: Path) -> None:
    """Bring the states and vaults of a folder of format 1 to format 2. After a crash it can be done again."""
    for path in [*jobs.glob("*/states/[!.]*"), *jobs.glob("*/vault-*")]:
        stored = path.read_bytes()
        with suppress(Damaged):
            stored = bytes(files.verified(stored, path))
        with files.replacing(path) as draft:
            draft.touch(0o600)
            files.write(draft, files.with_checksum([stored]), durable=False)


def _place(commit_id_or_version: str) -> tuple[tuple[int, str], ...]:
    """The loop and the round, in a form that sorts as numbers do."""
    return tuple((len(part), part) for part in commit_id_or_version.split("-")[:2])
