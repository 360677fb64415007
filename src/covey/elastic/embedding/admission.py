"""Counting the sightings of ids that have no row yet, in bounded memory."""

import numpy as np

from covey.elastic.embedding.columns import TableBudget
from covey.elastic.embedding.index import ABSENT
from covey.elastic.embedding.keys import SHARD_BITS, Array, RowKeys, mixed, unmixed
from covey.elastic.embedding.store import RowStore
from covey.elastic.training.sharding.rows import IDS, RowColumn, RowSchema

_WAYS = 8
_COUNT_BITS = 20
_COUNT = (1 << _COUNT_BITS) - 1
_SHARD = np.uint64((1 << SHARD_BITS) - 1 << 64 - SHARD_BITS)
_ENTRIES = "entries"


class SightingCounter:
    """A set-associative cache of counts. Each bucket keeps the eight ids that it has seen last, and forgets older ones.

    So it never fills up, as a count-min sketch does, which then admits every id. An entry is 44 bits of an id's hash,
    and a count. A bucket lies within one virtual shard, and is a row of its own: it is saved and moved as other rows
    are, and sees the same ids in the same order at any world size.
    """

    def __init__(self, admit_after: int, candidates: int, budget: TableBudget) -> None:
        self._admit_after = admit_after
        self._bucket_bits = (candidates // _WAYS - 1).bit_length()
        columns = {IDS: RowColumn("int64"), _ENTRIES: RowColumn("int64", (_WAYS,))}
        self.rows = RowStore(RowSchema(columns, None, {"candidates": _WAYS << self._bucket_bits}), budget)

    def admitted(self, keys: RowKeys, counts: Array) -> Array:
        """Count one step's sightings of distinct keys, in the order of hashes. Return which have had enough."""
        numbers = keys.hashes >> np.uint64(64 - self._bucket_bits)
        _, firsts, sizes = np.unique(numbers, return_index=True, return_counts=True)
        slots = self._buckets((keys.hashes[firsts] & _SHARD) | (mixed(numbers[firsts]) & ~_SHARD))
        entries, tags = self.rows.columns[_ENTRIES].take(slots), keys.hashes.view(np.int64) << _COUNT_BITS
        is_admitted, buckets = np.zeros(len(keys), bool), np.arange(len(slots))
        for turn in range(sizes.max(initial=0)):  # each bucket takes one key at a time
            buckets = buckets[sizes[buckets] > turn]
            places = firsts[buckets] + turn
            entries[buckets], is_admitted[places] = self._counted(entries[buckets], tags[places], counts[places])
        self.rows.columns[_ENTRIES].put(slots, entries)
        self.rows.mark(slots)
        return is_admitted

    def _buckets(self, hashes: Array) -> Array:
        """The slots of the buckets with these hashes, which are made at first use."""
        keys = RowKeys(unmixed(hashes).view(np.int64), None, hashes)
        slots = self.rows.find(keys)
        absent = np.flatnonzero(slots == ABSENT)
        if len(absent):
            slots[absent] = self.rows.insert(keys[absent], {})
        return slots

    def _counted(self, entries: Array, tags: Array, counts: Array) -> tuple[Array, Array]:
        """Move a key to the front of each bucket, or take it out if it is admitted."""
        matches = (entries & ~_COUNT) == tags[:, None]
        totals = counts + (entries * matches & _COUNT).sum(axis=1)
        following = np.zeros_like(entries)
        following[:, :-1] = entries[:, 1:]
        others = np.where(np.logical_or.accumulate(matches, axis=1), following, entries)
        is_admitted = totals >= self._admit_after
        return np.where(is_admitted[:, None], others, np.column_stack([tags | totals, others[:, :-1]])), is_admitted
