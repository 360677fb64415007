"""Time as a process that may be frozen should count it, and timers."""

import json
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from covey.core.errors import UsageError

T = TypeVar("T")

_STALL_SECONDS = 2.0


class Clock:
    """A clock that stands still while this process is frozen.

    So a process that was stopped for a while does not take others to have been silent for that long.

    Read it at least once a second while it matters: a longer gap is taken for a stall.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        """The seconds that this process has been running and not frozen."""
        previous, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - previous, _STALL_SECONDS)
        return self._now


def after(seconds: float, act: Callable[[], object]) -> threading.Timer:
    """Start a timer that does not keep the process from ending."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), act)
    timer.daemon = True
    timer.start()
    return timer


def timeouts_from(kind: Callable[..., T], variable: str) -> T:
    """Make a set of timeouts with the changes that a variable asks for, as a JSON object of seconds by name."""
    try:
        changes = json.loads(os.environ.get(variable, "{}"))
        return kind(**{name: float(seconds) for name, seconds in changes.items()})
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {variable}: {error}") from None
