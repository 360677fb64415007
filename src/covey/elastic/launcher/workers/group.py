"""One start of this node's workers, until the last of their processes is gone."""

import asyncio
import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from covey.core import linux
from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.process.supervisor import describe_exit
from covey.core.text.units import show_seconds
from covey.elastic.launcher.peers.part_exchange import PartExchange
from covey.elastic.launcher.settings import worker_variables
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.launcher.workers.fork_server import ForkedProcess, ForkExited, ForkServer
from covey.elastic.launcher.workers.last_save import may_save
from covey.elastic.launcher.workers.output import OutputRelay
from covey.elastic.launcher.workers.stacks import is_frozen, stack_of
from covey.elastic.messages.peers import (
    AttemptFailure,
    RankEnded,
    RankFailed,
    RankMetrics,
    RankPlan,
    RankReading,
    RankShardRequest,
    SnapshotId,
    StartWorkers,
    ToLeader,
    WorkersFinished,
)
from covey.elastic.messages.workers import (
    BecomeStore,
    BecomeWorker,
    BufferAnswer,
    BufferRequest,
    FromWorker,
    LastSaveAnswer,
    LastSaveRequest,
    LoopAndStep,
    MemoryPeaked,
    MetricsLogged,
    PartHeld,
    PlanMade,
    ProbePassed,
    ScriptExiting,
    ScriptIsStateful,
    ScriptRaised,
    ScriptStopped,
    ShardRequest,
    SnapshotRelayed,
    SnapshotSaved,
)
from covey.protocol.states import OUT_OF_MEMORY, ExitCause

_NOTICE_SECONDS = 0.1  # before the grace period is over, so that its end is known before the kill is


