"""The jobs that could start if there were room, in lanes of those that ask for the same."""

import bisect
from collections.abc import Hashable

from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.plan import QueuePosition
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import FederatedSpec


class JobQueue:
    """Queued jobs, in lanes. A plan looks only at each lane's head, so its cost does not grow with the queue."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, list[Gang]] = {}
        self._keys: dict[str, Hashable] = {}

    def add(self, gang: Gang) -> None:
        """Put a job in its lane, in order of position, unless it is there."""
        if gang.id not in self._keys:
            key = self._keys[gang.id] = _key(gang)
            bisect.insort(self.lanes.setdefault(key, []), gang, key=_position)

    def discard(self, gang: Gang) -> None:
        """Take a job out, if it is there."""
        if gang.id in self._keys:
            key = self._keys.pop(gang.id)
            lane = self.lanes[key]
            del lane[bisect.bisect_left(lane, gang.position, key=_position)]
            if not lane:
                del self.lanes[key]

    def head_for(self, gang: Gang) -> Gang:
        """The first job in this job's lane, or the job itself if it is in none."""
        return self.lanes[self._keys[gang.id]][0] if gang.id in self._keys else gang


def _key(gang: Gang) -> Hashable:
    spec = gang.job.spec
    if isinstance(spec, FederatedSpec):
        clients = spec.clients if isinstance(spec.clients, int) else frozenset(spec.clients)
        return spec.bundle.signer, stage_of(spec.runtime), spec.on, clients, gang.job.resumption and gang.id
    return gang.demand


def _position(gang: Gang) -> QueuePosition:
    return gang.position
