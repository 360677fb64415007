"""Buffers for arrays, in this process alone."""

import sys

import numpy as np

ALIGNMENT = 64  # a cache line, which vector instructions like and malloc does not promise


def private_memory(size: int) -> memoryview:
    """An aligned buffer that nothing else uses."""
    return ReusedMemory().take(size)


class ReusedMemory:
    """A buffer that serves again unless something still points into it. Fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._unshared = sys.getrefcount(self._buffer)

    def take(self, size: int) -> memoryview:
        """An aligned buffer of this size, with any content."""
        if size + ALIGNMENT > len(self._buffer) or sys.getrefcount(self._buffer) > self._unshared:
            self._buffer = np.empty(size + ALIGNMENT, np.uint8)
        return self._buffer[-self._buffer.ctypes.data % ALIGNMENT :][:size].data
