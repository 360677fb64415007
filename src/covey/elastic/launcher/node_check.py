"""Singling out a bad node in two rounds: first in pairs, and then each suspect with a node that has passed."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Results: TypeAlias = Mapping[int, float | str]  # by node: its seconds, or what went wrong in its group

_SLOW_FACTOR, _SLOW_SECONDS = 3, 1.0


def first_groups(count: int) -> list[list[int]]:
    """Pair the nodes up for the first round. An odd one is tried alone."""
    return [list(range(first, min(first + 2, count))) for first in range(0, count, 2)]


def second_groups(count: int, suspects: Sequence[int]) -> list[list[int]]:
    """Pair each suspect with a node that has passed. A suspect for which no partner is left is tried alone."""
    passed = [node for node in range(count) if node not in suspects]
    return [[*passed[at : at + 1], suspect] for at, suspect in enumerate(suspects)]


def faults(results: Results, usual: float | None) -> dict[int, str]:
    """Return the nodes that have failed or were far slower than `usual`, each with the reason."""
    found = {node: result for node, result in results.items() if isinstance(result, str)}
    for node, result in results.items():
        if usual is not None and not isinstance(result, str) and result > _SLOW_FACTOR * usual + _SLOW_SECONDS:
            found[node] = f"took {result:.1f} s, where {usual:.1f} is usual"
    return found


def usual_seconds(results: Results) -> float | None:
    """Return the median time of the nodes that got through, or None if none did."""
    seconds = [result for result in results.values() if not isinstance(result, str)]
    return statistics.median_low(seconds) if seconds else None
