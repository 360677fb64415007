"""Updates as the rows of a table that stays on disk, and is read a block of columns at a time."""

import math
import os
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np

from covey.core.errors import CoveyError, UsageError
from covey.core.values import codec
from covey.core.values.arrays import Array, dtype_named, raw_bytes
from covey.core.values.memory import ALIGNMENT, ReusedMemory
from covey.core.values.nested import Value, locate, plain
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.layout import Layout, flatten
from covey.federated.client import Result

T = TypeVar("T")

# Blocks decide how sums are rounded, so their size follows from the table alone, never from the threads.
BLOCK_VALUES = 800_000
NARROWEST_BLOCK = 1024
MOST_THREADS = 4
_REDUCED_VALUES = 270_000  # at a time, so that temporaries stay small and in the cache
_FILES_KEPT_OPEN = 128
_INT64 = np.iinfo(np.int64)


class LeafSlice(NamedTuple):
    """A run of one leaf's values in C order, and the column of its block at which it begins."""

    leaf: int
    start: int
    size: int
    column: int


class ColumnBlock(NamedTuple):
    """Columns that are read together. Small leaves of one dtype share a block, and a large one is spread over many."""

    dtype: str
    pieces: list[LeafSlice]


class _Row(NamedTuple):
    path: Path | None
    offsets: Array  # of each leaf in the file; ~offset for one that is in the scratch file


