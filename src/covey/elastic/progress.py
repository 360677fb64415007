"""The counters in shared memory with which a worker shows its progress to its launcher."""

from enum import IntEnum

from covey.core.process.shared_memory import SharedMemory


class ProgressField(IntEnum):
    """The index of each progress counter. All count from the worker's own start, except STEP."""

    WATCHED = 0  # 1 while the worker is in a loop, where it owes progress
    COMPLETED = 1  # steps or shards
    STEP = 2  # of the whole job
    SAMPLES = 3
    WORKED = 4  # seconds
    WAITED = 5  # of those, for other ranks


class ProgressCounters:
    """Numbers that a worker writes and its launcher reads, with no system call. Index `values` by `ProgressField`."""

    def __init__(self, fd: int | None = None) -> None:
        self.memory = SharedMemory(fd)
        self.values = self.memory.view(0, 8 * len(ProgressField)).cast("d")
