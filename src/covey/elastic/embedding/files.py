"""A table's rows as one safetensors file, written and read a few megabytes at a time.

Its tensors are `ids`, `weight` and, for a table that has them, `features`. Rows are ordered by their hashes, so the
bytes do not depend on the world size. The metadata has the table's settings, and a CRC-32 of all but itself.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from covey.core.errors import Damaged, UsageError
from covey.core.storage import files
from covey.elastic.embedding.exchange import TableCall, TableExchange
from covey.elastic.embedding.gradients import packed
from covey.elastic.embedding.index import ABSENT
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.optimizers import RowOptimizer
from covey.elastic.embedding.settings import TableSettings
from covey.elastic.embedding.shard import WEIGHT
from covey.elastic.embedding.store import FEATURES, RowStore
from covey.elastic.header import LENGTH
from covey.elastic.training.sharding.rows import IDS, PIECE_BYTES

FORMAT = 1
_ABOUT, _CHECKSUM = "covey.table", "covey.crc32"
_TYPES = {IDS: "I64", WEIGHT: "F32", FEATURES: "I16"}  # widest first, so that each is aligned


def export(path: Path, settings: TableSettings, rows: RowStore, exchange: TableExchange, counts: Array) -> None:
    """Have rank 0 write the rows of all ranks, which have so many each. If it cannot, all ranks raise the error."""
    pieces, failure = _streamed(settings, rows, exchange, counts), ""
    if not exchange.rank:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                fd = stack.enter_context(files.overwriting(stack.enter_context(files.replacing(path)), durable=False))
                _write(fd, settings, int(counts.sum()), pieces)
        except (OSError, ValueError) as error:
            failure = f": {getattr(error, 'strerror', None) or error}"
    for _ in pieces:
        pass
    if exchange.begin(TableCall.EXPORT, [bool(failure)]).words[0, 0]:
        raise files.DiskError(f"rank 0 cannot export the table to {path}{failure}")


def _streamed(settings: TableSettings, rows: RowStore, exchange: TableExchange, counts: Array) -> Iterator[Array]:
    """Yield all rows on rank 0, as records. The other ranks get empty pieces."""
    slots, most, ranks = _in_order(rows), _piece_rows(settings), np.arange(exchange.size)
    for source, count in enumerate(counts.tolist()):
        for start in range(0, count, most):
            ours = slots[start : start + most] if source == exchange.rank else slots[:0]
            received = (ranks == source) * (0 if exchange.rank else min(most, count - start))
            items = packed(rows.keys_at(ours), rows.columns[WEIGHT].take(ours))
            yield exchange.all_to_all(items, (ranks == 0) * len(ours), received)


def _in_order(rows: RowStore) -> Array:
    slots = rows.slots().astype(np.int32)
    hashes = np.empty(len(slots), np.uint64)
    for start in range(0, len(slots), 1 << 16):
        hashes[start : start + (1 << 16)] = rows.keys_at(slots[start : start + (1 << 16)]).hashes
    return slots[np.argsort(hashes)]


def _write(fd: int, settings: TableSettings, count: int, pieces: Iterator[Array]) -> None:
    about = json.dumps({"format": FORMAT, "dim": settings.dim, "features": settings.features, "mode": settings.mode})
    tensors, end = dict[str, Any](), 0
    for name, (shape, size) in _layout(settings, count).items():
        tensors[name] = {"dtype": _TYPES[name], "shape": shape, "data_offsets": [end, end + size]}
        end += size

    def header(checksums: Mapping[str, int]) -> bytes:
        text = json.dumps({"__metadata__": {_ABOUT: about, _CHECKSUM: _checksum(about, checksums)}, **tensors}).encode()
        text += b" " * (-len(text) % 8)
        return LENGTH.pack(len(text)) + text

    checksums = dict.fromkeys(tensors, 0)
    start = len(header(checksums))
    places = {name: start + tensor["data_offsets"][0] for name, tensor in tensors.items()}
    for piece in pieces:
        for name in tensors:
            data = piece["values" if name == WEIGHT else name].tobytes()
            places[name] = files.write_chunks(fd, [data], places[name])
            checksums[name] = zlib.crc32(data, checksums[name])
    files.write_chunks(fd, [header(checksums)])
    os.ftruncate(fd, start + end)


class ExportedTable:
    """An exported file, whose header has been checked. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: Any
        with files.using(path), path.open("rb"):
            try:
                self._file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise self._damaged(f"it is cut short, or is no safetensors file: {error}") from None
        metadata = self._metadata()
        if _ABOUT not in metadata:
            raise UsageError(f"{path} was not written by table.export(); for a checkpoint, use elastic.load")
        self._about, self._checksum = metadata[_ABOUT], metadata.get(_CHECKSUM)
        self.settings, self._count = self._described()

    def __enter__(self) -> "ExportedTable":
        return self

    def __exit__(self, *details: Any) -> None:
        self._file.__exit__(*details)

    def _metadata(self) -> dict[str, str]:
        return self._file.metadata() or {}

    def _described(self) -> tuple[TableSettings, int]:
        with suppress(ValueError, LookupError, TypeError, RecursionError, safetensors.SafetensorError):
            about = json.loads(self._about)
            if about["format"] > FORMAT:
                raise Damaged(f"{self._path} has format {about['format']}, which needs a newer Covey than this one")
            settings = TableSettings(about["dim"], RowOptimizer(), features=about["features"], mode=about["mode"])
            (count,) = self._file.get_slice(IDS).get_shape()
            found = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
            expected = {name: (_TYPES[name], shape) for name, (shape, _) in _layout(settings, count).items()}
            if {name: (one.get_dtype(), one.get_shape()) for name, one in found.items()} == expected:
                return settings, count
        raise self._damaged("its header does not describe a table")

    def fill(self, rows: RowStore) -> None:
        """Copy the rows into an empty store, and check them."""
        checksums, most = dict.fromkeys(_layout(self.settings, 0), 0), _piece_rows(self.settings)
        for start in range(0, self._count, most):
            piece = {name: self._file.get_slice(name)[start : min(start + most, self._count)] for name in checksums}
            checksums = {name: zlib.crc32(piece[name], crc) for name, crc in checksums.items()}
            keys = RowKeys.of(piece[IDS], piece.get(FEATURES))
            has_repeats = len(keys.distinct()[0]) < len(keys) or bool((rows.find(keys) != ABSENT).any())
            if has_repeats:
                raise self._damaged("it has two rows for one id")
            rows.insert(keys, piece)
        if _checksum(self._about, checksums) != self._checksum:
            raise self._damaged("its checksum does not match")

    def _damaged(self, how: str) -> Damaged:
        return Damaged(f"{self._path} is damaged ({how}); copy or export it again")


def _layout(settings: TableSettings, count: int) -> dict[str, tuple[list[int], int]]:
    """Each tensor's shape, and its size in bytes."""
    layout = {IDS: ([count], 8 * count), WEIGHT: ([count, settings.dim], 4 * count * settings.dim)}
    return layout | ({FEATURES: ([count], 2 * count)} if settings.features else {})


def _piece_rows(settings: TableSettings) -> int:
    return PIECE_BYTES // (4 * settings.dim + 10)


def _checksum(about: str, checksums: Mapping[str, int]) -> str:
    return f"{zlib.crc32(json.dumps([about, checksums]).encode()):08x}"
