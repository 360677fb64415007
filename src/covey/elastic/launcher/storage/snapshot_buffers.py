"""A node's two sets of buffers for snapshots, which outlive its workers. One always holds the latest.

A snapshot that is not sharded takes one buffer. A sharded one takes one for each rank, and one for the copy of each
of the neighbour's parts. The other set then keeps the snapshot before, until the ranks write over it. A buffer keeps
what it holds as it grows, so that only what has changed need be written.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeAlias

from covey.core import linux
from covey.core.console.repeated_errors import RepeatFilter
from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.storage.files import DiskError
from covey.core.text.units import show_size
from covey.elastic.header import parts_in, read_header
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder, is_whole
from covey.elastic.launcher.storage.held import HeldSnapshot, SnapshotFile, SnapshotGone
from covey.elastic.messages.peers import SnapshotId
from covey.elastic.messages.workers import STAMP_BYTES, PartTail

_LEAST_REST_SECONDS, _MOST_REST_SECONDS = 2.0, 600.0
_REST_FACTOR = 100  # so that the disk is written to for 1% of the time
_COPIES = -1  # this and those below stand for a local rank, as the owners of the buffers for the neighbour's parts

# Writes other nodes' parts of a snapshot into a file, each at its offset and with its size, or raises `SnapshotGone`.
PartFetcher: TypeAlias = Callable[[SnapshotId, int, Mapping[int, tuple[int, int]]], Awaitable[None]]


class SnapshotBuffers:
    """Holds the latest snapshot, lends the other buffers out for the next, and writes checkpoints in the background."""

    def __init__(self, checkpoints: CheckpointFolder, most_memory: int | None) -> None:
        self._checkpoints, self._most_memory = checkpoints, most_memory
        self.latest: HeldSnapshot | None = None
        self._previous: HeldSnapshot | None = None  # kept if other nodes may fail to finish the latest
        self.writes = False  # one node's copy on disk is enough
        self.writes_sharded = False  # which takes the other nodes' help, so just one of them may
        self.fetch_parts: PartFetcher | None = None
        self.before_write: Callable[[], Awaitable[None]] | None = None  # stores what a checkpoint must not outrun
        self.written_step: int | None = None
        self._written: SnapshotId | None = None
        self._files: dict[tuple[int, int], SnapshotFile] = {}  # by slot and owner
        self._lent: list[HeldSnapshot] = []
        self._is_on_disk = self._is_hurried = False
        self._returned, self._committed, self._urgent = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._writing, self._reserving = asyncio.Lock(), asyncio.Lock()

    def held(self) -> list[HeldSnapshot]:
        """Return the snapshots that are here, the latest first."""
        return [one for one in (self.latest, self._previous) if one and (one is self.latest or one.is_intact())]

    def find(self, id: SnapshotId | None) -> HeldSnapshot | None:
        """Return this snapshot, if it is here."""
        return next((one for one in self.held() if one.id == id), None)

    def go_back_to(self, id: SnapshotId | None) -> None:
        """Forget the snapshots after the one that the job goes on from, since some of their parts are missing."""
        kept = [one for one in self.held() if id and one.id <= id]
        self.latest = kept[0] if kept else None
        self._previous = kept[1] if kept[1:] and kept[0].id == id else None
        self._is_hurried = False

    async def check_latest(self) -> None:
        """If the latest is a checkpoint that has been damaged since it was opened, take the one before."""
        if self._previous and await _is_damaged(self._previous):
            self._previous = None
        if self.latest and await _is_damaged(self.latest):
            self.latest = None
            await self.look_on_disk()

    async def look_on_disk(self, after: int | None = None) -> None:
        """Take the newest checkpoint as the latest snapshot, if it is from a later step than that, or than `after`."""
        if after is None:
            after = self.latest.id.step if self.latest else -1
        found = await asyncio.to_thread(self._checkpoints.open_newest, after)
        if not found:
            return
        (step, checksum, _), fd = found
        file, spans = SnapshotFile(fd, is_buffer=False), []
        with suppress(CoveyError):  # whoever reads it next says so
            spans = parts_in(read_header(fd))
        parts = {rank: file.extent(*span) for rank, span in enumerate(spans)}
        id, common = SnapshotId(step, checksum=checksum), file.extent(0, spans[0][0] if spans else file.size)
        self.latest, self._previous = HeldSnapshot(id, common, None, len(parts), parts), None
        self._written, self.written_step = id, step

    async def reserve(self, size: int, slack: int = 0, local_rank: int = 0) -> tuple[int, int]:
        """Return the slot that does not hold the latest, and a rank's buffer there, with room for `size` bytes."""
        async with self._reserving:
            while any(one.slot == self._spare and not (self._is_hurried and one.part_count) for one in self._lent):
                self._returned.clear()
                await self._returned.wait()
            slot = self._spare
            return slot, (await self._file(slot, local_rank, size, slack)).fd

    async def reserve_for_copy(self, held: HeldSnapshot, number: int, size: int, slack: int) -> SnapshotFile:
        """Return the buffer for one of the neighbour's parts of a snapshot that has just been committed."""
        assert held.slot is not None
        file = await self._file(held.slot, _COPIES - number, size, slack)
        file.change_stamp()
        return file

    def hurry(self) -> None:
        """Let the workers' last save have its buffers, even if a sharded checkpoint is still being made from them."""
        self._is_hurried = True
        self._returned.set()

    def commit(
        self,
        id: SnapshotId,
        size: int,
        *,
        urgent: bool = False,
        part_count: int = 0,
        parts: Mapping[int, tuple[int, int, int]] | None = None,
        tails: Mapping[int, PartTail] | None = None,
    ) -> None:
        """Make the reserved buffers the latest snapshot. An `urgent` one goes to the disk as soon as that is free.

        `parts` has, by rank, the local rank whose buffer the part is in, and its start and size there.
        """
        slot = self._spare
        extents = {rank: self._files[slot, local].extent(*span) for rank, (local, *span) in (parts or {}).items()}
        self._previous = self.latest if len(extents) < part_count else None
        self.latest = HeldSnapshot(id, self._files[slot, 0].extent(0, size), slot, part_count, extents, {}, tails or {})
        self.write_soon(urgent=urgent)

    def write_soon(self, *, urgent: bool = False) -> None:
        """Have the latest snapshot written in the background, if that is this node's task and has not been done."""
        self._committed.set()
        if urgent:
            self._urgent.set()

    @contextmanager
    def lent(self, held: HeldSnapshot) -> Iterator[None]:
        """Lend out a snapshot for reading. Its buffers are not given to the workers meanwhile."""
        self._lent.append(held)
        try:
            yield
        finally:
            self._lent.remove(held)
            self._returned.set()

    async def keep_writing(self) -> None:
        """Write new snapshots to the disk until cancelled, with a rest after each."""
        complain = RepeatFilter(lambda why: say(f"covey: {why}; training goes on, and the next one will be tried"))
        while True:
            await self._committed.wait()
            self._committed.clear()
            self._urgent.clear()
            began = time.monotonic()
            try:
                await asyncio.shield(self.flush())
            except CoveyError as error:
                complain(error)
            rest = min(max((time.monotonic() - began) * _REST_FACTOR, _LEAST_REST_SECONDS), _MOST_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._urgent.wait(), rest)

    async def flush(self, *, in_any_case: bool = False) -> bool:
        """Write the latest snapshot to the disk, if that is this node's task and has not been done.

        Return False if some of its parts are gone. The snapshot before is then written in its place.
        """
        async with self._writing:
            latest = self.latest
            if not (latest and (in_any_case or (self.writes_sharded if latest.part_count else self.writes))):
                return True
            for held in self.held():
                with suppress(SnapshotGone):
                    if held.id != self._written and held.slot is not None:
                        await self._write(held)
                    return held is latest
            return False

    async def write_if_possible(self) -> None:
        """Write the latest snapshot to the disk, whoever's task that is, unless parts are gone or the disk fails."""
        with suppress(CoveyError):
            await asyncio.shield(self.flush(in_any_case=True))

    async def _write(self, held: HeldSnapshot) -> None:
        loop = asyncio.get_running_loop()
        with ExitStack() as loan:
            loan.enter_context(self.lent(held))
            if self.before_write:
                await self.before_write()
            fill = partial(self._fill, held, loop, loan.close)
            try:
                await asyncio.to_thread(self._checkpoints.write, held.id.step, fill)
            except OSError as error:
                folder = self._checkpoints.folder
                raise DiskError(f"cannot write a checkpoint to {folder}: {error.strerror}") from None
        self._written, self.written_step = held.id, held.id.step

    def _fill(self, held: HeldSnapshot, loop: asyncio.AbstractEventLoop, release: Callable[[], None], fd: int) -> None:
        """Write all of a snapshot into a file, on a thread. Other nodes' parts pass through, a piece at a time."""
        held.common.copy_to(fd, 0)
        missing = dict(enumerate(parts_in(read_header(fd)))) if held.part_count else {}
        for rank, extent in held.all_parts().items():
            extent.copy_to(fd, missing.pop(rank)[0])
        if missing:
            asyncio.run_coroutine_threadsafe(self._fetch(held.id, fd, missing), loop).result()
        loop.call_soon_threadsafe(release)  # which is long before the disk is done

    async def _fetch(self, id: SnapshotId, fd: int, spans: Mapping[int, tuple[int, int]]) -> None:
        if not self.fetch_parts:
            raise SnapshotGone
        await self.fetch_parts(id, fd, spans)

    @property
    def _spare(self) -> int:
        return 1 if self.latest and self.latest.slot == 0 else 0

    async def _file(self, slot: int, owner: int, size: int, slack: int) -> SnapshotFile:
        """Return an owner's buffer in a slot, which grows if it is too small."""
        size += STAMP_BYTES
        old = self._files.get((slot, owner))
        if not old or old.size < size:
            self._files.pop((slot, owner), None)  # in case it is left half grown
            others = {other: file.size for (_, other), file in self._files.items() if other != owner}
            wanted = (size + slack) * (1 if (1 - slot, owner) in self._files else 2) - (old.size if old else 0)
            in_all = 2 * (size + slack + sum(others.values()))
            self._files[slot, owner] = await asyncio.to_thread(self._allocate, old, size + slack, wanted, in_all)
        return self._files[slot, owner]

    def _allocate(self, old: SnapshotFile | None, size: int, wanted: int, in_all: int) -> SnapshotFile:
        """Allocate a buffer all at once, since a mapped page that cannot be had later would kill the worker.

        Its owner wants `wanted` bytes more for both slots, and the node will then have `in_all`.
        """
        fits = wanted < 0.8 * linux.spare_memory() and (self._most_memory is None or in_all <= self._most_memory)
        if fits and not self._is_on_disk:
            with suppress(OSError):
                if not old:
                    return _filled(linux.memory_file("covey-snapshot"), size)
                old.grow(size)
                return old
        folder = self._checkpoints.folder
        if not self._is_on_disk:
            both = show_size(max(in_all, 1 << 20))
            say(f"covey: too little shared memory for two snapshots, {both} in all; using the disk, in {folder}")
        self._is_on_disk = True
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                return _holding(_filled(os.dup(file.fileno()), size), old)
        except OSError as error:
            raise CoveyError(f"no room for a snapshot of {show_size(size)} in {folder}: {error.strerror}") from None


async def _is_damaged(held: HeldSnapshot) -> bool:
    return held.slot is None and not await asyncio.to_thread(is_whole, held.fd, held.id.checksum)


def _holding(file: SnapshotFile, old: SnapshotFile | None) -> SnapshotFile:
    """Give a new buffer what the one that it replaces has held, and its stamp."""
    if old:
        old.extent(0, old.size).copy_to(file.fd, 0)
        os.pwrite(file.fd, old.stamp(), file.size - STAMP_BYTES)
    return file


def _filled(fd: int, size: int) -> SnapshotFile:
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError:
        os.close(fd)
        raise
    return SnapshotFile(fd, is_buffer=True)
