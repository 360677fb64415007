"""Copying into a buffer only those keyed rows that have changed since it was last filled."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from covey.elastic.training.resharding.row_area import RecordRun, RowArea, used_runs
from covey.elastic.training.sharding.rows import KeyedRows

_BATCH_BYTES = 1 << 18  # of records, which stay in the cache while their columns are put together

_Slots: TypeAlias = NDArray[np.intp] | None  # None stands for all


class BufferMark(NamedTuple):
    """What tells that a buffer still has the rows of an earlier save: its stamp, and where its area begins."""

    stamp: bytes
    start: int


class _PastSave(NamedTuple):
    mark: BufferMark
    rows: dict[str, weakref.ref[KeyedRows]]
    changes: dict[str, _Slots]  # since the save before it


class WrittenRecords(NamedTuple):
    """Some stretches of an area that a save has written, each of `size` bytes."""

    offsets: NDArray[np.intp]
    size: int


class RowWriter:
    """Writes one rank's areas. The buffers alternate, so each gets the changes of two saves."""

    def __init__(self) -> None:
        self._past: list[_PastSave] = []

    def write(self, area: RowArea, buffer: memoryview, found: bytes, mark: BufferMark) -> list[WrittenRecords] | None:
        """Bring the area in a buffer up to date, which had the stamp `found`. Return what has changed, if not all."""
        past, self._past = self._past, []  # in case this is interrupted
        changes = {name: rows.take_changes() for name, rows in area.rows.items()}
        now = _PastSave(mark, {name: weakref.ref(rows) for name, rows in area.rows.items()}, changes)
        since = list(itertools.dropwhile(lambda save: save.mark != (found, mark.start), past))
        memory, written = np.frombuffer(buffer, np.uint8, area.size, mark.start), []
        for name, rows in area.rows.items():
            is_known = since and all(save.rows.get(name) == now.rows[name] for save in since)
            slots = _union([save.changes[name] for save in [*since[1:], now]], rows.length) if is_known else None
            for first, run in used_runs(area.runs[name], rows.length):
                written.append(_write_run(rows, slots, first, run, memory))
        self._past = [*past[-1:], now]
        return written if since else None


def _union(changes: Sequence[_Slots], length: int) -> _Slots:
    known = [slots for slots in changes if slots is not None]
    if len(known) < len(changes):
        return None
    slots = np.concatenate(known)
    slots.sort(kind="stable")  # which merges what is in order already
    is_wanted = slots < length
    is_wanted[1:] &= slots[1:] != slots[:-1]
    return slots[is_wanted]


def _write_run(rows: KeyedRows, slots: _Slots, first: int, run: RecordRun, memory: NDArray[np.uint8]) -> WrittenRecords:
    """Write those of the slots that lie in a run, which begins with the slot `first`."""
    record = rows.schema.record()
    records = memory[run.offset : run.offset + run.records * record.itemsize].view(record)
    if slots is None:
        _copy_all(rows, first, records)
        return WrittenRecords(np.array([run.offset]), records.nbytes)
    inside = slots[slice(*slots.searchsorted([first, first + run.records]))]
    _copy_some(rows, inside, first, records)
    return WrittenRecords(run.offset + (inside - first) * record.itemsize, record.itemsize)


def _copy_all(rows: KeyedRows, first: int, records: NDArray[Any]) -> None:
    most, done = max(_BATCH_BYTES // records.itemsize, 1), 0
    fields = {name: _whole_rows(records[name]) for name in rows.schema.columns}
    while done < len(records):
        number, at = divmod(first + done, rows.block_rows)
        count = min(most, rows.block_rows - at, len(records) - done)
        for name, field in fields.items():
            field[done : done + count] = _whole_rows(rows.blocks[number][name][at : at + count])
        done += count


def _copy_some(rows: KeyedRows, slots: NDArray[np.intp], first: int, records: NDArray[Any]) -> None:
    """Put some records together at a time, so that each costs one write to memory that no cache has."""
    if not len(slots):
        return
    batch = np.empty(min(max(_BATCH_BYTES // records.itemsize, 1), len(slots)), records.dtype)
    fields = {name: _whole_rows(batch[name]) for name in rows.schema.columns}
    whole = np.dtype(f"V{records.itemsize}")
    numbers = range(slots[0] // rows.block_rows, slots[-1] // rows.block_rows + 1)
    ends = slots.searchsorted((np.array(numbers) + 1) * rows.block_rows).tolist()
    for number, (start, end) in zip(numbers, itertools.pairwise([0, *ends]), strict=True):
        for done in range(start, end, len(batch)):
            some = slots[done : min(done + len(batch), end)]
            inside = some - number * rows.block_rows
            for name, field in fields.items():
                column = _whole_rows(rows.blocks[number][name])
                field[: len(some)] = column.take(inside, 0) if column.flags.c_contiguous else column[inside]
            records.view(whole)[some - first] = batch.view(whole)[: len(some)]


def _whole_rows(column: NDArray[Any]) -> NDArray[Any]:
    """View a column of vectors as one item for each row, which NumPy copies several times as fast."""
    if column.ndim != 2 or not column.shape[1]:
        return column
    return column.view(f"V{column.shape[1] * column.itemsize}")[:, 0]
