"""Learning from the kernel which files have changed, so that a folder in which none has costs nothing to check."""

import os
import struct
from contextlib import suppress

from covey.core import linux

_MODIFIED, _CLOSED, _MOVED, _CREATED, _DELETED, _OVERFLOWED = 0x2, 0x8, 0xC0, 0x100, 0x200, 0x4000
_EVENT = struct.Struct("iIII")


class FolderWatch:
    """Watches folders with inotify. `is_complete` turns false if the kernel will not watch them all."""

    def __init__(self) -> None:
        self._fd = linux.new_inotify()
        self._folders: dict[int, str] = {}
        self.is_complete = self._fd >= 0

    def add(self, path: str, name: str) -> None:
        """Watch the entries of the folder at `path`, and report them as under `name`."""
        if self.is_complete:
            try:
                number = linux.watch_folder(self._fd, path, _MODIFIED | _CLOSED | _MOVED | _CREATED | _DELETED)
                self._folders[number] = name
            except (FileNotFoundError, PermissionError):
                pass
            except OSError:
                self.close()

    def close(self) -> None:
        """Stop watching, which gives the user's watches back."""
        if self.is_complete:
            self.is_complete = False
            os.close(self._fd)

    def changes(self) -> dict[str, bool] | None:
        """Return the names that have changed, each with whether it was written to, or None if any may have."""
        if not self.is_complete:
            return None
        changes: dict[str, bool] = {}
        has_overflowed = False
        with suppress(BlockingIOError):
            while data := os.read(self._fd, 1 << 16):
                at = 0
                while at < len(data):
                    number, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    has_overflowed |= bool(mask & _OVERFLOWED)
                    if length and number in self._folders:
                        leaf = os.fsdecode(data[at - length : at].rstrip(b"\0"))
                        name = f"{self._folders[number]}/{leaf}"
                        changes[name] = changes.get(name, False) or bool(mask & _MODIFIED)
        return None if has_overflowed else changes
