"""The hash index from a row's key to its slot."""

from typing import Protocol

import numpy as np

from covey.elastic.embedding.columns import GrowingColumn
from covey.elastic.embedding.keys import Array, RowKeys

ABSENT, _REMOVED = -1, -2
_BUCKETS_FOR_A_ROW = 2


class IndexedKeys(Protocol):
    """What holds the keys. The index itself has only slots."""

    def keys_at(self, slots: Array) -> RowKeys:
        """The keys in these slots."""

    def differs(self, slots: Array, keys: RowKeys, places: Array | slice) -> Array:
        """Whether each slot holds another key than the one at its place among `keys`."""


class RowIndex:
    """Chains of slots, in buckets that are split a few at a time: linear hashing (Litwin, 1980).

    So its load is the same at any size, no step rebuilds it, and a row that is removed leaves no trace.
    """

    ROW_BYTES = 4 + 4 * _BUCKETS_FOR_A_ROW

    def __init__(self, most: int) -> None:
        self.columns = GrowingColumn(most * _BUCKETS_FOR_A_ROW, np.int32), GrowingColumn(most, np.int32)
        self._heads, self._next = (column.array for column in self.columns)
        self.clear()

    def clear(self) -> None:
        """Take out all keys."""
        self._heads[0], self._buckets = ABSENT, 1

    def find(self, held: IndexedKeys, keys: RowKeys) -> Array:
        """The slot of each key, or `ABSENT`."""
        slots = self._heads.take(self._bucket_of(keys.hashes)).astype(np.int64)
        searching = np.flatnonzero(held.differs(slots, keys, slice(None)) & (slots != ABSENT))
        while len(searching):
            following = self._next.take(slots[searching])
            slots[searching] = following
            searching = searching[held.differs(following, keys, searching) & (following != ABSENT)]
        return slots

    def make_room(self, held: IndexedKeys, rows: int) -> None:
        """Split buckets until there are enough for so many rows."""
        while self._buckets < rows * _BUCKETS_FOR_A_ROW:
            half = 1 << (self._buckets.bit_length() - 1)
            end = min(rows * _BUCKETS_FOR_A_ROW, 2 * half)
            moved = self._emptied(np.arange(self._buckets - half, end - half))
            self._heads[self._buckets : end] = ABSENT
            self._buckets = end
            self.add(held.keys_at(moved), moved)

    def add(self, keys: RowKeys, slots: Array) -> None:
        """Enter keys that are not there yet."""
        buckets = self._bucket_of(keys.hashes)
        while len(slots):  # of those that want the same bucket, one gets it in each pass
            self._next[slots] = self._heads[buckets]
            self._heads[buckets] = slots
            lost = np.flatnonzero(self._heads[buckets] != slots)
            slots, buckets = slots[lost], buckets[lost]

    def remove(self, held: IndexedKeys, slots: Array) -> None:
        """Take out the keys in these slots."""
        buckets = np.sort(self._bucket_of(held.keys_at(slots).hashes))
        neighbours = self._emptied(buckets[np.diff(buckets, prepend=ABSENT) != 0])
        self._next[slots] = _REMOVED
        kept = neighbours[self._next.take(neighbours) != _REMOVED]
        self.add(held.keys_at(kept), kept)

    def _emptied(self, buckets: Array) -> Array:
        """Empty these buckets, and return the slots that they had."""
        found = [self._heads[buckets]]
        self._heads[buckets] = ABSENT
        while True:
            found[-1] = found[-1][found[-1] != ABSENT]
            if not len(found[-1]):
                return np.concatenate(found)
            found.append(self._next.take(found[-1]))

    def _bucket_of(self, hashes: Array) -> Array:
        half = 1 << (self._buckets.bit_length() - 1)
        buckets: Array = hashes.view(np.int64) & (2 * half - 1)
        buckets -= (buckets >= self._buckets) * half  # those that have not been split yet
        return buckets
