"""The worker's side of the launcher's two buffers.

A buffer has the common part, this rank's own part, and the stamp. If the rank's part ends with an area for keyed rows,
that stays where it is: there is room before it for the rest to grow. A list of what has changed in it comes after it.
"""

import mmap
import os
import threading
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from covey.core import linux
from covey.core.errors import CoveyError
from covey.elastic.channel import Channel
from covey.elastic.messages.workers import STAMP_BYTES, STRETCH, BufferAnswer, BufferRequest, PartTail, SnapshotSaved
from covey.elastic.training.resharding.parts import PartPlan
from covey.elastic.training.resharding.row_area import GROWTH, RowArea
from covey.elastic.training.saving.row_writer import BufferMark, RowWriter, WrittenRecords
from covey.elastic.training.snapshot import SnapshotPlan

_SLACK_BYTES = 1 << 18  # headers and generators vary a little in length
_LIST_SHARE = 64  # of an area's size. With more changes than fit in that, it is quicker to send the area whole


class BufferClient:
    """Saves snapshots into the launcher's buffers.

    The next buffer is asked for ahead, and if it is new is mapped in the background, so that a save is just a copy.

    If the node `has_peers`, one of them needs a list of the changes to keyed rows, and the next buffer has to stay as
    it is until the save. Otherwise that gets the last save's changes in the background too.
    """

    def __init__(self, channel: Channel, *, has_peers: bool) -> None:
        self._channel, self._has_peers = channel, has_peers
        self._rows, self._area_start = RowWriter(), 0
        self._mapped: dict[int, tuple[int, memoryview]] = {}  # by slot, with the file's inode
        self._has_asked = False
        self._saves = 0  # that the ranks have made, with or without anything of ours
        self._buffer = memoryview(b"")  # for the save in hand
        self._mapping: Future[memoryview] | None = None

    def is_awaited(self) -> bool:
        """Whether a buffer has been asked for, and cannot yet be had without waiting."""
        return self._has_asked and not (self._mapping.done() if self._mapping else self._channel.is_readable())

    def prepare(self, common: SnapshotPlan | None, part: PartPlan | None) -> None:
        """Ask for the next buffer, for a save much like this one, unless that has been done."""

        def fetch() -> None:
            try:
                buffer = self._granted()
                if writes_ahead:
                    self._rows.write_ahead(buffer, *_restamped(buffer))
                promise.set_result(buffer)
            except Exception as error:
                promise.set_exception(error)

        size = self._size(common, part) + _growth(part)
        writes_ahead = part and part.area and not self._has_peers
        if size and not self._has_asked:
            self._has_asked = True
            self._ask(size, part)
            if writes_ahead or sum(len(buffer) >= size + STAMP_BYTES for _, buffer in self._mapped.values()) < 2:
                promise = self._mapping = Future()
                threading.Thread(target=fetch, name="covey-buffers", daemon=True).start()

    def take(self, common: SnapshotPlan | None, part: PartPlan | None) -> None:
        """Wait for a buffer with room for what this rank saves, if anything."""
        size = self._size(common, part)
        if size:
            self._buffer = self._take_prepared() if self._has_asked else memoryview(b"")
            if len(self._buffer) < size + STAMP_BYTES:
                self._ask(size + _growth(part), part)
                self._buffer = self._granted()

    def save(self, common: SnapshotPlan | None, part: PartPlan | None, step: int, *, urgent: bool) -> None:
        """Fill the buffer from `take`, and tell the launcher. An `urgent` save goes to the disk once that is free."""
        self._saves += 1
        if not (common or part):
            return
        buffer, self._buffer = self._buffer, memoryview(b"")
        found, _ = _restamped(buffer)
        if common:
            common.write(buffer)
        span = tail = None
        if part:
            start = self._area_start - part.head.size if part.area else _part_start(common)
            part.head.write(buffer[start:])
            span = (start, part.size)
            tail = self._write_rows(part.area, buffer, found) if part.area else None
        self._channel.send(SnapshotSaved(step, common.size if common else 0, urgent, span, tail))

    def _size(self, common: SnapshotPlan | None, part: PartPlan | None) -> int:
        """Return how much of a buffer a save takes. Move the area for rows if the rest has outgrown its room."""
        if not part:
            return common.size if common else 0
        if not part.area:
            return _part_start(common) + part.size
        before = _part_start(common) + part.head.size
        if before > self._area_start:
            self._area_start = _in_pages(before + before // GROWTH + part.area.size // _LIST_SHARE + _SLACK_BYTES)
        return self._area_start + part.area.size + self._list_room(part.area)

    def _list_room(self, area: RowArea) -> int:
        return area.size // _LIST_SHARE if self._has_peers else 0

    def _write_rows(self, area: RowArea, buffer: memoryview, found: bytes) -> PartTail:
        written = self._rows.write(area, buffer, found, BufferMark(bytes(buffer[-STAMP_BYTES:]), self._area_start))
        listed = None if written is None else _listed(written, self._list_room(area))
        if listed is None:
            return PartTail(area.size)
        end = self._area_start + area.size
        buffer[end : end + len(listed)] = listed
        return PartTail(area.size, found.hex(), len(listed))

    def _take_prepared(self) -> memoryview:
        mapping, self._mapping = self._mapping, None
        self._has_asked = False  # before anything can raise: a refusal is an answer too, and no other will come
        return mapping.result() if mapping else self._granted()

    def _ask(self, size: int, part: PartPlan | None) -> None:
        self._channel.send(BufferRequest(size, _SLACK_BYTES + _growth(part), self._saves))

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


def _restamped(buffer: memoryview) -> tuple[bytes, bytes]:
    """Change a buffer's stamp, as has to be done before anything else in it. Return the old one and the new."""
    old, new = bytes(buffer[-STAMP_BYTES:]), os.urandom(STAMP_BYTES)
    buffer[-STAMP_BYTES:] = new
    return old, new


def _part_start(common: SnapshotPlan | None) -> int:
    return _in_pages(common.size) if common else 0


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _growth(part: PartPlan | None) -> int:
    return part.area.size // GROWTH if part and part.area else 0


def _listed(written: list[WrittenRecords], room: int) -> bytes | None:
    """List the stretches that a save has written, as a launcher reads them, unless that takes more than this room."""
    count = sum(len(one.offsets) for one in written)
    if not room or count * STRETCH.size > room:
        return None
    stretches, at = np.empty((count, 2), "<i8"), 0
    for offsets, size in written:
        stretches[at : at + len(offsets), 0] = offsets
        stretches[at : at + len(offsets), 1] = size
        at += len(offsets)
    return stretches.tobytes()
