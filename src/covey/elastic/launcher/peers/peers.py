"""The leading launcher's connections to all launchers of the current generation, including itself."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.messages.peers import FromLeader, Hello, MemberAddress, ToLeader


class Peers:
    """The leader's connections, with one inbox for all. A member is known by its index in the generation."""

    def __init__(self, members: Sequence[MemberAddress]) -> None:
        self.members = members
        self.connections: dict[int, PeerConnection] = {}
        self._inbox: asyncio.Queue[tuple[int, ToLeader | PeerLost]] = asyncio.Queue()
        self._listeners: list[asyncio.Task[None]] = []
        self._is_closed = False

    def admit(self, connection: PeerConnection, hello: Hello) -> None:
        """Start listening to a member. The connection of a stranger, or a member's second one, is closed."""
        index = next((at for at, member in enumerate(self.members) if member.id == hello.id), None)
        if index is None or index in self.connections or self._is_closed:
            connection.close()
            return
        self.connections[index] = connection
        self._inbox.put_nowait((index, hello))
        self._listeners.append(asyncio.create_task(self._listen(index, connection)))

    def absent(self) -> list[str]:
        """Return the ids of the members that have not connected."""
        return [member.id for index, member in enumerate(self.members) if index not in self.connections]

    def tell_all(self, message: FromLeader) -> None:
        """Send a message to every member that has connected."""
        for connection in self.connections.values():
            connection.send(message)

    async def receive(self, seconds: float) -> tuple[int, ToLeader | None]:
        """Return the next sender and message, or None after so long. Raises `PeerLost` when any member is gone."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                index, message = await self._inbox.get()
            if isinstance(message, PeerLost):
                raise message
            return index, message
        return 0, None

    def close(self, *, farewell: bool) -> None:
        """Close all connections, and admit no more."""
        self._is_closed = True
        for listener in self._listeners:
            listener.cancel()
        for connection in self.connections.values():
            connection.close(farewell=farewell)

    async def _listen(self, index: int, connection: PeerConnection) -> None:
        try:
            while True:
                self._inbox.put_nowait((index, await connection.receive(ToLeader)))
        except PeerLost as lost:
            self._inbox.put_nowait((index, lost))
