"""The replicas that each node is to hold. It shows only what the store has, so no crash can take an order back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from covey.coordinator.scheduling.progress import LIVE, Phase, Progress, Replica, replica_id
from covey.protocol.replicas import Peer
from covey.protocol.specs import CustomSpec, ElasticSpec
from covey.protocol.states import Notice, Part


class Posting(NamedTuple):
    id: str
    job: str
    spec: CustomSpec | ElasticSpec
    grace: float
    rank: int
    progress: Progress

    @property
    def replica(self) -> Replica:
        return self.progress.replicas[self.rank]

    @property
    def name(self) -> str:
        return self.spec.replica_names()[self.rank]

    @property
    def halting(self) -> bool:
        return self.progress.verdict is not None and not self.progress.verdict.halts_at

    def peers(self) -> list[Peer] | None:
        """Known once it may start. A launcher hears of the others with each generation."""
        if self.replica.phase is not Phase.RUNNING:
            return None
        pairs = [(Part.WORKER, self.replica)]
        if isinstance(self.spec, CustomSpec):
            pairs = list(zip(self.spec.parts(), self.progress.replicas, strict=True))
        return [Peer(part=part, node=one.node or "", host=one.host, port=one.port) for part, one in pairs]


class Differences(NamedTuple):
    launch: list[Posting]
    halt: list[str]
    disown: list[str]
    missing: list[Posting]  # the node has lost them, or will never begin them. None is ever launched twice


class Roster:
    def __init__(self) -> None:
        self._of_node: defaultdict[str, dict[str, Posting]] = defaultdict(dict)
        self._of_job: dict[str, list[Posting]] = {}

    def of_node(self, node: str) -> Mapping[str, Posting]:
        return self._of_node.get(node, {})

    def publish(self, job: str, spec: CustomSpec | ElasticSpec, grace: float, progress: Progress) -> set[str]:
        """Return the nodes that this concerns."""
        before = self._of_job.pop(job, [])
        for posting in before:
            del self._of_node[node := posting.replica.node or ""][posting.id]
            if not self._of_node[node]:
                del self._of_node[node]
        for rank, replica in enumerate(progress.replicas):
            if replica.node and replica.phase in LIVE:
                posting = Posting(replica_id(job, rank, replica), job, spec, grace, rank, progress)
                self._of_job.setdefault(job, []).append(posting)
                self._of_node[replica.node][posting.id] = posting
        return {posting.replica.node or "" for posting in (*before, *self._of_job.get(job, ()))}

    def notices(self, node: str, heard: Mapping[str, int]) -> dict[str, list[Notice]]:
        """Those that the node's replicas have yet to hear. `heard` says how many each has."""
        unheard = {id: posting.replica.notices[heard.get(id, 0) :] for id, posting in self.of_node(node).items()}
        return {id: notices for id, notices in unheard.items() if notices}

    def differences(self, node: str, held: Mapping[str, bool]) -> Differences:
        """`held` says of each replica on the node whether it is being halted."""
        postings, found = self.of_node(node), Differences([], [], [], [])
        found.disown.extend(sorted(held.keys() - postings.keys()))
        for id, posting in postings.items():
            if id not in held:
                is_new = posting.replica.phase is Phase.PLACED and not posting.halting
                (found.launch if is_new else found.missing).append(posting)
            elif posting.halting and not held[id]:
                found.halt.append(id)
        return found
