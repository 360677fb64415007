"""Passing a snapshot to the ranks whose node lacks it, over the script's own process group.

This is for jobs whose nodes have no key, and whose launchers therefore give no snapshot to whoever calls.
"""

import os

import torch

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.storage import files
from covey.elastic.header import parts_in, read_header
from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.messages.workers import BufferAnswer, BufferRequest, SnapshotRelayed
from covey.elastic.training.world import Collectives

_PIECE_BYTES = 16 << 20


def relay_snapshot(launcher: LauncherConnection, world: Collectives) -> None:
    """Give every rank the snapshot that the job starts from, if some lack it. Every rank has to call this."""
    if launcher.relayed_size is None:
        return
    sizes = [int(size) for size in world.gathered(str(launcher.relayed_size).encode())]
    launcher.relayed_size = None
    size = max(sizes)
    if not size:
        raise CoveyError("no rank of this process group has the snapshot that the job goes on from")
    source, held = sizes.index(size), launcher.snapshot
    keeps_for_node = held is None and os.environ["LOCAL_RANK"] == "0"
    fd = (
        _node_buffer(launcher, size)
        if keeps_for_node
        else linux.memory_file("covey-snapshot")
        if held is None
        else held
    )
    buffer = torch.empty(min(size, _PIECE_BYTES), dtype=torch.uint8, device="cpu")
    for at in range(0, size, _PIECE_BYTES):
        piece = buffer[: size - at]
        if world.rank == source and os.preadv(fd, [piece.numpy().data], at) != len(piece):
            raise CoveyError("the snapshot that the job goes on from has been cut short")
        world.fill_from(piece, source)
        if held is None:
            files.write_chunks(fd, [piece.numpy().data], at)
    if keeps_for_node:
        launcher.channel.send(SnapshotRelayed(size, len(parts_in(read_header(fd)))))
    launcher.snapshot = fd


def _node_buffer(launcher: LauncherConnection, size: int) -> int:
    launcher.buffer_channel.send(BufferRequest(size, 0))
    grant, granted = launcher.buffer_channel.receive(BufferAnswer)
    if not (grant and granted):
        raise CoveyError(grant.error if grant else "the launcher is gone")
    return granted[0]
