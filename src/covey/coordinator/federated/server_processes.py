"""Federated jobs: choosing their nodes, keeping a server process alive for each, and ending their runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from covey.coordinator.devices.dispatch import DeviceDispatcher
from covey.coordinator.federated import decisions, resuming
from covey.coordinator.federated.ending import TryAgain, end_run
from covey.coordinator.federated.open_exchanges import OpenExchanges
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.job_files import job_secrets
from covey.coordinator.job_files.archive import Archive
from covey.coordinator.job_files.inbox import Inbox
from covey.coordinator.presence import Presence
from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.schedule import Schedule
from covey.coordinator.store import devices, jobs, tasks
from covey.coordinator.store.database import Database, StoreUnavailable
from covey.coordinator.timeouts import Timeouts
from covey.core.clock import Clock
from covey.core.errors import sample
from covey.core.process.hardware import BRIEF_BLAS_SPIN
from covey.protocol import tokens
from covey.protocol.devices.messages import Funnel
from covey.protocol.messages import JobInfo, RunEnding, SharedCall
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import JOURNAL, JobState
from covey.runtimes.execution.app_process import AppProcess, ProcessEnding, RuntimeAccess
from covey.runtimes.execution.containers.engine import find

logger = logging.getLogger("covey")

MAX_RUNNING = 64
_ENDING_TRIES = 20


@dataclass
class ServerProcess:
    """The process that runs a job's server function."""

    process: AppProcess
    lease: str
    renewed: float | None = None  # not before its first request: building an environment takes its time
    outcome: RunEnding | None = None
    ending: ProcessEnding | None = None
    written: set[str] = field(default_factory=set)  # the arguments that it has made, of those that tasks still need


@dataclass
class ActiveJob:
    """A federated job that has its clients, with its server process if one is running."""

    job: JobInfo
    why: str  # for the record of its next start
    server_process: ServerProcess | None = None
    note: str | None = None  # why it waits
    crashes: int = 0
    commit_id: str | None = None
    start_at: float = 0
    winding_up: asyncio.Task[None] | None = None

    def reach(self, call: SharedCall) -> None:
        """Note a call, and forget earlier crashes if it shows that a round has committed.

        A call whose commit is among its `keeps` shows no such thing: it is an old task, asked for again.
        """
        if self.commit_id != call.epoch and call.epoch not in call.keeps:
            self.commit_id, self.crashes, self.note = call.epoch, 0, None


