"""Putting SIGTERM off until the work in hand is safe."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Self

from covey.core.process.keeper import USER_SIGNALS
from covey.elastic import launcher_connection


class StopSignals:
    """Hears SIGTERM during a loop, and notes when a signal has reached a handler of the script's own."""

    def __init__(self) -> None:
        self.asked = False
        self.was_warned = False  # so that a `break` may mean "not now" rather than "done"
        self.has_interrupted = False  # a handler is running or has raised, which may be at any point of a step
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if launcher_connection.current and threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                handler = signal.getsignal(number)
                if number == signal.SIGTERM or (callable(handler) and handler is not signal.default_int_handler):
                    self._before[number] = handler
                    signal.signal(number, self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            if handler is not None and signal.getsignal(number) == self._hear:
                signal.signal(number, handler)

    def leave(self) -> NoReturn:
        """Tell the launcher that this worker is stopping as asked, and exit with SIGTERM's status."""
        if launcher_connection.current:
            launcher_connection.current.note_stop()
        sys.exit(128 + signal.SIGTERM)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        self.asked |= number == signal.SIGTERM
        handler = self._before[number]
        if callable(handler):
            self.was_warned |= number in (signal.SIGTERM, *USER_SIGNALS)
            before, self.has_interrupted = self.has_interrupted, True
            handler(number, frame)
            self.has_interrupted = before


def start_loader_process(own: Callable[[int], None] | None, number: int) -> None:
    """Make a loader's process heed SIGTERM only from its parent, and then call the script's `own` worker_init_fn.

    Slurm and systemd send SIGTERM to all, and its death would cost the last save.
    """

    def wait(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    if launcher_connection.current:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait, args=(os.getppid(),), daemon=True).start()
    if own:
        own(number)
