"""An elastic job's launchers, one on each of its nodes, and the generations in which they train together.

Restarts within a generation are its leader's affair. A new one is formed here when a member is gone or a node is to
join. A launcher shows that it is alive and free by saying that it is done with the latest.
"""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence

from covey.coordinator.scheduling.gang import REPLACEMENT_SECONDS, Gang
from covey.coordinator.scheduling.packing import Demand, Resources
from covey.coordinator.scheduling.plan import Allocation, QueuedJob, ReplicaPlacement
from covey.coordinator.scheduling.progress import (
    LIVE,
    ElasticProgress,
    JobProgress,
    ReplicaPhase,
    ReplicaProgress,
    replica_id,
)
from covey.coordinator.scheduling.surplus import HeldRoom, Surplus
from covey.core.errors import sample
from covey.core.text.units import show_size
from covey.protocol.advice import plateau, with_headroom
from covey.protocol.messages import JobInfo, Node
from covey.protocol.replicas import Generation, LauncherAddress, LauncherReport, ReplicaExit
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import ElasticSpec
from covey.protocol.states import ExitCause, JobState
from covey.protocol.training import TrainingRecord

_REGROUP_SECONDS = 1.0  # for the rest of a broken generation to speak up
_GATHER_SECONDS = 10.0  # for nodes that are starting, so that they join in one go
_FIRST_SUSPENSION_SECONDS, _LONGEST_SUSPENSION_SECONDS = 10.0, 600.0
_UNREPORTED_REVISIONS = 1000  # more than a leader makes to its record between two reports
_MEMORY_GROWTH = 1.5
_LAST_IN_LINE = 1 << 30