@dataclass
class ServerProcessManager:
    """Starts federated jobs, keeps one server process running for each, and ends their runs."""

    home: CoordinatorFolder
    db: Database
    open_exchanges: OpenExchanges
    dispatch: DeviceDispatcher
    presence: Presence
    clock: Clock
    schedule: Schedule
    archive: Archive
    url: str
    wake: Callable[[], None]
    timeouts: Timeouts

    def __post_init__(self) -> None:
        self.active: dict[str, ActiveJob] = {}
        self.leases: dict[str, ActiveJob] = {}

    def recover(self, job: JobInfo) -> None:
        """Take up a job that was under way. Nodes go on with their tasks, and need not notice."""
        self.active[job.id] = ActiveJob(job, "the coordinator was restarted")
        self.schedule.gangs[job.id].is_held = True
        if not job.nodes:
            self.dispatch.take_up(job)
        for stored in self.db.run_now(tasks.of_job, job.id):
            exchange = self.open_exchanges.post(job, stored.id, stored.call, stored.unanswered)
            exchange.posted = None
            for client, report in stored.reports.items():
                self.open_exchanges.answer(exchange, client, report)

    def explain(self, active: ActiveJob) -> str | None:
        """Say what a job is waiting for, if anything."""
        job = active.job
        exchanges = self.open_exchanges.exchanges_of(job.id).values()
        awaited = {job.nodes[i] for exchange in exchanges for i in exchange.unanswered}
        if any(exchange.call.is_secret for exchange in exchanges):  # so whether it was drawn makes no difference
            awaited = set(job.nodes)
        reasons = sorted(f"{name} ({reason})" for name in awaited if (reason := self.presence.why_not_working(name)))
        return f"waiting for {sample(reasons)}" if reasons else active.note or self.dispatch.explain(job.id)

    async def step(self) -> None:
        """Place queued jobs, and start, replace or wind up server processes as they need.

        The scheduler calls it often.
        """
        for gang in sorted(
            (lane[0] for lane in self.schedule.federated.lanes.values()), key=lambda gang: gang.position
        ):
            self._place(gang)
        for active in list(self.active.values()):
            server_process = active.server_process
            if active.job.id not in self.schedule.gangs:  # it has ended, perhaps while we waited for the store
                continue
            gang = self.schedule.gangs[active.job.id]
            if gang.progress.verdict:
                active.winding_up = active.winding_up or asyncio.create_task(self._wind_up(active, gang))
            elif server_process is None:
                if self.clock.now() >= active.start_at:
                    await self._start(active)
            elif server_process.ending:
                self._judge(active, server_process, server_process.ending)
            elif server_process.renewed is not None and self.clock.now() - server_process.renewed > self.timeouts.lease:
                self.leases.pop(server_process.lease, None)
                server_process.process.stop()

    def dismiss(self, id: str) -> AppProcess | None:
        """Forget a job that has ended. Return its server process's process, which has been told to stop."""
        active = self.active.pop(id, None)
        return self._stop(active) if active else None

    async def close(self) -> None:
        """End the server processes but not their jobs, which the next start takes up."""
        server_processes = [active.server_process.process for active in self.active.values() if active.server_process]
        for active in self.active.values():
            if active.winding_up:
                active.winding_up.cancel()
        for process in server_processes:
            process.stop()
        await asyncio.gather(*(asyncio.to_thread(process.join) for process in server_processes))

    def _stop(self, active: ActiveJob) -> AppProcess | None:
        """Withdraw a job's tasks and its lease. Return its server process's process, which has been told to stop."""
        self.open_exchanges.drop(active.job)
        self.dispatch.dismiss(active.job.id)
        with suppress(OSError):  # they are swept in an hour
            Inbox(self.home.inbox).erase_updates(active.job.id)
        if not active.server_process:
            return None
        self.leases.pop(active.server_process.lease, None)
        active.server_process.process.stop()
        return active.server_process.process

    async def _wind_up(self, active: ActiveJob, gang: Gang) -> None:
        """Have the last model and the report written and recorded, and only then let the job take its final state."""
        active.note = None
        try:
            process = self._stop(active)
            if process:
                await asyncio.to_thread(process.join)
            for _ in range(_ENDING_TRIES):
                try:
                    await self._end_run(gang)
                    await asyncio.to_thread(self.archive.record_run, gang.id, gang.progress.digests)
                    break
                except (TryAgain, StoreUnavailable, OSError):
                    active.note = "stopping: its last model and report cannot be written yet; is the disk full?"
                    await asyncio.sleep(decisions.DISK_RETRY_SECONDS)
        except Exception:  # a bug of ours, which must not keep the job from ending
            logger.exception("could not end the run of job %s", gang.id)
        gang.release_hold()
        self.wake()

    async def _end_run(self, gang: Gang) -> None:
        folder, verdict = self.home.job(gang.id), gang.progress.verdict
        is_refused = gang.progress.resumption and gang.progress.resumption.refused
        if not verdict or gang.progress.digests or is_refused or not (folder.run / JOURNAL).exists():
            return  # the folder is as it should be
        await self.dispatch.batch_writer.flush()
        funnels: list[Funnel] = []
        while page := await self.db.run(devices.funnels_of, gang.id, len(funnels), 1000):
            funnels += page
        left_out = await asyncio.to_thread(end_run, folder, verdict, funnels)
        if left_out is not None:
            gang.name_left_out(left_out)

    def _place(self, gang: Gang) -> None:
        spec, submitted = gang.job.spec, self.schedule.queued_since[gang.id]
        assert isinstance(spec, FederatedSpec)
        known = [node for node in self.presence.nodes() if not node.pledge]
        enrolled = self.dispatch.registry.by_name.keys()
        resumption = gang.job.resumption
        if resumption:
            spec = spec.model_copy(update={"on": "nodes", "clients": resumption.nodes or spec.clients})
        nodes, why, on_devices = decisions.place(spec, known, self.presence.online_since(), submitted, enrolled)
        if nodes and resumption and resumption.nodes:  # each with the index that it had
            nodes = resumption.nodes
        if len(self.active) >= MAX_RUNNING:
            nodes, why, on_devices = [], f"{MAX_RUNNING} federated jobs are running, which is the most at once", False
        self.schedule.notes[gang.id] = why
        if on_devices:
            self.dispatch.take_up(gang.job)
        if nodes or on_devices:
            self.active[gang.id] = ActiveJob(gang.job.model_copy(update={"nodes": nodes}), why)
            gang.is_held = True
            self.schedule.begin(gang)
            self.wake()  # for the next in its lane

    async def _start(self, active: ActiveJob) -> None:
        token = tokens.new()
        job = await self.db.run(jobs.lease, active.job.id, tokens.hashed(token), active.job.nodes, active.why)
        gang = self.schedule.gangs.get(active.job.id)
        if not gang:
            return
        if job is None:  # the store says that it has ended
            gang.conclude(JobState.CANCELLED, None)
        else:
            active.job = job
            active.server_process = self._spawn(job, token)
            self.leases[active.server_process.lease] = active

    def _spawn(self, job: JobInfo, token: str) -> ServerProcess:
        folder, loop, runtime = self.home.job(job.id), asyncio.get_running_loop(), job.spec.runtime

        def ended(ending: ProcessEnding) -> None:
            server_process.ending = ending
            self.wake()

        def from_thread(ending: ProcessEnding) -> None:
            loop.call_soon_threadsafe(ended, ending)

        def archive() -> Path:
            job_secrets.real_spec(folder, job.spec)  # if that is damaged, the job fails and says so
            resuming.hand_over(self.home, job)
            folder.run.mkdir(exist_ok=True)
            assert isinstance(job.spec, FederatedSpec)
            return folder.blobs.verified_path(job.spec.bundle.digest)

        variables = {
            "COVEY_LEADER_URL": self.url,
            "COVEY_LEADER_TOKEN": token,
            "COVEY_LEADER_RUN": str(folder.run),
            "COVEY_LEADER_BLOBS": str(folder.blobs.folder),
            **BRIEF_BLAS_SPIN,
        }
        process = AppProcess(
            archive=archive,
            unpack_to=folder.app,
            environments=self.home.environments,
            module="covey.federated.fleets.remote.server_process",
            variables=variables,
            log=folder.log,
            cwd=folder.run,
            ended=from_thread,
            access=RuntimeAccess(runtime, find, (), [folder.path], is_server=True) if runtime else None,
        )
        server_process = ServerProcess(process, tokens.hashed(token))
        return server_process

    def _judge(self, active: ActiveJob, server_process: ServerProcess, ending: ProcessEnding) -> None:
        self.leases.pop(server_process.lease, None)
        verdict = decisions.after_server_process(server_process.outcome, ending, active.crashes)
        if verdict.state is JobState.RUNNING:
            active.server_process, active.note, active.start_at = None, verdict.reason, self.clock.now() + verdict.delay
            active.why = verdict.reason or active.why
            active.crashes += verdict.crashed
        else:
            gang = self.schedule.gangs[active.job.id]
            if server_process.outcome and not gang.progress.verdict:
                gang.progress.digests = server_process.outcome.digests
                if gang.progress.resumption:
                    gang.progress.resumption.refused = server_process.outcome.refused
            gang.conclude(verdict.state, verdict.reason)
            self.wake()
