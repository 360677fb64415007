"""A node's connection to the rendezvous, which it also hosts if it is at the endpoint."""

import asyncio
import errno
import os
import socket
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, Self

from covey.core.console.reporting import BAD_USAGE, FAILED
from covey.core.console.terminal import printable, say
from covey.core.errors import CoveyError, UsageError, counted
from covey.core.text.units import show_seconds
from covey.elastic.launcher.peers.connection import HEARTBEAT_SECONDS, PeerConnection, PeerLost
from covey.elastic.launcher.peers.tls import peer_context
from covey.elastic.launcher.rendezvous import addresses
from covey.elastic.launcher.rendezvous.keys import KEY_VARIABLE, certificate_from
from covey.elastic.launcher.rendezvous.server import RendezvousServer
from covey.elastic.launcher.rendezvous.settings import RendezvousSettings
from covey.elastic.launcher.timeouts import LauncherTimeouts
from covey.elastic.messages.rendezvous import (
    ExitOrder,
    FromRendezvous,
    GenerationPlanned,
    NodeAdmitted,
    NodeEnding,
    NodeReport,
    NumberedRun,
    RendezvousStatus,
)
from covey.protocol.states import new_id

POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.25
_QUIET_SECONDS = 3.0  # of waiting, before the user is told what for
_MAX_LINE_BYTES = 4 << 20


