"""Who starts now, who shrinks, who is pre-empted, and why the others wait.

A job that does not fit may be overtaken for as long as jobs that stand before it are in its way. Once only later
ones are, its room is kept for it. So it waits at most for those before it and one generation of those after, and
no job has to say how long it will take.

What an elastic job holds beyond its minimum is in the way of no job of the same or a higher priority. It is taken
only when that lets the job start, and before any job is pre-empted.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.coordinator.scheduling.packing import Demand, Resources
from covey.coordinator.scheduling.surplus import HeldRoom, Surplus, fewest, most_useful, with_shares
from covey.core.errors import plural, sample
from covey.protocol.messages import Node

_MAX_BLOCKED = 200  # kinds of waiting job that one plan looks at


class QueuePosition(NamedTuple):
    """The order of the queue: the least goes first."""

    minus_priority: int
    spot: bool
    arrival: int

    def may_preempt(self, other: "QueuePosition") -> bool:
        """Whether a job in this position may stop one in the other."""
        return other.spot and self[:2] < other[:2]


class QueuedJob(NamedTuple):
    """A job's request for room."""

    position: QueuePosition
    job: str
    demand: Demand


class Allocation(NamedTuple):
    """The room that one replica takes up on a node. `leaving` says that it has been told to stop."""

    position: QueuePosition
    job: str
    node: str
    need: Resources
    gpus: Sequence[str]
    leaving: bool


class ReplicaPlacement(NamedTuple):
    """The node and the GPUs that a replica gets."""

    node: str
    gpus: list[str]


@dataclass
class Plan:
    """The jobs to start, those to shrink or pre-empt, and why each of the others waits, by their ids."""

    starts: dict[str, list[ReplicaPlacement]] = field(default_factory=dict)
    preempted: dict[str, str] = field(default_factory=dict)  # and for whom
    given_back: dict[HeldRoom, str] = field(default_factory=dict)  # and to whom
    notes: dict[str, str] = field(default_factory=dict)


def plan(
    lanes: Iterable[Iterator[QueuedJob]],
    nodes: Sequence[Node],
    allocations: Iterable[Allocation],
    surpluses: Iterable[tuple[QueuePosition, Surplus]],
) -> Plan:
    """Decide which jobs start.

    Each lane is in order and has one demand, so its first job to be held up holds up the rest.
    """
    planner, blocked = _Planner(nodes, allocations, surpluses), 0
    heads = [(head, lane) for lane in lanes if (head := next(lane, None))]
    heapq.heapify(heads)
    while heads and blocked < _MAX_BLOCKED:
        request, lane = heapq.heappop(heads)
        if not planner.serve(request):
            blocked += 1
            continue
        head = next(lane, None)
        if head:
            heapq.heappush(heads, (head, lane))
    return planner.plan


