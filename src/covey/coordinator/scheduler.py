"""Running the `Schedule`: giving it the time, writing each change to the database, and only then waking the nodes."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from covey.coordinator.devices.dispatch import DeviceDispatcher
from covey.coordinator.federated.open_exchanges import OpenExchanges
from covey.coordinator.federated.server_processes import ServerProcessManager
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.job_files.archive import Archive
from covey.coordinator.notifier import Notifier
from covey.coordinator.presence import Presence
from covey.coordinator.scheduling.assignments import ReplicaAssignments
from covey.coordinator.scheduling.progress import JobChange, JobProgress, ReplicaPhase
from covey.coordinator.scheduling.schedule import Now, Schedule
from covey.coordinator.store import devices, events, jobs
from covey.coordinator.store.database import Database, StoreUnavailable
from covey.coordinator.timeouts import Timeouts
from covey.core.clock import Clock
from covey.protocol.messages import JobInfo
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import UNFINISHED, JobState
from covey.runtimes.execution.app_process import AppProcess

logger = logging.getLogger("covey")

_STEP_SECONDS = 0.25
_REST_FACTOR = 4  # a slow plan takes a fifth of the time at most
_TROUBLE_SECONDS = 6.0  # longer than anyone waits before trying again


class Scheduler:
    """The loop that moves all jobs on, and the calls by which routes change them."""

    def __init__(
        self,
        home: CoordinatorFolder,
        db: Database,
        open_exchanges: OpenExchanges,
        dispatch: DeviceDispatcher,
        presence: Presence,
        clock: Clock,
        archive: Archive,
        url: str,
        timeouts: Timeouts,
    ) -> None:
        self._home, self._db, self._open_exchanges, self._presence, self._clock = (
            home,
            db,
            open_exchanges,
            presence,
            clock,
        )
        self._archive = archive
        self.schedule, self.assignments = Schedule(self.now(), timeouts), ReplicaAssignments()
        self.server_processes = ServerProcessManager(
            home, db, open_exchanges, dispatch, presence, clock, self.schedule, archive, url, self.wake, timeouts
        )
        # The jobs that have not ended as far as the database knows, each with a notifier for its end.
        self._unfinished: dict[str, tuple[JobInfo, Notifier]] = {}
        self._unsaved: list[JobChange] = []
        self._saving = asyncio.Lock()
        self._notifier, self._woken = Notifier(), False
        self._trouble: tuple[str, float] | None = None
        self._online: set[str] = set()
        self._clearing: dict[str, asyncio.Task[None]] = {}
        self.resuming = asyncio.Lock()  # so that two requests cannot both queue one job again

    def now(self) -> Now:
        """The present date and uptime."""
        return Now(time.time(), self._clock.now())

    def wake(self) -> None:
        """Have the loop take its next step without waiting."""
        self._woken = True
        self._notifier.notify_all()

    def recover(self) -> None:
        """At start-up, take up the unfinished jobs, and tidy the folders of those that have ended."""
        for job, progress in self._db.run_now(jobs.unfinished):
            self._publish(job, progress)
            self._take_in(job, progress)
            if isinstance(job.spec, FederatedSpec) and job.state is not JobState.QUEUED:
                self.server_processes.recover(job)
            elif isinstance(job.spec, FederatedSpec):  # it may have been cancelled as it was about to start
                self.schedule.gangs[job.id].release_hold()
        self._db.run_now(devices.sweep, list(self.server_processes.active))
        self.schedule.know(self._presence.nodes())
        for id in self._home.untidy_jobs() - self._unfinished.keys():
            if not self._archive.has_index(id):
                with suppress(OSError):
                    self._archive.record_run(id)
            self._home.job(id).tidy()

    async def admit(self, job: JobInfo) -> None:
        """Queue a job that has been added to the database."""
        if job.state in UNFINISHED and job.id not in self._unfinished:
            self._take_in(job, JobProgress(resumption=job.resumption))
        await self.save()  # the jobs that it replaces

    async def await_cleared(self, id: str) -> None:
        """Wait until the folder of a job that has ended has been tidied, so that it can be filled again."""
        await self.save()
        if id in self._clearing:
            await asyncio.wait([self._clearing[id]])

    async def readmit(self, job: JobInfo, progress: JobProgress) -> None:
        """Queue a job that has been reopened in the database."""
        self._take_in(job, progress)
        await self.save()  # the jobs that it replaces

    async def cancel(self, id: str, by: str) -> None:
        """Tell a job to stop, unless it has ended."""
        gang = self.schedule.gangs.get(id)
        if gang:
            gang.conclude(JobState.CANCELLED, f"by {by}", by)
        await self.save()

    async def take_held_replicas(self, node: str, held: Mapping[str, bool]) -> None:
        """Compare the replicas that a node says it holds with those that it should, and end any it has lost."""
        missing = self.assignments.differences(node, held).missing
        if missing:
            for assignment in missing:
                self.schedule.missed(assignment, self.now())
            await self.save()
        elif any(
            replica.phase is ReplicaPhase.FAILED
            for progress in {one.job: one.progress for one in self.assignments.of_node(node).values()}.values()
            for replica in progress.replicas
        ):
            self.wake()  # the verdict has been waiting to hear from it

    async def await_end(self, id: str, seconds: float) -> None:
        """Wait until a job has ended, for so many seconds at most."""
        if seconds and id in self._unfinished:
            await self._unfinished[id][1].wait(seconds)

    def explained(self, job: JobInfo) -> JobInfo:
        """The job, with what it is waiting for as its reason. That changes too often to be stored."""
        gang = self.schedule.gangs.get(job.id)
        if job.state not in UNFINISHED or not gang:
            return job
        active = self.server_processes.active.get(job.id)
        reason = self.server_processes.explain(active) if active else self.schedule.explain(gang)
        misfit = self.schedule.misfit_of(gang)
        return job.model_copy(update={"reason": self._recent_trouble() or reason, "misfit": misfit})

    def note_trouble(self, trouble: str) -> None:
        """Record that our own disk or database has failed, which holds up every job until it is mended."""
        if trouble != self._recent_trouble():
            logger.warning("%s", trouble)
        self._trouble = (trouble, self._clock.now())

    async def run(self) -> None:
        """Advance the schedule and the server processes, until cancelled."""
        while True:
            self._woken, began = False, time.monotonic()
            self.schedule.advance(self.now(), self._presence.nodes(), self._presence.silence)
            rest = (time.monotonic() - began) * _REST_FACTOR
            try:
                await self._save()
                await self.server_processes.step()
                await self._save()
                await self._record_absences()
                await self.server_processes.dispatch.batch_writer.flush()  # what no request has waited for
            except StoreUnavailable as error:
                self.note_trouble(str(error))
            await asyncio.sleep(rest)
            if not self._woken:
                await self._notifier.wait(_STEP_SECONDS)

    async def save(self) -> None:
        """Write the schedule's changes. Call it after changing the schedule, and before saying that it is done."""
        self.wake()
        await self._save()

    async def _save(self) -> None:
        async with self._saving:
            self._unsaved += self.schedule.take_changes()
            if self._unsaved:
                await self._db.run(jobs.apply, self._unsaved)
                saved, self._unsaved = self._unsaved, []
                for change in saved:
                    self._publish(self._unfinished[change.job][0], change.progress)
                    if change.state not in UNFINISHED:
                        self._on_job_ended(change)

    def _take_in(self, job: JobInfo, progress: JobProgress) -> None:
        self._unfinished[job.id] = (job, Notifier())
        self.schedule.admit(job, progress.model_copy(deep=True), self.now())

    def _publish(self, job: JobInfo, progress: JobProgress) -> None:
        if not isinstance(job.spec, FederatedSpec):
            for node in self.assignments.publish(job.id, job.spec, job.scheduling.grace, progress):
                self._open_exchanges.notifiers[node].notify_all()

    def _on_job_ended(self, change: JobChange) -> None:
        logger.info("job %s %s", change.job, ": ".join([change.state, *(change.reason or "").splitlines()[:1]]))
        self._unfinished.pop(change.job)[1].notify_all()
        task = asyncio.create_task(self._clear_away(change.job, self.server_processes.dismiss(change.job)))
        self._clearing[change.job] = task
        task.add_done_callback(lambda _: self._clearing.pop(change.job))
        self.wake()

    async def _clear_away(self, id: str, server_process: AppProcess | None) -> None:
        if server_process:
            await asyncio.to_thread(server_process.join)
        await self._archive.close(id)
        await asyncio.to_thread(self._home.job(id).tidy)

    def _recent_trouble(self) -> str | None:
        return self._trouble[0] if self._trouble and self._clock.now() - self._trouble[1] < _TROUBLE_SECONDS else None

    async def _record_absences(self) -> None:
        online = set(self._presence.online_since())
        lost, self._online = self._online - online, online
        if lost:  # a pilot's end is told by its engine, if it is news
            lost &= {
                node.name for node in self._presence.nodes() if not node.pledge or self.assignments.of_node(node.name)
            }
        for name in lost:
            logger.warning("node %s is offline", name)
            affected: set[str | None] = {
                id for id, active in self.server_processes.active.items() if name in active.job.nodes
            }
            for job in affected.union(assignment.job for assignment in self.assignments.of_node(name).values()) or [
                None
            ]:
                await self._db.run(events.record, "node_lost", name, job=job)
