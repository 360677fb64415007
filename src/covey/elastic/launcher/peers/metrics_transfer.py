"""Copying `metrics.jsonl` to a launcher that has missed some steps, together with the snapshot that it lacks."""

import asyncio

from covey.elastic.launcher.peers.connection import PeerConnection
from covey.elastic.launcher.storage.metrics_log import MetricsLog
from covey.elastic.messages.peers import MemberAddress, MetricsPiece, MetricsRequest

_PIECE_BYTES = 256 << 10


async def give_metrics(connection: PeerConnection, metrics: MetricsLog, silence: float) -> None:
    """Send this launcher's metrics, which are ASCII."""
    text = metrics.text()
    for at in [*range(0, len(text), _PIECE_BYTES), len(text)]:
        connection.send(MetricsPiece(text[at : at + _PIECE_BYTES].decode()))
        async with asyncio.timeout(6 * silence):
            await connection.writer.drain()
        await asyncio.sleep(0)  # for the heartbeats


async def fetch_metrics(
    peer: MemberAddress, certificate: str, member: str, metrics: MetricsLog, silence: float
) -> None:
    """Replace our metrics with a peer's. Raises `PeerLost` if the copy fails."""
    connection = await PeerConnection.connect(peer.host, peer.port, certificate, silence)
    try:
        connection.send(MetricsRequest(member))
        pieces = []
        while piece := (await connection.receive(MetricsPiece)).text:
            pieces.append(piece.encode(errors="replace"))
    finally:
        connection.close()
    await metrics.replace(b"".join(pieces))