class _Planner:
    def __init__(
        self,
        nodes: Sequence[Node],
        allocations: Iterable[Allocation],
        surpluses: Iterable[tuple[QueuePosition, Surplus]],
    ) -> None:
        self.plan = Plan()
        self._surpluses = sorted(surpluses, key=lambda pair: pair[0])
        self._nodes = {node.name: node for node in nodes}
        self._allocations = list(allocations)
        self._free = {node.name: Resources.offered_by(node) for node in nodes if node.online and node.capacity}
        self._kept_for: dict[str, str] = {}  # by node
        for allocation in self._allocations:
            self._take(allocation.node, allocation.need)

    def serve(self, request: QueuedJob) -> bool:
        """Return whether the job starts, now or when the jobs that are leaving have left."""
        demand = request.demand
        free = {name: room for name, room in self._free.items() if not demand.objection(self._nodes[name])}
        nodes = demand.pack(free)
        if nodes:
            self.plan.starts[request.job] = [
                self._place(request, *pair) for pair in zip(nodes, demand.needs, strict=True)
            ]
            return True
        others = [
            allocation for allocation in self._allocations if allocation.node in free and allocation.job != request.job
        ]
        leaving = [allocation for allocation in others if self._is_leaving(allocation)]
        staying = [allocation for allocation in others if not self._is_leaving(allocation)]
        soon = _freed(free, leaving, {allocation.job for allocation in leaving})
        spot = {(one.position, one.job) for one in staying if request.position.may_preempt(one.position)}
        victims = [job for _, job in sorted(spot)]
        surpluses = self._surpluses_for(request)

        def without(jobs: Iterable[str]) -> tuple[dict[str, Resources], list[HeldRoom]]:
            """The room that there would be without these jobs, and the shares that others could add to it."""
            gone = set(jobs)
            rooms = _freed(soon, staying, gone)
            return rooms, most_useful(demand, rooms, [one for one in surpluses if one.shares[0].job not in gone])

        def fit_without(jobs: Iterable[str]) -> list[str] | None:
            return demand.pack(with_shares(*without(jobs)))

        if (leaving or victims or surpluses) and fit_without(victims):
            for job in list(victims):  # spare as many as can be, the most deserving first
                if fit_without(set(victims) - {job}):
                    victims.remove(job)
            rooms, enough = without(victims)
            shares = [] if demand.pack(rooms) else fewest(demand, rooms, enough)
            self.plan.preempted |= dict.fromkeys(victims, request.job)
            self.plan.given_back |= dict.fromkeys(shares, request.job)
            self._keep(request, demand.pack(with_shares(rooms, shares)) or [])
            awaited = {*victims, *(one.job for one in leaving), *(share.job for share in shares)}
            goes_on = {one.job for one in self._allocations if not self._is_leaving(one)}
            self.plan.notes[request.job] = (
                f"waiting for {_jobs(awaited)} to {'make room' if awaited & goes_on else 'stop'}"
            )
            return True
        self.plan.notes[request.job] = self._explain(demand, free, others)
        rooms, shares = without(allocation.job for allocation in staying if allocation.position > request.position)
        self._keep(request, demand.pack(rooms) or (shares and demand.pack(with_shares(rooms, shares))) or [])
        return False

    def _is_leaving(self, allocation: Allocation) -> bool:
        is_given_back = (allocation.job, allocation.node, allocation.need) in self.plan.given_back
        return allocation.leaving or is_given_back or allocation.job in self.plan.preempted

    def _surpluses_for(self, request: QueuedJob) -> list[Surplus]:
        """What a job may take from others, the most deserving of those first."""
        left = [
            surplus.without(self.plan.given_back)
            for position, surplus in self._surpluses
            if request.position.minus_priority <= position.minus_priority
        ]
        barred = {request.job, *self.plan.preempted}
        return [surplus for surplus in left if surplus.most > 0 and surplus.shares[0].job not in barred]

    def _place(self, request: QueuedJob, node: str, need: Resources) -> ReplicaPlacement:
        capacity = self._nodes[node].capacity
        assert capacity
        taken = (
            {gpu for allocation in self._allocations if allocation.node == node for gpu in allocation.gpus}
            if need.gpus
            else ()
        )
        gpus = [gpu for gpu in capacity.gpus if gpu not in taken][: need.gpus]
        self._allocations.append(Allocation(request.position, request.job, node, need, gpus, leaving=False))
        self._take(node, need)
        return ReplicaPlacement(node, gpus)

    def _keep(self, request: QueuedJob, nodes: Sequence[str]) -> None:
        for node, need in zip(nodes, request.demand.needs, strict=False):
            self._take(node, need)
            self._kept_for.setdefault(node, request.job)

    def _take(self, node: str, need: Resources) -> None:
        if node in self._free:
            self._free[node] = self._free[node].less(need)

    def _explain(self, demand: Demand, free: Mapping[str, Resources], others: Sequence[Allocation]) -> str:
        offline = [name for name, node in self._nodes.items() if not (node.online or demand.objection(node))]
        kept = {self._kept_for[name] for name in free if name in self._kept_for}
        causes = [
            *[f"in use by {_jobs(allocation.job for allocation in others)}"] * bool(others),
            *[f"kept for {_jobs(kept)}"] * bool(kept),
            *[f"offline: {sample(offline, 4)}"] * bool(offline),
        ]
        return "; ".join([f"waiting for {demand}", *causes])


def _freed(rooms: Mapping[str, Resources], allocations: Iterable[Allocation], jobs: set[str]) -> dict[str, Resources]:
    rooms = dict(rooms)
    for allocation in allocations:
        if allocation.job in jobs:
            rooms[allocation.node] = rooms[allocation.node].less(allocation.need, -1)
    return rooms


def _jobs(ids: Iterable[str]) -> str:
    unique = sorted(set(ids))
    return f"{plural(len(unique), 'job')} {sample(unique, 4)}"
