"""One node's launcher: it takes part in each generation that it is given, until the job ends or it is told to stop."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from covey.core.console.repeated_errors import RepeatFilter
from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.process.keeper import USER_SIGNALS
from covey.core.process.supervisor import heeded_stop_signals
from covey.core.secrets import arguments, masking
from covey.core.storage.files import DiskError
from covey.elastic.launcher.files.transfer import give_files
from covey.elastic.launcher.leader import GenerationLeader
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost, accept_peers, give_snapshot
from covey.elastic.launcher.peers.metrics_transfer import give_metrics
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder, arguments_in
from covey.elastic.launcher.storage.job_memory import JobMemory
from covey.elastic.launcher.storage.metrics_log import MetricsLog
from covey.elastic.launcher.storage.plans import PlanFile
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.launcher.worker_manager import WorkerManager
from covey.elastic.launcher.workers import secret_variables
from covey.elastic.messages.files import CheckpointQuery, FilesRequest
from covey.elastic.messages.node import GenerationFormed, LauncherStatus, LaunchOutcome
from covey.elastic.messages.peers import (
    Greeting,
    HandOverRequest,
    Hello,
    Holding,
    MetricsRequest,
    PartsRequest,
    SnapshotId,
    SnapshotRequest,
)
from covey.protocol.states import CHECKPOINTS, ExitCause
from covey.protocol.training import TrainingRecord

_DISK_PATIENCE_SECONDS = 40  # a node's disk may be full only until it has cleared another job away


class Launcher:
    """Runs one node's part of an elastic job.

    It sends its status to `report`. Whoever forms the generations answers with `offer`, `carried` and `restored`.
    """

    def __init__(self, settings: LauncherSettings, report: Callable[[LauncherStatus], None]) -> None:
        self._settings, self._report, self._folder = settings, report, settings.out / CHECKPOINTS
        checkpoints = CheckpointFolder(self._folder, settings.options.keep_checkpoints, settings.earlier)
        self.buffers = SnapshotBuffers(checkpoints, settings.options.shared_memory)
        self.buffers.before_write = self._store_metrics
        self._memory = JobMemory(MetricsLog(settings.out, settings.earlier))
        self._plans = PlanFile(self._folder, settings.earlier)
        self._manager = WorkerManager(settings, self.buffers, self._memory)
        self._arguments = arguments.recorded(settings.args, secret_variables.values())
        masking.set_secrets(secret_variables.all_secrets(settings.args))
        self._timeouts = settings.timeouts
        self._generation = GenerationFormed(0, [])
        self._leader: GenerationLeader | None = None
        self._listener: socket.socket | None = None  # callers wait on it until a generation brings the certificate
        self._server: asyncio.Server | None = None
        self._is_warm = False
        self._port = self._done_with = 0
        self._absent: list[str] = []
        self._unfit: dict[str, str] = {}
        self._restored = self._carried = 0
        self._metrics_loaded_for: SnapshotId | None = None  # the checkpoint on disk that they came with
        self._changed, self._storing = asyncio.Event(), asyncio.Lock()
        self.stopped_by: int | None = None

    @property
    def record(self) -> TrainingRecord:
        """This launcher's copy of the job's record."""
        return self._memory.record

    def offer(self, generation: GenerationFormed) -> None:
        """Announce a new generation. The launcher leaves its current one, and joins this one if it is a member."""
        self._generation = generation
        self._notify()

    def carried(self, number: int) -> None:
        """Note that some member of this generation was in the one before, and may have the state to hand over."""
        self._carried = number
        self._notify()

    def restored(self, number: int) -> None:
        """Note that the job's files are in place for this generation."""
        self._restored = number
        self._notify()

    async def stacks(self) -> list[tuple[int, str]]:
        """Return the rank and the Python stack of each of this node's workers."""
        return await self._manager.stacks()

    def stop(self, number: int) -> None:
        """Stop because of this signal. The workers may save first, unless it is a second Ctrl-C."""
        if self.stopped_by == number == signal.SIGINT:
            self._manager.kill()
        self.stopped_by = self.stopped_by or number
        self._notify()

    async def run(self, *, has_peers: bool) -> LaunchOutcome:
        """Run until the job ends or the launcher is stopped, write the last checkpoint, and end all processes."""
        for number in heeded_stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, self.stop, number)
        for number in USER_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._manager.signal_workers, number)
        tasks = [asyncio.create_task(self.buffers.keep_writing())]
        try:
            if has_peers:
                self._listener = self._settings.listen(0)
                self._port = self._listener.getsockname()[1]
            tasks.append(asyncio.create_task(self._keep_reporting()))
            outcome = await self._take_part_in_all()
            self._report_status()
            await self._manager.end_workers()
            if not await self._store(_DISK_PATIENCE_SECONDS if has_peers else 0):
                lost = "the last save could not be written here, since some of its shards are on nodes that are gone"
                if outcome.cause is ExitCause.FINISHED:
                    raise CoveyError(lost)
                say(f"covey: {lost}")
            return outcome
        finally:
            for task in tasks:
                task.cancel()
            await self._manager.end_workers()
            await self._manager.fork_server.close()

    async def _take_part_in_all(self) -> LaunchOutcome:
        # Warm first, so that a node that joins holds up nobody.
        await self._unless(lambda: False, asyncio.create_task(self._manager.fork_server.ready()))
        self._is_warm = True
        self._report_status()
        while True:
            await self._until(lambda: self.stopped_by or self._generation.number > self._done_with)
            if self.stopped_by:
                return LaunchOutcome(ExitCause.STOPPED, "was stopped", False)
            generation = self._generation
            if self._listener and not self._server:
                self._server = await accept_peers(
                    self._listener, generation.certificate, self._greet, self._timeouts.silence
                )
            if any(member.id == self._settings.id for member in generation.members):
                part = asyncio.create_task(self._take_part(generation))
                has_ended = await self._unless(lambda: self._generation is not generation, part)  # noqa: B023
                outcome = part.result() if has_ended else None
                if outcome:
                    return outcome
            if not self.stopped_by:
                self._done_with = generation.number
                self._report_status()

    async def _take_part(self, generation: GenerationFormed) -> LaunchOutcome | None:
        """Take part in one generation. Return None if it ends before the job does."""

        async def load_state() -> None:
            # A leader that was a member before, but never got as far as a start, may have nothing to hand over.
            number = generation.number
            needs_files = leads and self._manager.started_in != number - 1
            await self._until(lambda: self._restored >= number or (self._carried >= number and not needs_files))
            for folder in filter(None, (self._folder, self._settings.earlier)):
                self._memory.queues.load(folder)
            self._plans.load_into(self._memory.record)
            await self.buffers.check_latest()
            await self.buffers.look_on_disk()
            self._check_arguments()
            latest = self.buffers.latest
            if latest and latest.slot is None and latest.id != self._metrics_loaded_for:
                await self._memory.metrics.load()
                self._metrics_loaded_for = latest.id

        async def look_on_disk(complete: SnapshotId | None) -> list[Holding]:
            if not complete or complete.checksum:  # nothing in the members' memory will do
                await self.buffers.write_if_possible()  # nodes that are leaving wait for that, with the missing parts
                await self._until(lambda: self._restored >= generation.number)
            await self.buffers.look_on_disk(complete.step if complete else -1)
            return [one.holding() for one in self.buffers.held()]

        self._memory.merge(generation.record, {})
        first, leading = generation.members[0], None
        leads, self._leader = first.id == self._settings.id, None
        self._absent, self._unfit = [], {}
        try:
            if leads:
                leader = GenerationLeader(
                    generation, self._settings.options, self._timeouts, self._memory, look_on_disk
                )
                self._leader = leader
                self._notify()
                ours, theirs = [await PeerConnection.over(end) for end in socket.socketpair()]
                leading = asyncio.create_task(leader.lead(theirs))
            else:
                ours = await PeerConnection.connect(
                    first.host, first.port, generation.certificate, self._timeouts.silence
                )
            self.buffers.writes = leads
            failure = (await self._manager.serve(ours, generation, load_state)).failure
        except PeerLost as lost:
            self.buffers.writes |= not lost.farewell  # ours may be the last copy
            return None
        finally:
            if leading:
                await leading  # which ends with the connection
                self._absent, self._unfit = leader.absent, leader.unfit
        if not failure:
            return LaunchOutcome(ExitCause.FINISHED, "has finished", leads)
        return LaunchOutcome(failure.cause, failure.detail, True, failure.is_raised)

    def _check_arguments(self) -> None:
        """Refuse another run's checkpoints before the script starts, since it might write over that run's outputs."""
        if self._settings.checks_arguments and not (self._settings.options.force or self._manager.started_in):
            latest = self.buffers.latest
            before = arguments_in(latest.fd) if latest else self._memory.queues.arguments
            arguments.check_unchanged(before, self._arguments)

    async def _greet(self, connection: PeerConnection) -> None:
        """Serve a launcher that has connected: give it the latest snapshot, or admit it to the generation we lead."""
        with suppress(PeerLost, OSError, asyncio.CancelledError):
            match await connection.receive(Greeting):
                case greeting if not self._may_answer(greeting):
                    pass
                case SnapshotRequest(id):
                    await give_snapshot(connection, self.buffers, id, self._timeouts.silence)
                case PartsRequest() | HandOverRequest() as request:
                    await self._manager.parts.serve(connection, request)
                case MetricsRequest():
                    await give_metrics(connection, self._memory.metrics, self._timeouts.silence)
                case FilesRequest() if self._manager.files.index:
                    await give_files(connection, self._manager.files.index)
                case CheckpointQuery() as query if self._manager.files.reads:
                    await self._manager.files.reads.answer(connection, query)
                case Hello(number) as hello:
                    async with asyncio.timeout(self._timeouts.silence):  # the caller may have heard of it before us
                        await self._until(lambda: self._leader and self._leader.number >= number)
                    if self._leader and self._leader.number == number:
                        return self._leader.peers.admit(connection, hello)
        return connection.close()

    def _may_answer(self, greeting: Greeting) -> bool:
        """With no key, anyone can connect. Members can still be led, copy the metrics and compare checkpoints."""
        is_member = isinstance(greeting, MetricsRequest | CheckpointQuery) and any(
            member.id == greeting.member for member in self._generation.members
        )
        return self._settings.serves_state or is_member or isinstance(greeting, Hello)

    async def _keep_reporting(self) -> None:
        complain = RepeatFilter(lambda why: say(f"covey: {why}"))
        while True:
            await asyncio.sleep(self._timeouts.report)
            if self._leader and self._leader.number > self._done_with:
                self._report_status()
            try:
                await asyncio.shield(self._store_queues())
                await asyncio.shield(self._store_metrics())
            except CoveyError as error:
                complain(error)

    def _report_status(self) -> None:
        if self._is_warm:
            self._report(LauncherStatus(self._port, self._done_with, self._absent, self._unfit, self.record))

    async def _store(self, patience: int) -> bool:
        """Write the last save, and return whether it had all its parts.

        If the disk fails, try again each second, for `patience` seconds.
        """
        for seconds_left in range(patience, -1, -1):
            try:
                is_complete = await self._manager.parts.hand_over()
                await self._store_metrics()
                await self._store_queues()
                return is_complete
            except DiskError:
                if not seconds_left:
                    raise
            await asyncio.sleep(1)
        return False

    async def _store_metrics(self) -> None:
        if self.buffers.writes:
            if self.record.plans:  # here, since this comes before each checkpoint
                async with self._storing:
                    await asyncio.to_thread(self._plans.store, self.record)
            await self._memory.metrics.store(self.buffers.latest.id.step if self.buffers.latest else 0)

    async def _store_queues(self) -> None:
        async with self._storing:
            dump = self._memory.queues.dump() if self.buffers.writes else None
            if dump:
                await asyncio.to_thread(self._memory.queues.store, dump, self._folder, self._arguments)

    async def _unless(self, is_over: Callable[[], object], task: "asyncio.Task[object]") -> bool:
        """Wait for a task, but cancel it once `is_over()` or we are to stop. Return whether it got to its end."""
        task.add_done_callback(lambda _: self._notify())
        await self._until(lambda: task.done() or self.stopped_by or is_over())
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()