class ElasticGang(Gang):
    """An elastic job's launchers. Unlike a custom job's replicas, they come and go while the job runs."""

    def __init__(
        self,
        job: JobInfo,
        progress: JobProgress,
        arrival: int,
        on_change: Callable[[Gang], None],
        nodes: Callable[[], Sequence[Node]],
        regrow_seconds: float,
    ) -> None:
        assert isinstance(job.spec, ElasticSpec)
        super().__init__(job, progress, arrival, on_change)
        self._spec, self._nodes = job.spec, nodes
        self._regrow_seconds = regrow_seconds
        self._elastic = progress.company = progress.company or ElasticProgress(memory=job.spec.node.memory)
        self._update_demand()
        self._suspended: dict[str, tuple[float, float]] = {}  # by node: until when, and for how long
        self._unsettled_since: float | None = None
        self._short_since: float | None = None

    def allocations(self) -> Iterator[Allocation]:
        for replica in (self.replicas[rank] for rank in self._ranks(*LIVE)):
            need, leaving = self._room(replica.memory), self.progress.verdict is not None or replica.is_giving_way
            yield Allocation(self.position, self.id, replica.node or "", need, replica.gpus, leaving)

    def surpluses(self, online: Collection[str]) -> list[Surplus]:
        """The launchers that it can do without. One that has yet to join cannot stand in for one that trains."""
        ranks = [rank for rank in self._remaining() if self.replicas[rank].node in online]
        spare = len(ranks) - self._spec.min_nodes
        if spare <= 0 or self.progress.verdict or self._elastic.is_finishing:
            return []
        shares = {rank: self._share(rank) for rank in ranks}
        training = [shares.pop(rank) for rank in self._members() if rank in shares]
        joining = list(shares.values())
        return [Surplus(training, spare - len(joining)), Surplus(joining, min(spare, len(joining)))]

    def give_back(self, node: str, to: str, now: float) -> None:
        """Stop the launcher on a node, so that the job `to` can start. All workers save, and the rest go on."""
        for rank in self._remaining():
            if self.replicas[rank].node == node:
                self.replicas[rank].is_giving_way = True
        self._elastic.shrank_at = now
        self.note("shrinking", f"it gives {node} back, for job {to}")

    def request(self) -> QueuedJob | None:
        """The nodes to ask for. Beyond its minimum it takes only what nobody else wants, and only while that pays."""
        if self.progress.verdict or self._elastic.is_finishing:
            return None
        count = len(self._ranks(*LIVE))
        if count < self._spec.min_nodes:
            return QueuedJob(self.position, self.id, self._demand(self._spec.min_nodes - count))
        if count < self._enough() and self._elastic.shrank_at is None:
            return QueuedJob(self.position._replace(minus_priority=_LAST_IN_LINE), self.id, self._demand(1))
        return None

    def rooms(self) -> Sequence[Resources]:
        return [self._room(self._elastic.memory)] * max(self._enough(), self._spec.min_nodes)

    def _enough(self) -> int:
        enough = plateau(self._elastic.record.throughput)
        return min(self._spec.max_nodes, enough.nodes if enough else self._spec.max_nodes)

    def waiting_for(self, note: str | None) -> str | None:
        if len(self._ranks(*LIVE)) >= self._spec.min_nodes or self._elastic.is_finishing:
            return super().waiting_for(None) if self.state is JobState.STARTING else None
        return f"it has fewer than its {self._spec.min_nodes} nodes; {note or 'waiting'}"

    def place(self, placements: Sequence[ReplicaPlacement]) -> None:
        for placement in placements:
            if not self._ranks(ReplicaPhase.ENDED):
                self.replicas.append(ReplicaProgress(phase=ReplicaPhase.ENDED))
            replica = self.replicas[self._ranks(ReplicaPhase.ENDED)[0]]
            replica.node, replica.gpus, replica.memory = placement.node, placement.gpus, self._elastic.memory
            replica.findable, replica.done_with, replica.is_giving_way = False, None, False
            self._relaunch(replica, delay=0)
        nodes = sample([placement.node for placement in placements])
        if self.state is JobState.QUEUED:
            self.state, self.reason, self.attempts = JobState.STARTING, None, self.attempts + 1
            self.note(JobState.STARTING, f"on {nodes}")
        else:
            self.note("joining", nodes)

    def hear(self, rank: int, report: LauncherReport, now: float) -> None:
        """Take a launcher's report, and set aside the nodes that it has found unreachable or unfit."""
        replica, generation = self.replicas[rank], self._elastic.generation
        if replica.phase is ReplicaPhase.PLACED:  # it has no address yet, and so can be in no generation
            return
        is_news = replica.done_with != report.done_with
        replica.port, replica.done_with = report.port, report.done_with
        self._take_record(report.record)
        if is_news and generation and report.done_with == generation.number:
            self._suspend(report.absent, generation, now)
            for other in self._ranks(*LIVE):
                why = report.unfit.get(self._id(other))
                if why:
                    self.ended(other, ReplicaExit(cause=ExitCause.SETUP, detail=why), now, is_unfit=True)
        self._on_change(self)

    def ended(self, rank: int, exit: ReplicaExit, now: float, is_unfit: bool = False) -> None:
        replica, elastic = self.replicas[rank], self._elastic
        others_train = bool(set(self._members()) - {rank})
        self._note_end(rank, exit, now)
        if replica.is_giving_way:
            elastic.shrank_at = now
        if exit.cause is ExitCause.MEMORY and elastic.record.plans:  # its launcher may have been killed with the rest
            elastic.record.note_out_of_memory()
            elastic.record.revision += _UNREPORTED_REVISIONS
        elastic.is_finishing = exit.cause is ExitCause.FINISHED  # its leader is about to be done too, unless it is lost
        if exit.cause is ExitCause.FINISHED and exit.is_final:
            self._succeed()
        elif self.progress.verdict or exit.cause is ExitCause.FINISHED:
            self._finish()
        # A memory error that the script has raised is most often a GPU's, which more RAM would not mend.
        elif exit.cause is ExitCause.MEMORY and not exit.is_raised and self._enlarge(replica):
            if exit.is_final:
                self.conclude(JobState.QUEUED, exit.detail)
        elif exit.is_final:
            self.conclude(JobState.FAILED, exit.detail)
        elif is_unfit or (exit.cause is ExitCause.SETUP and others_train):
            elastic.left_out.append(replica.node or "")
            self._update_demand()
            self.note("left_out", f"{replica.node} {exit.detail}")
        elif exit.cause not in (ExitCause.LOST, ExitCause.STOPPED, ExitCause.SIGNAL):
            self.conclude(JobState.FAILED, f"{self._name(rank)} on {replica.node} {exit.detail}")
        if not self._ranks(*LIVE):
            elastic.is_finishing = False
            if self.state is not JobState.QUEUED:  # or it has been given a better reason
                self.conclude(JobState.QUEUED, self._describe_exit(rank))

    def advance(self, now: float, silence: Callable[[str], float]) -> None:
        super().advance(now, silence)
        shrank_at, is_shrinking = self._elastic.shrank_at, self._remaining() != self._ranks(*LIVE)
        if shrank_at is not None and not is_shrinking and now - shrank_at >= self._regrow_seconds:
            self._elastic.shrank_at = None
            self._on_change(self)
        if (
            self.progress.verdict
            or self.state not in (JobState.STARTING, JobState.RUNNING)
            or self._elastic.is_finishing
        ):
            return
        is_short = len(self._ranks(*LIVE)) < self._spec.min_nodes
        self._short_since = (self._short_since or now) if is_short else None
        if now - (self._short_since or now) > REPLACEMENT_SECONDS:
            self._short_since = None
            self.conclude(JobState.QUEUED, f"it had fewer than its {self._spec.min_nodes} nodes, and found no more")
        else:
            self._regroup(now)

    def _regroup(self, now: float) -> None:
        generation, members, live = self._elastic.generation, self._members(), self._remaining()
        if not set(members) <= set(live):  # one that gives way is still delivering what its workers have saved
            self._unsettled_since = None
            return
        number = generation.number if generation else 0
        free = [rank for rank in live if self.replicas[rank].done_with == number]
        staying = [] if set(members) & set(free) else members
        able = [rank for rank in live if self._suspended.get(self.replicas[rank].node or "", (0,))[0] <= now]
        able = able if len(able) >= self._spec.min_nodes else live
        # The order is kept, and so is the leader if it can be.
        wanted = [rank for rank in dict.fromkeys([*members, *free]) if rank in able and rank in (*staying, *free)]
        is_intact = bool(generation and len(staying) == len(generation.members))
        is_carried = bool(set(wanted) & set(members))
        # New nodes alone would miss the checkpoint that the last of the old ones is still delivering.
        if (
            len(wanted) < self._spec.min_nodes
            or (is_intact and wanted == staying)
            or (set(members) & set(able) and not is_carried)
        ):
            self._unsettled_since = None
            return
        self._unsettled_since = self._unsettled_since or now
        patience = _REGROUP_SECONDS if is_carried and not is_intact else _GATHER_SECONDS
        if len(wanted) == len(able) or now - self._unsettled_since >= patience:
            self._form(number + 1, wanted, is_carried)

    def _form(self, number: int, ranks: list[int], is_carried: bool) -> None:
        members = [
            LauncherAddress(id=self._id(rank), node=one.node or "", host=one.host, port=one.port)
            for rank, one in ((rank, self.replicas[rank]) for rank in ranks)
        ]
        key = self._elastic.generation.key if self._elastic.generation else secrets.token_hex(16)
        self._elastic.generation = Generation(number=number, members=members, key=key, is_carried=is_carried)
        self._unsettled_since = None
        self.note("generation", f"{number}: {sample([member.node for member in members])}")
        if self.state is JobState.STARTING:
            self.state = JobState.RUNNING
            self.note(JobState.RUNNING, "")

    def _suspend(self, absent: list[str], generation: Generation, now: float) -> None:
        """Keep unreachable nodes out of generations for a while.

        If most missed the leader, that is the one at fault.
        """
        missing = [member for member in generation.members if member.id in absent]
        for member in generation.members[:1] if 2 * len(missing) > len(generation.members) else missing:
            before = self._suspended.get(member.node)
            seconds = min(2 * before[1], _LONGEST_SUSPENSION_SECONDS) if before else _FIRST_SUSPENSION_SECONDS
            self._suspended[member.node] = (now + seconds, seconds)
            self.note("unreachable", f"{member.node}, at {member.host}, and the job's other nodes")

    def _take_record(self, record: TrainingRecord) -> None:
        before = self._elastic.record
        if record.is_later_than(before):
            for cause in record.causes[max(len(record.causes) - (record.restarts - before.restarts), 0) :]:
                self.note("restarted", cause)
            for line in (line for line in record.stragglers if line not in before.stragglers):
                self.note("straggler", line)
            self._elastic.record = record

    def _enlarge(self, replica: ReplicaProgress) -> bool:
        """Ask for more memory than this replica had, if enough nodes have more."""
        elastic, demand = self._elastic, self.demand
        assert demand
        nodes = () if demand.job else self._nodes()  # an engine can be asked for any size
        sizes = sorted(
            (Resources.offered_by(node).memory for node in nodes if not demand.objection(node)), reverse=True
        )
        had = replica.memory or max(replica.peak_memory, elastic.record.peak_memory)
        wanted = min([with_headroom(max(had, replica.peak_memory), _MEMORY_GROWTH), *sizes[: self._spec.min_nodes]])
        if (elastic.memory or 0) <= had < wanted:
            elastic.memory = wanted
            self._update_demand()
            self.note("enlarged", f"it now asks for {show_size(wanted)} of memory on each node")
        return (elastic.memory or 0) > had

    def _release(self) -> None:
        for rank in () if self.progress.verdict else self._ranks(ReplicaPhase.READY):
            self.replicas[rank].phase = ReplicaPhase.RUNNING

    def _members(self) -> list[int]:
        """The ranks of the latest generation's launchers that are still there, in its order."""
        ranks, generation = {self._id(rank): rank for rank in self._ranks(*LIVE)}, self._elastic.generation
        return [ranks[member.id] for member in generation.members if member.id in ranks] if generation else []

    def _remaining(self) -> list[int]:
        """The ranks of the launchers that are there, and are not giving way to another job."""
        return [rank for rank in self._ranks(*LIVE) if not self.replicas[rank].is_giving_way]

    def _share(self, rank: int) -> HeldRoom:
        replica = self.replicas[rank]
        return HeldRoom(self.id, replica.node or "", self._room(replica.memory))

    def _id(self, rank: int) -> str:
        return replica_id(self.id, rank, self.replicas[rank])

    def _room(self, memory: int | None) -> Resources:
        return Resources.needed_by(self._spec.node)._replace(memory=memory or 0)

    def _update_demand(self) -> None:
        needs, avoid = (self._room(self._elastic.memory),) * self._spec.min_nodes, frozenset(self._elastic.left_out)
        spec, stage = self._spec, stage_of(self._spec.runtime)
        self.demand = Demand(
            spec.kind,
            needs,
            spec.is_contained(),
            spec.signer,
            spread=True,
            avoid=avoid,
            stage=stage,
            job=self._engine_job,
        )

    def _demand(self, count: int) -> Demand:
        """The job's demand for so many nodes besides those that it has."""
        assert self.demand
        ours = {self.replicas[rank].node or "" for rank in self._ranks(*LIVE)}
        return self.demand._replace(needs=self.demand.needs[:count], avoid=self.demand.avoid | ours)
