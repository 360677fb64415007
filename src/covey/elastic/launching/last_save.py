"""Whether ranks that have left their loop early may save it as they exit."""

from collections.abc import Mapping
from typing import TypeAlias

# For each rank whose script has ended with 0: the loop and the step that it waits to save, or None if it has exited.
Ended: TypeAlias = Mapping[int, list[int] | None]


def may_save(ended: Ended, world: int) -> bool | None:
    """They may once all wait at the same place. None means that nobody waits, or that it is too early to say."""
    places = list(ended.values())
    if not any(places):
        return None
    if any(place != places[0] for place in places):
        return False
    return True if len(places) == world else None
