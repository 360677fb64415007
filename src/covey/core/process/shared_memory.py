"""Memory shared with child processes of the same user, by file descriptor."""

import mmap
import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from covey.core import linux
from covey.core.storage.files import Buffer

_LENGTH = struct.Struct("Q")
_SPARE_BYTES = 1 << 16


class SharedMemory:
    """Memory behind a file descriptor. It grows on demand, and the kernel frees it when its last holder ends."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = linux.memory_file("covey") if fd is None else fd
        self._mapping = memoryview(b"")

    def write(self, chunks: Sequence[Buffer]) -> int:
        """Fill it from the start, and return the size written."""
        size = sum(map(len, chunks))
        rest = self.view(0, size)
        for chunk in chunks:
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]
        return size

    def view(self, start: int, size: int) -> memoryview:
        """Map a range. The mapping is kept, since faulting its pages in again costs more than adding them."""
        if start + size > len(self._mapping):
            if start + size > os.fstat(self.fd).st_size:
                os.ftruncate(self.fd, start + size)
            self._mapping = memoryview(mmap.mmap(self.fd, start + size))
        return self._mapping[start : start + size]

    def close(self) -> None:
        """Give up this process's hold on the memory."""
        self._mapping = memoryview(b"")
        os.close(self.fd)


class Mailbox(SharedMemory):
    """A list of notes in shared memory, between two processes that take turns to write.

    Posting makes no system call and wakes nobody, and notes outlive their writer. The first word
    says where the notes end and is written last, so a note that was cut short is never seen.
    """

    def __init__(self, fd: int | None = None) -> None:
        super().__init__(fd)
        self._end = self.view(0, _SPARE_BYTES)[: _LENGTH.size].cast("Q")

    def post(self, note: object) -> None:
        """Append a note. It wakes nobody."""
        data = pickle.dumps(note, pickle.HIGHEST_PROTOCOL)
        start = self._end[0] or _LENGTH.size
        end = start + _LENGTH.size + len(data)
        if end > len(self._mapping):
            self.view(0, end + _SPARE_BYTES)
        _LENGTH.pack_into(self._mapping, start, len(data))
        self._mapping[start + _LENGTH.size : end] = data
        self._end[0] = end

    def read(self, skip: int = 0) -> list[Any]:
        """The notes so far, less the first `skip`."""
        data = self.view(0, self._end[0])
        notes, end = [], _LENGTH.size
        while end < len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            notes.append(data[start:end])
        return [pickle.loads(note) for note in notes[skip:]]

    def clear(self) -> None:
        """Drop all notes."""
        self._end[0] = 0
