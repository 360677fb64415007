"""Telling a file that the run has written from one that somebody has edited while the run was going.

Python says which files this process writes, but not those that a worker or a compiled library does. The kernel says
which files any process reads. So a file is the run's output if this process has written it, or if nothing has read it.
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_IN_ACCESS, _IN_CLOSE_NOWRITE, _IN_Q_OVERFLOW, _IN_ONESHOT = 0x1, 0x10, 0x4000, 0x80000000
_READ = _IN_ACCESS | _IN_CLOSE_NOWRITE  # a file that is mapped into memory shows only the latter
_EVENT = struct.Struct("iI8x")  # the watch and what has happened. One of a file has no name after it
# Python's audit events that change files, each with the number of its first arguments that name them.
_CHANGING = {"open": 1, "os.rename": 2, "os.remove": 1, "os.truncate": 1, "sqlite3.connect": 1}

_listeners: set["FileUse"] = set()


class FileUse:
    """Watches which of these files are read and written, until it is closed."""

    def __init__(self, paths: Iterable[Path]) -> None:
        libc = ctypes.CDLL(None)
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = ctypes.c_uint32(_READ | _IN_ONESHOT)
        self._watches = {path: libc.inotify_add_watch(self._fd, os.fsencode(path), mask) for path in paths}
        self._unread = set(self._watches.values()) - {-1}  # a file that cannot be watched counts as read
        self._names = {path.name for path in self._watches}
        self._written: set[str] = set()
        _listen()
        _listeners.add(self)

    def outputs(self, changed: Collection[Path]) -> set[Path]:
        """Return those of the changed files that the run itself has written."""
        self._take_events()
        written = {os.path.realpath(name) for name in (*self._written, *_open_for_writing())}
        unread = {path for path in changed if self._watches.get(path) in self._unread}
        return unread | {path for path in changed if os.path.realpath(path) in written}

    def see_write(self, name: str) -> None:
        """Note that this process is about to change the named file."""
        if os.path.basename(name) in self._names:  # noqa: PTH119
            with suppress(OSError):  # the working folder is gone, which is for the call itself to say
                self._written.add(os.path.abspath(name))  # noqa: PTH100

    def close(self) -> None:
        """Stop following the files."""
        _listeners.discard(self)
        if self._fd >= 0:
            os.close(self._fd)

    def _take_events(self) -> None:
        with suppress(BlockingIOError):
            while self._unread:
                for watch, happened in _EVENT.iter_unpack(os.read(self._fd, 4096 * _EVENT.size)):
                    if happened & _IN_Q_OVERFLOW:
                        self._unread.clear()
                    elif happened & _READ:
                        self._unread.discard(watch)


@cache
def _listen() -> None:
    """Only once, since an audit hook cannot be removed."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGING and _listeners and (event != "open" or arguments[2] & os.O_ACCMODE):
        for name in arguments[: _CHANGING[event]]:
            if isinstance(name, str | bytes | os.PathLike):
                for listener in list(_listeners):
                    listener.see_write(os.fsdecode(name))


def _open_for_writing() -> list[str]:
    """Such as a log that was opened when the app was imported."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR:
                found.append(str(link))
    return found
