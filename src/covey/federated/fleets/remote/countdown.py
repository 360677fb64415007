"""An exchange's deadline, which does not run while the coordinator is down."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

WAIT_SECONDS = 1.0  # the longest that the coordinator is asked to hold an answer back


class Countdown:
    """The time that is left until a deadline. Only the time spent in `waiting` counts."""

    def __init__(self, deadline: float | None) -> None:
        self._left = deadline or math.inf

    @property
    def has_run_out(self) -> bool:
        """Whether the deadline has passed."""
        return self._left <= 0

    @contextmanager
    def waiting(self) -> Iterator[float]:
        """Time one request to the coordinator. Yields the seconds for which that may wait."""
        wait, asked = min(max(self._left, 0), WAIT_SECONDS), time.monotonic()
        yield wait
        # An answer that took much longer than we asked for means an outage.
        self._left -= min(time.monotonic() - asked, wait + WAIT_SECONDS)
