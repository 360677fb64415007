"""Whether ranks that have left their loop early may save it as they exit."""

from collections.abc import Mapping
from typing import TypeAlias

from covey.elastic.messages.workers import LoopAndStep

# For each rank whose script has ended with 0: the loop and the step that it waits to save, or None if it has exited.
Ended: TypeAlias = Mapping[int, LoopAndStep | None]


def may_save(ended: Ended, world: int) -> bool | None:
    """Return True once all ranks wait at the same position, and False once they cannot.

    None means that nobody waits, or that it is too early to say.
    """
    positions = list(ended.values())
    if not any(positions):
        return None
    if any(position != positions[0] for position in positions):
        return False
    return True if len(positions) == world else None
