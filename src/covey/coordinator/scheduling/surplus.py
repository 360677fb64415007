"""The nodes that elastic jobs hold beyond their minimum, and which of them would let a waiting job start."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from covey.coordinator.scheduling.packing import Demand, Resources


class HeldRoom(NamedTuple):
    """The share of a node that one launcher of an elastic job holds."""

    job: str
    node: str
    room: Resources


class Surplus(NamedTuple):
    """Some launchers of one job, of which any `most` may go. Those that it would rather keep come first."""

    shares: Sequence[HeldRoom]
    most: int

    def without(self, gone: Iterable[HeldRoom]) -> "Surplus":
        """What is left of it once these have gone."""
        taken = set(gone)
        shares = [share for share in self.shares if share not in taken]
        return Surplus(shares, self.most - (len(self.shares) - len(shares)))


def most_useful(demand: Demand, rooms: Mapping[str, Resources], surpluses: Sequence[Surplus]) -> list[HeldRoom]:
    """As many shares as may go of each surplus: those whose room does most for the demand."""
    offers = [[share for share in surplus.shares if share.node in rooms] for surplus in surpluses]
    after = with_shares(rooms, (share for offer in offers for share in offer))
    needs = sorted(set(demand.needs), key=lambda need: need[:3], reverse=True)

    def gain(share: HeldRoom) -> list[int]:
        room = after[share.node]
        return [_places(demand, room, need) - _places(demand, room.less(share.room), need) for need in needs]

    chosen = []
    for offer, surplus in zip(offers, surpluses, strict=True):
        kept = set(sorted(offer, key=gain)[: max(len(offer) - surplus.most, 0)])
        for share in kept:  # so that jobs which share nodes leave the same ones
            after[share.node] = after[share.node].less(share.room)
        chosen += [share for share in offer if share not in kept]
    return chosen


def fewest(demand: Demand, rooms: Mapping[str, Resources], enough: Sequence[HeldRoom]) -> list[HeldRoom]:
    """Those of the shares that the demand cannot do without. The first are the first to be spared."""
    after, needed = with_shares(rooms, enough), []
    need, are_alike = demand.needs[0], len(set(demand.needs)) == 1
    places = sum(_places(demand, room, need) for room in after.values())
    for share in enough:
        room = after[share.node].less(share.room)
        left = places - _places(demand, after[share.node], need) + _places(demand, room, need)
        # Replicas that are alike need only be counted, which is far quicker on many nodes.
        fits = left >= len(demand.needs) if are_alike else demand.pack(after | {share.node: room})
        if fits:
            after[share.node], places = room, left
        else:
            needed.append(share)
    return needed


def with_shares(rooms: Mapping[str, Resources], shares: Iterable[HeldRoom]) -> dict[str, Resources]:
    """The free room on each node once these shares have been given back."""
    after = dict(rooms)
    for share in shares:
        after[share.node] = after[share.node].less(share.room, -1)
    return after


def _places(demand: Demand, room: Resources, need: Resources) -> int:
    """How many of the demand's replicas with this need could go in one node's room."""
    return min(room.holds(need), 1 if demand.spread else len(demand.needs))
