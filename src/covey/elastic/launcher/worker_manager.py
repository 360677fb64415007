"""A launcher's work in each generation: start and stop this node's workers as the leader says, and report on them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeVar

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.process.activity import ActivityMonitor
from covey.core.process.memory_limit import MemoryLimit
from covey.elastic.launcher.files import unshared
from covey.elastic.launcher.files.sharing import FileSharer
from covey.elastic.launcher.peers.connection import HEARTBEAT_SECONDS, PeerConnection, PeerLost, fetch_snapshot
from covey.elastic.launcher.peers.metrics_transfer import fetch_metrics
from covey.elastic.launcher.peers.part_exchange import PartExchange
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.launcher.storage.job_memory import JobMemory
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.launcher.workers.fork_server import ForkServer
from covey.elastic.launcher.workers.group import WorkerGroup
from covey.elastic.launcher.workers.output import WorkerOutput
from covey.elastic.launcher.workers.stacks import stack_of
from covey.elastic.messages.files import FilesPlanned, FilesShared
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import (
    AbortWorkers,
    AttemptFailure,
    FromLeader,
    Heartbeat,
    Hello,
    JobEnded,
    LastSaveVerdict,
    MemberReady,
    ProgressReport,
    RankEnded,
    RankFailed,
    RankMetrics,
    RankShardAnswer,
    RankShardRequest,
    ScriptCheckpoint,
    StartWorkers,
    ToLeader,
    WorkersFinished,
)
from covey.elastic.messages.workers import ShardAnswer
from covey.protocol.states import ExitCause

_SPARES_AFTER_SECONDS = 1.0  # from a start, which has better uses for the processors
_GAUGE_REST_FACTOR = 500

Order = TypeVar("Order", bound=FromLeader)


class WorkerManager:
    """Runs this node's workers on the leader's orders. Every launcher has one, the leading launcher too."""

    def __init__(self, settings: LauncherSettings, buffers: SnapshotBuffers, memory: JobMemory) -> None:
        self._settings, self._buffers, self._memory = settings, buffers, memory
        self._count = settings.count_workers()
        self.fork_server = ForkServer(settings, self._count)
        self._output = WorkerOutput(settings, self._count)
        self.files = FileSharer(settings, self._count)
        self.parts = PartExchange(buffers, settings.timeouts.silence, is_possible=settings.serves_state)
        self.started_in = 0  # the last generation whose state it has had
        self._gauge = MemoryLimit(None, _GAUGE_REST_FACTOR)
        self._group: WorkerGroup | None = None
        self._leader: PeerConnection | None = None  # only while the leader wants to hear of the group
        self._listener: socket.socket | None = None
        self._asking: set[int] = set()  # ranks that wait for a shard
        self._checks_activity = False
        self._activity = ActivityMonitor()

    async def serve(
        self, leader: PeerConnection, generation: GenerationFormed, load_state: Callable[[], Awaitable[None]]
    ) -> JobEnded:
        """Take part in one generation. Return if the job ends, and raise `PeerLost` if only the generation does.

        `load_state` is awaited once, before the first start.
        """
        memory = self._memory
        leader.send(Hello(generation.number, self._settings.id, self._count, memory.record, memory.queues.dump()))
        self.files.join(leader, generation)
        orders: asyncio.Queue[FromLeader] = asyncio.Queue()
        tasks: list[asyncio.Task[JobEnded]] = [
            asyncio.create_task(self._listen(leader, orders)),
            asyncio.create_task(self._obey(leader, orders, generation, load_state)),
            asyncio.create_task(self._keep_reporting(leader)),
            asyncio.create_task(self.files.serve_barriers()),
        ]
        together = True
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except PeerLost as lost:
            together = lost.farewell
            raise
        finally:
            for task in tasks:
                task.cancel()
            if self._leader:
                self._report_progress(leader, is_last=True)
            leader.close(farewell=together)
            self._leader = None
            self._answer_shards_with_stop()
            if self._group:
                self._group.end(together=together)
            self.files.release_workers()

    async def end_workers(self) -> None:
        """Wait until the last generation's workers are gone."""
        if self._group:
            await self._group.end(together=True)
            self._group = None

    def kill(self) -> None:
        """Kill this node's workers, with no time to save."""
        if self._group:
            self._group.kill()

    def signal_workers(self, number: int) -> None:
        """Pass a signal on to this node's workers, if any are running."""
        for fork in self._group.forks.values() if self._group else ():
            fork.signal(number)

    async def stacks(self) -> list[tuple[int, str]]:
        """Return the rank and the Python stack of each of this node's workers, which go on as they were."""
        forks = self._group.forks if self._group else {}
        return list(zip(forks, await asyncio.gather(*map(stack_of, forks.values())), strict=True))

    async def _listen(self, leader: PeerConnection, orders: asyncio.Queue[FromLeader]) -> JobEnded:
        while True:
            message = await leader.receive(FromLeader)
            match message:
                case Heartbeat():
                    self._memory.merge(message.record, message.queues)
                    self._checks_activity = message.checks_activity
                case RankShardAnswer(rank, answer):
                    self._answer_shard(rank, answer)
                case LastSaveVerdict(may_save):
                    if self._group:
                        self._group.answer_last_save(may_save)
                case FilesPlanned() | FilesShared():
                    self.files.hear(message)
                case JobEnded():
                    self._memory.merge(message.record, {})
                    return message
                case _:
                    orders.put_nowait(message)

    async def _obey(
        self,
        leader: PeerConnection,
        orders: asyncio.Queue[FromLeader],
        generation: GenerationFormed,
        load_state: Callable[[], Awaitable[None]],
    ) -> NoReturn:
        await self.end_workers()
        await self.parts.await_copy()  # of a node that has left, which the leader has to know of
        await asyncio.gather(self.fork_server.ready(), load_state())
        while True:
            await self.fork_server.ready()
            holdings = [one.holding() for one in self._buffers.held()]
            listener = self._listen_for_store(is_first=generation.members[0].id == self._settings.id)
            written = await self._script_checkpoint()
            leader.send(MemberReady(listener.getsockname()[1], holdings, self.fork_server.is_warm, written))
            start = await _next_order(orders, StartWorkers)
            needed = None if written else start.script_checkpoint
            if needed and not await asyncio.to_thread(unshared.is_here, needed):
                failure = AttemptFailure(ExitCause.SETUP, unshared.refusal(needed))
                leader.send(RankFailed(start.first_rank, failure, is_echo=False))
                await _next_order(orders, AbortWorkers)
                continue
            is_relayed = bool(start.snapshot) and len(start.holders) < start.nodes and not self._settings.serves_state
            if not start.is_probe:
                self._buffers.go_back_to(start.snapshot)
            held = self._buffers.latest.id if self._buffers.latest else None
            if start.snapshot and start.snapshot != held:
                holder = start.holders[start.node_rank % len(start.holders)]
                silence = self._settings.timeouts.silence
                await fetch_metrics(holder, generation.certificate, self._settings.id, self._memory.metrics, silence)
                if not is_relayed:
                    await fetch_snapshot(holder, generation.certificate, start.snapshot, self._buffers, silence)
                    say(f"covey: has the state of step {start.snapshot.step:,} from {holder.node}")
            if not start.is_probe:
                await self.files.before_start(start)
                self.started_in = generation.number
                self.parts.begin(generation, start)
                self._memory.metrics.rewind(start.snapshot.step if start.snapshot else -1)
            self._leader, self._asking = leader, set()
            self._group = WorkerGroup(
                start,
                self._count,
                self.fork_server,
                self._buffers,
                self.parts,
                listener,
                self._tell_leader,
                self._settings.grace,
                self._output.relay_for(start),
                is_relayed,
                self._settings.memory,
            )
            try:
                abort = await asyncio.wait_for(_next_order(orders, AbortWorkers), _SPARES_AFTER_SECONDS)
            except TimeoutError:
                if self._settings.options.max_restarts or self._settings.id != LauncherSettings.id:
                    self.fork_server.fork_spares()
                abort = await _next_order(orders, AbortWorkers)
            self._report_progress(leader, is_last=True)
            self._leader = None
            if abort.dumps_stacks:
                await self._group.dump_stacks()
            if not self._group.is_stateful:
                await self.files.await_checkpoint(self._settings.grace)
            ending = self._group.end(together=False)
            self.files.release_workers()
            await ending
            self._group = None
            await self._buffers.check_latest()

    async def _script_checkpoint(self) -> ScriptCheckpoint | None:
        settings, since = self._settings, self._settings.checks_files_since
        if since is None or self._memory.record.stateful:
            return None
        return await asyncio.to_thread(unshared.newest_checkpoint, settings.out, settings.args, since)

    async def _keep_reporting(self, leader: PeerConnection) -> NoReturn:
        measuring: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._report_progress(leader, is_last=False)
            tree = self.fork_server.tree
            if self._leader and tree and (not measuring or measuring.done()):
                measuring = asyncio.create_task(asyncio.to_thread(self._gauge.look, tree.pid))

    def _report_progress(self, leader: PeerConnection, *, is_last: bool) -> None:
        group = self._group if self._leader else None
        readings, is_stateful = (group.readings(), group.is_stateful) if group else ([], False)
        is_busy = self._checks_activity and self._is_busy()
        peak = max(self._gauge.peak, group.peak_memory() if group else 0)  # the gauge sees all processes, but seldom
        leader.send(ProgressReport(readings, is_stateful, is_busy, peak, is_last))

    def _is_busy(self) -> bool:
        return self._activity.is_busy(self.fork_server.tree.pid if self.fork_server.tree else None, HEARTBEAT_SECONDS)

    def _tell_leader(self, message: ToLeader) -> None:
        """Pass on what the group says. If no leader is listening, answer the workers that would wait for one."""
        if isinstance(message, RankMetrics) and not message.is_leftover:
            self._memory.metrics.add(message.lines.encode(errors="replace"))
            return
        if isinstance(message, RankShardRequest):
            request = message.request
            with suppress(UsageError):  # the leader says so
                self._memory.queues.finish(request.queue, request.count, request.done)
            if request.wants_more:
                self._asking.add(message.rank)
        if self._leader and isinstance(message, WorkersFinished):
            self._report_progress(self._leader, is_last=True)
            self.files.finish(then=partial(self._leader.send, message))
        elif self._leader:
            self._leader.send(message)
        else:
            if isinstance(message, RankEnded) and self._group:
                self._group.decide_last_save()
            self._answer_shards_with_stop()

    def _answer_shard(self, rank: int, answer: ShardAnswer) -> None:
        if self._group and rank in self._asking:
            fork = self._group.forks[rank]
            if not fork.has_exited:
                fork.channel.send(answer)
        self._asking.discard(rank)

    def _answer_shards_with_stop(self) -> None:
        for rank in list(self._asking):
            self._answer_shard(rank, ShardAnswer(must_stop=True))

    def _listen_for_store(self, *, is_first: bool) -> socket.socket:
        """Each start has a store of its own, so that no rank can read what an earlier start has left."""
        if self._listener:
            self._listener.close()
        self._listener = self._settings.listen(self._settings.options.master_port if is_first else 0)
        return self._listener


async def _next_order(orders: asyncio.Queue[FromLeader], expected: type[Order]) -> Order:
    """Starts and aborts take turns. A leader that sends them in any other order is taken for lost."""
    order = await orders.get()
    if not isinstance(order, expected):
        raise PeerLost
    return order
