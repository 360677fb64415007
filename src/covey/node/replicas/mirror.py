"""Keeping a job's output folder and its shelf in step, while the job writes there."""

import os
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from covey.core import files, linux
from covey.core.blobs import digest_of
from covey.core.errors import CoveyError
from covey.node.replicas.fallback import files_to_skip
from covey.node.replicas.shelves import Shelf
from covey.protocol import stored_files
from covey.protocol.states import OUTPUT_FOLDERS, TENSORBOARD
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer

_QUIET_SECONDS = 2.0  # where the kernel will not say whether a file is being written
_PASSES = 3
_WRITING_SECONDS = 600.0  # a file that is open for longer is a log, and no checkpoint to wait for


class Stamp(NamedTuple):
    modified: int
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)


_UNSURE = Stamp(-1, -1, -1)  # no file has it, so the next save sends or deletes the file again


class Restored(NamedTuple):
    """The files that a restore has put in place, and those that it has passed over because of damage."""

    names: list[str]
    skipped: list[str]


class Mirror:
    """Mirrors some sub-folders of `folder`.

    The shelf gets only whole files, so a lost node leaves no worse than a crash on one machine would.
    """

    def __init__(self, folder: Path, staging: Path, folders: Sequence[str] = OUTPUT_FOLDERS) -> None:
        self.folder, self.folders, self._staging = folder.resolve(), folders, staging
        self.top = self.folder  # no file that is saved or restored lies outside it
        self._in_step: dict[str, Stamp] = {}
        self._restored: dict[str, str] = {}  # the digest of each file that was not written here
        self._busy_since: dict[str, float] = {}
        self._turn = threading.Lock()

    def restore(self, shelf: Shelf, job: str, writer: Writer, *, prefers_own: bool = True) -> Restored:
        """Fetch what the shelf has, unless it was written here. Raises `Damaged` if the job cannot go on with that.

        With `prefers_own`, the writer gets its own version of a file that other replicas have saved too.
        """
        with self._staged():
            stored, fetched, failed = shelf.listing(self.folders), dict[str, str](), dict[str, str]()
            while True:
                sources = _sources(stored, writer.replica if prefers_own else None)
                wanted = {name: source for name, source in sources.items() if self._wants(name, stored[source], job)}
                due = {one: stored[one] for one in wanted.values()}
                due = {one: file for one, file in due.items() if file.digest not in (fetched.get(one), failed.get(one))}
                bad = shelf.fetch(due, self._staging) if due else []
                failed |= {source: due[source].digest for source in bad}
                fetched |= {source: file.digest for source, file in due.items() if source not in bad}
                if not bad:
                    break
                stored = shelf.listing(self.folders)  # the job may be running elsewhere, and have replaced them
            damaged = {name for name, source in wanted.items() if failed.get(source) == stored[source].digest}
            skipped = files_to_skip(damaged, {*sources, *self._in_step}) & wanted.keys() if damaged else set()
            names = [name for name in wanted if name not in skipped]
            for name in names:
                self._put_in_place(self._staging / wanted[name], name)
                self._restored[name] = stored[wanted[name]].digest
            if skipped:
                shelf.discard({name: stored[wanted[name]] for name in skipped}, writer)
            return Restored(names, sorted(skipped, key=lambda name: (name not in damaged, name)))

    def save(
        self, shelf: Shelf, writer: Writer, folders: Sequence[str], *, at_rest: bool = False, logs: bool = True
    ) -> None:
        """Send what has changed in these sub-folders.

        `at_rest` says that no process of the job is left here. With `logs`, logs that are open are sent too.
        """
        with self._staged():
            taken: dict[str, Stamp] = {}
            for _ in range(_PASSES):  # again, for the files that a file just taken may point to
                here = self._scan(folders)
                changed = [name for name, stamp in here.items() if stamp != taken.get(name, self._in_step.get(name))]
                whole = {name: stamp for name in changed if (stamp := self._take(name, at_rest, logs))}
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
                changes = {name: FileUpdate(file, self._restored.get(name)) for name, file in new.items()}
                self._in_step |= dict.fromkeys(taken, _UNSURE)  # a store that is cut short may have kept some
                shelf.store(changes, self._staging, writer)
            self._in_step |= taken
            for name in new:
                self._restored.pop(name, None)
            for name in deleted:
                self._in_step.pop(name, None)

    def path_of(self, name: str) -> str:
        """Where the file of this name lies."""
        return f"{self.folder}/{name}"

    def lacks(self, name: str, stamp: Stamp) -> bool:
        """Whether this version of a file has yet to be saved."""
        return self._in_step.get(name) != stamp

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
        """Take all the files for new, as for another shelf."""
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
                shutil.rmtree(self._staging, ignore_errors=True)

    def _wants(self, name: str, file: StoredFile, job: str) -> bool:
        if not os.path.lexists(self.path_of(name)):
            return True
        return self._restored.get(name, file.digest) != file.digest and self._stamp(name) == self._in_step[name]

    def _put_in_place(self, source: Path, name: str) -> None:
        if not (target := Path(self.path_of(name))).parent.resolve().is_relative_to(self.top):
            raise CoveyError(f"{name} lies behind a link that leads out of the job's folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        self._in_step[name] = Stamp.of(source.replace(target).stat())

    def _names(self, folders: Sequence[str]) -> Iterator[str]:
        for folder in folders:
            for parent, inner, names in os.walk(self.folder / folder):
                for name in (*names, *(name for name in inner if Path(parent, name).is_symlink())):
                    yield f"{parent}/{name}".removeprefix(f"{self.folder}/")

    def _scan(self, folders: Sequence[str]) -> dict[str, Stamp]:
        return {
            name: stamp for name in filter(files.stays_inside, self._names(folders)) if (stamp := self._stamp(name))
        }

    def _stamp(self, name: str) -> Stamp | None:
        """Of a regular file, or of a link to one in our folder."""
        with suppress(OSError):
            status = os.lstat(path := self.path_of(name))
            if stat.S_ISLNK(status.st_mode) and Path(os.path.realpath(path)).is_relative_to(self.top):
                status = Path(path).stat()
            if stat.S_ISREG(status.st_mode):
                return Stamp.of(status)
        return None

    def _is_log(self, name: str) -> bool:
        """Such a file stays open, and is of use as far as it goes."""
        return name.startswith(f"{TENSORBOARD}/")

    def _take(self, name: str, at_rest: bool, logs: bool) -> Stamp | None:
        """Stage a file if it is whole."""
        target, grows = self._staging / name, logs and self._is_log(name)
        try:
            fd = os.open(self.path_of(name), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        (draft := self._staging / "draft").unlink(missing_ok=True)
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
                if not grows and Stamp.of(os.fstat(fd)) != Stamp.of(status):
                    return None
                stored_files.restore_status(draft, StoredFile("", 0, status.st_mtime_ns, _is_executable(status)))
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            return Stamp.of(status)

    def _describe(self, name: str, stamp: Stamp) -> StoredFile | None:
        path = self._staging / name
        return StoredFile(*digest_of(path), stamp.modified, _is_executable(path.stat()))


def _sources(stored: Iterable[str], replica: str | None) -> dict[str, str]:
    """For each file to restore, its name on the shelf."""
    sources = {name: name for name in stored if stored_files.own_name(name) == name}
    for name in stored if replica else ():
        if name == stored_files.aside_name(own := stored_files.own_name(name), replica or ""):
            sources[own] = name
    return sources


def _is_being_written(fd: int, status: os.stat_result) -> bool:
    has_writer = linux.has_writer(fd)
    return time.time() - status.st_mtime < _QUIET_SECONDS if has_writer is None else has_writer


def _is_executable(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IXUSR)
