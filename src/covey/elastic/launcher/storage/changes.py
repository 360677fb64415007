"""The stretches of a part that a save has changed, which are all that it takes to bring a copy up to date.

A part may end with a **tail**, in which most bytes stay as they are from one save to the next. A worker lists the
stretches that it has written there, each as a `STRETCH`.
"""

import os
from collections.abc import Iterator
from typing import TypeAlias

from covey.core.storage import files
from covey.elastic.launcher.storage.held import Extent, SnapshotGone
from covey.elastic.messages.workers import STRETCH

_BATCH_BYTES = 1 << 20

Stretches: TypeAlias = list[tuple[int, int]]


def in_batches(listed: bytes, tail_size: int) -> Iterator[Stretches]:
    """Read a list of stretches, a megabyte's worth at a time. Raises `ValueError` if one is not in the tail."""
    if len(listed) % STRETCH.size:
        raise ValueError("the list ends in the middle of a stretch")
    batch: Stretches = []
    room = _BATCH_BYTES
    for offset, size in STRETCH.iter_unpack(listed):
        if not 0 <= offset <= offset + size <= tail_size:
            raise ValueError("a stretch is not in the tail")
        end = offset + size
        while offset < end:
            count = min(end - offset, room)
            batch.append((offset, count))
            offset, room = offset + count, room - count
            if not room:
                yield batch
                batch, room = [], _BATCH_BYTES
    if batch:
        yield batch


def gather(tail: Extent, stretches: Stretches) -> bytes:
    """Return the bytes of some stretches. Raises `SnapshotGone` if they have been written over."""
    data = b"".join([os.pread(tail.file.fd, size, tail.start + offset) for offset, size in stretches])
    if not tail.is_intact():
        raise SnapshotGone
    return data


def scatter(tail: Extent, stretches: Stretches, data: bytes) -> None:
    """Write what `gather` has returned into a copy of the tail."""
    view, at = memoryview(data), 0
    for offset, size in stretches:
        files.write_chunks(tail.file.fd, [view[at : at + size]], tail.start + offset)
        at += size
