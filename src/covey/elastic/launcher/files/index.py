"""One node's shared folders: noticing what the script has changed there, and putting other nodes' files in place."""

import errno
import math
import os
import re
import shutil
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.elastic.launcher.files import kinds
from covey.elastic.launcher.files.watch import FolderWatch
from covey.elastic.messages.codec import encode
from covey.elastic.messages.files import AgreedFile, EntryKind, FileSharingSetup, FileVersion
from covey.protocol.bundles import packing
from covey.protocol.bundles.credentials import is_credential_file
from covey.protocol.states import CHECKPOINTS

RECORD = "agreed-files.jsonl"
_DRAFT = ".covey-draft"
# Launchers hand their own saves to each other in another way.
_OURS = re.compile(rf"{CHECKPOINTS}/((step|metrics)-\d{{10,}}-[0-9a-f]{{8}}|shards\.json|\.(?!metadata$))")
_KINDS = {stat.S_IFREG: EntryKind.FILE, stat.S_IFLNK: EntryKind.LINK, stat.S_IFDIR: EntryKind.FOLDER}


class FileIndex:
    """The version of everything that the job has made, changed or deleted on this node.

    One thread at a time may call its methods. Another may read `versions`, and pop from `unsent`.
    """

    def __init__(self, setup: FileSharingSetup, id: str) -> None:
        self._setup, self._id = setup, id
        self.versions: dict[str, FileVersion] = {}
        self.unsent: set[str] = set()  # the names of the versions that the leader has yet to hear of
        self.saved_at = 0.0  # when the script last wrote to a checkpoint, in seconds since the epoch
        self.open: set[str] = set()
        self.watch = FolderWatch()
        self.staging = setup.scratch  # where fetched files wait
        self._stamps = dict(setup.sent)
        self._entries: dict[str, set[str]] = {}  # of each folder that is there
        self._adopted: set[FileVersion] = set()

    def path_of(self, name: str) -> Path:
        """Where the file of this name lies."""
        folder, _, below = name.partition("/")
        return self._setup.folders[folder] / below

    def is_unchanged(self, version: FileVersion, fd: int) -> bool:
        """Whether an open file is this version."""
        return self.versions.get(version.name) == version and self._stamps.get(version.name) == _stamp(os.fstat(fd))

    def has(self, version: FileVersion) -> bool:
        """Whether a version needs no fetching, although it was written on another node."""
        return False

    def refresh(self) -> None:
        """Make a new version of whatever has changed."""
        changes = self.watch.changes() if self._entries else None
        if changes is None:
            for name in self._setup.folders:
                self._look_into(name)
        # A file is said to be closed just before it is, so one that was open is looked at again.
        for name, was_written in sorted((dict.fromkeys(self.open, False) | (changes or {})).items()):
            if name.rpartition("/")[0] in self._entries:
                self._look_at(name, was_written)

    def send_all(self) -> None:
        """Note that a new leader has heard of nothing."""
        self.unsent.update(self.versions)

    def install(self, chosen: Sequence[FileVersion], fetched: Mapping[str, Path | None]) -> None:
        """Put versions in place, except where the script has changed something since it was listed.

        `fetched` has each file's content, or None if the file here has that content already.
        """
        self.refresh()
        chosen = [one for one in chosen if one.name not in self.unsent]
        held = [one for one in chosen if self.versions.get(one.name) == one]
        due = [one for one in chosen if self.versions.get(one.name) != one and not self._is_open(one.name)]
        due = [one for one in due if one.kind is not EntryKind.FILE or one.name in fetched]
        self._record([one for one in held if one.writer == self._id], is_copy=False)
        self._record(due, is_copy=True)  # first, or the node would take them for the script's work and save them
        deleted = sorted((one for one in due if one.kind is EntryKind.DELETED), key=lambda one: one.name, reverse=True)
        # Oldest first, for scripts that look for the checkpoint which was made last.
        made = [one for one in due if one.kind is not EntryKind.DELETED]
        made.sort(key=lambda one: (one.name.count("/") if one.kind is EntryKind.FOLDER else math.inf, one.modified))
        for version in (*deleted, *made):
            if self._check_way(version):
                self._put_in_place(version, fetched.get(version.name))
            self._note(version)
        self.refresh()

    def adopt(self, present: Collection[str]) -> None:
        """Have this node save the files of launchers that are not `present`, which may have been lost with them."""
        orphans = {one for one in self.versions.values() if one.writer not in present} - self._adopted
        self._adopted |= orphans
        self._record(list(orphans), is_copy=False)

    def _look_into(self, folder: str) -> None:
        path, found = self.path_of(folder), set[str]()
        self.watch.add(str(path), folder)
        with suppress(OSError):
            found = {f"{folder}/{entry.name}" for entry in path.iterdir()}
        for name in found | self._entries.setdefault(folder, set()):
            self._look_at(name, was_written=False)

    def _look_at(self, name: str, was_written: bool) -> None:
        path, known, siblings = self.path_of(name), self.versions.get(name), self._entries[name.rpartition("/")[0]]
        try:
            status = path.lstat()
            kind = _KINDS[stat.S_IFMT(status.st_mode)]
        except (OSError, KeyError):
            return self._note_gone(name)
        if name not in siblings and stays_here(name, path, kind):
            return None
        if kind is not EntryKind.FOLDER:
            self._note_emptied(name)
        siblings.add(name)
        order, modified = (known.order if known else 0) + 1, max(status.st_mtime_ns, 0)
        if kind is EntryKind.FOLDER:
            self._stamps.pop(name, None)
            if not known or known.kind is not kind:
                self._note(FileVersion(name, kind, order, self._id, modified))
            return self._look_into(name)
        if was_written or name in self.open or self._stamps.get(name) != _stamp(status):
            with suppress(OSError):  # it has just gone, or may not be read
                version = FileVersion(name, kind, max(order, modified), self._id, modified)
                self._note(self._described(version, status))
                self._stamps[name] = _stamp(status)
                if kinds.is_checkpoint(name):
                    self.saved_at = max(self.saved_at, status.st_mtime)
        return None

    def _described(self, version: FileVersion, status: os.stat_result) -> FileVersion:
        path = self.path_of(version.name)
        if version.kind is EntryKind.LINK:
            target = path.readlink()
            is_inside = target.is_relative_to(self.path_of(version.name.partition("/")[0]))  # so not on other nodes
            return replace(version, link=os.path.relpath(target, path.parent) if is_inside else str(target))
        with path.open("rb") as file:
            is_open = bool(linux.has_writer(file.fileno()))
            is_torn = not is_open and kinds.is_torn(version.name, file)
        return replace(version, size=status.st_size, mode=status.st_mode & 0o777, is_open=is_open, is_torn=is_torn)

    def _note_gone(self, name: str) -> None:
        siblings, known = self._entries[name.rpartition("/")[0]], self.versions.get(name)
        self._note_emptied(name)
        self._stamps.pop(name, None)
        if name in siblings and not (known and known.kind is EntryKind.DELETED):
            self._note(FileVersion(name, EntryKind.DELETED, (known.order if known else 0) + 1, self._id))
        siblings.discard(name)

    def _note_emptied(self, folder: str) -> None:
        for name in list(self._entries.get(folder, ())):
            self._note_gone(name)
        self._entries.pop(folder, None)

    def _note(self, version: FileVersion) -> None:
        self.versions[version.name] = version
        self.unsent.add(version.name)
        (self.open.add if version.is_open else self.open.discard)(version.name)

    def _is_open(self, name: str) -> bool:
        """Whether a process here could write to a file, and would lose that if the file were replaced."""
        with suppress(OSError):
            if self.path_of(name).is_file():
                with self.path_of(name).open("rb") as file:
                    return bool(linux.has_writer(file.fileno()))
        return False

    def _check_way(self, version: FileVersion) -> bool:
        """Return whether a version's place is free. Raise if it would destroy or bypass what this node has written."""
        path, top = self.path_of(version.name), self._setup.folders[version.name.partition("/")[0]]
        leads_out = not Path(os.path.realpath(path.parent)).is_relative_to(top.resolve())
        if version.kind is EntryKind.DELETED:
            return not leads_out
        if leads_out:
            raise CoveyError(f"another node has written {version.name}, which here lies behind a link to elsewhere")
        inside = self._entries.get(version.name, ()) if version.kind is not EntryKind.FOLDER else ()
        if any(os.path.lexists(self.path_of(name)) for name in inside):
            raise CoveyError(f"another node has put a {version.kind} in place of {version.name}, which has files here")
        return True

    def _restamp(self, name: str) -> None:
        self._stamps[name] = _stamp(self.path_of(name).lstat())

    def _put_in_place(self, version: FileVersion, content: Path | None) -> None:
        path = self.path_of(version.name)
        is_folder = path.is_dir() and not path.is_symlink()
        if version.kind is EntryKind.DELETED:
            with suppress(OSError):  # a folder stays if it has files that its remover never saw
                (path.rmdir if is_folder else path.unlink)()
            return
        if is_folder and version.kind is not EntryKind.FOLDER:
            files.remove_tree(path)
        if version.kind is EntryKind.FOLDER:
            if not is_folder:
                path.unlink(missing_ok=True)
                path.mkdir(parents=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if version.kind is EntryKind.LINK:
            path.unlink(missing_ok=True)
            path.symlink_to(version.link)
        else:
            (content or path).chmod(version.mode)
            os.utime(content or path, ns=(version.modified, version.modified))
            if content:
                _move(content, path)
        self._restamp(version.name)

    def _record(self, versions: Sequence[FileVersion], *, is_copy: bool) -> None:
        agreed = [one for one in versions if one.kind is EntryKind.FILE]
        if agreed:
            with (self._setup.scratch / RECORD).open("ab") as record:
                for one in agreed:
                    line = AgreedFile(str(self.path_of(one.name)), one.modified, one.size, is_copy)
                    record.write(encode(line) + b"\n")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mtime_ns, status.st_size, status.st_ino


def stays_here(name: str, path: Path, kind: EntryKind) -> bool:
    """Whether something is never given to other nodes, as caches and credentials are not."""
    if not files.stays_inside(name) or _OURS.match(name) or path.name == _DRAFT:
        return True
    return packing.is_cache(str(path), kind is EntryKind.FOLDER) or is_credential_file(path.name)


def _move(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # in a container, each folder is a mount of its own
            raise
        Path(shutil.move(source, target.with_name(_DRAFT))).replace(target)
