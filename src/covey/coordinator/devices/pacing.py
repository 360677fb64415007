"""When a device should come back."""

import random

from covey.protocol.devices.messages import LONGEST_WINDOW_SECONDS, Retry

_STAYING_SECONDS, _BUSY_SECONDS, _IDLE_SECONDS = 0.15, 0.5, 3.0
JITTER = 0.5  # either way


def window(count: int, rate: float, shortest: float = _IDLE_SECONDS) -> float:
    """The mean wait at which so many devices check in no more than `rate` times a second."""
    return min(max(count / rate, shortest), LONGEST_WINDOW_SECONDS)


def retry(enrolled: int, rate: float, is_busy: bool, staying: int = 0) -> Retry:
    """Choose a device's next check-in. `staying` is the size of its cohort, if a round is waiting on that."""
    if staying:
        mean = window(staying, rate, _STAYING_SECONDS)
    else:
        mean = window(enrolled, rate, _BUSY_SECONDS if is_busy else _IDLE_SECONDS)
    after = mean * random.uniform(1 - JITTER, 1 + JITTER)
    return Retry(after=round(after, 3), spread=round(window(enrolled, rate, 0), 3), stay=bool(staying))
