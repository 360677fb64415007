"""Fitting a job's replicas on nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from covey.core.errors import counted, plural, sample
from covey.core.process.hardware import Accelerator
from covey.core.text.units import show_size
from covey.protocol.messages import Node
from covey.protocol.pilots import ReplicaResources
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import CustomSpec, ReplicaPool
from covey.protocol.states import JobKind, PromotionStage

_MAX_STEPS_BACK = 500


class Resources(NamedTuple):
    """What a replica needs, or a node has. The scarcest comes first, so that rooms sort by it."""

    gpus: int
    millicpu: int
    memory: int
    accelerator: Accelerator | None

    @classmethod
    def needed_by(cls, pool: ReplicaPool) -> "Resources":
        """What one replica of a pool needs."""
        return cls(pool.gpus, round(pool.cpu * 1000), pool.memory or 0, pool.accelerator)

    @classmethod
    def offered_by(cls, node: Node) -> "Resources":
        """All that a node offers."""
        has = node.capacity
        assert has
        return cls(len(has.gpus), round(has.cpu * 1000), has.memory, has.accelerator)

    def as_replica_resources(self) -> ReplicaResources:
        """The same amounts, in the form that a pilot is given."""
        return ReplicaResources(
            cpu=self.millicpu / 1000, memory=self.memory, gpus=self.gpus, accelerator=self.accelerator
        )

    def less(self, need: "Resources", times: int = 1) -> "Resources":
        """What is left after taking `need` so many times. A negative number gives it back."""
        gpus, millicpu, memory = (had - times * taken for had, taken in zip(self[:3], need[:3], strict=True))
        return Resources(gpus, millicpu, memory, self.accelerator)

    def holds(self, need: "Resources") -> int:
        """How many times `need` fits in this."""
        if need.accelerator not in (None, self.accelerator):
            return 0
        return max(min(had // taken for had, taken in zip(self[:3], need[:3], strict=True) if taken), 0)

    def __str__(self) -> str:
        gpus = counted(self.gpus, f"{self.accelerator} GPU" if self.accelerator else "GPU")
        cpus = f"{self.millicpu / 1000:g} {plural(self.millicpu / 1000, 'CPU')}"
        return " + ".join([cpus, *[show_size(self.memory)] * (self.memory > 0), *[gpus] * (self.gpus > 0)])


class Demand(NamedTuple):
    """All that decides where a job fits."""

    kind: JobKind
    needs: tuple[Resources, ...]  # by rank
    container: bool
    signer: str | None
    spread: bool = False  # one replica on a node at most
    avoid: frozenset[str] = frozenset()
    stage: PromotionStage | None = None  # of its runtime
    job: str | None = None  # if only its own pilots will do

    @classmethod
    def of(cls, spec: CustomSpec, job: str | None = None) -> "Demand":
        """A custom job's demand. With `job`, only that job's own pilots will do."""
        rooms = {part: Resources.needed_by(pool) for part, pool in spec.pools.items()}
        needs = tuple(rooms[part] for part in spec.parts())
        container, stage = spec.is_contained() or spec.needs_engine, stage_of(spec.runtime)
        return cls(spec.kind, needs, container, spec.signer, spec.spread, stage=stage, job=job)

    def may_know(self, node: Node) -> bool:
        """Whether a node counts at all: a job on an engine uses only its own pilots, and other jobs use none."""
        return (node.pledge.job if node.pledge else None) == self.job

    def objection(self, node: Node) -> str | None:
        """Why a node cannot run the job, whatever room it has, as words that follow the node's name."""
        if not self.may_know(node):
            return "is not for this job"
        if self.kind not in node.accept or not node.capacity:
            return f"was not started with --accept {self.kind}"
        if node.name in self.avoid:
            return "has been left out of this job"
        if node.trust and self.signer not in node.trust:
            return "runs only jobs signed by a key that it trusts"
        if self.container and not node.capacity.containers:
            return "has neither podman nor Docker"
        return node.objection_to_stage(self.stage)

    def pack(self, rooms: Mapping[str, Resources]) -> list[str] | None:
        """A node for each replica, given each node's free room, or None if they do not fit."""
        if not self.spread:
            return pack(self.needs, rooms)
        fitting = sorted(
            (name for name in rooms if rooms[name].holds(self.needs[0])), key=lambda name: (rooms[name][:3], name)
        )
        return fitting[: len(self.needs)] if len(fitting) >= len(self.needs) else None

    def __str__(self) -> str:
        if self.spread:
            return f"{counted(len(self.needs), 'node')} with {self.needs[0]}"
        return ", ".join(f"{count} x {need}" if count > 1 else str(need) for need, count in Counter(self.needs).items())


def pack(needs: Sequence[Resources], rooms: Mapping[str, Resources]) -> list[str] | None:
    """A node for each need: the tightest that will do, which keeps gaps whole and GPUs for those who want them."""
    if any(sum(room.holds(need) for room in rooms.values()) < count for need, count in Counter(needs).items()):
        return None
    rooms, order = dict(rooms), sorted(range(len(needs)), key=lambda rank: needs[rank][:3], reverse=True)

    def options(need: Resources) -> Iterator[str]:
        unlike = {rooms[name]: name for name in sorted(rooms, reverse=True) if rooms[name].holds(need)}
        return iter(sorted(unlike.values(), key=lambda name: rooms[name][:3]))

    chosen: list[str] = []
    untried, steps_back = [options(needs[order[0]])], 0
    while len(chosen) < len(needs):
        name = next(untried[-1], None)
        if name is not None:
            rooms[name] = rooms[name].less(needs[order[len(chosen)]])
            chosen.append(name)
            if len(chosen) < len(needs):
                untried.append(options(needs[order[len(chosen)]]))
        elif chosen and steps_back < _MAX_STEPS_BACK:  # unlike pools may need another order
            steps_back += 1
            untried.pop()
            name = chosen.pop()
            rooms[name] = rooms[name].less(needs[order[len(chosen)]], -1)
        else:
            return None
    return [name for _, name in sorted(zip(order, chosen, strict=True))]


def misfit(demand: Demand, nodes: Sequence[Node]) -> str | None:
    """Why the job would not fit even if all the nodes were online and idle."""
    nodes = list(filter(demand.may_know, nodes))
    objections = {node.name: demand.objection(node) for node in nodes}
    rooms = {node.name: Resources.offered_by(node) for node in nodes if not objections[node.name]}
    if demand.pack(rooms):
        return None
    largest = sorted(rooms, key=lambda name: rooms[name][:3], reverse=True)
    has = [f"{name} has {rooms[name]}" for name in largest]
    objects = [f"{name} {objection}" for name, objection in objections.items() if objection]
    return f"it needs {demand}, and {sample(has + objects, 4) or 'none has joined'}"
