"""Turning warnings, errors and signals into lines on standard error and an exit code."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from covey.core import clock
from covey.core.console.terminal import say, show_log
from covey.core.console.tracebacks import explain, users_line
from covey.core.errors import UsageError
from covey.core.process.keeper import STOP_SIGNALS
from covey.core.process.supervisor import heeded_stop_signals
from covey.core.text.units import show_seconds

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
_SHOW_CURSOR = "\x1b[?25h\n"  # a progress bar hides it


@contextmanager
def reported(if_interrupted: str | Callable[[], str] = "interrupted", timed: bool = False) -> Iterator[None]:
    """Run a command's body, and turn an error or Ctrl-C in it into a message and an exit code."""
    show_log(timed)
    try:
        yield
        sys.stdout.flush()
    except KeyboardInterrupt:
        say(if_interrupted if isinstance(if_interrupted, str) else if_interrupted())
        sys.exit(INTERRUPTED)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not users_line(error):  # as under `| head`
            os._exit(128 + signal.SIGPIPE)
        say(explain(error))
        sys.exit(BAD_USAGE if isinstance(error, UsageError) else FAILED)


def goes_on(id: str) -> str:
    """The message for Ctrl-C while a job on a coordinator is followed."""
    return f"job {id} goes on; `covey logs -f {id}` follows it, and `covey cancel {id}` ends it"


def interrupt_once(later: Sequence[int]) -> Callable[..., None]:
    """A handler that raises KeyboardInterrupt, and keeps the `later` signals from cutting the clean-up short."""

    def interrupt(*_: object) -> None:
        for number in later:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    return interrupt


def interrupt_on_signals(*, once: bool = True) -> None:
    """Take every order to stop for Ctrl-C. With `once`, later ones are not heard."""
    for number in heeded_stop_signals():
        signal.signal(number, interrupt_once(STOP_SIGNALS if once else ()))


def stop_on_signals(farewell: Callable[[str], str], before_leaving: Callable[[str, str], None]) -> None:
    """Let Ctrl-C raise KeyboardInterrupt, once. Other signals end us on the spot, as a crash would.

    An app must not get to catch those: it would turn half a round into a `break`, and commit it.
    `before_leaving` is told the state that the run ends in, and why. `farewell` gives the last line for that state.
    """

    def terminate(number: int, _: object) -> None:
        before_leaving("interrupted", f"by {signal.Signals(number).name}")
        _leave(farewell("interrupted"), 128 + number)

    interrupt = interrupt_once(STOP_SIGNALS)  # the keeper's SIGTERM follows Ctrl-C
    for number in heeded_stop_signals():
        signal.signal(number, interrupt if number == signal.SIGINT else terminate)


def stop_after(
    seconds: float, farewell: Callable[[str], str], before_leaving: Callable[[str, str], None]
) -> threading.Timer:
    """End us on the spot after so long, as `stop_on_signals` does."""

    def time_out() -> None:
        before_leaving("timed_out", f"it has run for its timeout of {show_seconds(seconds)}")
        _leave(farewell("timed_out"), FAILED)

    return clock.after(seconds, time_out)


def _leave(farewell: str, status: int) -> None:
    with suppress(OSError):
        os.write(2, f"{_SHOW_CURSOR if os.isatty(2) else ''}{farewell}\n".encode())
    os._exit(status)
