"""The worker's side of the launcher's two buffers."""

import mmap
import os
import threading
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from covey.core import linux
from covey.core.errors import CoveyError
from covey.elastic.channel import Channel
from covey.elastic.messages.workers import STAMP_BYTES, BufferAnswer, BufferRequest, SnapshotSaved
from covey.elastic.training.snapshot import SnapshotPlan

_SLACK_BYTES = 1 << 18  # headers and generators vary a little in length


class BufferClient:
    """Saves snapshots into the launcher's buffers.

    The next buffer is asked for ahead, and if it is new is mapped in the background, so that a save is just a copy.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._mapped: dict[int, tuple[int, memoryview]] = {}  # by slot, with the file's inode
        self._has_asked = False
        self._saves = 0  # that the ranks have made, with or without anything of ours
        self._buffer = memoryview(b"")  # for the save in hand
        self._mapping: Future[memoryview] | None = None

    def is_awaited(self) -> bool:
        """Whether a buffer has been asked for, and cannot yet be had without waiting."""
        return self._has_asked and not (self._mapping.done() if self._mapping else self._channel.is_readable())

    def prepare(self, size: int) -> None:
        """Ask for the next buffer, unless that has been done."""

        def fetch() -> None:
            try:
                promise.set_result(self._granted())
            except Exception as error:
                promise.set_exception(error)

        if not self._has_asked:
            self._has_asked = True
            self._ask(size)
            if sum(len(buffer) >= size + STAMP_BYTES for _, buffer in self._mapped.values()) < 2:
                promise = self._mapping = Future()
                threading.Thread(target=fetch, name="covey-buffers", daemon=True).start()

    def take(self, common: SnapshotPlan | None, part: SnapshotPlan | None) -> int:
        """Wait for a buffer with room for what this rank saves, if anything. Return how much that is."""
        size = _part_start(common) + part.size if part else common.size if common else 0
        if size:
            self._buffer = self._take_prepared() if self._has_asked else memoryview(b"")
            if len(self._buffer) < size + STAMP_BYTES:
                self._ask(size)
                self._buffer = self._granted()
        return size

    def save(self, common: SnapshotPlan | None, part: SnapshotPlan | None, step: int, *, urgent: bool) -> None:
        """Fill the buffer from `take`, and tell the launcher. An `urgent` save goes to the disk once that is free."""
        self._saves += 1
        if not (common or part):
            return
        buffer, self._buffer = self._buffer, memoryview(b"")
        buffer[-STAMP_BYTES:] = os.urandom(STAMP_BYTES)
        if common:
            common.write(buffer)
        if part:
            part.write(buffer[_part_start(common) :])
        span = (_part_start(common), part.size) if part else None
        self._channel.send(SnapshotSaved(step, common.size if common else 0, urgent, span))

    def _take_prepared(self) -> memoryview:
        mapping, self._mapping = self._mapping, None
        self._has_asked = False  # before anything can raise: a refusal is an answer too, and no other will come
        return mapping.result() if mapping else self._granted()

    def _ask(self, size: int) -> None:
        self._channel.send(BufferRequest(size, _SLACK_BYTES, self._saves))

    def _granted(self) -> memoryview:
        grant, files = self._channel.receive(BufferAnswer)
        if not (grant and files):
            raise CoveyError(grant.error if grant else "the launcher is gone")
        status, (inode, buffer) = os.fstat(files[0]), self._mapped.get(grant.slot, (0, memoryview(b"")))
        if (inode, len(buffer)) != (status.st_ino, status.st_size):
            mapping = mmap.mmap(files[0], status.st_size)
            with suppress(OSError):  # or a loader's processes would keep it
                mapping.madvise(mmap.MADV_DONTFORK)
            linux.fault_in(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
            buffer = memoryview(mapping)
            self._mapped[grant.slot] = (status.st_ino, buffer)
        os.close(files[0])
        return buffer


def _part_start(common: SnapshotPlan | None) -> int:
    return -(-common.size // mmap.PAGESIZE) * mmap.PAGESIZE if common else 0
