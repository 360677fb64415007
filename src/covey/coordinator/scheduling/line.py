"""The jobs that could start if there were room, in lanes of those that ask for the same."""

import bisect
from collections.abc import Hashable

from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.plan import Standing
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import FederatedSpec


class Line:
    """A plan looks at the head of each lane, so its cost does not grow with the length of the queue."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, list[Gang]] = {}
        self._keys: dict[str, Hashable] = {}

    def add(self, gang: Gang) -> None:
        if gang.id not in self._keys:
            key = self._keys[gang.id] = _key(gang)
            bisect.insort(self.lanes.setdefault(key, []), gang, key=_standing)

    def discard(self, gang: Gang) -> None:
        if gang.id in self._keys:
            lane = self.lanes[key := self._keys.pop(gang.id)]
            del lane[bisect.bisect_left(lane, gang.standing, key=_standing)]
            if not lane:
                del self.lanes[key]

    def head_for(self, gang: Gang) -> Gang:
        return self.lanes[self._keys[gang.id]][0] if gang.id in self._keys else gang


def _key(gang: Gang) -> Hashable:
    if isinstance(spec := gang.job.spec, FederatedSpec):
        clients = spec.clients if isinstance(spec.clients, int) else frozenset(spec.clients)
        return spec.bundle.signer, stage_of(spec.runtime), spec.on, clients, gang.job.resumption and gang.id
    return gang.demand


def _standing(gang: Gang) -> Standing:
    return gang.standing
