"""The launcher's program on a node. The node relays between it and the coordinator, so the launcher has no token."""

import asyncio
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.storage.files import short_name
from covey.elastic.launcher.launcher import Launcher
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.node import (
    FilesRestored,
    FromNode,
    GenerationFormed,
    LaunchOutcome,
    StacksTaken,
    StacksWanted,
    StateCarried,
)
from covey.protocol.states import ExitCause


def main() -> None:
    """Connect to the node at the socket that the last argument names, and run the launcher that it describes."""
    linux.keep_freed_memory(8 << 20)  # TLS takes a new buffer for each piece of a snapshot
    node = socket.socket(socket.AF_UNIX)
    with short_name(Path(sys.argv[-1])) as name:
        node.connect(name)
    asyncio.run(_serve(node))


async def _serve(end: socket.socket) -> None:
    async def listen() -> None:
        with suppress(PeerLost):
            while True:
                match await node.receive(FromNode):
                    case GenerationFormed() as generation:
                        launcher.offer(generation)
                    case StateCarried(number):
                        launcher.carried(number)
                    case FilesRestored(number):
                        launcher.restored(number)
                    case StacksWanted():
                        node.send(StacksTaken(await launcher.stacks()))
        launcher.stop(signal.SIGTERM)

    node = await PeerConnection.over(end)
    try:
        launcher = Launcher(await node.receive(LauncherSettings), node.send)
        listening = asyncio.create_task(listen())
        outcome = await launcher.run(has_peers=True)
        listening.cancel()
    except (CoveyError, OSError) as error:
        outcome = LaunchOutcome(ExitCause.SETUP, f"could not go on: {error}", False)
    except PeerLost:
        return
    node.send(outcome)
    with suppress(OSError):
        node.close()
        await node.writer.wait_closed()
