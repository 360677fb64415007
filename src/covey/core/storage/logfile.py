"""Appending to a log on a disk that may be full. That costs lines and never the work, and the log says so."""

import atexit
import io
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from covey.core.errors import counted
from covey.core.storage.files import has_no_room

_RETRY_SECONDS = 0.25
_UNMARKED = 0  # the time of a log whose last write has failed. Setting it takes no room, and the next write resets it


def gap_mark(lines: int | None) -> bytes:
    """The line that stands in a log for those that were lost. None if it is not known how many those are."""
    what = "lines may have been" if lines is None else f"{counted(lines, 'line')} {'was' if lines == 1 else 'were'}"
    return f"[covey: {what} lost here, since the disk was full]\n".encode()


class LogFile:
    """A log on a disk that may be full. It counts the lines that are lost, and marks the gap once there is room."""

    def __init__(self, write: Callable[[bytes], int]) -> None:
        self._write = write
        self._lock = threading.RLock()  # a signal handler may print too
        self._has_gap = False
        self._lost = 0
        self._retrying: threading.Thread | None = None

    def append(self, data: bytes) -> None:
        """Append to the log, or count the lines as lost. It never fails."""
        can_write = not self._has_gap or self.mark_gap()  # as a rule without the lock, which a fork could inherit
        lost = self._write_all(data) if can_write else data
        if lost:
            with self._lock:
                self._lost += lost.count(b"\n")
                self.note_gap()

    def note_gap(self) -> None:
        """Lines have been lost, perhaps by another process."""
        with self._lock:
            self._has_gap = True
            if not (self._retrying and self._retrying.is_alive()):
                self._retrying = threading.Thread(target=self._retry, daemon=True)
                self._retrying.start()

    def mark_gap(self) -> bool:
        """Write the mark if one is due. Returns whether none is due any more."""
        with self._lock:
            # The last line before the gap is usually cut short.
            if self._has_gap and not self._write_all(b"\n" + gap_mark(self._lost or None)):
                self._has_gap, self._lost = False, 0
            return not self._has_gap

    def _retry(self) -> None:
        while True:
            time.sleep(_RETRY_SECONDS)
            with self._lock:
                if self.mark_gap():
                    self._retrying = None
                    return

    def _write_all(self, data: bytes) -> bytes:
        """Returns what is left unwritten."""
        with suppress(OSError):
            while data:
                data = data[self._write(data) :]
        return data


_by_path: WeakValueDictionary[Path, LogFile] = WeakValueDictionary()  # one with a gap is kept alive by its thread


def at(path: Path) -> LogFile:
    """The one writer that this process has for a log. It keeps no file open."""
    return _by_path.setdefault(path, LogFile(partial(_append_to, path)))


def append_whole(additions: Mapping[Path, bytes]) -> None:
    """Append to each of these logs, or to none and raise: for a sender that will try again."""
    with ExitStack() as undo:
        for path, data in additions.items():
            with path.open("ab") as file:
                undo.callback(os.truncate, path, file.tell())
                file.write(data)
        undo.pop_all()


def mark_last_gap(path: Path) -> None:
    """Call it when a process that wrote to this log has ended, since that may have had no room for its mark."""
    with suppress(OSError):
        if has_no_room(path) or path.stat().st_mtime == _UNMARKED:
            log = at(path)
            log.note_gap()
            log.mark_gap()


def guard_output() -> None:
    """Where this process's output goes to a file, have `print` mark lost lines and not raise."""
    logs: dict[tuple[int, int], LogFile] = {}
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        fd = stream.fileno()
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            stream.flush()
            log = logs.setdefault((status.st_dev, status.st_ino), LogFile(partial(_write_or_flag, fd)))
            atexit.register(log.mark_gap)
            setattr(sys, name, io.TextIOWrapper(_Output(fd, log), stream.encoding, stream.errors, write_through=True))


class _Output(io.FileIO):
    def __init__(self, fd: int, log: LogFile) -> None:
        super().__init__(fd, "w", closefd=False)
        self._log = log

    def write(self, data: Any) -> int:
        data = bytes(data)
        self._log.append(data)
        return len(data)


def _write_or_flag(fd: int, data: bytes) -> int:
    try:
        return os.write(fd, data)
    except OSError:
        os.utime(fd, (_UNMARKED, _UNMARKED))
        raise


def _append_to(path: Path, data: bytes) -> int:
    try:
        with path.open("ab", buffering=0) as file:
            return file.write(data)
    except FileNotFoundError:  # the job's folder has been deleted, and its log with it
        return len(data)
