"""Finding the rows that have gone unseen for too long, without looking at the others."""

from collections import defaultdict

import numpy as np

from covey.elastic.embedding.keys import Array

_PIECE = 1 << 18


class ExpiryQueue:
    """Holds each row's slot once, in a radix heap: by the highest bit in which its expiry differs from the step.

    Seeing a row again costs nothing here, since its expiry is read anew when its level comes up. A row moves down at
    most once for each bit of `lifetime` between two sightings, so the work follows the look-ups, not the table.
    """

    ROW_BYTES = 4

    def __init__(self, last_seen: Array, lifetime: int) -> None:
        self._last_seen, self._lifetime = last_seen, lifetime
        self._levels = defaultdict[int, list[Array]](list)

    def add(self, slots: Array, step: int) -> None:
        """Take in new rows, when `step` steps are complete. One that is overdue expires with the next."""
        expiries = np.maximum(self._expiries(slots), step + 1)
        levels = np.frexp(expiries ^ step)[1]
        for level in np.flatnonzero(np.bincount(levels)).tolist():
            pieces = self._levels[level]
            pieces.append(slots[levels == level].astype(np.int32))
            while len(pieces) > 1 and len(pieces[-2]) <= min(2 * len(pieces[-1]), _PIECE):  # so that they stay few
                pieces[-2:] = [np.concatenate(pieces[-2:])]

    def expired(self, step: int) -> list[Array]:
        """Give up the rows that expire now that `step` steps are complete. It has to be called for each step."""
        pieces, found = self._levels.pop((step ^ (step - 1)).bit_length(), []), []
        while pieces:
            slots = pieces.pop()
            is_due = self._expiries(slots) <= step
            self.add(slots[~is_due], step)
            found.append(slots[is_due])
        return [slots for slots in found if len(slots)]

    def _expiries(self, slots: Array) -> Array:
        return self._last_seen.take(slots).astype(np.int64) + self._lifetime