class UpdateTable(ExitStack):
    """The results of `clients` as a table, with a row for each client and a column for each number.

    Files are read, not mapped, since mapped pages would count as our memory.
    """

    def __init__(self, results: Mapping[int, Result], clients: Sequence[int]) -> None:
        super().__init__()
        self._results = results
        self._clients = clients
        self._rows: list[_Row] = []
        self._open: dict[int, int] = {}
        self._local = threading.local()
        self._forms: dict[str, Layout] = {}
        self._votes: Counter[str] = Counter()
        with ExitStack() as undo:
            undo.push(self)
            for client in clients:
                self._add_row(client)
            undo.pop_all()

    def __len__(self) -> int:
        return len(self._rows)

    def value(self, row: int) -> Value:
        """One row as the value that its client has sent."""
        return self._results[self._clients[row]].value

    def map(
        self, work: Callable[[ColumnBlock, Array], T], rows: Sequence[int], threads: int = MOST_THREADS
    ) -> Iterator[T]:
        """Yield `work(block, values)` for each block in order. The values' memory is used again afterwards."""

        @np.errstate(all="ignore")  # whatever the app has set; those who can overflow look for it
        def job(block: ColumnBlock) -> T:
            return work(block, self._read(block, rows))

        blocks = self._cut(max(BLOCK_VALUES // len(rows), NARROWEST_BLOCK))
        threads = min(threads, MOST_THREADS, len(blocks), len(os.sched_getaffinity(0)))
        if threads <= 1:
            yield from map(job, blocks)
            return
        # The table's end waits for the threads, so that no file is closed under one.
        pool = self.enter_context(ThreadPoolExecutor(threads))
        ahead: deque[Future[T]] = deque()
        for block in blocks:
            ahead.append(pool.submit(job, block))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
        pool.shutdown()

    def combine(self, reduce: Callable[[Array], Array], rows: Sequence[int]) -> Value:
        """Build the value that has, for each column of these rows, what `reduce` makes of it."""
        arrays = [np.empty(shape, dtype_named(name)) for name, shape in self._leaves.values()]

        def work(block: ColumnBlock, values: Array) -> None:
            parts = np.array_split(values, math.ceil(values.size / _REDUCED_VALUES), axis=1)
            reduced = np.concatenate([reduce(part) for part in parts])
            for leaf, start, size, column in block.pieces:
                arrays[leaf].reshape(-1)[start : start + size] = reduced[column : column + size]

        deque(self.map(work, rows), maxlen=0)
        # Equal layouts may differ in the order of a dict or in a None, which no single client should decide.
        commonest = self._forms[self._votes.most_common(1)[0][0]]
        return commonest.fill(dict(zip(self._leaves, arrays, strict=True)))

    def _add_row(self, client: int) -> None:
        path = self._results.file(client) if isinstance(self._results, Results) else None
        # Mapped only to learn where the arrays lie: their pages are not touched.
        mapped = np.memmap(path, mode="r") if path else None
        value = plain(self._results[client].value) if mapped is None else codec.decode(mapped.data)
        self._admit(client, value)
        flat, offsets = flatten(value), []
        for where in self._leaves:
            thing = flat[where]
            if mapped is not None and isinstance(thing, np.ndarray) and thing.flags.c_contiguous and thing.size:
                offsets.append(thing.ctypes.data - mapped.ctypes.data)
            else:
                offsets.append(~self._append(thing))
        if path and len(self._open) < _FILES_KEPT_OPEN:
            self._open[len(self._rows)] = self.enter_context(path.open("rb", buffering=0)).fileno()
        self._rows.append(_Row(path, np.array(offsets, np.int64)))

    def _admit(self, client: int, value: Value) -> None:
        layout = Layout(value)
        if not self._rows:
            _check_ordered(layout)
            self._first = layout
            self._leaves = {where: layout.leaves[where] for where in sorted(layout.leaves, key=repr)}
        elif layout != self._first:
            raise CoveyError(
                f"going by client {self._clients[0]}, client {client} {self._first.objection_to(layout)}; "
                "a robust aggregate needs results of one layout"
            )
        form = repr(layout.outline())
        self._forms.setdefault(form, layout)
        self._votes[form] += 1

    @cached_property
    def _scratch_file(self) -> IO[bytes]:
        """One file for the leaves that no update holds in C order: Fortran arrays and plain numbers."""
        # Beside the updates, because the usual temporary folder may be memory.
        path = self._results.file(self._clients[0]) if isinstance(self._results, Results) else None
        return self.enter_context(tempfile.TemporaryFile(dir=path.parent if path else None))

    def _append(self, thing: Value) -> int:
        if isinstance(thing, int):  # Python's have no bounds, and the layout calls them int64
            thing = np.int64(min(max(thing, _INT64.min), _INT64.max))
        offset = self._scratch_file.tell()
        self._scratch_file.write(raw_bytes(np.asarray(thing)))
        self._scratch_file.flush()
        return offset

    def _cut(self, width: int) -> list[ColumnBlock]:
        blocks: list[ColumnBlock] = []
        unfilled: dict[str, tuple[ColumnBlock, int]] = {}
        for leaf, (dtype, shape) in enumerate(self._leaves.values()):
            start, total = 0, math.prod(shape)
            while start < total:
                block, column = unfilled.pop(dtype, (ColumnBlock(dtype, []), 0))
                if not column:
                    blocks.append(block)
                size = min(total - start, width - column)
                block.pieces.append(LeafSlice(leaf, start, size, column))
                start += size
                if column + size < width:
                    unfilled[dtype] = block, column + size
        return blocks

    def _read(self, block: ColumnBlock, rows: Sequence[int]) -> Array:
        dtype, last = dtype_named(block.dtype), block.pieces[-1]
        width, item = last.column + last.size, dtype.itemsize
        # An odd number of cache lines, or the values of one column would all compete for the same few.
        stride = (math.ceil(width * item / ALIGNMENT) | 1) * ALIGNMENT
        memory = vars(self._local).setdefault("memory", ReusedMemory()).take(len(rows) * stride)
        for at, row in enumerate(rows):
            path, offsets = self._rows[row]
            file = self._open.get(row, -1)
            opened = file < 0 and path is not None
            if opened:
                file = os.open(str(path), os.O_RDONLY)
            try:
                for leaf, start, size, column in block.pieces:
                    offset, begin = offsets.item(leaf), at * stride + column * item
                    source, offset = (file, offset) if offset >= 0 else (self._scratch_file.fileno(), ~offset)
                    if os.preadv(source, [memory[begin : begin + size * item]], offset + start * item) < size * item:
                        raise CoveyError(f"{path} was cut short while in use; leave a run's folder alone as it runs")
            finally:
                if opened:
                    os.close(file)
        return np.ndarray((len(rows), width), dtype, memory, strides=(stride, item))


def _check_ordered(layout: Layout) -> None:
    for where, (name, _) in layout.leaves.items():
        if name in ("str", "bytes") or "complex" in name or dtype_named(name).itemsize > 8:
            raise UsageError(
                f"the results hold {name} in {locate(where)}, and a robust aggregate takes only real numbers of up "
                "to 64 bits; leave that out of the value, or gather with Collect()"
            )
