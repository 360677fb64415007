"""Lines of JSON between launchers, and snapshots from one to another. Between machines they go over TLS."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from covey.core.console.terminal import say
from covey.core.storage import files
from covey.elastic.launcher.peers.tls import peer_context
from covey.elastic.launcher.storage.held import Extent, SnapshotGone
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.launcher.timeouts import LauncherTimeouts
from covey.elastic.messages.codec import M, MalformedMessage, Message, decode, encode
from covey.elastic.messages.peers import Farewell, MemberAddress, SnapshotId, SnapshotOffer, SnapshotRequest

HEARTBEAT_SECONDS = 0.5
MAX_LINE_BYTES = 32 << 20
_PIECE_BYTES = 256 << 10  # larger ones fall out of the cache while they are encrypted
_FAREWELL = encode(Farewell())


class PeerLost(Exception):
    """The other side is gone. After a farewell, the workers can still stop together and save."""

    def __init__(self, farewell: bool = False) -> None:
        self.farewell = farewell


class PeerConnection:
    """A connection that carries one message on each line. After `silence` seconds without one, the peer is lost."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence: float | None) -> None:
        self.reader, self.writer, self.silence = reader, writer, silence

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        """Wrap a socket to a process on this machine, or to this one. Its silence never counts as a loss."""
        return cls(*await asyncio.open_connection(sock=end, limit=MAX_LINE_BYTES), None)

    @classmethod
    async def connect(cls, host: str, port: int, certificate: str, silence: float = LauncherTimeouts.silence) -> Self:
        """Connect to another launcher of the job that has this certificate."""
        tls = peer_context(certificate, is_server=False)
        try:
            async with asyncio.timeout(silence):
                return cls(*await asyncio.open_connection(host, port, ssl=tls, limit=MAX_LINE_BYTES), silence)
        except OSError:
            raise PeerLost from None

    def send(self, message: Message) -> None:
        """Queue a message. A peer that is gone shows only in `receive`."""
        if not self.writer.is_closing():
            self.writer.write(encode(message) + b"\n")

    async def receive(self, expected: type[M]) -> M:
        """Wait for a message. Raises `PeerLost` if the peer is gone, stays silent, or sends anything unexpected."""
        try:
            async with asyncio.timeout(self.silence):
                line = await self.reader.readline()
        except (OSError, ValueError):
            raise PeerLost from None
        if line.rstrip() == _FAREWELL:
            raise PeerLost(farewell=True)
        try:
            return decode(line, expected)
        except MalformedMessage as error:
            if line.endswith(b"\n"):  # otherwise the peer has died before or while it wrote
                say(f"covey: a peer is taken for lost, since {error}; do all nodes have the same version of Covey?")
            raise PeerLost from None

    def close(self, *, farewell: bool = False) -> None:
        """Close the connection. A `farewell` tells the peer that this is on purpose."""
        if farewell:
            self.send(Farewell())
        if not self.writer.is_closing():
            self.writer.close()


async def accept_peers(
    listener: socket.socket,
    certificate: str,
    greet: Callable[[PeerConnection], Awaitable[None]],
    silence: float = LauncherTimeouts.silence,
) -> asyncio.Server:
    """Call `greet` for each launcher that connects and has this certificate. Nobody else gets that far."""
    return await asyncio.start_server(
        lambda reader, writer: greet(PeerConnection(reader, writer, silence)),
        sock=listener,
        limit=MAX_LINE_BYTES,
        ssl=peer_context(certificate, is_server=True),
        ssl_handshake_timeout=silence,
    )


async def give_snapshot(
    connection: PeerConnection,
    buffers: SnapshotBuffers,
    id: SnapshotId | None,
    silence: float = LauncherTimeouts.silence,
) -> None:
    """Send a snapshot, or the common part of a sharded one, if this node has it."""
    held = buffers.find(id) if id else buffers.latest
    if held:
        with buffers.lent(held), suppress(SnapshotGone):  # the caller sees the connection end too soon
            connection.send(SnapshotOffer(held.id, held.size, held.part_count))
            await send_extent(connection, held.common, silence)


async def send_extent(connection: PeerConnection, extent: Extent, silence: float) -> None:
    """Send some of a snapshot. Raises `SnapshotGone` rather than send bytes that have been written over."""
    for at in range(0, extent.size, _PIECE_BYTES):
        connection.writer.write(extent.read(at, _PIECE_BYTES))
        async with asyncio.timeout(6 * silence):
            await connection.writer.drain()
        await asyncio.sleep(0)  # `drain` lets no heartbeat out while the other side keeps up


async def fetch_snapshot(
    peer: MemberAddress,
    certificate: str,
    id: SnapshotId,
    buffers: SnapshotBuffers,
    silence: float = LauncherTimeouts.silence,
) -> None:
    """Copy this snapshot from a peer into our buffers. Raises `PeerLost` if it has another, or the copy fails."""
    connection = await PeerConnection.connect(peer.host, peer.port, certificate, silence)
    try:
        connection.send(SnapshotRequest(id))
        offer = await connection.receive(SnapshotOffer)
        if offer.id != id:
            raise PeerLost
        fd, at = (await buffers.reserve(offer.size))[1], 0
        while at < offer.size:
            async with asyncio.timeout(silence):
                piece = await connection.reader.read(offer.size - at)
            if not piece:
                raise PeerLost
            at = files.write_chunks(fd, [piece], at)
        buffers.commit(id, offer.size, part_count=offer.part_count)
    except OSError:
        raise PeerLost from None
    finally:
        connection.close()