class WorkerGroup:
    """Starts this node's workers, and serves their requests. `tell` gets the messages that are for the leader."""

    def __init__(
        self,
        start: StartWorkers,
        count: int,
        fork_server: ForkServer,
        buffers: SnapshotBuffers,
        parts: PartExchange,
        listener: socket.socket,
        tell: Callable[[ToLeader], None],
        grace: float,
        output: OutputRelay,
        is_relayed: bool = False,
        node_memory: int | None = None,
    ) -> None:
        self._grace, self._output = grace, output
        self._start, self._buffers, self._tell = start, buffers, tell
        self.is_stateful, self._probe_seconds, self._saves = False, 0.0, 0
        self._parts, self._committed = parts, asyncio.Event()
        self._saved: dict[int, SnapshotSaved] = {}  # by rank, until all on this node have saved their parts
        self._unfinished, self._failed = count, set[int]()
        self._oom_kills = linux.oom_kills()
        self._grants: set[asyncio.Task[None]] = set()
        self._ending: asyncio.Task[None] | None = None
        self._was_killed = self._is_overdue = False
        self._ended: dict[int, LoopAndStep | None] = {}
        self._waiting: list[int] = []  # ranks that have ended, and would save
        self._may_save: bool | None = None
        self._half_lines: dict[int, str] = {}  # of each rank's metrics
        self._peaks: dict[int, int] = {}  # of each rank's memory
        self._store: ForkedProcess | None = None
        with listener:
            if start.node_rank == 0 and start.has_store:
                self._store = fork_server.take()
                self._store.hear = self._hear_store
                self._store.channel.send(BecomeStore(listener.getsockname()[1]), [listener.fileno()])
        self.forks = {start.first_rank + local: fork_server.take() for local in range(count)}
        held = buffers.latest if buffers.latest and buffers.latest.id == start.snapshot else None
        relayed_size = (held.size if held else 0) if is_relayed else None
        extents = held.all_parts() if held and held.slot is not None else {}
        part_count = None if held and held.slot is None else len(extents)
        for local, (rank, fork) in enumerate(self.forks.items()):
            fork.hear = partial(self._hear, rank)
            output.connect(local, fork.channel)
            variables = worker_variables(start, local)
            order = BecomeWorker(
                start.is_probe, variables, start.between_failures, relayed_size, part_count, parts.is_possible
            )
            order = replace(order, plans=start.plans, failed_plans=start.failed_plans, node_memory=node_memory)
            fork.channel.send(order, [held.fd] if held else [])
        for fork in self.forks.values():
            for rank, extent in extents.items():
                fork.channel.send(PartHeld(rank, extent.start), [extent.file.fd])

    def readings(self) -> list[RankReading]:
        """Read each worker's progress counters, and the state of its process."""
        return [
            RankReading(rank, list(fork.progress.values), is_frozen(fork), fork.has_exited)
            for rank, fork in self.forks.items()
        ]

    def peak_memory(self) -> int:
        """Add up the workers' high-water marks. Pages that they share count for each, so this errs on the high side."""
        for rank, fork in self.forks.items():
            if fork.process and not fork.has_exited:
                self._note_peak(rank, linux.peak_memory(fork.process.pid))
        return sum(self._peaks.values())

    def _note_peak(self, rank: int, size: int) -> None:
        self._peaks[rank] = max(self._peaks.get(rank, 0), size)

    async def dump_stacks(self) -> None:
        """Print where each worker is in the user's code."""
        are_frozen = {rank: is_frozen(fork) for rank, fork in self.forks.items() if not fork.has_exited}
        # Those with a State are about to be killed. Others must live to finish a checkpoint, or to save on SIGTERM.
        ask = partial(stack_of, wakes=True, all_threads=self.is_stateful)
        stacks = await asyncio.gather(*(ask(self.forks[rank]) for rank in are_frozen))
        for (rank, was_frozen), stack in zip(are_frozen.items(), stacks, strict=True):
            say(f"covey: rank {rank} {'was frozen' if was_frozen else 'is'} at:\n{stack}")

    def end(self, *, together: bool) -> "asyncio.Future[None]":
        """Begin to end the workers, and return a future for when they are gone.

        If all ranks are stopped `together`, a State saves first. Otherwise it could not, so its workers are killed, and
        only other scripts get a SIGTERM.
        """
        if not together and self.is_stateful:
            self.kill()
        if self._waiting:
            self.decide_last_save()
        self._buffers.hurry()
        self._ending = self._ending or asyncio.create_task(self._end())
        return asyncio.shield(self._ending)

    def answer_last_save(self, may_save: bool) -> None:
        """Tell the ranks that have ended, and any that end later, whether to save before they exit."""
        self._may_save = may_save
        while self._waiting:
            fork = self.forks[self._waiting.pop()]
            if not fork.has_exited:
                fork.channel.send(LastSaveAnswer(may_save))

    def decide_last_save(self) -> None:
        """Decide on the last save without a leader. Only a node that has all the ranks can say yes."""
        verdict = may_save(self._ended, self._start.world) if self._start.nodes == 1 else False
        if verdict is not None:
            self.answer_last_save(verdict)

    def kill(self) -> None:
        """Kill the workers, with no time to save."""
        self._was_killed = True
        for fork in self.forks.values():
            fork.kill()
        if self._store:
            self._store.kill()

    async def _end(self) -> None:
        overdue = asyncio.get_running_loop().call_later(max(self._grace - _NOTICE_SECONDS, 0), self._note_overdue)
        await asyncio.gather(*(fork.end() for fork in self.forks.values()))
        overdue.cancel()
        self._parts.note_workers_gone()
        await self._output.close()
        for grant in self._grants:
            grant.cancel()
        if self._store:
            self._store.kill()
            await self._store.end()

    def _note_overdue(self) -> None:
        self._is_overdue = not self._was_killed

    def _hear(self, rank: int, message: FromWorker | ForkExited) -> None:
        if self._is_overdue and message == ForkExited(-signal.SIGKILL):
            say(
                f"covey: rank {rank} was killed, as it was still running {show_seconds(self._grace)} after SIGTERM; "
                "what it was saving is lost. --grace gives it longer"
            )
        match message:
            case ScriptIsStateful():
                self.is_stateful = True
            case BufferRequest():
                grant = asyncio.create_task(self._grant(rank, message))
                self._grants.add(grant)
                grant.add_done_callback(self._grants.discard)
            case SnapshotSaved():
                self._note_saved(rank, message)
            case MetricsLogged(text, is_leftover):
                lines, _, self._half_lines[rank] = (self._half_lines.get(rank, "") + text).rpartition("\n")
                self._tell(RankMetrics(lines, is_leftover))
            case SnapshotRelayed(size, part_count) if self._start.snapshot:
                self._buffers.commit(self._start.snapshot, size, part_count=part_count)
            case PlanMade(number, text):
                self._tell(RankPlan(number, text))
            case MemoryPeaked(size):
                self._note_peak(rank, size)
            case ShardRequest():
                self._tell(RankShardRequest(rank, message))
            case LastSaveRequest(position):
                self._waiting.append(rank)
                self._note_end(rank, position)
            case ProbePassed(seconds):
                self._probe_seconds = max(self._probe_seconds, seconds)
            case ScriptStopped():
                self._fail(rank, ExitCause.SIGNAL, "was stopped by SIGTERM", is_echo=True)
            case ScriptRaised(ExitCause.SETUP, headline):
                self._fail(rank, ExitCause.SETUP, f"cannot go on: {headline}")
            case ScriptRaised(cause, headline, is_echo, traceback):
                self._fail(rank, cause, f"failed with {headline}", is_echo, traceback, is_raised=True)
            case ForkExited(0):
                self._unfinished -= 1
                self._note_end(rank, None)
                if not (self._unfinished or self._failed):
                    self._tell(WorkersFinished(self._probe_seconds))
            case ScriptExiting(status) | ForkExited(status):
                if status == -signal.SIGKILL and linux.oom_kills() > self._oom_kills:
                    self._fail(rank, ExitCause.MEMORY, f"{OUT_OF_MEMORY}: the kernel killed it")
                else:
                    self._fail(rank, ExitCause.SIGNAL if status < 0 else ExitCause.EXIT, describe_exit(status))

    def _note_saved(self, rank: int, message: SnapshotSaved) -> None:
        """Commit a snapshot, unless it is sharded and some of this node's ranks have yet to save their parts."""
        self._saved[rank] = message
        if message.part and len(self._saved) < len(self.forks):
            return
        start, saved, self._saved = self._start, self._saved, {}
        first = saved[start.first_rank]
        parts = {rank: (rank - start.first_rank, *one.part) for rank, one in saved.items() if one.part}
        self._saves += 1
        id = SnapshotId(first.step, start.generation, start.attempt, self._saves)
        tails, count = {rank: one.tail for rank, one in saved.items() if one.tail}, start.world * bool(parts)
        self._buffers.commit(id, first.size, urgent=first.is_urgent, part_count=count, parts=parts, tails=tails)
        self._parts.note_commit()
        self._committed.set()

    def _note_end(self, rank: int, position: LoopAndStep | None) -> None:
        if self._may_save is not None:
            self.answer_last_save(self._may_save)
        elif not self._start.is_probe:
            self._ended[rank] = position
            self._tell(RankEnded(rank, position))

    def _hear_store(self, message: FromWorker | ForkExited) -> None:
        """The ranks would wait for ever for a store that has failed to start."""
        if isinstance(message, ForkExited) and message.status > 0 and not self._ending:
            why = f"has no store to meet the others at: it {describe_exit(message.status)}; try --cold-start"
            self._fail(0, ExitCause.SETUP, why)

    def _fail(
        self,
        rank: int,
        cause: ExitCause,
        detail: str,
        is_echo: bool = False,
        traceback: str = "",
        is_raised: bool = False,
    ) -> None:
        """Report a rank's first failure. An echo is one that most likely follows from another rank's."""
        if self._ending:  # no leader is listening
            self.answer_last_save(False)
        if rank not in self._failed:
            self._failed.add(rank)
            self._tell(RankFailed(rank, AttemptFailure(cause, detail, traceback, is_raised), is_echo))

    async def _grant(self, rank: int, request: BufferRequest) -> None:
        """Lend a buffer, once the save before has been committed and the neighbour's parts of it have been copied."""
        fork = self.forks[rank]
        while self._saves < request.saves:
            self._committed.clear()
            await self._committed.wait()
        try:
            await self._parts.await_copy()
            slot, fd = await self._buffers.reserve(request.size, request.slack, rank - self._start.first_rank)
            answer, files = BufferAnswer(slot), [fd]
        except CoveyError as error:
            answer, files = BufferAnswer(error=str(error)), []
        if not fork.has_exited:
            fork.buffer_channel.send(answer, files)
