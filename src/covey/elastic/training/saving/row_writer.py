"""Copying into a buffer only those keyed rows that have changed since it was last filled."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.elastic.training.resharding.row_area import RecordRun, RowArea, used_runs
from covey.elastic.training.sharding.rows import KeyedRows

_BATCH_BYTES = 1 << 18  # of records, which stay in the cache while their columns are put together


class BufferMark(NamedTuple):
    """What tells that a buffer still has the rows of an earlier save: its stamp, and where its area begins."""

    stamp: bytes
    start: int


class WrittenRecords(NamedTuple):
    """Some stretches of an area that a save has written, each of `size` bytes."""

    offsets: NDArray[np.intp]
    size: int


class _ChangedRows(NamedTuple):
    slots: NDArray[np.intp]
    room: NDArray[Any]  # which begins with their records


class _SavedSet(NamedTuple):
    rows: weakref.ref[KeyedRows]
    runs: list[tuple[int, RecordRun]]  # as `used_runs` yields them


class _PastSave(NamedTuple):
    mark: BufferMark
    sets: dict[str, _SavedSet]


class _OpenRun(NamedTuple):
    first: int  # slot
    offset: int
    records: NDArray[Any]  # in the buffer


class RowWriter:
    """Writes one rank's areas.

    The buffers alternate, so each gets the changes of two saves. Those of the save before have been kept as records,
    since gathering rows from all over a table is slow, and so that they can be written while the table changes.
    """

    def __init__(self) -> None:
        self._before_last: _PastSave | None = None
        self._last: _PastSave | None = None
        self._last_changes: dict[str, _ChangedRows] = {}  # of the sets that had only some

    def write(self, area: RowArea, buffer: memoryview, found: bytes, mark: BufferMark) -> list[WrittenRecords] | None:
        """Bring the area in a buffer up to date, which had the stamp `found`. Return what has changed, if not all."""
        last, lacking = self._last, self._lacking_in(BufferMark(found, mark.start))
        self._before_last = self._last = None  # in case this is interrupted
        now, written, changes = _PastSave(mark, {}), [], {}
        for name, rows in area.rows.items():
            saved = now.sets[name] = _SavedSet(weakref.ref(rows), list(used_runs(area.runs[name], rows.length)))
            slots, runs = rows.take_changes(), _opened(saved, rows.schema.record(), buffer[mark.start :])
            is_known = last and name in lacking and last.sets[name].rows() is rows
            earlier = lacking[name] if is_known and slots is not None else None
            written += [_put(earlier, run) if earlier else _copy_all(rows, run) for run in runs]
            if slots is not None:
                changes[name] = _gathered(rows, slots, earlier)
                written += [_put(changes[name], run) for run in runs if earlier]
        self._before_last, self._last, self._last_changes = last, now, changes
        return written if lacking else None

    def write_ahead(self, buffer: memoryview, found: bytes, stamp: bytes) -> None:
        """Give the next buffer the last save's changes. This reads no live rows, so training may go on meanwhile."""
        held, last = self._before_last, self._last
        if not (held and last):
            return
        lacking, self._before_last = self._lacking_in(BufferMark(found, last.mark.start)), None
        for name, changed in lacking.items():
            for run in _opened(last.sets[name], changed.room.dtype, buffer[last.mark.start :]):
                _put(changed, run)
            self._last_changes[name] = changed._replace(slots=changed.slots[:0])
        if lacking:
            self._before_last = held._replace(mark=BufferMark(stamp, last.mark.start))

    def _lacking_in(self, mark: BufferMark) -> dict[str, _ChangedRows]:
        """Return what a buffer lacks of the last save, for those sets of which it has all else."""
        held, last = self._before_last, self._last
        if not (held and last and held.mark == mark):
            return {}
        known = {name for name, one in held.sets.items() if name in last.sets and last.sets[name].rows == one.rows}
        return {name: changed for name, changed in self._last_changes.items() if name in known}


def _opened(saved: _SavedSet, record: np.dtype[Any], area: memoryview) -> list[_OpenRun]:
    return [_OpenRun(first, at, np.frombuffer(area, record, count, at)) for first, (at, count) in saved.runs]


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
