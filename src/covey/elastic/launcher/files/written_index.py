"""The index of a user's own folders. Other programs write there too, and other nodes may have the very same ones."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from covey.core.console.terminal import say
from covey.elastic.launcher.files import kinds
from covey.elastic.launcher.files.index import FileIndex, stays_here
from covey.elastic.launcher.files.journal import WriteJournal
from covey.elastic.messages.files import EntryKind, FileSharingSetup, FileVersion

REPLACED = "replaced"  # in the run's folder
_LOOKED_AT_AGAIN = 256  # of the latest names, since a worker notes a change before it makes it


class WrittenIndex(FileIndex):
    """Has only what the job's workers have made, and never destroys any other file."""

    def __init__(self, setup: FileSharingSetup, id: str) -> None:
        assert setup.journal
        super().__init__(setup, id)
        self.watch.close()
        self._journal, self.staging = WriteJournal(setup.journal), setup.journal.out
        self._ours: dict[str, None] = {}  # names, the latest last

    def refresh(self) -> None:
        """Make a new version of whatever the workers have changed."""
        news: dict[str, bool] = {}
        for entry in self._journal.follow():
            if (entry.is_made or entry.name in self.versions or entry.name in self._ours) and self._enter(entry.name):
                news[entry.name] = entry.is_made or news.get(entry.name, False)
                self._ours.pop(entry.name, None)
                self._ours[entry.name] = None
        again = dict.fromkeys((*self.open, *islice(reversed(self._ours), _LOOKED_AT_AGAIN)), False)
        for name, was_written in sorted((again | news).items()):
            self._entries.setdefault(name.rpartition("/")[0], set())
            self._look_at(name, was_written)

    def has(self, version: FileVersion) -> bool:
        """Whether this version is in place already. It is opened, since NFS may otherwise answer from its cache."""
        path = self.path_of(version.name)
        with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            return (status.st_mtime_ns, status.st_size) == (version.modified, version.size)
        return False

    def _enter(self, name: str) -> bool:
        """Return whether a name may be shared, which depends on the folders above it too."""
        parent = name.rpartition("/")[0]
        if parent in self._setup.folders or parent in self._entries:
            return True
        if not (parent and self._enter(parent)) or stays_here(parent, self.path_of(parent), EntryKind.FOLDER):
            return False
        self._entries[parent] = set()
        return True

    def _look_into(self, folder: str) -> None:
        self._entries.setdefault(folder, set())

    def _described(self, version: FileVersion, status: os.stat_result) -> FileVersion:
        version = super()._described(version, status)
        is_state = version.kind is EntryKind.FILE and kinds.is_state(version.name, self.path_of(version.name))
        return replace(version, is_state=is_state or version.is_torn)

    def _check_way(self, version: FileVersion) -> bool:
        """A link on the way is the user's, and the script would follow it too."""
        return True

    def _put_in_place(self, version: FileVersion, content: Path | None) -> None:
        name, known = version.name, self.versions.get(version.name)
        path, siblings = self.path_of(name), self._entries.setdefault(name.rpartition("/")[0], set())
        is_ours = bool(known and self._is_there(known))
        if version.kind is EntryKind.DELETED:
            siblings.discard(name)
            self._ours.pop(name, None)
            if is_ours:
                super()._put_in_place(version, None)
            return
        siblings.add(name)
        self._ours.pop(name, None)
        if self._is_there(version):
            self._restamp(name)
            return
        is_in_the_way = not is_ours or (path.is_dir() and not path.is_symlink())
        if os.path.lexists(path) and is_in_the_way and (content or version.kind is not EntryKind.FILE):
            aside = self.staging / REPLACED / self._id / f"{name}.{version.order}"
            aside.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, aside)
            say(f"covey: the script has written {path} on another node; what was here is now {aside}")
        path.parent.resolve().mkdir(parents=True, exist_ok=True)
        super()._put_in_place(version, content)

    def _is_there(self, version: FileVersion) -> bool:
        path = self.path_of(version.name)
        if version.kind is EntryKind.LINK:
            return path.is_symlink() and os.path.realpath(path) == os.path.realpath(path.parent / version.link)
        if version.kind is EntryKind.FOLDER:
            return path.is_dir()
        return version.kind is EntryKind.FILE and self.has(version)
