"""The area at the end of a rank's part that has its keyed rows.

Each row is one record, with its columns one after another and no padding. A set of rows lies in some **runs** of
records, in the order of its slots, and freed rows are among them. As a set grows it gets another run at the area's end,
so a row keeps its place from one save to the next.

The part's value `rows` is JSON that has, for the name of each set, [how many slots it has, [[OFFSET, RECORDS], ...]].
The part's header places the area as a snapshot's header does a part.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.core.errors import CoveyError
from covey.elastic.header import reading
from covey.elastic.training.sharding.row_copies import DeferredRows, PlainRows
from covey.elastic.training.sharding.rows import PIECE_BYTES, KeyedRows
from covey.elastic.training.snapshot import Snapshot, read_bytes_into

GROWTH = 16  # a set of rows is given room for one part in so many more
_LEAST_RECORDS = 16


class RecordRun(NamedTuple):
    """Some records that lie together, from an offset in the area."""

    offset: int
    records: int


class RowArea(NamedTuple):
    """The layout of an area that is yet to be written. It points at the live rows."""

    rows: Mapping[str, KeyedRows]
    runs: Mapping[str, list[RecordRun]]
    size: int

    def described(self) -> str:
        """Return the part's value `rows`."""
        return json.dumps({name: [rows.length, self.runs[name]] for name, rows in self.rows.items()})


class RowLayout:
    """Gives each of a rank's rows a place in the area, which it then has in every save. Rank 0 saves whole tables."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._runs: dict[tuple[str, int], list[RecordRun]] = {}  # by the name of a set, and the size of its records
        self._size = 0

    def area_for(self, sets: Mapping[str, KeyedRows]) -> RowArea:
        """Make room for these rows as they are now."""
        if self._rank:
            sets = {name: PlainRows(rows.schema, 1) if rows.is_whole else rows for name, rows in sets.items()}
        return RowArea(sets, {name: list(self._fitted(name, rows)) for name, rows in sets.items()}, self._size)

    def _fitted(self, name: str, rows: KeyedRows) -> list[RecordRun]:
        width = rows.schema.record().itemsize
        runs = self._runs.setdefault((name, width), [])
        room = sum(run.records for run in runs)
        if room < rows.length or not runs:
            added = rows.length - room + max(rows.length // GROWTH, _LEAST_RECORDS)
            if runs and runs[-1].offset + runs[-1].records * width == self._size:
                runs[-1] = RecordRun(runs[-1].offset, runs[-1].records + added)
            else:
                runs.append(RecordRun(self._size, added))
            self._size += added * width
        return runs


def used_runs(runs: list[RecordRun], length: int) -> Iterator[tuple[int, RecordRun]]:
    """Yield the first slot of each run, and as much of the run as has slots below `length`."""
    first = 0
    for run in runs:
        if first < length:
            yield first, RecordRun(run.offset, min(run.records, length - first))
        first += run.records


def read_records(fd: int, start: int, saved: DeferredRows) -> Iterator[NDArray[Any]]:
    """Yield the rows that a part has of a set, but for the freed, a few megabytes at a time."""
    part = Snapshot(fd, start)
    with reading():
        record = saved.schema.record()
        ((area, size),) = part.parts
        length, listed = json.loads(part.read("rows"))[saved.name]
        runs = [RecordRun(*run) for run in listed]
        are_counts = all(type(number) is int and number >= 0 for run in [[length], *runs] for number in run)
    is_inside = are_counts and all(run.offset + run.records * record.itemsize <= size for run in runs)
    if not (is_inside and length <= sum(run.records for run in runs) <= size // record.itemsize):
        raise CoveyError(f"the checkpoint is damaged: its rows of {saved.name} have impossible places")
    most, freed = max(PIECE_BYTES // record.itemsize, 1), saved.schema.freed
    for _, run in used_runs(runs, length):
        for first in range(0, run.records, most):
            records = np.empty(min(most, run.records - first), record)
            read_bytes_into(records.view(np.uint8).data, fd, area + run.offset + first * record.itemsize, saved.name)
            yield chosen(records, np.flatnonzero(records[freed[0]] != freed[1])) if freed else records


def chosen(records: NDArray[Any], numbers: NDArray[np.intp]) -> NDArray[Any]:
    """Return the records that have these numbers. Indexing would copy them a field at a time."""
    return records.view(f"V{records.itemsize}").take(numbers).view(records.dtype)
