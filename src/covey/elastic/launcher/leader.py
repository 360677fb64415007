"""What the first launcher of a generation decides for all: when workers start, from which snapshot, and who failed.

It needs no coordinator for that. When any member is gone, the generation is over. A member's `index` is its position
in the generation, so the leader's own is 0.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import chain

from covey.core.clock import Clock
from covey.core.console.terminal import say
from covey.core.errors import UsageError, counted
from covey.elastic.launcher import node_check
from covey.elastic.launcher.files.planning import FilePlanner
from covey.elastic.launcher.goodput import GoodputTracker, between_failures
from covey.elastic.launcher.health import HealthMonitor
from covey.elastic.launcher.peers.connection import HEARTBEAT_SECONDS, PeerConnection, PeerLost
from covey.elastic.launcher.peers.peers import Peers
from covey.elastic.launcher.storage.choosing import newest_complete
from covey.elastic.launcher.storage.job_memory import JobMemory
from covey.elastic.launcher.timeouts import LauncherTimeouts
from covey.elastic.launcher.workers.last_save import may_save
from covey.elastic.messages.files import FilesFetched, FilesListed
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import (
    AbortWorkers,
    AttemptFailure,
    Heartbeat,
    Hello,
    Holding,
    JobEnded,
    LastSaveVerdict,
    MemberAddress,
    MemberReady,
    ProgressReport,
    RankEnded,
    RankFailed,
    RankMetrics,
    RankPlan,
    RankShardAnswer,
    RankShardRequest,
    SnapshotId,
    StartWorkers,
    ToLeader,
    WorkersFinished,
)
from covey.elastic.messages.workers import LoopAndStep, ShardAnswer, ShardRequest
from covey.protocol.states import ExitCause
from covey.protocol.training import MAX_CAUSES, LaunchOptions

_ECHO_SECONDS = 2.0  # how long a failure that seems to follow from another waits for that one
_SETTLE_SECONDS = 1.0  # a worker's death may be the first sign of its node's
_LOOK_SECONDS = 0.1
_PROBE_SECONDS = 120.0
_CHECK_ACTIVITY_SECONDS = 5.0  # without a step, after which members find out whether their workers are busy
_LEFT_ALONE_SECONDS = 20.0


class GenerationLeader:
    """Directs all launchers of one generation. It runs in the first of them."""

    def __init__(
        self,
        generation: GenerationFormed,
        options: LaunchOptions,
        timeouts: LauncherTimeouts,
        memory: JobMemory,
        look_on_disk: Callable[[SnapshotId | None], Awaitable[list[Holding]]],
    ) -> None:
        self._look_on_disk = look_on_disk  # for a checkpoint after a snapshot; it returns what this launcher then holds
        self.peers = Peers(generation.members)
        self.absent: list[str] = []  # the members that never connected
        self.unfit: dict[str, str] = {}  # the members that failed the node check, and why
        self.number, self._options, self._memory = generation.number, options, memory
        self._clock, self._timeouts = Clock(), timeouts
        self._workers: dict[int, int] = {}  # how many each member has
        self._ready: dict[int, MemberReady] = {}
        self._files = FilePlanner([member.id for member in generation.members], self.peers.tell_all)
        self._health = HealthMonitor(0, 0)
        self._goodput: GoodputTracker | None = None
        self._ended: dict[int, LoopAndStep | None] = {}
        self._has_answered = False  # the ranks that wait to save as they exit

    async def lead(self, own: PeerConnection) -> None:
        """Start and restart the workers until the job ends or a member is lost. `own` connects to this launcher."""
        heartbeats, farewell = asyncio.create_task(self._send_heartbeats()), True
        try:
            self.peers.admit(own, await own.receive(Hello))
            await self._await_members()
            if self._options.node_check and not await self._check_nodes():
                return
            failure = await self._attempt()
            while failure and await self._restart(failure):
                failure = await self._attempt()
            self.peers.tell_all(JobEnded(failure, self._memory.record))
        except PeerLost as lost:
            farewell = lost.farewell
        finally:
            heartbeats.cancel()
            self.peers.close(farewell=farewell)

    async def _send_heartbeats(self) -> None:
        while True:
            is_quiet = self._health.quiet_for(self._clock.now()) > _CHECK_ACTIVITY_SECONDS
            for index, connection in self.peers.connections.items():
                if index:
                    connection.send(Heartbeat(is_quiet, self._memory.record, self._memory.queues.dump()))
                else:  # our own launcher shares our memory
                    connection.send(Heartbeat(is_quiet))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _await_members(self) -> None:
        give_up = self._clock.now() + self._timeouts.silence
        while len(self._workers) < len(self.peers.members):
            if self._clock.now() > give_up and self.peers.absent():
                self.absent = self.peers.absent()
                raise PeerLost(farewell=True)
            await self._next()

    async def _await_ready(self, indices: Sequence[int]) -> dict[int, MemberReady]:
        while not self._ready.keys() >= set(indices):
            await self._next()
        return {index: self._ready.pop(index) for index in indices}

    async def _attempt(self) -> AttemptFailure | None:
        """Run the workers until they have all finished, or until the first failure, which is returned."""
        indices = range(len(self._workers))
        ready = await self._await_ready(indices)
        record, members = self._memory.record, self.peers.members
        snapshot, holders = await self._choose_snapshot({index: ready[index].holdings for index in indices})
        attempt, world, step = record.attempts, sum(self._workers.values()), snapshot.step if snapshot else 0
        self._health = HealthMonitor(self._options.hang_timeout, record.longest_pause)
        self._goodput = GoodputTracker(record, len(members), world, step, time.time())
        self._memory.queues.take_back()
        self._start(indices, ready, attempt=attempt, snapshot=snapshot, holders=holders)
        if attempt or snapshot or len(members) > 1:
            where = f" on {', '.join(member.node for member in members)}" * bool(members[0].node)
            say(f"covey: starting {counted(world, 'worker')}{where}" + f" from step {step:,}" * bool(snapshot))
        return await self._watch(set(indices))

    async def _choose_snapshot(
        self, holdings: dict[int, list[Holding]]
    ) -> tuple[SnapshotId | None, list[MemberAddress]]:
        """Return the newest snapshot that has all its parts, and the members that hold some of it."""
        snapshot = newest_complete(chain(*holdings.values()))
        newest = max((one.id for one in chain(*holdings.values())), default=None)
        if newest and newest != snapshot:  # which may have hidden a checkpoint
            looking = asyncio.ensure_future(self._look_on_disk(snapshot))
            try:
                while not (await asyncio.wait([looking], timeout=_LOOK_SECONDS))[0]:
                    await self._next()
            finally:
                looking.cancel()
            holdings[0] = looking.result()
            snapshot = newest_complete(chain(*holdings.values()))
            if not snapshot:
                say(f"covey: some shards of step {newest.step:,} are lost, and there is no checkpoint yet")
        holders = [index for index, held in holdings.items() if any(one.id == snapshot for one in held)]
        return snapshot, [self.peers.members[index] for index in holders]

    async def _watch(self, running: set[int]) -> AttemptFailure | None:
        echo: AttemptFailure | None = None
        echoed_at = 0.0
        self._ended, self._has_answered = {}, False
        while running:
            index, message = await self._next()
            now = self._clock.now()
            match message:
                case WorkersFinished():
                    running.discard(index)
                case RankFailed(rank, failure, is_echo) if not (echo and is_echo):
                    failure = replace(failure, detail=f"{self._name(rank)} {failure.detail}")
                    if not is_echo:
                        return failure
                    echo, echoed_at = failure, now
                case RankEnded(rank, position):
                    self._ended[rank] = position
            if echo and now - echoed_at > _ECHO_SECONDS:
                return echo
            self._answer_last_save(now)
            if isinstance(message, ProgressReport) and not message.is_last and not index:  # once in each heartbeat
                hang = self._health.hang(now)
                if hang:
                    return AttemptFailure(ExitCause.HANG, hang)
                self._name_stragglers()
        return None

    def _name_stragglers(self) -> None:
        for rank, how in self._health.stragglers(self._timeouts.straggler_window):
            line = f"{self._name(rank)} {how}"
            say(f"covey: {line}")
            self._memory.record.stragglers = [*self._memory.record.stragglers, line][-MAX_CAUSES:]

    def _answer_last_save(self, now: float) -> None:
        if self._has_answered or not any(self._ended.values()):
            return
        verdict = may_save(self._ended, sum(self._workers.values()))
        # Ranks that are still in their loop may be waiting for one that has left it alone. Its exit will tell them.
        if verdict is None and self._health.idle_for(now) < _LEFT_ALONE_SECONDS:
            return
        self._has_answered = True
        self.peers.tell_all(LastSaveVerdict(bool(verdict)))
        if not verdict:
            say("covey: the ranks have not all left their loop at the same step, so its last steps are not saved")

    async def _restart(self, failure: AttemptFailure) -> bool:
        """End all workers, and return whether to start them again.

        A failure counts only if every member lives to confirm it. Otherwise it is that of a lost node.
        """
        record, most, indices = self._memory.record, self._options.max_restarts, range(len(self._workers))
        self.peers.tell_all(AbortWorkers(dumps_stacks=failure.cause is ExitCause.HANG))
        self._ready = await self._await_ready(indices)
        if failure.cause is ExitCause.MEMORY:
            record.note_out_of_memory()
        settled = self._clock.now() + _SETTLE_SECONDS * (record.restarts_used() >= most and len(indices) > 1)
        while self._clock.now() < settled:
            await self._next()
        if failure.traceback:
            say(failure.traceback)
        if record.restarts_used() >= most or failure.cause is ExitCause.SETUP:  # which a restart would only repeat
            return False
        assert self._goodput
        self._goodput.restart(failure.detail)
        say(f"covey: {failure.detail}; restart {record.restarts_used()} of {most}")
        return True

    async def _check_nodes(self) -> bool:
        """Run the node check, unless all members have passed it before. Return whether all are fit."""
        members, record = self.peers.members, self._memory.record
        if all(member.id in record.checked for member in members):
            return True
        results = await self._probe(node_check.first_groups(len(members)))
        usual = node_check.usual_seconds(results)
        suspects = sorted(node_check.faults(results, usual))
        if suspects:
            results = await self._probe(node_check.second_groups(len(members), suspects))
        bad = {index: why for index, why in node_check.faults(results, usual).items() if index in suspects}
        self.unfit = {members[index].id: f"failed the node check: {why}" for index, why in bad.items()}
        record.checked = [member.id for member in members if member.id not in self.unfit]
        record.revision += 1
        for index, why in bad.items():
            say(f"covey: {members[index].node or 'this machine'} failed the node check: {why}")
        if not bad:
            say("covey: the node check has passed")
        return not bad

    async def _probe(self, groups: list[list[int]]) -> node_check.Results:
        group_of = {index: group for group in groups for index in group}
        ready = await self._await_ready(list(group_of))
        results: dict[int, float | str] = {}
        for group in groups:
            self._start(group, ready, is_probe=True)
        give_up = self._clock.now() + _PROBE_SECONDS
        while len(results) < len(ready) and self._clock.now() < give_up:
            index, message = await self._next()
            match message:
                case WorkersFinished(seconds):
                    results.setdefault(index, seconds)
                case RankFailed(_, failure) if not isinstance(results.get(index), str):
                    results |= dict.fromkeys(group_of.get(index, ()), f"it {failure.detail}")
        for index in ready:
            self.peers.connections[index].send(AbortWorkers(dumps_stacks=False))
        self._ready |= await self._await_ready(list(ready))
        return {index: results.get(index, "it did not finish") for index in ready}

    def _start(
        self,
        indices: Sequence[int],
        ready: dict[int, MemberReady],
        *,
        is_probe: bool = False,
        attempt: int = 0,
        snapshot: SnapshotId | None = None,
        holders: Sequence[MemberAddress] = (),
    ) -> None:
        """Tell these members to start their workers as one process group."""
        counts, first = [self._workers[index] for index in indices], indices[0]
        is_restored_by_script = not (is_probe or snapshot or self._memory.record.stateful)
        written = filter(None, (ready[index].script_checkpoint for index in indices))
        script_checkpoint = next(written, None) if is_restored_by_script else None
        for node_rank, index in enumerate(indices):
            start = StartWorkers(
                generation=self.number,
                attempt=attempt,
                is_probe=is_probe,
                nodes=len(indices),
                node_rank=node_rank,
                world=sum(counts),
                first_rank=sum(counts[:node_rank]),
                store=(self.peers.members[first].host, ready[first].store_port),
                has_store=ready[first].is_warm,
                snapshot=snapshot,
                holders=list(holders),
                between_failures=None if is_probe else between_failures(self._memory.record),
                script_checkpoint=script_checkpoint,
                plans=self._memory.record.plans,
                failed_plans=self._memory.record.failed_plans,
            )
            self.peers.connections[index].send(start)

    async def _next(self) -> tuple[int, ToLeader | None]:
        """Return the next message with its sender, or None after a heartbeat. Deal with what needs no decision."""
        index, message = await self.peers.receive(HEARTBEAT_SECONDS)
        match message:
            case Hello():
                self._workers[index] = message.workers
                self._memory.merge(message.record, message.queues)
            case MemberReady():
                self._ready[index] = message
            case RankShardRequest(rank, request):
                self._hand_out_shard(self.peers.connections[index], rank, request)
            case RankPlan(number, text):
                self._memory.record.note_plan(number, text)
                self.peers.tell_all(Heartbeat(False, self._memory.record))  # now, so that no snapshot is there first
            case RankMetrics(lines):
                self._memory.metrics.add(lines.encode(errors="replace"), overrides=False)
            case FilesListed() | FilesFetched():
                self._files.hear(index, message)
            case ProgressReport() if self._goodput:
                self._take_report(index, message)
        return index, message

    def _hand_out_shard(self, connection: PeerConnection, rank: int, request: ShardRequest) -> None:
        queues = self._memory.queues
        try:
            queues.finish(request.queue, request.count, request.done)
            if request.wants_more:
                connection.send(RankShardAnswer(rank, ShardAnswer(shard=queues.take(request.queue))))
        except UsageError as error:
            connection.send(RankShardAnswer(rank, ShardAnswer(error=str(error))))

    def _take_report(self, index: int, report: ProgressReport) -> None:
        assert self._goodput
        record, health, now = self._memory.record, self._health, self._clock.now()
        for reading in report.readings:
            health.hear(reading.rank, reading.counters, reading.is_frozen, reading.has_exited, now)
        if report.is_busy:
            health.note_busy(now)
        record.stateful |= report.is_stateful
        record.peak_memory = max(record.peak_memory, report.peak_memory)
        record.longest_pause = health.longest_pause
        if report.readings and (not index or report.is_last):
            self._goodput.update([rank.counters for rank in health.ranks.values()], time.time())

    def _name(self, rank: int) -> str:
        end = 0
        for index, member in enumerate(self.peers.members):
            end += self._workers[index]
            if rank < end and member.node:
                return f"rank {rank} on {member.node}"
        return f"rank {rank}"
