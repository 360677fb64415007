"""Choosing the snapshot to go on from, out of what the members of a generation hold."""

from collections import defaultdict
from collections.abc import Iterable

from covey.elastic.messages.peers import Holding, SnapshotId


def newest_complete(holdings: Iterable[Holding]) -> SnapshotId | None:
    """Return the newest snapshot of which every part is held by someone."""
    parts: dict[tuple[SnapshotId, int], set[int]] = defaultdict(set)
    for holding in holdings:
        parts[holding.id, holding.part_count].update(rank for rank in holding.parts if 0 <= rank < holding.part_count)
    return max((id for (id, count), ranks in parts.items() if len(ranks) == count), default=None)
