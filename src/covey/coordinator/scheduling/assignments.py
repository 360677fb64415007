"""The replicas that each node is to hold. It shows only what the store has, so no crash can take an order back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from covey.coordinator.scheduling.progress import LIVE, JobProgress, ReplicaPhase, ReplicaProgress, replica_id
from covey.protocol.replicas import Peer
from covey.protocol.specs import CustomSpec, ElasticSpec
from covey.protocol.states import Notice, ReplicaRole


class ReplicaAssignment(NamedTuple):
    """One attempt of one replica, as the database has it."""

    id: str
    job: str
    spec: CustomSpec | ElasticSpec
    grace: float
    rank: int
    progress: JobProgress

    @property
    def replica(self) -> ReplicaProgress:
        """This replica's part of the job's progress."""
        return self.progress.replicas[self.rank]

    @property
    def name(self) -> str:
        """The replica's name, such as `worker-0`."""
        return self.spec.replica_names()[self.rank]

    @property
    def halting(self) -> bool:
        """Whether its node is to stop it."""
        verdict = self.progress.verdict
        return self.replica.is_giving_way or (verdict is not None and not verdict.halts_at)

    def peers(self) -> list[Peer] | None:
        """The addresses of the job's replicas, once it may start. A launcher hears of others with each generation."""
        if self.replica.phase is not ReplicaPhase.RUNNING:
            return None
        pairs = [(ReplicaRole.WORKER, self.replica)]
        if isinstance(self.spec, CustomSpec):
            pairs = list(zip(self.spec.parts(), self.progress.replicas, strict=True))
        return [Peer(part=part, node=one.node or "", host=one.host, port=one.port) for part, one in pairs]


class AssignmentChanges(NamedTuple):
    """How the replicas that a node holds differ from those that it should."""

    launch: list[ReplicaAssignment]
    halt: list[str]
    disown: list[str]
    missing: list[ReplicaAssignment]  # the node has lost them, or will never begin them. None is ever launched twice


class ReplicaAssignments:
    """The live replicas of all jobs, by node."""

    def __init__(self) -> None:
        self._of_node: defaultdict[str, dict[str, ReplicaAssignment]] = defaultdict(dict)
        self._of_job: dict[str, list[ReplicaAssignment]] = {}

    def of_node(self, node: str) -> Mapping[str, ReplicaAssignment]:
        """The replicas that a node is to hold, by id."""
        return self._of_node.get(node, {})

    def of_job(self, job: str) -> list[ReplicaAssignment]:
        """A job's live replicas."""
        return self._of_job.get(job, [])

    def publish(self, job: str, spec: CustomSpec | ElasticSpec, grace: float, progress: JobProgress) -> set[str]:
        """Replace a job's assignments with those of its stored progress. Return the nodes that this concerns."""
        before = self._of_job.pop(job, [])
        for assignment in before:
            node = assignment.replica.node or ""
            del self._of_node[node][assignment.id]
            if not self._of_node[node]:
                del self._of_node[node]
        for rank, replica in enumerate(progress.replicas):
            if replica.node and replica.phase in LIVE:
                assignment = ReplicaAssignment(replica_id(job, rank, replica), job, spec, grace, rank, progress)
                self._of_job.setdefault(job, []).append(assignment)
                self._of_node[replica.node][assignment.id] = assignment
        return {assignment.replica.node or "" for assignment in (*before, *self._of_job.get(job, ()))}

    def notices(self, node: str, heard: Mapping[str, int]) -> dict[str, list[Notice]]:
        """The notices that a node's replicas have yet to hear. `heard` says how many each has."""
        unheard = {id: assignment.replica.notices[heard.get(id, 0) :] for id, assignment in self.of_node(node).items()}
        return {id: notices for id, notices in unheard.items() if notices}

    def differences(self, node: str, held: Mapping[str, bool]) -> AssignmentChanges:
        """Work out what a node must start and stop.

        `held` says of each replica on the node whether it is being halted.
        """
        assignments, found = self.of_node(node), AssignmentChanges([], [], [], [])
        found.disown.extend(sorted(held.keys() - assignments.keys()))
        for id, assignment in assignments.items():
            if id not in held:
                is_new = assignment.replica.phase is ReplicaPhase.PLACED and not assignment.halting
                (found.launch if is_new else found.missing).append(assignment)
            elif assignment.halting and not held[id]:
                found.halt.append(id)
        return found
