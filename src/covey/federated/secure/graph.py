"""Who shares keys with whom: everybody in a small cohort, and the nearest on a shuffled ring in a large one."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

FULL_UP_TO = 64
# What a sparse graph has to withstand, and the chance that it does not.
COLLUDING, DROPPING = 0.1, 0.2
_EXPOSURE, _FAILURE = 2.0**-40, 2.0**-20


def threshold(holders: int) -> int:
    """How many shares recover a secret: a majority, so that no story told to the holders gets both of a client's."""
    return holders // 2 + 1


def circles(members: Sequence[int], neighbours: int | None, rng: np.random.Generator) -> dict[int, list[int]]:
    """Each member's circle: itself and its neighbours, sorted. These hold its shares, and it holds theirs."""
    size = len(members)
    neighbours = neighbours or enough_neighbours(size)
    if neighbours >= size - 1:
        return dict.fromkeys(members, sorted(members))
    ring, reach = rng.permutation(members).tolist(), range(-neighbours // 2, neighbours // 2 + 1)
    return {member: sorted(ring[(at + step) % size] for step in reach) for at, member in enumerate(ring)}


def is_connected(circles: Mapping[int, Sequence[int]]) -> bool:
    """Whether every member can be reached from every other, through neighbours."""
    reached, edge = set[int](), {next(iter(circles))}
    while edge:
        reached |= edge
        edge = {peer for member in edge for peer in circles[member]} - reached
    return len(reached) == len(circles)


@lru_cache
def enough_neighbours(size: int) -> int:
    """The fewest neighbours for which the three bounds in section 3 of Bell et al. hold, in a cohort of this size."""
    colluding, dropping = int(COLLUDING * size), int(DROPPING * size)
    for neighbours in range(2, size - 1, 2) if size > FULL_UP_TO else ():
        needed = threshold(neighbours + 1)
        exposed = _at_least(needed, neighbours, colluding, size - 1)
        cut_off = (COLLUDING + DROPPING) ** (neighbours / 2)
        lost = _at_least(neighbours - needed + 1, neighbours, dropping, size - 1)
        if size * (exposed + cut_off) < _EXPOSURE and size * lost < _FAILURE:
            return neighbours
    return size - 1


def _at_least(count: int, drawn: int, marked: int, total: int) -> float:
    ways = sum(math.comb(marked, hits) * math.comb(total - marked, drawn - hits) for hits in range(count, drawn + 1))
    return ways / math.comb(total, drawn)
