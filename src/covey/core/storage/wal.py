"""Reading SQLite's write-ahead log, to tell damage from the torn end that a crash leaves.

The format is described at https://www.sqlite.org/fileformat2.html#walformat.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_HEADER = struct.Struct(">III4x8sII")  # magic, version, page size, salts, checksum
_FRAME = struct.Struct(">4xI8sII")  # the database's size if the frame ends a transaction, salts, checksum
_MAGICS = (0x377F0682, 0x377F0683)
_USUAL_PAGE_BYTES = 4096


class LogContents(NamedTuple):
    """What a log holds."""

    has_commits: bool  # that SQLite will read
    has_lost_commits: bool  # that SQLite will drop, though they were whole once


def survey(path: Path) -> LogContents:
    """Read a write-ahead log, and say what it holds.

    A transaction is synced before the next begins, so a crash can tear only the last one.

    Two commits after a bad frame therefore show damage. With one, the log alone cannot tell.
    """
    kept = dropped = 0
    if path.exists():
        with path.open("rb") as file:
            for is_readable in _commits(file):
                kept += is_readable
                dropped += not is_readable
    return LogContents(has_commits=kept > 0, has_lost_commits=dropped > 1)


def _commits(file: BinaryIO) -> Iterator[bool]:
    """For each frame that ends a transaction, whether SQLite will get that far."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return
    magic, _, page_bytes, salts, *sums = _HEADER.unpack(header)
    order = ">" if magic & 1 else "<"
    is_readable = magic in _MAGICS and page_bytes.bit_count() == 1 and 512 <= page_bytes <= 65536
    if not (is_readable and _checksum(header[:24], [0, 0], order) == sums):
        is_readable, page_bytes, salts = False, _USUAL_PAGE_BYTES, None
    while len(frame := file.read(_FRAME.size + page_bytes)) == _FRAME.size + page_bytes:
        ends_transaction, own_salts, *own_sums = _FRAME.unpack_from(frame)
        salts = salts or own_salts
        is_current = own_salts == salts  # or it is left from before the last checkpoint
        is_readable = is_readable and is_current and _checksum(frame[:8] + frame[24:], sums, order) == own_sums
        sums = own_sums
        if ends_transaction and is_current:
            yield is_readable


def _checksum(data: bytes, start: list[int], order: str) -> list[int]:
    first, second = start
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return [first, second]
