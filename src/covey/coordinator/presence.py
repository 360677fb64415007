"""Which nodes there are, and when each was last heard. That is stale after a restart, so it is not stored."""

from collections.abc import Container, Iterable, Sequence

from covey.coordinator.timeouts import Timeouts
from covey.core.clock import Clock
from covey.core.console.terminal import printable
from covey.protocol.messages import Node


class Presence:
    """The enrolled nodes, with whether each is online and what trouble it has."""

    def __init__(self, clock: Clock, timeouts: Timeouts) -> None:
        self._clock, self._timeouts = clock, timeouts
        self._nodes: dict[str, Node] = {}
        self._heard: dict[str, float] = {}
        self._able: dict[str, float] = {}  # when it was last heard without trouble
        self._gone: set[str] = set()
        self._since: dict[str, float] = {}
        self._trouble: dict[str, str | None] = {}
        self._refusals: dict[str, str] = {}
        self._jobs_left: dict[str, list[str]] = {}

    def know(self, nodes: Sequence[Node], instead_of: Iterable[str] = ()) -> None:
        """Take in nodes from the database, and forget those named in `instead_of` that are not among them."""
        for name in {*instead_of} - {node.name for node in nodes}:
            self._gone.discard(name)
            self._jobs_left.pop(name, None)
            for known in (self._nodes, self._heard, self._able, self._since, self._trouble, self._refusals):
                known.pop(name, None)
        self._nodes = dict(sorted((self._nodes | {node.name: node for node in nodes}).items()))

    def hear(self, name: str, trouble: str | None, leaving: bool = False) -> bool:
        """Record a node's poll. Return whether the node has just come online."""
        now, arrived = self._clock.now(), not (leaving or self.is_online(name))
        (self._gone.add if leaving else self._gone.discard)(name)
        self._heard[name], self._trouble[name] = now, trouble
        self._refusals.pop(name, None)
        self._jobs_left.pop(name, None)
        if arrived:
            self._since[name] = now
        if not trouble:
            self._able[name] = now
        return arrived

    def refuse(self, name: str, why: str) -> None:
        """Record why a node's requests are refused. It stands until a poll of the node's is taken."""
        self._refusals[name] = why

    def refusal(self, name: str) -> str | None:
        """Why a node's requests are refused, if they are."""
        return self._refusals.get(name)

    def note_stopped(self, name: str, jobs: list[str]) -> None:
        """Record that a refused node has stopped its tasks and replicas. It may still have idle workers for `jobs`."""
        self._jobs_left[name] = jobs

    def has_stopped(self, name: str, unfinished: Container[str]) -> bool:
        """Whether a refused node is known to hold nothing that it should be told to stop."""
        return name in self._jobs_left and all(job in unfinished for job in self._jobs_left[name])

    def release_of(self, name: str) -> str:
        """The release of Covey that a node has last named in its terms, or an empty string."""
        return printable(self._nodes[name].version[:60]) if name in self._nodes else ""

    def mark_as_gone(self, names: Iterable[str]) -> None:
        """Count these nodes as offline at once, until they poll again."""
        self._gone.update(names)

    def silence(self, name: str) -> float:
        """The seconds since a node's last poll, or else since the coordinator started."""
        return self._clock.now() - self._heard.get(name, 0)

    def has_been_heard(self, name: str) -> bool:
        """Whether a node has polled since the coordinator started, and has not been revoked."""
        return name in self._heard

    def is_online(self, name: str) -> bool:
        """Whether a node has polled lately, and has not said that it is leaving."""
        return name in self._heard and name not in self._gone and self.silence(name) < self._timeouts.offline

    def is_absent(self, name: str) -> bool:
        """Whether a node has been silent, or unable to work, for longer than a round waits."""
        return self._clock.now() - self._able.get(name, 0) > self._timeouts.come_back

    def why_not_working(self, name: str) -> str | None:
        """Why a node is not working, if it is not."""
        if name not in self._nodes:
            return "revoked"
        return self._trouble[name] if self.is_online(name) else self.refusal(name) or "offline"

    def online_since(self) -> dict[str, float]:
        """When each node that is online came online."""
        return {name: self._since[name] for name in self._nodes if self.is_online(name)}

    def nodes(self) -> list[Node]:
        """All nodes, in name order.

        Only one that has changed is copied, as the schedule asks for thousands very often.
        """
        for name, node in self._nodes.items():
            online, trouble = self.is_online(name), self._refusals.get(name) or self._trouble.get(name)
            if (node.online, node.trouble) != (online, trouble):
                self._nodes[name] = node.model_copy(update={"online": online, "trouble": trouble})
        return list(self._nodes.values())
