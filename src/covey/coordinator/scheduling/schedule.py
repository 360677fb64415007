"""All the unfinished jobs: their groups, their time in the queue, and the plan that starts them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from covey.coordinator.scheduling.assignments import ReplicaAssignment
from covey.coordinator.scheduling.elastic import ElasticGang
from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.job_queue import JobQueue
from covey.coordinator.scheduling.packing import Demand, misfit
from covey.coordinator.scheduling.plan import QueuedJob, QueuePosition, plan
from covey.coordinator.scheduling.progress import LIVE, JobChange, JobProgress, ReplicaPhase
from covey.coordinator.timeouts import DEFAULT_TIMEOUTS, Timeouts
from covey.core.text.units import show_seconds
from covey.protocol.messages import JobInfo, Node
from covey.protocol.replicas import Address, LauncherReport, ReplicaExit
from covey.protocol.states import UNFINISHED, ExitCause, JobKind, JobState

_REVIEW_SECONDS = 0.2
MAX_PREPARING_SECONDS = 7200.0


class Now(NamedTuple):
    """The present, by both of the clocks that scheduling needs."""

    date: float  # seconds since the epoch
    uptime: float  # stands still while the coordinator is down or frozen, as deadlines must


class Schedule:
    """All unfinished jobs. Callers tell it what has happened, and store what `take_changes` then returns."""

    def __init__(self, now: Now, timeouts: Timeouts = DEFAULT_TIMEOUTS) -> None:
        self._timeouts = timeouts
        self.gangs: dict[str, Gang] = {}
        self.started: dict[str, Gang] = {}
        self.federated = JobQueue()  # these take no room, and are started from outside, with `begin`
        self.notes: dict[str, str] = {}
        self.engine_notes: dict[str, str] = {}
        self._custom = JobQueue()
        self._groups: dict[str, list[Gang]] = {}
        self._timed: dict[str, Gang] = {}  # queued, with a time to start or to give up
        self.queued_since: dict[str, float] = {}
        self._changed: dict[str, Gang] = {}
        self._arrivals = itertools.count()
        self._nodes: Sequence[Node] = ()
        self._misfits: dict[Demand, str | None] = {}
        self._now = self._reviewed = now

    def admit(self, job: JobInfo, progress: JobProgress, now: Now) -> None:
        """Take in a new job, or after a restart each unfinished one, oldest first."""
        if job.id in self.gangs or job.state not in UNFINISHED:
            return
        self._now = now
        made = (job, progress, next(self._arrivals), self._file)
        gang = self.gangs[job.id] = (
            ElasticGang(*made, lambda: self._nodes, self._timeouts.regrow)
            if job.kind is JobKind.ELASTIC
            else Gang(*made)
        )
        group = gang.rules.group
        if group:
            for other in list(self._groups.get(group, ())):
                if gang.rules.cancel_in_progress or not other.has_started:
                    other.conclude(JobState.CANCELLED, f"replaced by job {job.id} in the group {group}")
            self._groups.setdefault(group, []).append(gang)
            self._sort(self._groups[group][0])
        self._sort(gang)

    def begin(self, gang: Gang) -> None:
        """Take a federated job out of the queue, as it has its clients."""
        gang.state, gang.attempts = JobState.STARTING, 1
        self._sort(gang)

    def ready(self, assignment: ReplicaAssignment, address: Address, now: Now) -> None:
        """Note that a node has prepared a replica."""
        gang = self._holder(assignment, now)
        if gang:
            gang.ready(assignment.rank, address)
            gang.count_time(now.uptime)

    def ended(self, assignment: ReplicaAssignment, exit: ReplicaExit, now: Now) -> None:
        """Note a replica's exit."""
        gang = self._holder(assignment, now)
        if gang:
            gang.count_time(now.uptime)
            gang.ended(assignment.rank, exit, now.date)
            gang.count_time(now.uptime)

    def hear(self, assignment: ReplicaAssignment, report: LauncherReport, now: Now) -> None:
        """Take the report of an elastic job's launcher."""
        gang = self._holder(assignment, now)
        if isinstance(gang, ElasticGang):
            gang.hear(assignment.rank, report, now.date)

    def missed(self, assignment: ReplicaAssignment, now: Now) -> None:
        """End a replica that its node turns out not to hold."""
        unbegun = assignment.replica.phase is ReplicaPhase.PLACED
        exit = (
            ReplicaExit(cause=ExitCause.STOPPED, detail="was stopped")
            if unbegun
            else lost_with(assignment.replica.node or "")
        )
        self.ended(assignment, exit, now)

    def advance(self, now: Now, nodes: Sequence[Node], silence: Callable[[str], float]) -> None:
        """Give up on silent nodes' replicas, apply timeouts, and start the jobs that fit."""
        self._now = now
        for gang in list(self.started.values()):
            for rank, replica in enumerate(gang.replicas):
                if replica.node and replica.phase in LIVE and silence(replica.node) > self._timeouts.come_back:
                    gang.ended(rank, lost_with(replica.node), now.date)
            gang.count_time(now.uptime)
            gang.advance(now.date, silence)
            if gang.preparing_for > MAX_PREPARING_SECONDS:
                gang.conclude(
                    JobState.FAILED, f"{gang.unprepared()} took more than {show_seconds(MAX_PREPARING_SECONDS)}"
                )
        self.know(nodes)
        review = now.uptime - self._reviewed.uptime >= _REVIEW_SECONDS
        for gang in list(self._timed.values()) if review else ():
            self._sort(gang)
        self._plan()
        if review:
            self._reviewed = now
            self._expire()

    def know(self, nodes: Sequence[Node]) -> None:
        """Take the present list of nodes."""

        def offers(nodes: Sequence[Node]) -> list[object]:
            return [(node.name, node.accept, node.trust, node.capacity, node.runtimes) for node in nodes]

        if offers(nodes) != offers(self._nodes) or len(self._misfits) > len(self.gangs) + 1000:
            self._misfits.clear()
        self._nodes = nodes

    def take_changes(self) -> list[JobChange]:
        """One change for each job that has changed since the last call."""
        changed, self._changed = self._changed, {}
        return [gang.change() for gang in changed.values()]

    def explain(self, gang: Gang) -> str | None:
        """Why a job is not simply running."""
        verdict = gang.progress.verdict
        if verdict:
            return f"stopping: {verdict.reason or 'its primary has finished'}"
        engine = gang.rules.engine
        if engine:
            note = self.engine_notes.get(gang.id)
            if gang.state is not JobState.QUEUED:
                return gang.waiting_for(note if gang.id in self.notes else None)
            return "; ".join(filter(None, [gang.reason, self._hold_on(gang) or note or f"waiting for {engine}"]))
        if gang.state is not JobState.QUEUED:
            return gang.waiting_for(self.notes.get(gang.id))
        head = (self._custom if gang.demand else self.federated).head_for(gang)
        behind = (
            "waiting for its turn" if head is gang else f"{self.notes.get(head.id, 'waiting')}; behind job {head.id}"
        )
        lack = self.misfit_of(gang)
        why = f"no known node could ever fit it: {lack}" if lack else self._hold_on(gang)
        why = why or self.notes.get(gang.id, behind)
        return f"{gang.reason}; {why}" if gang.reason else why

    def misfit_of(self, gang: Gang) -> str | None:
        """What a job that is queued for nodes needs, and no known node has."""
        is_queued = gang.state is JobState.QUEUED and not (gang.progress.verdict or gang.rules.engine)
        return self._misfit(gang.demand) if is_queued else None

    def is_due(self, gang: Gang) -> bool:
        """Whether it is time to ask its engine for room. It keeps that between attempts."""
        return gang.has_started or not self._hold_on(gang)

    def _holder(self, assignment: ReplicaAssignment, now: Now) -> Gang | None:
        """The job of an assignment, or None if that is over. Assignments lag while the database is being written."""
        self._now, gang = now, self.started.get(assignment.job)
        replica = gang and gang.replicas[assignment.rank]
        return gang if replica and replica.phase in LIVE and replica.attempt == assignment.replica.attempt else None

    def _file(self, gang: Gang) -> None:
        self._changed[gang.id] = gang
        self._sort(gang)

    def _sort(self, gang: Gang) -> None:
        """Put a job in the collections that fit its state, and in no others."""
        line, rules, is_queued = (
            self._custom if gang.demand else self.federated,
            gang.rules,
            gang.state is JobState.QUEUED,
        )
        position = self._position_of(gang)
        if position != gang.position:
            line.discard(gang)
            gang.position = position
        is_due = self._now.date >= _due(gang)
        (line.add if is_queued and not self._hold_on(gang) else line.discard)(gang)
        _put(self._timed, gang, is_queued and bool(rules.max_wait_duration or not is_due))
        _put(self.started, gang, gang.state in (JobState.STARTING, JobState.RUNNING))
        if is_queued and is_due:
            self.queued_since.setdefault(gang.id, self._now.uptime)
        else:
            self.queued_since.pop(gang.id, None)
        if gang.state not in UNFINISHED and gang.id in self.gangs:
            del self.gangs[gang.id]
            self.notes.pop(gang.id, None)
            self.engine_notes.pop(gang.id, None)
            if rules.group:
                self._groups[rules.group].remove(gang)
                for other in self._groups[rules.group] or self._groups.pop(rules.group):
                    self._sort(other)

    def _position_of(self, gang: Gang) -> QueuePosition:
        """A spot job stands in for a standard one that waits for it in their group, which could otherwise starve."""
        group = self._groups.get(gang.rules.group or "", [])
        behind = group[1:] if group and group[0] is gang and gang.own_position.spot else []
        waiting = [other.own_position for other in behind if not other.own_position.spot]
        if not waiting:
            return gang.own_position
        minus_priority = min(position.minus_priority for position in [gang.own_position, *waiting])
        return gang.own_position._replace(minus_priority=minus_priority, spot=False)

    def _hold_on(self, gang: Gang) -> str | None:
        if self._now.date < _due(gang):
            if gang.has_started:
                return f"trying again in {show_seconds(math.ceil(_due(gang) - self._now.date))}"
            return f"waiting for its start time, {datetime.fromtimestamp(_due(gang), UTC):%F %T} UTC"
        group = gang.rules.group
        first = self._groups[group][0] if group else gang
        if first is not gang:
            return f"waiting for job {first.id} of the group {group}"
        return None

    def _misfit(self, demand: Demand | None) -> str | None:
        if demand and demand not in self._misfits:
            self._misfits[demand] = misfit(demand, self._nodes)
        return demand and self._misfits[demand]

    def _plan(self) -> None:
        lanes = [lane for lane in self._custom.lanes.values() if not self._misfit(lane[0].demand)]
        allocations = [allocation for gang in self.started.values() for allocation in gang.allocations()]
        elastic = {id: gang for id, gang in self.started.items() if isinstance(gang, ElasticGang)}
        online = {node.name for node in self._nodes if node.online}
        surpluses = [(gang.position, surplus) for gang in elastic.values() for surplus in gang.surpluses(online)]
        requests = map(_requests, [*lanes, *([gang] for gang in self.started.values())])
        made = plan(requests, self._nodes, allocations, surpluses)
        self.notes = {id: note for id, note in self.notes.items() if not self.gangs[id].demand} | made.notes
        for id, placements in made.starts.items():
            self.gangs[id].place(placements)
        for share, to in made.given_back.items():
            elastic[share.job].give_back(share.node, to, self._now.date)
        for id, by in made.preempted.items():
            self.gangs[id].preempt(by)

    def _expire(self) -> None:
        for gang in list(self._timed.values()):
            waited = self._now.uptime - self.queued_since.get(gang.id, self._now.uptime)
            limit = gang.rules.max_wait_duration
            if waited >= limit > 0:
                gang.conclude(JobState.EXPIRED, f"not started within {show_seconds(limit)}: {self.explain(gang)}")


def lost_with(node: str) -> ReplicaExit:
    """The exit of a replica whose node has been lost."""
    return ReplicaExit(cause=ExitCause.LOST, detail=f"was lost with its node, {node}")


def _due(gang: Gang) -> float:
    return max(gang.progress.not_before, gang.rules.start_time.timestamp() if gang.rules.start_time else 0)


def _requests(gangs: list[Gang]) -> Iterator[QueuedJob]:
    return filter(None, (gang.request() for gang in gangs))


def _put(collection: dict[str, Gang], gang: Gang, belongs: bool) -> None:
    if belongs:
        collection[gang.id] = gang
    else:
        collection.pop(gang.id, None)
