"""Watching the memory of a process tree."""

import os
import re
import time
from contextlib import suppress

import psutil

from covey.core import linux

NO_MEMORY = re.compile(
    r"^(\[rank\d+\]: )?([\w.]*(MemoryError|ResourceExhaustedError)\b|[\w.]*Error: .*(can't allocate|out of) memory)",
    re.MULTILINE,
)
LIMIT_VARIABLE = "COVEY_MEMORY_LIMIT"  # tells a replica how many bytes it may use
_RECENT_SECONDS = 5.0


def own_limit() -> int | None:
    """The bytes past which this process's replica is killed, if its job has asked for memory."""
    limit = os.environ.get(LIMIT_VARIABLE, "")
    return int(limit) if limit.isdecimal() else None


def replica_exceeds(size: int) -> bool:
    """Whether this process's replica uses more than so many bytes. It is the tree that has inherited the limit."""
    root = psutil.Process()
    with suppress(psutil.Error):
        for parent in root.parents():
            if LIMIT_VARIABLE not in parent.environ():
                break
            root = parent
    pids = [process.pid for process in (root, *root.children(recursive=True))]
    return all(sum(linux.unreclaimable_memory(pid, exact=exact) for pid in pids) > size for exact in (False, True))


class MemoryLimit:
    """Kills a tree that uses more than its limit. Few nodes have a memory cgroup of their own to do that with."""

    def __init__(self, limit: int | None, rest_factor: float = 30) -> None:
        """After each look it rests `rest_factor` times as long, so by default it takes 3% of a core at most."""
        self.peak, self.has_killed, self._limit = 0, False, limit
        self._next_look, self._rest_factor = 0.0, rest_factor
        self._kills = [(time.monotonic(), linux.oom_kills())]

    def look(self, root: int) -> None:
        """Measure the tree below the process `root` if that is due, and kill it if it is over the limit."""
        began = time.monotonic()
        if began < self._next_look:
            return
        if began - self._kills[-1][0] > _RECENT_SECONDS:
            self._kills = [self._kills[-1], (began, linux.oom_kills())]
        with suppress(psutil.Error):
            processes = psutil.Process(root).children(recursive=True)[1:]  # the first is the keeper
            used = sum(linux.unreclaimable_memory(process.pid, exact=False) for process in processes)
            if used > self.peak and len(processes) > 1:
                used = sum(linux.unreclaimable_memory(process.pid, exact=True) for process in processes)
            self.peak = max(self.peak, used)
            if self._limit and used > self._limit:
                self.has_killed = True
                for process in processes:
                    with suppress(psutil.Error):
                        process.kill()
        self._next_look = began + (time.monotonic() - began) * self._rest_factor

    def kernel_has_killed(self) -> bool:
        """Whether the kernel has lately killed a process for memory, anywhere on this machine."""
        return linux.oom_kills() > self._kills[0][1]
