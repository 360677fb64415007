"""Telling whether the processes of a tree are at work, or only wait."""

from contextlib import suppress

import psutil

from covey.core import linux

_BUSY_SHARE = 0.1  # of a core
_BUSY_BYTES = 4096  # read or written in a second, which a download reaches and a line in a log does not


class ActivityMonitor:
    """Compares what each process has computed, read and written with what it had at the last look."""

    def __init__(self) -> None:
        self._work: dict[int, float] = {}  # by process, in seconds of being just busy enough

    def is_busy(self, root: int | None, seconds: float) -> bool:
        """Whether any descendant of `root` has been, in the `seconds` since the last look."""
        before, self._work = self._work, {}
        with suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True) if root else ():
                with suppress(psutil.Error):
                    self._work[process.pid] = sum(process.cpu_times()[:2]) / _BUSY_SHARE
                    self._work[process.pid] += linux.bytes_moved(process.pid) / _BUSY_BYTES
        return any(now - before.get(pid, 0) > seconds for pid, now in self._work.items())
