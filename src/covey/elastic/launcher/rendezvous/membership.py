"""The rendezvous's decisions: who is let in, when the job begins, who trains together, and how the job has ended.

Nothing here does I/O or reads a clock.
"""

from covey.core.console.reporting import FAILED
from covey.core.errors import sample
from covey.elastic.launcher.rendezvous.keys import KEY_VARIABLE
from covey.elastic.messages.peers import MemberAddress
from covey.elastic.messages.rendezvous import ExitOrder, GenerationPlanned, JobIdentity, JobTerms, NodeReport

_MOST_FALSE_STARTS = 4  # generations in a row, of the same nodes, that have never started their workers
_LATE_FALSE_STARTS = 2  # after which those that have come late are turned away
PORT_ADVICE = "nodes need every TCP port of each other, and --local-addr gives a node another address"


class Membership:
    """The nodes that are connected to the rendezvous, and the generation that they train in.

    `last_call` is how long a new job waits for more nodes than the fewest. `regroup` is how long a rendezvous that
    finds its job under way waits for the rest of its nodes, and how long members get to notice that one is lost.
    """

    def __init__(self, terms: JobTerms, last_call: float, regroup: float) -> None:
        self._terms, self._last_call, self._regroup = terms, last_call, regroup
        self.nodes: dict[str, NodeReport] = {}
        self.job: JobIdentity | None = None
        self._heard_at: dict[str, float] = {}
        self._generation: GenerationPlanned | None = None
        self._number = self._attempts = self._false_starts = 0
        self._enough_since: float | None = None
        self._broken_at: float | None = None
        self._regrouped_at = 0.0
        self._unfit: dict[str, str] = {}
        self._turned_away: dict[str, str] = {}
        self._errors: dict[str, ExitOrder] = {}  # by node, and also of those that have left
        self._verdict: ExitOrder | None = None
        self._has_finished = False  # on some node, so that only the leader's last write is left

    def mismatch(self, node: NodeReport) -> str | None:
        """Return why this node is not of this job, or None if it is."""
        ours, theirs = self._terms, node.terms
        if theirs.protocol != ours.protocol:
            return "the job there runs another version of Covey; install the same on all nodes"
        if theirs.rdzv_id != ours.rdzv_id:  # which is not told, since it is all that a stranger lacks
            return f"the job there has another --rdzv-id than {theirs.rdzv_id[:80]!r}; give each job a port of its own"
        if theirs != ours:
            return f"the job there has --nnodes {_sizes(ours)}, not {_sizes(theirs)}; give all nodes the same"
        if node.job and self.job and node.job != self.job:
            return "a new job has begun there in place of this node's; start this command again to join it"
        if self.job and self.job.home_key not in ("", node.home_key):
            return f"the nodes there share a home folder with a key, and this one does not; give all a {KEY_VARIABLE}"
        return self._turned_away.get(node.id)

    def is_late(self, node: NodeReport) -> bool:
        """Whether the job has started its workers, and this node has had no part in that."""
        return bool(self._attempts and not (node.attempts or node.is_host))

    def is_member(self, node: NodeReport) -> bool:
        """Whether a node is in the latest generation."""
        return node.id in self._member_ids()

    def common_home_key(self) -> str:
        """Return the fingerprint of the home key if several nodes have met and all have the same, or else nothing."""
        keys = {node.home_key for node in self.nodes.values()}
        return keys.pop() if len(self.nodes) > 1 and len(keys) == 1 else ""

    def rival(self, node: NodeReport) -> NodeReport | None:
        """Return the other node that has this node's `--node-rank`, if there is one."""
        others = (other for other in self.nodes.values() if other.id != node.id)
        return next((other for other in others if node.rank is not None and other.rank == node.rank), None)

    def heard_since(self, id: str, moment: float) -> bool:
        """Whether a node is connected, and has reported after this moment."""
        return self._heard_at.get(id, moment) > moment

    def hear(self, node: NodeReport, now: float) -> None:
        """Take in a node's report."""
        self.nodes[node.id], self._heard_at[node.id] = node, now
        if node.job and not self.job:
            self.job = node.job
            self._regrouped_at = now + self._regroup * (not node.is_host)
        self._number = max(self._number, node.generation)
        if node.attempts > self._attempts:
            self._attempts, self._false_starts = node.attempts, 0
        self._unfit |= node.unfit
        ending = node.ending
        if ending and (ending.is_final or (ending.status and node.is_host and not self._attempts)):
            self._verdict = self._verdict or ExitOrder(ending.status, ending.detail)
        elif ending and ending.status:
            self._errors[node.id] = ExitOrder(ending.status, f"on {node.name}: {ending.detail}")
        elif ending:
            self._has_finished = True

    def drop(self, id: str) -> None:
        """Forget a node whose connection is gone."""
        self.nodes.pop(id, None)
        self._heard_at.pop(id, None)

    def may_begin(self, now: float) -> bool:
        """Whether a new job has waited long enough for its nodes."""
        if len(self.nodes) < self._terms.min_nodes:
            self._enough_since = None
            return False
        if self._enough_since is None:
            self._enough_since = now
        return len(self.nodes) >= self._terms.max_nodes or now >= self._enough_since + self._last_call

    def is_running(self) -> bool:
        """Whether all members of the latest generation are still in it."""
        if not self._generation:
            return False
        number, reports = self._generation.number, map(self.nodes.get, self._member_ids())
        return all(node and node.done_with < number and not node.ending for node in reports)

    def next_generation(self, now: float) -> GenerationPlanned | None:
        """Form a generation, if the one before is over or there is room in it for a node that waits."""
        if self._has_finished or self.verdict():
            return None
        chosen, before = self._choose(now), self._member_ids()
        is_same = {node.id for node in chosen} == set(before)
        if self._generation and not self.is_running():
            self._broken_at = now if self._broken_at is None else self._broken_at
            # What has ended the generation may be the loss of a node that we have not missed yet.
            if not all(self.heard_since(node.id, self._broken_at) for node in chosen):
                return None
            # Members that have not seen the loss yet would take a new generation for a planned change, and try to save.
            has_left = all(node.done_with >= self._generation.number for node in chosen if node.id in before)
            if not has_left and now < self._broken_at + self._regroup:
                return None
        elif is_same:
            return None
        if not chosen:
            return None
        self._false_starts = self._false_starts + 1 if is_same else 0
        late = [node.id for node in chosen[1:] if self.is_late(node)]
        if late and self._false_starts >= _LATE_FALSE_STARTS:
            first = chosen[0]
            why = f"this node cannot reach {first.name} at {first.host}, port {first.port}; {PORT_ADVICE}"
            self._turned_away |= dict.fromkeys(late, why)
            self._false_starts = 0
            return None
        self._number += 1
        self._broken_at = None
        members = [MemberAddress(node.id, node.name, node.host, node.port) for node in chosen]
        self._generation = GenerationPlanned(self._number, members)
        return self._generation

    def verdict(self) -> ExitOrder | None:
        """Return how the job has ended, or None while it goes on."""
        if self._verdict:
            return self._verdict
        if self._has_finished:
            return self._after_finish()
        usable = len(self._usable())
        if self._errors and not self._attempts and usable < self._terms.min_nodes:
            return next(iter(self._errors.values()))
        unfit = [f"{node.name} {self._unfit[id]}" for id, node in self.nodes.items() if id in self._unfit]
        if unfit and usable < self._terms.min_nodes:
            return ExitOrder(FAILED, f"too few nodes are left: {sample(unfit)}")
        if self._generation and self._false_starts >= _MOST_FALSE_STARTS:
            first = self._generation.members[0]
            return ExitOrder(
                FAILED,
                f"the nodes have met, but not all can reach {first.node} at {first.host}, port {first.port}; "
                + PORT_ADVICE,
            )
        return None

    def _after_finish(self) -> ExitOrder | None:
        """The job has finished once its leader has written the last checkpoint."""
        if not self._generation:
            return ExitOrder(0, "")
        first = self._generation.members[0]
        if first.id in self._errors:
            return self._errors[first.id]
        if first.id not in self.nodes:
            return ExitOrder(FAILED, f"{first.node} was lost before it had written the last checkpoint")
        leader = self.nodes[first.id]
        return ExitOrder(0, "") if leader.ending or leader.done_with >= self._generation.number else None

    def _choose(self, now: float) -> list[NodeReport]:
        """Return the nodes that should train now in the order of their ranks, or none if they are to wait."""
        usable, members = self._usable(), set(self._member_ids())
        warm = [node for node in usable if node.port]
        is_short = len(warm) < self._terms.max_nodes
        if not self._generation and is_short and (len(warm) < len(usable) or now < self._regrouped_at):
            return []
        # The host gets rank 0, so that the job's files are on the same node each time.
        if not self._generation and any(node.is_host and not node.port for node in usable):
            return []
        chosen = sorted(warm, key=lambda node: (node.id not in members, not node.is_host))[: self._terms.max_nodes]
        if len(chosen) < self._terms.min_nodes:
            return []
        return sorted(chosen, key=lambda node: (node.rank or 0, not node.is_host, node.name))

    def _usable(self) -> list[NodeReport]:
        left_out = self._unfit.keys() | self._turned_away.keys()
        return [node for node in self.nodes.values() if not node.ending and node.id not in left_out]

    def _member_ids(self) -> list[str]:
        return [member.id for member in self._generation.members] if self._generation else []


def _sizes(terms: JobTerms) -> str:
    return str(terms.min_nodes) if terms.min_nodes == terms.max_nodes else f"{terms.min_nodes}:{terms.max_nodes}"
