"""A node's two buffers for snapshots, which outlive its workers. One always holds the latest, whole."""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from covey.core import linux
from covey.core.complaints import Complaints
from covey.core.errors import CoveyError
from covey.core.files import DiskError
from covey.core.terminal import say
from covey.core.units import show_size
from covey.elastic.launching.checkpoints import Checkpoints, is_whole

_LEAST_REST_SECONDS, _MOST_REST_SECONDS = 2.0, 600.0
_REST_FACTOR = 100  # so that the disk is written to for 1% of the time


class Mark(NamedTuple):
    """Names a snapshot, the same on every node. The greatest is the one to go on from."""

    step: int
    generation: int = 0
    attempt: int = 0
    serial: int = 0
    checksum: str = ""  # of one that was found on disk


class Held(NamedTuple):
    mark: Mark
    fd: int
    size: int
    slot: int | None  # None for a file on disk


class Vault:
    def __init__(self, checkpoints: Checkpoints, most_memory: int | None) -> None:
        self._checkpoints, self._most_memory = checkpoints, most_memory
        self.latest: Held | None = None
        self.writes = False  # one node's copy on disk is enough
        self.written_step: int | None = None
        self._written: Mark | None = None
        self._fds: dict[int, int] = {}
        self._readers = [0, 0]
        self._is_on_disk = False
        self._returned, self._news, self._urgent = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._writing, self._reserving = asyncio.Lock(), asyncio.Lock()

    async def check_latest(self) -> None:
        """If the latest is a checkpoint that has been damaged since it was opened, take the one before."""
        held = self.latest
        if held and held.slot is None and not await asyncio.to_thread(is_whole, held.fd, held.mark.checksum):
            os.close(held.fd)
            self.latest = None
            await self.look_on_disk()

    async def look_on_disk(self) -> None:
        after = self.latest.mark.step if self.latest else -1
        if found := await asyncio.to_thread(self._checkpoints.open_newest, after):
            (step, checksum, _), fd = found
            self._replace(Held(Mark(step, checksum=checksum), fd, os.fstat(fd).st_size, None))
            self._written, self.written_step = Mark(step, checksum=checksum), step

    async def reserve(self, size: int, slack: int = 0) -> tuple[int, int]:
        """The slot and the file of the buffer that does not hold the latest."""
        async with self._reserving:
            while self._readers[self._spare]:
                self._returned.clear()
                await self._returned.wait()
            slot = self._spare
            if slot not in self._fds or os.fstat(self._fds[slot]).st_size < size:
                if slot in self._fds:
                    os.close(self._fds.pop(slot))
                self._fds[slot] = await asyncio.to_thread(self._allocate, size + slack)
            return slot, self._fds[slot]

    def commit(self, mark: Mark, size: int, *, urgent: bool = False) -> None:
        """The reserved buffer is whole."""
        self._replace(Held(mark, self._fds[self._spare], size, self._spare))
        self._news.set()
        if urgent:
            self._urgent.set()

    @contextmanager
    def lent(self) -> Iterator[Held]:
        held = self.latest
        assert held
        fd, slots = os.dup(held.fd), [] if held.slot is None else [held.slot]
        for slot in slots:
            self._readers[slot] += 1
        try:
            yield held._replace(fd=fd)
        finally:
            os.close(fd)
            for slot in slots:
                self._readers[slot] -= 1
            self._returned.set()

    async def keep_writing(self) -> None:
        complain = Complaints(lambda why: say(f"covey: {why}; training goes on, and the next one will be tried"))
        while True:
            await self._news.wait()
            self._news.clear()
            self._urgent.clear()
            began = time.monotonic()
            try:
                await asyncio.shield(self.flush())
            except CoveyError as error:
                complain(error)
            rest = min(max((time.monotonic() - began) * _REST_FACTOR, _LEAST_REST_SECONDS), _MOST_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._urgent.wait(), rest)

    async def flush(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._writing:
            if not (self.writes and self.latest and self.latest.mark != self._written):
                return
            with ExitStack() as loan:
                mark, fd, size, _ = loan.enter_context(self.lent())
                try:
                    await asyncio.to_thread(
                        self._checkpoints.write, mark.step, fd, size, lambda: loop.call_soon_threadsafe(loan.close)
                    )
                except OSError as error:
                    folder = self._checkpoints.folder
                    raise DiskError(f"cannot write a checkpoint to {folder}: {error.strerror}") from None
            self._written, self.written_step = mark, mark.step

    @property
    def _spare(self) -> int:
        return 1 if self.latest and self.latest.slot == 0 else 0

    def _replace(self, held: Held) -> None:
        if self.latest and self.latest.slot is None:
            os.close(self.latest.fd)
        self.latest = held

    def _allocate(self, size: int) -> int:
        """All at once, since a mapped page that cannot be had later would kill the worker."""
        wanted = size * (2 - len(self._fds))
        fits = wanted < 0.8 * linux.spare_memory() and (self._most_memory is None or 2 * size <= self._most_memory)
        if fits and not self._is_on_disk:
            with suppress(OSError):
                return _filled(linux.memory_file("covey-snapshot"), size)
        folder = self._checkpoints.folder
        if not self._is_on_disk:
            both = show_size(max(2 * size, 1 << 20))
            say(f"covey: too little shared memory for two snapshots, {both} in all; using the disk, in {folder}")
        self._is_on_disk = True
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                return _filled(os.dup(file.fileno()), size)
        except OSError as error:
            raise CoveyError(f"no room for a snapshot of {show_size(size)} in {folder}: {error.strerror}") from None


def _filled(fd: int, size: int) -> int:
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError:
        os.close(fd)
        raise
    return fd
