"""The rendezvous, which runs inside the command at the endpoint. It stores nothing, and holds no training state."""

import asyncio
import socket
import time
from contextlib import suppress

from covey.core.console.repeated_errors import RepeatFilter
from covey.core.console.reporting import BAD_USAGE
from covey.core.console.terminal import say
from covey.elastic.launcher.peers.connection import HEARTBEAT_SECONDS, PeerConnection, PeerLost, accept_peers
from covey.elastic.launcher.rendezvous.addresses import is_loopback, is_reachable, outward_address, plain
from covey.elastic.launcher.rendezvous.membership import PORT_ADVICE, Membership
from covey.elastic.launcher.rendezvous.settings import RendezvousSettings
from covey.elastic.messages.rendezvous import ExitOrder, FromRendezvous, NodeAdmitted, NodeReport, RendezvousStatus

_TICK_SECONDS = 0.05


class RendezvousServer:
    """Listens to the nodes, and tells them what `Membership` decides."""

    def __init__(
        self, settings: RendezvousSettings, listener: socket.socket, certificate: str, silence: float, host_id: str
    ) -> None:
        self._host_id = host_id
        self._settings, self._listener, self._certificate, self._silence = settings, listener, certificate, silence
        self._is_on_loopback = is_loopback(listener.getsockname()[0])
        self._membership = Membership(settings.terms, settings.last_call, silence)
        self._connections: dict[str, PeerConnection] = {}
        self._admitted: set[str] = set()
        self._complain = RepeatFilter(lambda why: say(f"covey: {why}"))
        self.has_ended = False

    async def serve(self) -> None:
        """Form generations until the job has ended, and all nodes have heard how."""
        server = await accept_peers(self._listener, self._certificate, self._greet, self._silence)
        try:
            verdict = await self._form_generations()
            self.has_ended = True
            give_up = time.monotonic() + self._silence
            while self._connections and time.monotonic() < give_up:  # a node hangs up once it has heard
                self._tell_all(verdict)
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            server.close()
            for connection in self._connections.values():
                connection.close()

    async def _form_generations(self) -> ExitOrder:
        membership, next_heartbeat = self._membership, 0.0
        while not (verdict := membership.verdict()):
            now = time.monotonic()
            self._admit(now)
            generation = membership.next_generation(now)
            if generation:
                self._tell_all(generation)
            if now >= next_heartbeat:
                next_heartbeat = now + HEARTBEAT_SECONDS
                self._tell_all(RendezvousStatus(len(membership.nodes), membership.is_running()))
            await asyncio.sleep(_TICK_SECONDS)
        return verdict

    def _admit(self, now: float) -> None:
        """Tell the nodes that lack it which job this is. If none knows yet, have the host begin one."""
        job, nodes = self._membership.job, self._membership.nodes.values()
        if not (job or self._membership.may_begin(now)):
            return
        for node in nodes:
            if not node.job and node.id not in self._admitted and (job or node.is_host):
                self._admitted.add(node.id)
                folders = [] if job else [one.folder for one in sorted(nodes, key=lambda one: not one.is_host)]
                home_key = "" if job else self._membership.common_home_key()
                self._connections[node.id].send(NodeAdmitted(job, folders, home_key, self._address_of(node.id)))

    def _address_of(self, id: str) -> str:
        """A machine's own name often stands for loopback there, so its nodes get the address that others have used."""
        address = plain(self._connections[id].writer.get_extra_info("peername")[0])
        if self._is_on_loopback or not is_loopback(address):
            return address
        dialled = (plain(one.writer.get_extra_info("sockname")[0]) for one in self._connections.values())
        return next((one for one in dialled if not is_loopback(one)), None) or outward_address() or address

    async def _greet(self, connection: PeerConnection) -> None:
        with suppress(PeerLost, asyncio.CancelledError):
            node = await connection.receive(NodeReport)
            if node.is_probe and node.id == self._host_id:
                connection.close(farewell=True)
                return
            refusal = self._membership.mismatch(node)
            if node.is_probe:
                claim = "--node-rank 0" if node.rank == 0 else "is_host=true"
                refusal = refusal or f"{claim} is given twice, and the node there has it; only that one may"
            refusal = refusal or await self._await_rank(node, connection)
            if not refusal:
                refusal = await self._listen(node, connection)
            self._complain(f"{node.name} is refused at {self._settings.endpoint}: {refusal}")
            connection.send(ExitOrder(BAD_USAGE, f"refused at {self._settings.endpoint}: {refusal}"))
            while True:  # closing with a report unread could lose the refusal
                await connection.receive(NodeReport)
        connection.close()

    async def _await_rank(self, node: NodeReport, connection: PeerConnection) -> str | None:
        """Wait until a node that has this one's rank is lost, or shows that it lives. Return the refusal if it does."""
        began = time.monotonic()
        while rival := self._membership.rival(node):
            if self._membership.heard_since(rival.id, began + HEARTBEAT_SECONDS):
                return f"--node-rank {node.rank} is given twice, and {rival.name} has it; give each node its own"
            connection.send(RendezvousStatus(len(self._connections), is_running=False))
            await asyncio.sleep(HEARTBEAT_SECONDS)
        return None

    async def _listen(self, node: NodeReport, connection: PeerConnection) -> str:
        """Pass a node's reports on until it is lost. Return the refusal if it is of another job, or out of reach."""
        id = node.id
        if id in self._connections:  # it has lost that connection before we have
            self._connections[id].close()
        self._connections[id] = connection
        self._admitted.discard(id)
        is_reached = False
        try:
            while not (refusal := self._membership.mismatch(node)):
                is_new = self._membership.is_late(node) and not self._membership.is_member(node)
                if is_new and node.port and not is_reached:  # before the others stop their workers for it
                    is_reached = await is_reachable(node.host, node.port, self._silence)
                    if not is_reached:
                        return f"the job cannot reach this node at {node.host}, port {node.port}; {PORT_ADVICE}"
                if node.id != id or self._connections.get(id) is not connection:
                    raise PeerLost
                self._membership.hear(node, time.monotonic())
                node = await connection.receive(NodeReport)
            return refusal
        finally:
            if self._connections.get(id) is connection:
                del self._connections[id]
                self._membership.drop(id)

    def _tell_all(self, message: FromRendezvous) -> None:
        for connection in self._connections.values():
            connection.send(message)
