"""Restoring keyed rows at any world size. One rank reads each part, and deals its rows out to their owners."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from covey.core.errors import CoveyError, UsageError
from covey.elastic.training.resharding.reader import ShardReader
from covey.elastic.training.resharding.row_area import chosen, read_records
from covey.elastic.training.sharding.row_copies import DeferredRows
from covey.elastic.training.sharding.rows import KeyedRows
from covey.elastic.training.world import Collectives


class RowReader:
    """Fills tables from the parts that a `ShardReader` has found. `tables` has the rows of the State's."""

    def __init__(self, shards: ShardReader, world: Collectives, tables: Sequence[KeyedRows]) -> None:
        self._shards, self._world, self._tables = shards, world, tables
        self._filled: dict[KeyedRows, int] = {}  # with their versions then
        self._sources: dict[KeyedRows, str] = {}  # the names of what they were filled from
        self._copies: dict[str, KeyedRows] = {}

    def room_for_copy(self, saved: DeferredRows, *, is_possible: bool) -> KeyedRows:
        """Return rows to `fill` with a copy that the script had kept, as of its best model. They are like a table's."""
        alike = [rows for rows in self._tables if rows.schema == saved.schema]
        if not (alike and is_possible):
            raise UsageError(
                f"the checkpoint has the rows of a table as {saved.name}, and the script has no such table there; "
                "put that back, or start afresh with another --out"
            )
        if saved.name not in self._copies:  # a whole copy can be loaded into a table of either kind
            self._copies[saved.name] = copy.deepcopy(max(alike, key=lambda rows: rows.is_whole))
        return self._copies[saved.name]

    def fill(self, saved: DeferredRows, rows: KeyedRows) -> None:
        """Replace this rank's rows with the saved ones that it owns now. Every rank has to call this."""
        rows.schema.check_same(saved.schema, saved.name)
        if self._sources.setdefault(rows, saved.name) != saved.name:
            raise UsageError(
                f"{self._sources[rows]} and {saved.name} have rows of their own in the checkpoint, and are one table "
                "in the script; make two tables, or take copy.deepcopy of the state dict"
            )
        has_changed = self._filled.get(rows) != rows.version or rows.pending is not None
        if not self._world.greatest([has_changed])[0]:
            return
        rows.clear()
        rows.note_zero_grad()
        readers = readers_of(self._shards.holders())
        ours = [self._shards.held[part] for part, rank in readers.items() if rank == self._world.rank]
        pieces = itertools.chain.from_iterable(read_records(fd, start, saved) for fd, start in ours)
        for records in self._dealt(pieces, rows, saved.schema.record()):
            if len(records):
                rows.add({name: records[name] for name in rows.schema.columns})
        rows.mark(slice(0, rows.length))
        self._filled[rows] = rows.version

    def _dealt(self, pieces: Iterator[NDArray[Any]], rows: KeyedRows, record: np.dtype[Any]) -> Iterator[NDArray[Any]]:
        """In each round every rank deals out one piece, until none has any left. Yield what this rank gets."""
        world = self._world
        if world.size == 1:
            yield from pieces
            return
        while True:
            piece = next(pieces, None)
            if not world.greatest([piece is not None])[0]:
                return
            records = np.empty(0, record) if piece is None else piece
            if rows.is_whole:
                yield from (np.frombuffer(data, record) for data in world.gathered_once(records.tobytes()))
                continue
            owners = rows.owners_of({name: records[name] for name in rows.schema.columns}, world.size)
            sizes = np.bincount(owners, minlength=world.size) * record.itemsize
            in_order = chosen(records, np.argsort(owners, kind="stable"))
            yield world.exchanged(torch.from_numpy(in_order.view(np.uint8)), sizes.tolist()).numpy().view(record)


def readers_of(holders: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Choose a rank to read each part, among those that hold it: the one of the same number, or the least busy."""
    readers = {part: part for part, ranks in holders.items() if part in ranks}
    loads = dict.fromkeys(readers, 1)
    for part in sorted(holders.keys() - readers.keys()):
        rank = readers[part] = min(holders[part], key=lambda rank: loads.get(rank, 0))
        loads[rank] = loads.get(rank, 0) + 1
    return readers


def whole_columns(saved: DeferredRows, fd: int, starts: Sequence[int]) -> dict[str, Any]:
    """Return the rows of a checkpoint whose parts have these starts: a tensor for each column, by rising key."""

    def pieces() -> Iterator[NDArray[Any]]:
        return itertools.chain.from_iterable(read_records(fd, start, saved) for start in starts)

    key = saved.schema.key
    keys = [[records[name].copy() for name in reversed(key)] for records in pieces()]
    order = np.lexsort([np.concatenate(column) for column in zip(*keys, strict=True)]) if keys else np.empty(0, np.intp)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    columns = {name: np.empty((len(order), *one.shape), one.dtype) for name, one in saved.schema.columns.items()}
    done = 0
    for records in pieces():
        for name, column in columns.items():
            column[places[done : done + len(records)]] = records[name]
        done += len(records)
    if np.all([columns[name][1:] == columns[name][:-1] for name in key], axis=0).any():
        raise CoveyError(f"the checkpoint is damaged: {saved.name} has two rows with one key")
    return {name: torch.from_numpy(column) for name, column in columns.items()}
