"""Copying into a buffer only those keyed rows that have changed since it was last filled."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.elastic.training.resharding.row_area import RowArea, used_runs
from covey.elastic.training.sharding.rows import KeyedRows

_BATCH_BYTES = 1 << 18  # of records, which stay in the cache while their columns are put together


class BufferMark(NamedTuple):
    """What tells that a buffer still has the rows of an earlier save: its stamp, and where its area begins."""

    stamp: bytes
    start: int


class _PastSave(NamedTuple):
    mark: BufferMark
    rows: dict[str, weakref.ref[KeyedRows]]


class _ChangedRows(NamedTuple):
    slots: NDArray[np.intp]
    room: NDArray[Any]  # which begins with their records


class _OpenRun(NamedTuple):
    first: int  # slot
    offset: int
    records: NDArray[Any]  # in the buffer


class WrittenRecords(NamedTuple):
    """Some stretches of an area that a save has written, each of `size` bytes."""

    offsets: NDArray[np.intp]
    size: int


class RowWriter:
    """Writes one rank's areas.

    The buffers alternate, so each gets the changes of two saves. Those of the save before have been kept as records,
    since gathering rows from all over a table takes most of the time.
    """

    def __init__(self) -> None:
        self._before_last: _PastSave | None = None
        self._last: _PastSave | None = None
        self._last_changes: dict[str, _ChangedRows | None] = {}

    def write(self, area: RowArea, buffer: memoryview, found: bytes, mark: BufferMark) -> list[WrittenRecords] | None:
        """Bring the area in a buffer up to date, which had the stamp `found`. Return what has changed, if not all."""
        held, last, last_changes = self._before_last, self._last, self._last_changes
        self._before_last = self._last = None  # in case this is interrupted
        now = _PastSave(mark, {name: weakref.ref(rows) for name, rows in area.rows.items()})
        since = [held, last] if held and last and held.mark == (found, mark.start) else []
        memory, written, changes = np.frombuffer(buffer, np.uint8, area.size, mark.start), [], {}
        for name, rows in area.rows.items():
            slots, record = rows.take_changes(), rows.schema.record()
            runs = [
                _OpenRun(first, run.offset, np.frombuffer(memory, record, run.records, run.offset))
                for first, run in used_runs(area.runs[name], rows.length)
            ]
            is_known = since and all(save.rows.get(name) == now.rows[name] for save in since)
            earlier = last_changes[name] if is_known and slots is not None else None
            written += [_put(earlier, run) if earlier else _copy_all(rows, run) for run in runs]
            latest = changes[name] = None if slots is None else _gathered(rows, slots, earlier)
            written += [_put(latest, run) for run in runs] if earlier and latest else []
        self._before_last, self._last, self._last_changes = last, now, changes
        return written if since else None


def _put(changed: _ChangedRows, run: _OpenRun) -> WrittenRecords:
    """Write those of some changed rows that belong in a run."""
    inside, size = slice(*changed.slots.searchsorted([run.first, run.first + len(run.records)])), run.records.itemsize
    places = changed.slots[inside] - run.first
    run.records.view(f"V{size}").put(places, changed.room.view(f"V{size}")[inside])
    return WrittenRecords(run.offset + places * size, size)


def _copy_all(rows: KeyedRows, run: _OpenRun) -> WrittenRecords:
    first, offset, records = run
    most, done = max(_BATCH_BYTES // records.itemsize, 1), 0
    fields = {name: _whole_rows(records[name]) for name in rows.schema.columns}
    while done < len(records):
        number, at = divmod(first + done, rows.block_rows)
        count = min(most, rows.block_rows - at, len(records) - done)
        for name, field in fields.items():
            field[done : done + count] = _whole_rows(rows.blocks[number][name][at : at + count])
        done += count
    return WrittenRecords(np.array([offset]), records.nbytes)


def _gathered(rows: KeyedRows, slots: NDArray[np.intp], spent: _ChangedRows | None) -> _ChangedRows:
    """Copy the rows in some slots, which are in order. The memory of those that are `spent` needs no page faults."""
    if spent and len(slots) <= len(spent.room) <= 2 * len(slots):
        records = spent.room
    else:
        records = np.empty(len(slots) + len(slots) // 4, rows.schema.record())
    most, done = max(_BATCH_BYTES // records.itemsize, 1), 0
    fields = {name: _whole_rows(records[name]) for name in rows.schema.columns}
    while done < len(slots):
        number = slots[done] // rows.block_rows
        inside = slots[done : done + most] - number * rows.block_rows
        inside = inside[: inside.searchsorted(rows.block_rows)]
        for name, field in fields.items():
            column = _whole_rows(rows.blocks[number][name])
            field[done : done + len(inside)] = column.take(inside, 0) if column.flags.c_contiguous else column[inside]
        done += len(inside)
    return _ChangedRows(slots, records)


def _whole_rows(column: NDArray[Any]) -> NDArray[Any]:
    """View a column of vectors as one item for each row, which NumPy copies several times as fast."""
    if column.ndim != 2 or not column.shape[1]:
        return column
    return column.view(f"V{column.shape[1] * column.itemsize}")[:, 0]
