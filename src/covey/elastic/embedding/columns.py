"""Arrays that grow in place, and the check that keeps them from running the machine out of memory."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.process import memory_limit
from covey.core.text.units import show_size
from covey.elastic.embedding.keys import Array

_MAP_NORESERVE, _MADV_WIPEONFORK = 0x4000, 18
_LOOK_BYTES = 16 << 20  # of growth between looks at the machine's memory
_RESERVE_BYTES = 256 << 20  # left for the script, and for other ranks that grow at the same moment


class TableFull(CoveyError, MemoryError):
    """A table has no room for more rows."""


class GrowingColumn:
    """An array with room for the most rows that it may ever have, of which only those in use take memory.

    It is one range of addresses, so growing copies nothing, and gathering rows is a single `take`.
    """

    def __init__(self, most: int, dtype: Any, width: int | None = None) -> None:
        row_bytes = np.dtype(dtype).itemsize * (width or 1)
        self._memory = mmap.mmap(-1, most * row_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        # Without huge pages a step gets slower as the table grows. A small column does without, and stays small.
        with suppress(OSError, ValueError):
            self._memory.madvise(mmap.MADV_HUGEPAGE, 2 << 20)
        self.array: Array = np.frombuffer(self._memory, dtype).reshape((most, width) if width else most)
        self._rows = np.frombuffer(self._memory, f"V{row_bytes}")

    def take(self, slots: Array) -> Array:
        """A copy of these rows."""
        return self.array.take(slots, axis=0)

    def put(self, slots: Array, rows: Array) -> None:
        """Set these rows, or all to one. As opaque items they are copied far quicker than number by number."""
        self._rows[slots] = np.ascontiguousarray(rows, self.array.dtype).reshape(-1).view(self._rows.dtype)

    def keep_from_forks(self) -> None:
        """Give forks zeros. A DataLoader's processes would otherwise keep the old copy of each page that changes."""
        with suppress(OSError):
            self._memory.madvise(_MADV_WIPEONFORK)


class TableBudget:
    """Counts the bytes that one rank's part of a table takes, and refuses those that it may not have."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self.used, self._cleared = limit, 0, 0

    def would_exceed(self, size: int) -> bool:
        """Whether so many more bytes are past the limit that the script has set."""
        return self.limit is not None and self.used + size > self.limit

    def take(self, size: int) -> None:
        """Count so many more bytes, or raise `TableFull`."""
        wanted = self.used + size
        if self.would_exceed(size):
            raise self.full(f"past its limit of {show_size(self.limit or 0)}", "raise `memory`")
        if wanted > self._cleared:
            self._check_room(size + _LOOK_BYTES)
            self._cleared = wanted + _LOOK_BYTES
        self.used = wanted

    def _check_room(self, size: int) -> None:
        spare = linux.spare_memory()
        if size + _RESERVE_BYTES > spare:
            raise self.full(f"further, with {show_size(max(spare, 0))} of memory left", "give the job more memory")
        limit = memory_limit.own_limit()
        if limit and memory_limit.replica_exceeds(limit - size - min(_RESERVE_BYTES, limit // 16)):
            raise self.full(f"further within the job's {show_size(limit)} of memory", "raise --memory")

    def full(self, how: str, advice: str) -> TableFull:
        """The error for a table that cannot grow."""
        return TableFull(
            f"a GrowingEmbedding takes {show_size(self.used)} on this rank, and cannot grow {how}; {advice}, "
            "use more nodes, or keep fewer rows with admit_after or evict_after"
        )
