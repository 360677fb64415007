"""When the ranks vote, and when they save. All have to do both at the same step, but a vote at each is too slow."""

import math
from typing import NamedTuple

VOTE_SECONDS = 0.5
LEAST_STEP_SECONDS = 1e-6
_MAX_STRIDE = 64  # steps, in case they turn slow all of a sudden
_SAVING_SHARE = 0.005


class SaveVote(NamedTuple):
    """One rank's part in a vote. All ranks decide from the greatest value of each field."""

    must_stop: float
    is_accumulating: float  # it has gradients that a save would lose
    lacks_buffer: float
    step_seconds: float
    unsaved_seconds: float
    save_seconds: float  # what the last one cost


def next_stride(stride: int, step_seconds: float) -> int:
    """Return the most steps that may pass until the next vote."""
    return max(min(2 * stride, _MAX_STRIDE, int(VOTE_SECONDS / max(step_seconds, LEAST_STEP_SECONDS))), 1)


def interval(cost: float, between_failures: float | None) -> float:
    """Seconds between saves: half a percent of the time, or more where failures make that pay (Young, 1974)."""
    return min(cost / _SAVING_SHARE, math.sqrt(2 * cost * between_failures) if between_failures else math.inf)
