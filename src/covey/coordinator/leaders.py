"""Federated jobs: choosing their nodes, keeping a leader alive for each, and ending their runs."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from covey.coordinator import decisions, resuming
from covey.coordinator.archive import Archive
from covey.coordinator.board import Board
from covey.coordinator.devices.dispatch import Dispatch
from covey.coordinator.ending import TryAgain, end_run
from covey.coordinator.home import Home
from covey.coordinator.presence import Presence
from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.schedule import Schedule
from covey.coordinator.store import devices, jobs, tasks
from covey.coordinator.store.database import Database, StoreUnavailable
from covey.core.clock import Clock
from covey.core.errors import sample
from covey.core.hardware import BRIEF_BLAS_SPIN
from covey.protocol import tokens
from covey.protocol.devices import Funnel
from covey.protocol.messages import Call, Job, Outcome
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import JOURNAL, State
from covey.runtimes.app_process import AppProcess, Ending, Lodging
from covey.runtimes.containers.engine import find

logger = logging.getLogger("covey")

MAX_RUNNING = 64
LEASE_SECONDS = 60.0
_ENDING_TRIES = 20


@dataclass
class Leader:
    """The process that runs a job's server function."""

    process: AppProcess
    lease: str
    renewed: float | None = None  # not before its first request: building an environment takes its time
    outcome: Outcome | None = None
    ending: Ending | None = None
    written: set[str] = field(default_factory=set)  # the arguments that it has made, of those that tasks still need


@dataclass
class ActiveJob:
    job: Job
    why: str  # for the record of its next start
    leader: Leader | None = None
    note: str | None = None  # why it waits
    crashes: int = 0
    epoch: str | None = None
    start_at: float = 0
    winding_up: asyncio.Task[None] | None = None

    def reach(self, call: Call) -> None:
        """A call of a new epoch shows that a round has committed. One that is kept is an old task, asked for again."""
        if self.epoch != call.epoch and call.epoch not in call.keeps:
            self.epoch, self.crashes, self.note = call.epoch, 0, None


