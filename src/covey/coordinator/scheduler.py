"""The shell around the schedule: it tells the time, writes each change to the store, and only then wakes the nodes."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from covey.coordinator.archive import Archive
from covey.coordinator.board import Board
from covey.coordinator.devices.dispatch import Dispatch
from covey.coordinator.home import Home
from covey.coordinator.leaders import Leaders
from covey.coordinator.presence import Presence
from covey.coordinator.scheduling.progress import Change, Phase, Progress
from covey.coordinator.scheduling.roster import Roster
from covey.coordinator.scheduling.schedule import Now, Schedule
from covey.coordinator.store import devices, events, jobs
from covey.coordinator.store.database import Database, StoreUnavailable
from covey.coordinator.waiting import Bell
from covey.core.clock import Clock
from covey.protocol.messages import Job
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import UNFINISHED, State
from covey.runtimes.app_process import AppProcess

logger = logging.getLogger("covey")

_STEP_SECONDS = 0.25
_REST_FACTOR = 4  # a slow plan takes a fifth of the time at most
_TROUBLE_SECONDS = 6.0  # longer than anyone waits before trying again


class Scheduler:
    def __init__(
        self,
        home: Home,
        db: Database,
        board: Board,
        dispatch: Dispatch,
        presence: Presence,
        clock: Clock,
        archive: Archive,
        url: str,
    ) -> None:
        self._home, self._db, self._board, self._presence, self._clock = home, db, board, presence, clock
        self._archive = archive
        self.schedule, self.roster = Schedule(self.now()), Roster()
        self.leaders = Leaders(home, db, board, dispatch, presence, clock, self.schedule, archive, url, self.stir)
        self._unfinished: dict[str, tuple[Job, Bell]] = {}  # as far as the store knows. The bell rings at the end
        self._unsaved: list[Change] = []
        self._saving = asyncio.Lock()
        self._bell, self._stirred = Bell(), False
        self._trouble: tuple[str, float] | None = None
        self._online: set[str] = set()
        self._clearing: set[asyncio.Task[None]] = set()

    def now(self) -> Now:
        return Now(time.time(), self._clock.now())

    def stir(self) -> None:
        self._stirred = True
        self._bell.ring()

    def recover(self) -> None:
        for job, progress in self._db.run_now(jobs.unfinished):
            self._publish(job, progress)
            self._take_in(job, progress)
            if isinstance(job.spec, FederatedSpec) and job.state is not State.QUEUED:
                self.leaders.recover(job)
            elif isinstance(job.spec, FederatedSpec):  # it may have been cancelled as it was about to start
                self.schedule.gangs[job.id].let_go()
        self._db.run_now(devices.sweep, list(self.leaders.active))
        self.schedule.know(self._presence.nodes())
        for id in self._home.untidy_jobs() - self._unfinished.keys():
            if not self._archive.has_index(id):
                with suppress(OSError):
                    self._archive.record_run(id)
            self._home.job(id).tidy()

    async def admit(self, job: Job) -> None:
        if job.state in UNFINISHED and job.id not in self._unfinished:
            self._take_in(job, Progress(resumption=job.resumption))
        await self.save()  # the jobs that it replaces

    async def cancel(self, id: str, by: str) -> None:
        if gang := self.schedule.gangs.get(id):
            gang.conclude(State.CANCELLED, f"by {by}", by)
        await self.save()

    async def heed(self, node: str, held: Mapping[str, bool]) -> None:
        """A node has said which replicas it holds."""
        if missing := self.roster.differences(node, held).missing:
            for posting in missing:
                self.schedule.missed(posting, self.now())
            await self.save()
        elif any(
            replica.phase is Phase.FAILED
            for progress in {one.job: one.progress for one in self.roster.of_node(node).values()}.values()
            for replica in progress.replicas
        ):
            self.stir()  # the verdict has been waiting to hear from it

    async def await_end(self, id: str, seconds: float) -> None:
        if seconds and id in self._unfinished:
            await self._unfinished[id][1].wait(seconds)

    def explained(self, job: Job) -> Job:
        """With the reason that it is waiting for now, which changes too often to store."""
        if job.state not in UNFINISHED or not (gang := self.schedule.gangs.get(job.id)):
            return job
        active = self.leaders.active.get(job.id)
        reason = self.leaders.explain(active) if active else self.schedule.explain(gang)
        return job.model_copy(update={"reason": self._recent_trouble() or reason})

    def note_trouble(self, trouble: str) -> None:
        """Our own disk or database has failed, which holds up every job until it is mended."""
        if trouble != self._recent_trouble():
            logger.warning("%s", trouble)
        self._trouble = (trouble, self._clock.now())

    async def run(self) -> None:
        while True:
            self._stirred, began = False, time.monotonic()
            self.schedule.advance(self.now(), self._presence.nodes(), self._presence.silence)
            rest = (time.monotonic() - began) * _REST_FACTOR
            try:
                await self._save()
                await self.leaders.step()
                await self._save()
                await self._record_absences()
                await self.leaders.dispatch.clerk.flush()  # what no request has waited for
            except StoreUnavailable as error:
                self.note_trouble(str(error))
            await asyncio.sleep(rest)
            if not self._stirred:
                await self._bell.wait(_STEP_SECONDS)

    async def save(self) -> None:
        """Call after changing the schedule, and before saying that it is done."""
        self.stir()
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
                        self._part_with(change)

    def _take_in(self, job: Job, progress: Progress) -> None:
        self._unfinished[job.id] = (job, Bell())
        self.schedule.admit(job, progress.model_copy(deep=True), self.now())

    def _publish(self, job: Job, progress: Progress) -> None:
        if not isinstance(job.spec, FederatedSpec):
            for node in self.roster.publish(job.id, job.spec, job.scheduling.grace, progress):
                self._board.bells[node].ring()

    def _part_with(self, change: Change) -> None:
        logger.info("job %s %s", change.job, ": ".join([change.state, *(change.reason or "").splitlines()[:1]]))
        self._unfinished.pop(change.job)[1].ring()
        task = asyncio.create_task(self._clear_away(change.job, self.leaders.dismiss(change.job)))
        self._clearing.add(task)
        task.add_done_callback(self._clearing.discard)
        self.stir()

    async def _clear_away(self, id: str, leader: AppProcess | None) -> None:
        if leader:
            await asyncio.to_thread(leader.join)
        await self._archive.close(id)
        await asyncio.to_thread(self._home.job(id).tidy)

    def _recent_trouble(self) -> str | None:
        return self._trouble[0] if self._trouble and self._clock.now() - self._trouble[1] < _TROUBLE_SECONDS else None

    async def _record_absences(self) -> None:
        online = set(self._presence.online_since())
        lost, self._online = self._online - online, online
        if lost:  # a pilot's end is told by its engine, if it is news
            lost &= {node.name for node in self._presence.nodes() if not node.pledge or self.roster.of_node(node.name)}
        for name in lost:
            logger.warning("node %s is offline", name)
            affected: set[str | None] = {id for id, active in self.leaders.active.items() if name in active.job.nodes}
            for job in affected.union(posting.job for posting in self.roster.of_node(name).values()) or [None]:
                await self._db.run(events.record, "node_lost", name, job=job)
