"""Where uploads wait until a job or a report claims them. Each caller has its own, and sees no other."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from covey.coordinator.store.database import Conflict
from covey.core.storage import files
from covey.core.storage.blobs import BlobStore, CorruptTransfer, DamagedBlob, PartialBlob
from covey.protocol.messages import Upload

T = TypeVar("T")

MAX_WAITING = 32  # for each caller; the oldest makes room
KEPT_SECONDS = 3600.0
_BATCH_BYTES = 512 << 10
_BATCH_PIECES = 256
_QUIET_SECONDS = 0.1
_DRAIN_LOOKS = 20
_UPDATES = "updates"  # has an empty file JOB.CALLER.DIGEST for each upload that may be a secret exchange's update


class _Writer:
    """One request's turn at an upload. A request over a link that was cut may linger, so a newer one takes over."""

    def __init__(self) -> None:
        self.draft: PartialBlob | None = None
        self._busy = asyncio.Lock()
        self._is_current = True
        self._retired = asyncio.Event()
        self._batch: list[bytes] = []  # has arrived, and is not written yet
        self._arrivals = 0

    async def add(self, piece: bytes) -> None:
        self._batch.append(piece)
        self._arrivals += 1
        if sum(map(len, self._batch)) >= _BATCH_BYTES or len(self._batch) >= _BATCH_PIECES:
            await self.do(self.write_batch)

    def write_batch(self) -> None:
        batch, self._batch = self._batch, []
        if self.draft:
            self.draft.write(*batch)

    async def drain(self) -> None:
        """Let the request read what had reached this machine when its link was cut."""
        for _ in range(_DRAIN_LOOKS):
            arrivals = self._arrivals
            with suppress(TimeoutError):
                await asyncio.wait_for(self._retired.wait(), _QUIET_SECONDS)
            if self._retired.is_set() or (arrivals == self._arrivals and not self._busy.locked()):
                return

    async def do(self, step: Callable[..., T], *args: object) -> T:
        """Run a step on a thread, so that several uploads use several cores and a slow disk holds up nothing else."""
        async with self._busy:
            if not self._is_current:
                raise Conflict("a newer request has taken this upload over")
            return await asyncio.to_thread(step, *args)

    async def retire(self) -> None:
        """Keep all that has arrived for the next try, and take no more."""
        self._is_current = False
        async with self._busy:
            if self.draft:
                await asyncio.to_thread(self._close, self.draft, self._batch[:])
            self.draft = None
            self._retired.set()

    @staticmethod
    def _close(draft: PartialBlob, batch: list[bytes]) -> None:
        with closing(draft), suppress(OSError):  # what a full disk does not take is sent again
            draft.write(*batch)

    def open(self, path: Path, spares: BlobStore | None) -> PartialBlob:
        path.parent.mkdir(parents=True, exist_ok=True)
        for oldest in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_WAITING]:
            oldest.unlink()
        self.draft = PartialBlob(path, spares, will_sync=True)
        return self.draft


class Inbox:
    """The uploads of all callers, whole or partial, by the id of the caller's token and their digest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[Path, _Writer] = {}

    async def status(self, caller: str, digest: str) -> Upload:
        """How much of an upload is here. It ends any request that is still writing, so that the answer stays true."""
        blobs = self._of(caller)
        await self._retire(blobs.partial_path(digest))
        for path, complete in ((blobs.path(digest), True), (blobs.partial_path(digest), False)):
            with suppress(FileNotFoundError):
                return Upload(received=path.stat().st_size, complete=complete)
        return Upload(received=0, complete=False)

    async def drop_if_damaged(self, caller: str, digest: str) -> None:
        """Delete an upload that has been damaged while it waited, so that whoever asks after it sends it again."""
        if self._of(caller).path(digest).exists():
            try:
                await asyncio.to_thread(self._of(caller).verified_path, digest)
            except (DamagedBlob, FileNotFoundError):
                self.discard(caller, digest)

    async def receive(
        self, caller: str, digest: str, offset: int, pieces: AsyncIterator[bytes], spares: BlobStore | None
    ) -> None:
        """Write the rest of an upload, from `offset`, and check its digest. Raises `Conflict` if either is wrong."""
        blobs = self._of(caller)
        path = blobs.partial_path(digest)
        await self._retire(path)
        writer = self._writers[path] = _Writer()
        try:
            draft = await writer.do(writer.open, path, spares)
            if draft.size != offset:
                raise Conflict(f"{draft.size} bytes of this upload are here, not {offset}")
            async for piece in pieces:
                await writer.add(piece)
            await writer.do(writer.write_batch)
            await writer.do(draft.sync)
            await writer.do(draft.finish, blobs.path(digest), digest)
        except (CorruptTransfer, FileNotFoundError) as error:
            raise Conflict(f"{error}; send it again from the start") from None
        finally:
            await writer.retire()
            if self._writers.get(path) is writer:
                del self._writers[path]

    async def _retire(self, path: Path) -> None:
        while writer := self._writers.get(path):
            await writer.drain()
            await writer.retire()
            if self._writers.get(path) is writer:
                del self._writers[path]

    async def deliver(self, caller: str, digest: str, blobs: BlobStore) -> None:
        """Give an upload a durable place among a job's blobs. It also stays here, until `discard`.

        It replaces a blob of the same name, which may have been damaged since it was stored.
        """
        source = self._of(caller).path(digest)
        if not source.exists():
            raise Conflict(f"the blob {digest} has not been uploaded")
        is_new = not blobs.folder.exists()
        blobs.folder.mkdir(parents=True, exist_ok=True)
        try:
            blobs.path(digest).hardlink_to(source)
        except FileExistsError:
            link = blobs.path(digest).with_suffix(".link")
            link.unlink(missing_ok=True)
            link.hardlink_to(source)
            link.replace(blobs.path(digest))
            link.unlink(missing_ok=True)  # a rename does nothing if the two are one file already
        await asyncio.to_thread(files.sync, blobs.folder, *(blobs.folder.parents[:2] if is_new else ()))

    def discard(self, caller: str, digest: str) -> None:
        """Delete a whole upload."""
        self._of(caller).path(digest).unlink(missing_ok=True)

    @contextmanager
    def receiving_update(self, jobs: Collection[str], caller: str, digest: str) -> Iterator[None]:
        """Mark an upload that may be for a secret exchange of these jobs, so that `erase_updates` deletes it."""
        marks = [self._folder / _UPDATES / f"{job}.{caller}.{digest}" for job in jobs]
        for mark in marks:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        try:
            yield
        finally:
            if not all(mark.exists() for mark in marks):  # the exchange has ended meanwhile
                self._erase(caller, digest)

    def erase_updates(self, job: str) -> None:
        """Delete the uploads for a job's secret exchanges that no report has claimed, whole or not."""
        for mark in list(self._folder.glob(f"{_UPDATES}/{job}.*")):
            self._erase(*mark.name.split(".")[1:])
            mark.unlink(missing_ok=True)

    def _erase(self, caller: str, digest: str) -> None:
        for path in list(self._of(caller).folder.glob(f"{digest}*")):
            path.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Delete the uploads that nobody has claimed in time."""
        for folder in self._folder.glob("*"):
            BlobStore(folder).sweep(older_than=KEPT_SECONDS)

    def _of(self, caller: str) -> BlobStore:
        return BlobStore(self._folder / caller)