@dataclass
class Leaders:
    home: Home
    db: Database
    board: Board
    dispatch: Dispatch
    presence: Presence
    clock: Clock
    schedule: Schedule
    archive: Archive
    url: str
    stir: Callable[[], None]

    def __post_init__(self) -> None:
        self.active: dict[str, ActiveJob] = {}
        self.leases: dict[str, ActiveJob] = {}

    def recover(self, job: Job) -> None:
        """Take up a job that was under way. Nodes go on with their tasks, and need not notice."""
        self.active[job.id] = ActiveJob(job, "the coordinator was restarted")
        self.schedule.gangs[job.id].is_held = True
        if not job.nodes:
            self.dispatch.take_up(job)
        for stored in self.db.run_now(tasks.of_job, job.id):
            exchange = self.board.post(job, stored.id, stored.call, stored.unanswered)
            exchange.posted = None
            for client, report in stored.reports.items():
                self.board.answer(exchange, client, report)

    def explain(self, active: ActiveJob) -> str | None:
        job = active.job
        awaited = {job.nodes[i] for exchange in self.board.exchanges_of(job.id).values() for i in exchange.unanswered}
        excuses = sorted(f"{name} ({excuse})" for name in awaited if (excuse := self.presence.excuse(name)))
        return f"waiting for {sample(excuses)}" if excuses else active.note or self.dispatch.explain(job.id)

    async def step(self) -> None:
        for gang in sorted(
            (lane[0] for lane in self.schedule.federated.lanes.values()), key=lambda gang: gang.standing
        ):
            self._place(gang)
        for active in list(self.active.values()):
            leader = active.leader
            if active.job.id not in self.schedule.gangs:  # it has ended, perhaps while we waited for the store
                continue
            if (gang := self.schedule.gangs[active.job.id]).progress.verdict:
                active.winding_up = active.winding_up or asyncio.create_task(self._wind_up(active, gang))
            elif leader is None:
                if self.clock.now() >= active.start_at:
                    await self._start(active)
            elif leader.ending:
                self._judge(active, leader, leader.ending)
            elif leader.renewed is not None and self.clock.now() - leader.renewed > LEASE_SECONDS:
                self.leases.pop(leader.lease, None)
                leader.process.stop()

    def dismiss(self, id: str) -> AppProcess | None:
        """Forget a job that has ended. Return its leader's process, which has been told to stop."""
        return self._stop(active) if (active := self.active.pop(id, None)) else None

    async def close(self) -> None:
        """End the leaders but not their jobs, which the next start takes up."""
        leaders = [active.leader.process for active in self.active.values() if active.leader]
        for active in self.active.values():
            if active.winding_up:
                active.winding_up.cancel()
        for process in leaders:
            process.stop()
        await asyncio.gather(*(asyncio.to_thread(process.join) for process in leaders))

    def _stop(self, active: ActiveJob) -> AppProcess | None:
        """Withdraw a job's tasks and its lease. Return its leader's process, which has been told to stop."""
        self.board.drop(active.job)
        self.dispatch.dismiss(active.job.id)
        if not active.leader:
            return None
        self.leases.pop(active.leader.lease, None)
        active.leader.process.stop()
        return active.leader.process

    async def _wind_up(self, active: ActiveJob, gang: Gang) -> None:
        """Have the last model and the report written and recorded, and only then let the job take its final state."""
        active.note = None
        try:
            if process := self._stop(active):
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
        gang.let_go()
        self.stir()

    async def _end_run(self, gang: Gang) -> None:
        folder, verdict = self.home.job(gang.id), gang.progress.verdict
        is_refused = gang.progress.resumption and gang.progress.resumption.refused
        if not verdict or gang.progress.digests or is_refused or not (folder.run / JOURNAL).exists():
            return  # the folder is as it should be
        await self.dispatch.clerk.flush()
        funnels: list[Funnel] = []
        while page := await self.db.run(devices.funnels_of, gang.id, len(funnels), 1000):
            funnels += page
        if (left_out := await asyncio.to_thread(end_run, folder, verdict, funnels)) is not None:
            gang.name_left_out(left_out)

    def _place(self, gang: Gang) -> None:
        spec, submitted = gang.job.spec, self.schedule.queued_since[gang.id]
        assert isinstance(spec, FederatedSpec)
        known = [node for node in self.presence.nodes() if not node.pledge]
        enrolled = self.dispatch.registry.by_name.keys()
        if resumption := gang.job.resumption:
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
            self.stir()  # for the next in its lane

    async def _start(self, active: ActiveJob) -> None:
        token = tokens.new()
        job = await self.db.run(jobs.lease, active.job.id, tokens.hashed(token), active.job.nodes, active.why)
        if not (gang := self.schedule.gangs.get(active.job.id)):
            return
        if job is None:  # the store says that it has ended
            gang.conclude(State.CANCELLED, None)
        else:
            active.job = job
            active.leader = self._spawn(job, token)
            self.leases[active.leader.lease] = active

    def _spawn(self, job: Job, token: str) -> Leader:
        folder, loop, runtime = self.home.job(job.id), asyncio.get_running_loop(), job.spec.runtime

        def ended(ending: Ending) -> None:
            leader.ending = ending
            self.stir()

        def from_thread(ending: Ending) -> None:
            loop.call_soon_threadsafe(ended, ending)

        def archive() -> Path:
            resuming.hand_over(self.home, job)
            folder.run.mkdir(exist_ok=True)
            return folder.blobs.verified_path(*job.spec.blobs())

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
            module="covey.federated.deployment.leader",
            variables=variables,
            log=folder.log,
            cwd=folder.run,
            ended=from_thread,
            lodging=Lodging(runtime, find, (), [folder.path], is_server=True) if runtime else None,
        )
        leader = Leader(process, tokens.hashed(token))
        return leader

    def _judge(self, active: ActiveJob, leader: Leader, ending: Ending) -> None:
        self.leases.pop(leader.lease, None)
        verdict = decisions.after_leader(leader.outcome, ending, active.crashes)
        if verdict.state is State.RUNNING:
            active.leader, active.note, active.start_at = None, verdict.reason, self.clock.now() + verdict.delay
            active.why = verdict.reason or active.why
            active.crashes += verdict.crashed
        else:
            gang = self.schedule.gangs[active.job.id]
            if leader.outcome and not gang.progress.verdict:
                gang.progress.digests = leader.outcome.digests
                if gang.progress.resumption:
                    gang.progress.resumption.refused = leader.outcome.refused
            gang.conclude(verdict.state, verdict.reason)
            self.stir()
