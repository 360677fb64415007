"""Moving the parts of sharded snapshots between launchers, so that any one node can be lost.

The members form a ring, and each copies the parts of the one before it, its neighbour, as soon as it has committed its
own. The leader also fetches all parts for each checkpoint. None of this needs the leader's orders, since the last save
of a generation comes after its end.

Of a part's tail, a node that still has a copy of the one before last gets only what has changed.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.elastic.launcher.peers.connection import HEARTBEAT_SECONDS, PeerConnection, PeerLost, send_extent
from covey.elastic.launcher.storage import changes
from covey.elastic.launcher.storage.held import Extent, HeldSnapshot, SnapshotFile, SnapshotGone
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import (
    HandOverDone,
    HandOverRequest,
    MemberAddress,
    OfferedTail,
    PartsAnswer,
    PartsOffer,
    PartsPending,
    PartsRequest,
    SnapshotId,
    StartWorkers,
)
from covey.elastic.messages.workers import PartTail

_WRITE_BYTES = 4 << 20
_HEAD_ROOM_BYTES = 1 << 18


class _CopiedTail(NamedTuple):
    """The tail of a copy: the stamp of the part that it was made from, and where it begins in our buffer."""

    stamp: str
    start: int


class PartExchange:
    """One launcher's side of the exchange. It knows the members of the generation in which it last started workers."""

    def __init__(self, buffers: SnapshotBuffers, silence: float, *, is_possible: bool = True) -> None:
        self.is_possible = is_possible  # launchers that have no key give each other nothing
        self._buffers, self._silence = buffers, silence
        buffers.fetch_parts = self._fetch_for_checkpoint
        self._generation, self._index = GenerationFormed(0, []), 0
        self._running: tuple[int, int] | None = None  # the generation and the attempt of the workers
        self._copying: asyncio.Task[str | None] | None = None  # whose result says what went wrong
        self._copied: SnapshotId | None = None
        self._tails: dict[int | None, dict[int, _CopiedTail]] = {}  # by slot, and by the part's place in the offer
        self._changed = asyncio.Event()

    def begin(self, generation: GenerationFormed, start: StartWorkers) -> None:
        """Note that this node's workers start."""
        self._generation, self._index = generation, start.node_rank
        self._running, self._tails = (start.generation, start.attempt), {}
        if self._copying and not self._buffers.find(self._copied):  # of a save that the job does not go on from
            self._copying.cancel()
            self._copying = None
        self._buffers.writes_sharded = not start.node_rank
        if self._buffers.latest and self._buffers.latest.part_count:  # the node that was to write it may be gone
            self._buffers.write_soon()

    def note_commit(self) -> None:
        """Note that this node's workers have saved. If that was sharded, begin to copy the neighbour's parts."""
        held = self._buffers.latest
        if held and held.part_count and len(self._generation.members) > 1:
            self._copied, self._copying = held.id, asyncio.create_task(self._copy(held))
        self._notify()

    def note_workers_gone(self) -> None:
        """Note that no more saves will come from this start."""
        self._running = None
        self._notify()

    async def await_copy(self) -> None:
        """Wait for the copy in progress. Raises `CoveyError` if it has failed, and the workers that saved still run."""
        copying, id = self._copying, self._copied
        trouble = await asyncio.shield(copying) if copying else None
        if trouble and id and (id.generation, id.attempt) == self._running:
            raise CoveyError(trouble)

    async def serve(self, connection: PeerConnection, request: PartsRequest | HandOverRequest) -> None:
        """Answer another launcher."""
        await _while_pending(connection, self._await_save(request.id))
        if isinstance(request, HandOverRequest):
            await _while_pending(connection, self._take_over(connection, request))
            return
        held = self._buffers.find(request.id)
        if not held:
            connection.send(PartsOffer([]))
            return
        asked = set(held.parts if request.ranks is None else request.ranks)
        extents = {rank: extent for rank, extent in held.all_parts().items() if rank in asked}
        extents = dict(sorted(extents.items()))
        tails = {
            rank: OfferedTail(rank, extent.stamp.hex(), _as_offered(held.tails[rank], extent, request.copies or {}))
            for rank, extent in extents.items()
            if rank in held.tails
        }
        with self._buffers.lent(held), suppress(SnapshotGone):  # the caller sees the connection end too soon
            connection.send(PartsOffer([(rank, extent.size) for rank, extent in extents.items()], [*tails.values()]))
            for rank, extent in extents.items():
                if rank in tails and tails[rank].tail.base:
                    await self._send_changes(connection, extent, tails[rank].tail)
                else:
                    await send_extent(connection, extent, self._silence)

    async def hand_over(self) -> bool:
        """See the latest snapshot onto a disk before this launcher exits, and stay while others need its parts.

        Return False if this node was to write it, and some of its parts are gone.
        """
        latest, members = self._buffers.latest, self._generation.members
        if not (latest and latest.part_count):
            return await self._buffers.flush()
        await self.await_copy()
        is_written = True
        # After a loss, the first member that is left writes it.
        for index, member in enumerate(members if self._buffers.writes else members[:1]):
            if index == self._index:
                is_written = await self._buffers.flush(in_any_case=True)
                break
            if await self._ask_to_take_over(member, HandOverRequest(latest.id, self._generation.number, True)):
                break
        if len(members) > 1:
            keeper = members[(self._index + 1) % len(members)]
            await self._ask_to_take_over(keeper, HandOverRequest(latest.id, self._generation.number, False))
        return is_written

    async def _await_save(self, id: SnapshotId) -> None:
        """Wait for as long as this node's workers may yet finish that snapshot."""
        while self._running == (id.generation, id.attempt):
            latest = self._buffers.latest
            if latest and (latest.id.generation, latest.id.attempt) == self._running and latest.id.serial >= id.serial:
                return
            await self._changed.wait()

    async def _take_over(self, connection: PeerConnection, request: HandOverRequest) -> None:
        try:
            if self._generation.number <= request.generation:  # otherwise the job has gone on without the caller
                with suppress(CoveyError):
                    await self.await_copy()
                if request.wants_checkpoint:
                    await asyncio.shield(self._buffers.flush(in_any_case=True))
            connection.send(HandOverDone())
        except CoveyError as error:
            connection.send(HandOverDone(str(error)))

    async def _ask_to_take_over(self, member: MemberAddress, request: HandOverRequest) -> bool:
        """Return whether the member has answered."""
        with suppress(PeerLost):
            async with self._asked(member, request) as (_, answer):
                if isinstance(answer, HandOverDone) and answer.error:
                    raise files.DiskError(f"{member.node} {answer.error}")
                return True
        return False

    async def _copy(self, held: HeldSnapshot) -> str | None:
        neighbour = self._generation.members[self._index - 1]
        before = self._tails.pop(held.slot, {})  # which a copy that fails leaves half written
        after = self._tails[held.slot] = {}
        request = PartsRequest(held.id, copies=dict(before.values()))
        try:
            async with self._asked(neighbour, request) as (
                connection,
                offer,
            ):
                if not (isinstance(offer, PartsOffer) and offer.sizes and self._buffers.find(held.id)):
                    raise PeerLost
                copies, tails = {}, {one.rank: one for one in offer.tails or ()}
                for number, (rank, size) in enumerate(offer.sizes):
                    tail = tails[rank].tail if rank in tails else PartTail(0)
                    start = _tail_start(size, tail, before.get(number))
                    slack = size // 256 + tail.size // 8
                    file = await self._buffers.reserve_for_copy(held, number, start + tail.size, slack)
                    copies[rank] = file.extent(start + tail.size - size, size)
                    await self._receive_part(connection, copies[rank], tail)
                    if rank in tails:
                        after[number] = _CopiedTail(tails[rank].stamp, start)
                held.copies = copies
        except PeerLost:
            return f"the shards of step {held.id.step:,} could not be copied from {neighbour.node}"
        except (CoveyError, OSError) as error:
            return str(error)
        return None

    async def _fetch_for_checkpoint(self, id: SnapshotId, fd: int, spans: Mapping[int, tuple[int, int]]) -> None:
        missing, file = dict(spans), SnapshotFile(os.dup(fd), is_buffer=False)
        for index, member in enumerate(self._generation.members):
            if index == self._index or not missing:
                continue
            with suppress(PeerLost):
                async with self._asked(member, PartsRequest(id, sorted(missing))) as (connection, offer):
                    for rank, size in offer.sizes if isinstance(offer, PartsOffer) else ():
                        if rank not in missing or size != missing[rank][1]:
                            raise PeerLost
                        await self._receive(connection, file, *missing[rank])
                        del missing[rank]
        if missing:
            raise SnapshotGone

    @asynccontextmanager
    async def _asked(
        self, member: MemberAddress, request: PartsRequest | HandOverRequest
    ) -> AsyncIterator[tuple[PeerConnection, PartsAnswer]]:
        connection = await PeerConnection.connect(member.host, member.port, self._generation.certificate, self._silence)
        try:
            connection.send(request)
            while isinstance(answer := await connection.receive(PartsAnswer), PartsPending):
                pass
            yield connection, answer
        finally:
            connection.close()

    async def _send_changes(self, connection: PeerConnection, part: Extent, tail: PartTail) -> None:
        """Send a part up to its tail, then the list of the tail's changes, and then their bytes."""
        head, listed = part.size - tail.size, part.within(part.size, tail.listed)
        await send_extent(connection, part.within(0, head), self._silence)
        await send_extent(connection, listed, self._silence)
        for stretches in changes.in_batches(listed.read(0, listed.size) if listed.size else b"", tail.size):
            connection.writer.write(await asyncio.to_thread(changes.gather, part.within(head, tail.size), stretches))
            async with asyncio.timeout(6 * self._silence):
                await connection.writer.drain()

    async def _receive_part(self, connection: PeerConnection, copy: Extent, tail: PartTail) -> None:
        head = copy.size - tail.size
        await self._receive(connection, copy.file, copy.start, head if tail.base else copy.size)
        if not tail.base:
            return
        try:
            for stretches in changes.in_batches(b"".join(await self._pieces(connection, tail.listed)), tail.size):
                data = b"".join(await self._pieces(connection, sum(size for _, size in stretches)))
                await asyncio.to_thread(changes.scatter, copy.within(head, tail.size), stretches, data)
        except ValueError:
            raise PeerLost from None

    async def _receive(self, connection: PeerConnection, file: SnapshotFile, start: int, size: int) -> None:
        """Write the next bytes that arrive into a file. That is done on a thread, since a disk may stall."""
        for at in range(0, size, _WRITE_BYTES):
            pieces = await self._pieces(connection, min(_WRITE_BYTES, size - at))
            await asyncio.to_thread(_write, file, pieces, start + at)

    async def _pieces(self, connection: PeerConnection, size: int) -> list[bytes]:
        pieces = []
        while size:
            pieces.append(await self._next_bytes(connection, size))
            size -= len(pieces[-1])
        return pieces

    async def _next_bytes(self, connection: PeerConnection, most: int) -> bytes:
        with suppress(OSError):
            async with asyncio.timeout(self._silence):
                piece = await connection.reader.read(most)
            if piece:
                return piece
        raise PeerLost

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _as_offered(tail: PartTail, part: Extent, copies: Mapping[str, int]) -> PartTail:
    """A tail keeps its base if the caller has a copy of that, with room for the rest of the part."""
    return tail if tail.base and part.size - tail.size <= copies.get(tail.base, -1) else PartTail(tail.size)


def _tail_start(size: int, tail: PartTail, before: _CopiedTail | None) -> int:
    """Return where a part's tail goes in the buffer for its copy. What comes before a tail gets room to grow."""
    head = size - tail.size
    if not tail.base:
        return head + (head // 16 + _HEAD_ROOM_BYTES if tail.size else 0)
    if not (before and before.stamp == tail.base and head <= before.start):
        raise PeerLost
    return before.start


def _write(file: SnapshotFile, pieces: list[bytes], at: int) -> None:
    """It takes the file and not its descriptor, which must stay open even if the caller is cancelled."""
    files.write_chunks(file.fd, pieces, at)


async def _while_pending(connection: PeerConnection, work: Coroutine[Any, Any, None]) -> None:
    """Do some work, and meanwhile keep the caller from taking us for lost."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            if connection.reader.at_eof():
                raise PeerLost
            connection.send(PartsPending())
        task.result()
    finally:
        task.cancel()
