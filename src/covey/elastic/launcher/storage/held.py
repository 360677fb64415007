"""A snapshot that a launcher has open, and the stretches of files that it lies in."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.elastic.messages.peers import Holding, SnapshotId
from covey.elastic.messages.workers import STAMP_BYTES, PartTail


class SnapshotGone(Exception):
    """Some of a snapshot has been written over, or is on no node that answers."""


class SnapshotFile:
    """An open buffer or checkpoint, which is closed when nothing refers to it any more."""

    def __init__(self, fd: int, *, is_buffer: bool) -> None:
        self.fd, self.size, self._is_buffer = fd, os.fstat(fd).st_size, is_buffer
        weakref.finalize(self, os.close, fd)

    def stamp(self) -> bytes:
        """Return what changes whenever somebody begins to write here."""
        return os.pread(self.fd, STAMP_BYTES, self.size - STAMP_BYTES) if self._is_buffer else b""

    def change_stamp(self) -> None:
        """Show those who still read a buffer that it is about to be written over."""
        os.pwrite(self.fd, os.urandom(STAMP_BYTES), self.size - STAMP_BYTES)

    def grow(self, size: int) -> None:
        """Allocate more of a buffer. It keeps what it holds, and its stamp."""
        os.posix_fallocate(self.fd, self.size, size - self.size)
        os.pwrite(self.fd, self.stamp(), size - STAMP_BYTES)
        self.size = size

    def extent(self, start: int, size: int) -> "Extent":
        """Return a stretch of the file as it is now."""
        return Extent(self, start, size, self.stamp())


class Extent(NamedTuple):
    """A stretch of a file, which holds what it did for as long as the file has this stamp."""

    file: SnapshotFile
    start: int
    size: int
    stamp: bytes

    def is_intact(self) -> bool:
        """Whether nobody has begun to write over it."""
        return self.file.stamp() == self.stamp

    def read(self, at: int, most: int) -> bytes:
        """Return up to `most` of its bytes. Raises `SnapshotGone` if it no longer has them."""
        data = os.pread(self.file.fd, min(most, self.size - at), self.start + at)
        if not (data and self.is_intact()):
            raise SnapshotGone
        return data

    def within(self, at: int, size: int) -> "Extent":
        """Return the stretch that begins so many bytes after this one's start."""
        return self._replace(start=self.start + at, size=size)

    def copy_to(self, fd: int, offset: int) -> None:
        """Write it into another file. Raises `SnapshotGone` if it has been written over by the end."""
        os.lseek(fd, offset, os.SEEK_SET)
        at = 0
        while at < self.size and (count := os.sendfile(fd, self.file.fd, self.start + at, self.size - at)):
            at += count
        if at < self.size or not self.is_intact():
            raise SnapshotGone


@dataclass(eq=False)
class HeldSnapshot:
    """A snapshot that this launcher has open, in buffers or as a checkpoint on disk."""

    id: SnapshotId
    common: Extent  # all of it, unless it is sharded
    slot: int | None  # None for a file on disk
    part_count: int = 0  # that it has on all nodes together
    parts: Mapping[int, Extent] = field(default_factory=dict)  # by rank: those of this node, or of a checkpoint
    copies: Mapping[int, Extent] = field(default_factory=dict)  # of the neighbour's
    tails: Mapping[int, PartTail] = field(default_factory=dict)  # of those `parts` that have one

    @property
    def fd(self) -> int:
        """The file that begins with the common part."""
        return self.common.file.fd

    @property
    def size(self) -> int:
        """The size of the common part."""
        return self.common.size

    def all_parts(self) -> dict[int, Extent]:
        """Return the parts and the copies, by rank."""
        return {**self.copies, **self.parts}

    def is_intact(self) -> bool:
        """Whether nobody has begun to write over any of it."""
        return all(extent.is_intact() for extent in (self.common, *self.all_parts().values()))

    def holding(self) -> Holding:
        """Describe it for the leader."""
        return Holding(self.id, self.part_count, sorted(self.all_parts()))
