"""One rank's rows, found by their keys."""

import resource
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch

from covey.core.errors import UsageError
from covey.elastic.embedding.columns import GrowingColumn, TableBudget
from covey.elastic.embedding.exchange import world_size
from covey.elastic.embedding.index import RowIndex
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.training.sharding.rows import IDS, Block, KeyedRows, RowSchema

FEATURES = "features"
_MOST_ROWS = 2**30  # slots are int32
_LEAST_ROWS = 1 << 12


class RowStore(KeyedRows):
    """Rows in columns that grow in place, with an index. The slots of rows that are removed are used again."""

    def __init__(self, schema: RowSchema, budget: TableBudget) -> None:
        self._budget = budget
        freed_bytes = 8 if schema.freed else 0  # its place among the free slots, and in the queue for eviction
        self._row_bytes = schema.record().itemsize + RowIndex.ROW_BYTES + freed_bytes + 1
        super().__init__(schema, self._reserve(schema))
        self.blocks = [{name: column.array for name, column in self.columns.items()}]
        self._ids, self._features = self.blocks[0][IDS], self.blocks[0].get(FEATURES)
        self._free_count = self._paid_rows = 0
        self.layout = 0  # grows whenever a key gets or loses a slot
        self.is_shared = False  # other ranks have had the rest of the rows

    def _reserve(self, schema: RowSchema) -> int:
        """Take addresses for as many rows as could ever fit, or for fewer where addresses are limited."""
        memory = min(psutil.virtual_memory().total, self._budget.limit or _spare_addresses() // 2)
        most = min(memory // self._row_bytes + _LEAST_ROWS, _MOST_ROWS)
        while True:
            with suppress(OSError):
                self.columns = {
                    name: GrowingColumn(most, column.dtype, *column.shape) for name, column in schema.columns.items()
                }
                self._index, self._free = RowIndex(most), GrowingColumn(most, np.int32)
                return most
            if most < _LEAST_ROWS:
                raise self._budget.full("at all, for lack of address space", "raise `ulimit -v`")
            self.columns, most = {}, most // 4

    def count(self) -> int:
        """How many rows there are."""
        return self.length - self._free_count

    def slots(self) -> Array:
        """The slots that have rows."""
        if not self.schema.freed:
            return np.arange(self.length)
        name, freed = self.schema.freed
        return np.flatnonzero(self.columns[name].array[: self.length] != freed)

    def find(self, keys: RowKeys) -> Array:
        """The slot of each key, or `ABSENT`."""
        return self._index.find(self, keys)

    def keys_at(self, slots: Array) -> RowKeys:
        """The keys of these rows."""
        return RowKeys.of(self._ids.take(slots), None if self._features is None else self._features.take(slots))

    def differs(self, slots: Array, keys: RowKeys, places: Array | slice) -> Array:
        """Whether each slot holds another key than the one at its place among `keys`."""
        differs: Array = self._ids.take(slots) != keys.ids[places]
        if self._features is not None and keys.features is not None:
            differs |= self._features.take(slots) != keys.features[places]
        return differs

    def insert(self, keys: RowKeys, values: Mapping[str, Array]) -> Array:
        """Make rows for distinct keys that have none, and return their slots. Columns that `values` lacks get zeros."""
        reused = min(len(keys), self._free_count)
        length = self.length + len(keys) - reused
        if length > self._paid_rows:
            if length > self.block_rows and not self._budget.would_exceed((length - self._paid_rows) * self._row_bytes):
                raise self._budget.full(
                    f"past {self.block_rows:,} rows", "use more ranks, or raise any `ulimit` on memory"
                )
            self._budget.take((length - self._paid_rows) * self._row_bytes)
            self._paid_rows = length
        self._index.make_room(self, length)
        self._free_count -= reused
        slots = np.concatenate([self._free.array[self._free_count :][:reused], np.arange(self.length, length)])
        self.length = length
        given = {**values, IDS: keys.ids, FEATURES: keys.features}
        for name, column in self.columns.items():
            rows = given.get(name)
            column.put(slots, np.zeros(column.array.shape[1:]) if rows is None else rows)
        self._index.add(keys, slots)
        self.mark(slots)
        self.layout += 1
        return slots

    def remove(self, slots: Array) -> None:
        """Free these rows."""
        assert self.schema.freed
        name, freed = self.schema.freed
        self._index.remove(self, slots)
        self.columns[name].array[slots] = freed
        self._free.array[self._free_count :][: len(slots)] = slots
        self._free_count += len(slots)
        self.mark(slots)
        self.layout += 1

    def clear(self) -> None:
        """Drop all rows. Their memory is kept for those to come."""
        self._index.clear()
        self.length = self._free_count = 0
        self.pending = None
        self.layout += 1

    def add(self, piece: Block) -> None:
        """Copy in some whole rows."""
        features = None if self._features is None else np.array(piece[FEATURES])
        self.insert(RowKeys.of(np.array(piece[IDS]), features), piece)

    def owners(self, ids: Array, world: int) -> Array:
        """The rank that has each id's rows."""
        return RowKeys.of(ids).owners(world)

    def keep_from_forks(self) -> None:
        """Leave the rows out of this process's forks."""
        for column in (*self.columns.values(), *self._index.columns, self._free):
            column.keep_from_forks()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowStore":
        copy = RowStore(self.schema, TableBudget(self._budget.limit))
        copy.load(self, "the copy")
        copy.is_shared, copy.is_whole = self.is_shared, self.is_whole
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        """In `torch.save`, the rows become a dict of tensors, which `torch.load` reads without Covey."""
        if not self.is_whole and (self.is_shared or world_size() > 1):
            raise UsageError(
                "each rank has only some rows of a GrowingEmbedding, so torch.save would lose the others; call "
                "table.export(path) on every rank, and save the rest of the model as "
                "{name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}"
            )
        slots = self.slots()
        whole = ((name, torch.from_numpy(column.take(slots))) for name, column in self.columns.items())
        return OrderedDict, (), None, None, whole


def _spare_addresses() -> int:
    """The bytes that this process's own limits let it map."""
    used = psutil.Process().memory_info()
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], used.vms),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], used.data),
    )
    return min((max(most - taken, 0) for most, taken in limits if most != resource.RLIM_INFINITY), default=2**62)
