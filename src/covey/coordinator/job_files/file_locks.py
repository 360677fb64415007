"""Locks on the names of a job's files, for replicas that save to an `out` URL, which has no locks of its own."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple


class LockHolder(NamedTuple):
    """One of a replica's writers."""

    node: str
    replica: str
    name: str


class FileLocks:
    """The locks of all jobs. They are held in memory, and lapse with the replica that has taken them."""

    def __init__(self) -> None:
        self._held: defaultdict[str, dict[LockHolder, set[str]]] = defaultdict(dict)

    def take(self, job: str, holder: LockHolder, names: Collection[str], is_live: Callable[[LockHolder], bool]) -> bool:
        """Give up the holder's locks, and take those on all of `names` or on none. Return whether it has them."""
        held = self._held[job]
        held.pop(holder, None)
        if any(is_live(other) and not theirs.isdisjoint(names) for other, theirs in held.items()):
            return False
        if names:
            held[holder] = set(names)
        return True

    def forget(self, job: str) -> None:
        """Drop the locks of a job that has ended."""
        self._held.pop(job, None)
