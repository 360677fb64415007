"""While a pass lasts: interrupt it when a condition lapses or the round is over, and send its heartbeats."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from covey.core.errors import CoveyError
from covey.protocol.client.link import Link, Rejected
from covey.protocol.devices.messages import PULSE_SECONDS

_LOOK_SECONDS = 0.25


class Interruption(NamedTuple):
    """Why a pass was cut short: one of the owner's conditions has lapsed, or the round is over."""

    detail: str
    is_round_over: bool = False


class PassMonitor:
    """Watches over one pass from other threads. To interrupt it, they set `stop` and cut `link`."""

    def __init__(self, connect: Callable[[], Link], unmet: Callable[[], str | None]) -> None:
        self.link, self.stop = connect(), threading.Event()
        self.interruption: Interruption | None = None  # why `stop` was set
        self.wake: Callable[[], None] = lambda: None  # called on an interruption, for a wait that `stop` does not end
        self.is_reporting = False  # the answer to a report says whether the round is over
        self._has_seat = False
        self._connect, self._unmet = connect, unmet
        self._over, self._lock = threading.Event(), threading.Lock()

    def watch_conditions(self) -> None:
        """From now on, interrupt the pass when one of the owner's conditions lapses."""

        def look() -> None:
            was_met = True
            while not self._over.wait(_LOOK_SECONDS):
                condition = self._unmet()
                if condition and was_met:
                    self._interrupt(Interruption(condition))
                was_met = not condition

        threading.Thread(target=look, daemon=True).start()

    def keep_seat(self, task: str) -> None:
        """From now on, send heartbeats for a task, and interrupt the pass when the coordinator refuses one."""

        def pulse() -> None:
            while not self._over.wait(PULSE_SECONDS):
                with suppress(CoveyError), self._connect() as link:
                    try:
                        link.call("POST", f"/v1/device/tasks/{task}/pulse", timeout=PULSE_SECONDS)
                    except Rejected:
                        self._interrupt(Interruption("the round is over", is_round_over=True))
                        return

        if not self._has_seat:
            self._has_seat = True
            threading.Thread(target=pulse, daemon=True).start()

    def renew(self) -> None:
        """Take a new link and forget the interruption, so that it can be reported."""
        with self._lock:
            self.link.close()
            self.link, self.stop = self._connect(), threading.Event()
            self.interruption, self.is_reporting = None, True

    def close(self) -> None:
        """End the watching, and close the link."""
        with self._lock:
            self._over.set()
            self.link.close()

    def _interrupt(self, why: Interruption) -> None:
        with self._lock:
            if not (self.interruption or self._over.is_set() or (why.is_round_over and self.is_reporting)):
                self.interruption = why
                self.stop.set()
                self.link.cut()
                self.wake()
