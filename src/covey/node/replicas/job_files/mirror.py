"""Keeping a job's output folder and its storage in step, while the job writes there."""

import os
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.core.storage.blobs import digest_of
from covey.node.replicas.job_files.fallback import files_to_skip
from covey.node.replicas.job_files.peer_copies import PeerCopies
from covey.node.replicas.job_files.remote_storage import RemoteStorage
from covey.protocol import stored_files
from covey.protocol.states import OUTPUT_FOLDERS, TENSORBOARD
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer

_QUIET_SECONDS = 2.0  # where the kernel will not say whether a file is being written
_PASSES = 3
_WRITING_SECONDS = 600.0  # a file that is open for longer is a log, and no checkpoint to wait for


class FileStamp(NamedTuple):
    """What tells one version of a file from another, without reading it."""

    modified: int
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        """The stamp of a file with this status."""
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)


_UNSURE = FileStamp(-1, -1, -1)  # no file has it, so the next save sends or deletes the file again


class RestoredFiles(NamedTuple):
    """The files that a restore has put in place, and those that it has passed over because of damage."""

    names: list[str]
    skipped: list[str]


class Mirror:
    """Mirrors some sub-folders of `folder`.

    The storage gets only whole files, so a lost node leaves no worse than a crash on one machine would.
    """

    def __init__(self, folder: Path, staging: Path, folders: Sequence[str] = OUTPUT_FOLDERS) -> None:
        self.folder, self.folders, self._staging = folder.resolve(), folders, staging
        self.top = self.folder  # no file that is saved or restored lies outside it
        self._in_step: dict[str, FileStamp] = {}
        self._restored: dict[str, str] = {}  # the digest of each file that was not written here
        self._busy_since: dict[str, float] = {}
        self.peers = PeerCopies()
        self._turn = threading.Lock()

    def restore(self, storage: RemoteStorage, job: str, writer: Writer, *, prefers_own: bool = True) -> RestoredFiles:
        """Fetch what the storage has, unless it was written here. Raises `Damaged` if the job cannot go on with that.

        With `prefers_own`, the writer gets its own version of a file that other replicas have saved too.
        """
        with self._staged():
            stored, fetched, failed = storage.listing(self.folders), dict[str, str](), dict[str, str]()
            self.peers.update()
            while True:
                sources = _sources(stored, writer.replica if prefers_own else None)
                wanted = {name: source for name, source in sources.items() if self._wants(name, stored[source], job)}
                due = {one: stored[one] for one in wanted.values()}
                due = {one: file for one, file in due.items() if file.digest not in (fetched.get(one), failed.get(one))}
                bad = storage.fetch(due, self._staging) if due else []
                failed |= {source: due[source].digest for source in bad}
                fetched |= {source: file.digest for source, file in due.items() if source not in bad}
                if not bad:
                    break
                stored = storage.listing(self.folders)  # the job may be running elsewhere, and have replaced them
            damaged = {name for name, source in wanted.items() if failed.get(source) == stored[source].digest}
            skipped = files_to_skip(damaged, {*sources, *self._in_step}) & wanted.keys() if damaged else set()
            names = [name for name in wanted if name not in skipped]
            self._catch_up({name: stored[source] for name, source in sources.items()})
            for name in names:
                self._put_in_place(self._staging / wanted[name], name)
                self._restored[name] = stored[wanted[name]].digest
            if skipped:
                storage.discard({name: stored[wanted[name]] for name in skipped}, writer)
            return RestoredFiles(names, sorted(skipped, key=lambda name: (name not in damaged, name)))

    def save(
        self,
        storage: RemoteStorage,
        writer: Writer,
        folders: Sequence[str],
        *,
        at_rest: bool = False,
        logs: bool = True,
    ) -> None:
        """Send what has changed in these sub-folders.

        `at_rest` says that no process of the job is left here. With `logs`, logs that are open are sent too.
        """
        with self._staged():
            taken: dict[str, FileStamp] = {}
            for _ in range(_PASSES):  # again, for the files that a file just taken may point to
                here, saved = self._scan(folders), self._in_step | taken
                changed = self._own({name: stamp for name, stamp in here.items() if stamp != saved.get(name)})
                whole = self._own({name: stamp for name in changed if (stamp := self._take(name, at_rest, logs))})
                taken |= whole
                if not whole or at_rest:
                    break
            now = time.monotonic()
            busy = [name for name in changed if name not in whole and not self._is_log(name)]
            self._busy_since = {name: self._busy_since.get(name, now) for name in busy}
            is_writing = any(now - since < _WRITING_SECONDS for since in self._busy_since.values())
            deleted = [name for name in self._in_step if name.split("/")[0] in folders and name not in here]
            replaced = stored_files.in_the_way(deleted, taken)
            deleted = replaced if is_writing else deleted  # an old checkpoint stays until the new one is whole
            oldest_first = sorted(taken, key=taken.__getitem__)
            described = {name: self._describe(name, taken[name]) for name in oldest_first}
            new = dict.fromkeys(replaced) | described | dict.fromkeys(deleted)
            if new:
                changes = self._updates(new, storage)
                self._in_step |= dict.fromkeys(taken, _UNSURE)  # a store that is cut short may have kept some
                storage.store(changes, self._staging, writer)
            self._in_step |= taken
            for name in new:
                self._restored.pop(name, None)
            for name in deleted:
                self._in_step.pop(name, None)

    def path_of(self, name: str) -> str:
        """Where the file of this name lies."""
        return f"{self.folder}/{name}"

    def lacks(self, name: str, stamp: FileStamp) -> bool:
        """Whether this version of a file has yet to be saved."""
        return self._in_step.get(name) != stamp and bool(self._own({name: stamp}))

    def being_written(self) -> Iterator[str]:
        """The files that some process has open for writing."""
        for name in self._scan(self.folders):
            with suppress(OSError), os.fdopen(os.open(self.path_of(name), os.O_RDONLY | os.O_NONBLOCK)) as file:
                if _is_being_written(file.fileno(), os.fstat(file.fileno())):
                    yield name

    def left_out(self) -> list[str]:
        """What `save` passes over: special files, links to elsewhere or to folders, and unprintable names."""
        here = self._scan(self.folders)
        return sorted(name for name in self._names(self.folders) if name not in here)

    def forget(self) -> None:
        """Treat all files as unsaved, so that the next `save` can send them to another storage."""
        with self._turn:
            self._in_step.clear()
            self._restored.clear()

    @contextmanager
    def _staged(self) -> Iterator[None]:
        with self._turn:
            self._staging.mkdir(exist_ok=True)
            try:
                yield
            finally:
                files.remove_tree(self._staging, ignore_errors=True)

    def _own(self, stamps: Mapping[str, FileStamp]) -> dict[str, FileStamp]:
        """Those of these files that are no copies of another node's."""
        if stamps:
            self.peers.update()
        return {
            name: stamp
            for name, stamp in stamps.items()
            if not self.peers.is_copy(self.path_of(name), stamp.modified, stamp.size)
        }

    def _updates(self, new: Mapping[str, StoredFile | None], storage: RemoteStorage) -> dict[str, FileUpdate]:
        """Say what each change builds on. A version that all nodes have had is this node's to replace or delete."""
        updates = {name: FileUpdate(file, self._restored.get(name)) for name, file in new.items()}
        agreed = {name: at for name in new if (at := self.peers.agreed(self.path_of(name))) is not None}
        stored = storage.listing(self.folders) if agreed else {}
        for name in agreed.keys() & stored.keys():
            modified = stored[name].modified or 0
            if modified <= agreed[name]:
                updates[name] = FileUpdate(new[name], stored[name].digest)
            elif not new[name] and self._in_step[name] is not _UNSURE and modified > self._in_step[name].modified:
                del updates[name]  # another node has made it anew
        return updates

    def _catch_up(self, stored: Mapping[str, StoredFile]) -> None:
        """Delete what was restored earlier and has been deleted since, and note which copies the storage has."""
        for name in self._restored.keys() - stored.keys():
            path = Path(self.path_of(name))
            if self.peers.agreed(str(path)) is None and self._stamp(name) == self._in_step[name]:
                path.unlink()
                del self._restored[name], self._in_step[name]
                with suppress(OSError):  # at the first folder that is not empty
                    for folder in Path(name).parents[:-2]:
                        Path(self.path_of(str(folder))).rmdir()
        for name, file in stored.items() if self.peers.record else ():
            stamp = self._stamp(name)
            if stamp and stamp[:2] == (file.modified, file.size) and self.peers.is_copy(self.path_of(name), *stamp[:2]):
                self._in_step[name], self._restored[name] = stamp, file.digest

    def _wants(self, name: str, file: StoredFile, job: str) -> bool:
        agreed, modified = self.peers.agreed(self.path_of(name)), file.modified or 0
        if not os.path.lexists(self.path_of(name)):
            if not self.peers.record:
                return True
            return modified > max(agreed or -1, self._in_step.get(name, _UNSURE).modified)  # or it was deleted here
        stamp = self._stamp(name)
        if stamp and stamp.modified == agreed:
            return modified > stamp.modified
        return self._restored.get(name, file.digest) != file.digest and self._stamp(name) == self._in_step[name]

    def _put_in_place(self, source: Path, name: str) -> None:
        target = Path(self.path_of(name))
        if not target.parent.resolve().is_relative_to(self.top):
            raise CoveyError(f"{name} lies behind a link that leads out of the job's folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        self._in_step[name] = FileStamp.of(source.replace(target).stat())

    def _names(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in folders:
            for parent, inner, names in os.walk(self.folder / folder):
                for name in (*names, *(name for name in inner if Path(parent, name).is_symlink())):
                    yield f"{parent}/{name}".removeprefix(f"{self.folder}/")

    def _scan(self, folders: Sequence[str]) -> dict[str, FileStamp]:
        return {
            name: stamp for name in filter(files.stays_inside, self._names(folders)) if (stamp := self._stamp(name))
        }

    def _stamp(self, name: str) -> FileStamp | None:
        """The stamp of a regular file, or of a link to one in our folder. None for anything else."""
        with suppress(OSError):
            path = self.path_of(name)
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode) and Path(os.path.realpath(path)).is_relative_to(self.top):
                status = Path(path).stat()
            if stat.S_ISREG(status.st_mode):
                return FileStamp.of(status)
        return None

    def _is_log(self, name: str) -> bool:
        """Whether a file is a log, which stays open and is of use as far as it goes."""
        return name.startswith(f"{TENSORBOARD}/")

    def _take(self, name: str, at_rest: bool, logs: bool) -> FileStamp | None:
        """Stage a file if it is whole."""
        target, grows = self._staging / name, logs and self._is_log(name)
        try:
            fd = os.open(self.path_of(name), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        draft = self._staging / "draft"
        draft.unlink(missing_ok=True)
        with os.fdopen(fd, "rb") as source:
            status, real = os.fstat(fd), Path(linux.path_of(fd))
            if not (stat.S_ISREG(status.st_mode) and real.is_relative_to(self.top)):  # a container may aim a link
                return None
            if at_rest:
                with suppress(PermissionError):  # it is another user's, and is copied
                    draft.hardlink_to(real)
            elif not grows and _is_being_written(fd, status):
                return None
            if not draft.exists():
                with draft.open("wb") as sink:
                    shutil.copyfileobj(source, sink, 1 << 20)
                if not grows and FileStamp.of(os.fstat(fd)) != FileStamp.of(status):
                    return None
                stored_files.restore_status(draft, StoredFile("", 0, status.st_mtime_ns, _is_executable(status)))
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            return FileStamp.of(status)

    def _describe(self, name: str, stamp: FileStamp) -> StoredFile | None:
        path = self._staging / name
        return StoredFile(*digest_of(path), stamp.modified, _is_executable(path.stat()))


def _sources(stored: Iterable[str], replica: str | None) -> dict[str, str]:
    """For each file to restore, its name on the storage."""
    sources = {name: name for name in stored if stored_files.own_name(name) == name}
    for name in stored if replica else ():
        own = stored_files.own_name(name)
        if name == stored_files.aside_name(own, replica or ""):
            sources[own] = name
    return sources


def _is_being_written(fd: int, status: os.stat_result) -> bool:
    has_writer = linux.has_writer(fd)
    return time.time() - status.st_mtime < _QUIET_SECONDS if has_writer is None else has_writer


def _is_executable(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IXUSR)