class RendezvousClient:
    """Keeps this node at the rendezvous for the length of a `with` block, on a thread of its own.

    The caller says what has become of the node with `update`, and reads the latest answers from the attributes.
    """

    def __init__(self, settings: RendezvousSettings, key: str | None, folder: NumberedRun, home_key: str) -> None:
        self.settings, self._has_key, self._certificate = settings, key is not None, certificate_from(key)
        self._tls = peer_context(self._certificate, is_server=False)
        self._silence = LauncherTimeouts.from_environment().silence
        name = printable(socket.gethostname()) + ("" if settings.rank is None else f" (node {settings.rank})")
        self.report = NodeReport(new_id(), name, settings.terms, settings.rank, folder, home_key)
        self.admission: NodeAdmitted | None = None
        self.generation = GenerationPlanned(0, [])
        self.status: RendezvousStatus | None = None  # None while the rendezvous is out of reach
        self.exit_order: ExitOrder | None = None
        self._problem = "nothing answers there"
        self._server: RendezvousServer | None = None
        self._serving: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._connection: PeerConnection | None = None
        self._loop, self._leaving = asyncio.new_event_loop(), asyncio.Event()
        self._updating = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="covey-rendezvous", daemon=True)

    def __enter__(self) -> Self:
        """Begin to look for the rendezvous."""
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Leave the rendezvous. The other nodes are told of an error, which ends a job that has yet to start."""
        if isinstance(error, CoveyError) and self.status and not (self.exit_order or self.report.ending):
            self.update(ending=NodeEnding(BAD_USAGE if isinstance(error, UsageError) else FAILED, str(error), False))
            time.sleep(HEARTBEAT_SECONDS)
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._leaving.set)
        self._thread.join(2 * self._silence)

    def update(self, **changes: Any) -> None:
        """Change fields of this node's report, and send it."""
        with self._updating:
            self.report = replace(self.report, **changes)
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._send_report)

    def meet(self, timeout: float) -> NodeAdmitted | None:
        """Wait for enough nodes, for `timeout` at most unless that is 0. Return None if the job has just finished."""
        began, has_said = time.monotonic(), False
        limit = min(timeout or self.settings.join_timeout, self.settings.join_timeout)
        while not self.admission:
            if self.exit_order and self.exit_order.status:
                raise error_of(self.exit_order)
            if self.exit_order:
                return None
            waited = time.monotonic() - began
            has_enough = self.status and self.status.present >= self.settings.terms.min_nodes
            if waited > limit and not has_enough:
                raise error_of(self.give_up(limit))
            if waited > _QUIET_SECONDS and not has_said:
                say(f"covey: waiting {self.awaited()}")
                has_said = True
            time.sleep(POLL_SECONDS)
        return self.admission

    def awaited(self) -> str:
        """Return what this node is waiting for, in words that follow "waiting"."""
        settings, status = self.settings, self.status
        if not status:
            host = "--node-rank 0" if settings.rank else "the command on that machine"
            advice = " (if that is a service's or a router's address, give one node --rdzv-conf is_host=true)"
            may_lack_host = settings.is_host is None and not self.admission
            return f"for {host} to host the rendezvous at {settings.endpoint}: {self._problem}{advice * may_lack_host}"
        least = settings.terms.min_nodes
        if status.present >= least:
            return f"up to {show_seconds(settings.last_call)} for more than {counted(status.present, 'node')}"
        advice = ", which only this machine can reach (for other machines, name its address in --local-addr)"
        only_here = advice * self._is_for_this_machine()
        return f"for nodes: {status.present} of {least} at {settings.endpoint}{only_here}"

    def give_up(self, seconds: float) -> ExitOrder:
        """Stop waiting for nodes, and return the order that says why."""
        advice = "--rdzv-conf join_timeout=SECONDS sets that time"
        self.exit_order = ExitOrder(
            FAILED, f"gave up after {show_seconds(seconds)} of waiting {self.awaited()}; {advice}"
        )
        return self.exit_order

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._attend())

    async def _attend(self) -> None:
        tasks = [asyncio.create_task(self._stay_connected()), asyncio.create_task(self._keep_reporting())]
        tasks[0].add_done_callback(self._note_crash)
        await self._leaving.wait()
        for task in tasks:
            task.cancel()
        if self._server and self._serving and self._server.has_ended:
            await self._serving

    def _note_crash(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            detail = str(error) if isinstance(error, CoveyError) else f"the rendezvous has failed with {error!r}"
            self.exit_order = ExitOrder(BAD_USAGE if isinstance(error, UsageError) else FAILED, detail)

    async def _stay_connected(self) -> None:
        while not self.exit_order:
            connection = await self._connect()
            if connection:
                try:
                    with suppress(PeerLost):
                        await self._listen(connection)
                finally:
                    self._connection = self.status = None
                    connection.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> PeerConnection | None:
        """Host the rendezvous if that falls to this node, and connect to it. Return None to be called again."""
        settings = self.settings
        found = await addresses.resolve(settings.host)
        ours = [address for address in found if addresses.is_ours(address)]
        is_at_endpoint = bool(ours) or settings.host == socket.gethostname()
        if not found:
            self._problem = "that name is unknown"
        is_taken = False
        if not self._server and (is_at_endpoint if settings.is_host is None else settings.is_host):
            is_taken = not self._host(ours[0] if ours and self._is_for_this_machine() else None)
            if not (is_at_endpoint or is_taken or await self._probe_endpoint()):  # before a second job can begin
                self._watching = asyncio.create_task(self._watch_endpoint())
        return await self._dial((ours or ["127.0.0.1"]) if self._server else found, is_taken=is_taken)

    def _host(self, address: str | None) -> bool:
        """Start the rendezvous. Return False if its port is taken, as by another node on this machine."""
        try:
            listener = addresses.listen_at(address, self.settings.port)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise UsageError(f"cannot listen at {self.settings.endpoint}: {os.strerror(error.errno or 0)}") from None
        self._server = RendezvousServer(self.settings, listener, self._certificate, self._silence, self.report.id)
        self._serving = asyncio.create_task(self._server.serve())
        self._serving.add_done_callback(self._note_crash)
        self.update(is_host=True)
        return True

    async def _watch_endpoint(self) -> None:
        while not self.exit_order:
            await asyncio.sleep(self._silence if self.admission else 2 * HEARTBEAT_SECONDS)
            if await self._probe_endpoint():
                return

    async def _probe_endpoint(self) -> bool:
        """Return whether an endpoint that is not this machine's leads here, as a router's may.

        If it leads to another host, that one orders this node to exit.
        """
        with suppress(UsageError):
            connection = await self._dial(await addresses.resolve(self.settings.host))
            if connection:
                try:
                    connection.send(replace(self.report, is_probe=True))
                    answer = await connection.receive(FromRendezvous)
                    self.exit_order = answer if isinstance(answer, ExitOrder) else self.exit_order
                except PeerLost as lost:
                    return lost.farewell  # from our own rendezvous
                finally:
                    connection.close()
        return False

    async def _dial(self, candidates: list[str], *, is_taken: bool = False) -> PeerConnection | None:
        endpoint = self.settings.endpoint
        for address in candidates:
            try:
                async with asyncio.timeout(self._silence):
                    streams = await asyncio.open_connection(
                        address, self.settings.port, ssl=self._tls, limit=_MAX_LINE_BYTES
                    )
                return PeerConnection(*streams, self._silence)
            except ssl.SSLCertVerificationError:
                ours = "another key than this node, or none" if self._has_key else "a key, and this node has none"
                raise UsageError(
                    f"what answers at {endpoint} has {ours}; give all nodes the same {KEY_VARIABLE} or key file"
                ) from None
            except ConnectionRefusedError:
                self._problem = "nothing answers there"
            except OSError as error:
                if is_taken and not self.admission:
                    raise UsageError(f"another program has the port of {endpoint}; choose another") from None
                is_network = error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH) or isinstance(error, TimeoutError)
                self._problem = "it cannot be reached" if is_network else "another program answers there"
        return None

    async def _listen(self, connection: PeerConnection) -> None:
        self._connection = connection
        self._send_report()
        while not self.exit_order:
            match await connection.receive(FromRendezvous):
                case RendezvousStatus() as status:
                    self.status = status
                case NodeAdmitted() as admission:
                    self.status = self.status or RendezvousStatus(1, is_running=False)
                    self.admission = self.admission or admission
                case GenerationPlanned() as generation if generation.number > self.generation.number:
                    self.generation = generation
                    self.update(generation=generation.number)
                case ExitOrder(status, detail):
                    self.exit_order = ExitOrder(status, printable(detail))

    async def _keep_reporting(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._send_report()

    def _send_report(self) -> None:
        if self._connection:
            self._connection.send(self.report)

    def _is_for_this_machine(self) -> bool:
        return all(map(addresses.is_loopback, (self.settings.host, self.settings.local_address or "localhost")))


def error_of(order: ExitOrder) -> CoveyError:
    """Return the error with which a command exits as this order says."""
    return UsageError(order.detail) if order.status == BAD_USAGE else CoveyError(order.detail)
