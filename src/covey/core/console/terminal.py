"""Lines for people, on standard error."""

import logging
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from covey.core.secrets.masking import masked
from covey.core.secrets.redaction import CUT_MARK
from covey.core.text.units import show_seconds

_WORTH_SAYING_SECONDS = 10  # a plain line names no shorter wait
_STEP_LINE_SECONDS = 30.0
_ROUND_LINE = re.compile(r"round (\d{1,18})/(\d{1,18})(?:  (?!\()(.*?))?(?:  \((\w+ left)\))?")


def say(text: str) -> None:
    """Print a line on standard error, with secrets masked.

    `sys.stderr` is looked up each time, since a progress bar replaces it to keep lines above itself.
    """
    sys.stderr.write(f"{printable(masked(text))}\n")
    sys.stderr.flush()


def printable(text: str) -> str:
    """The text with its control characters escaped, so that users' text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def show_log(timed: bool = False) -> None:
    """Print Covey's log messages on standard error from now on."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):  # a full disk under the log must not stop the work
                say((time.strftime("%F %T ") if timed else "") + record.getMessage())

    logger = logging.getLogger("covey")
    logger.handlers[:] = [Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class TimeEstimator:
    """Estimates the time left. The first round or step is slow for reasons of its own, so it does not count."""

    def __init__(self, total: int, clock: Callable[[], float]) -> None:
        self.total, self._clock = total, clock
        self._first: tuple[int, float] | None = None

    def left(self, done: int, least: float) -> str:
        """The time left, such as "2m10s left". Empty while it is unknown, or under `least` seconds."""
        now = self._clock()
        first, began = self._first = self._first or (done, now)
        seconds = (now - began) / (done - first) * min(self.total - done, sys.maxsize) if done > first else 0
        return f"{show_seconds(round(seconds if seconds < 600 else seconds // 60 * 60))} left" * (seconds >= least)


class RoundLines:
    """Shows a run's progress as a line for each committed round."""

    least_left: float = _WORTH_SAYING_SECONDS

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock

    def begin(self, done: int, total: int) -> None:
        """Start on a loop of `total` rounds, of which an earlier run has committed `done`."""
        self._pace = TimeEstimator(total, self._clock)
        if done:
            say(f"resuming after round {done}")

    def commit(self, line: Mapping[str, Any]) -> None:
        """Show a round that has committed, given its line of metrics."""
        self.show(line["round"], self._pace.total, summarise(line), self._pace.left(line["round"], self.least_left))

    def show(self, done: int, total: int, summary: str, left: str) -> None:
        """Print the line for one round."""
        say("  ".join(filter(None, (f"round {done}/{total}", summary, left and f"({left})"))))

    def relay(self, log: str) -> None:
        """Pass on the log of a run elsewhere."""
        sys.stderr.write(log)


def read_round_line(line: str) -> tuple[int, int, str, str] | None:
    """Parse a line that `RoundLines.show` has printed back into its arguments."""
    match = _ROUND_LINE.fullmatch(line)
    return (int(match[1]), int(match[2]), match[3] or "", match[4] or "") if match else None


class StepLines:
    """Shows a script's progress as a line now and then. A bar would fight with what the script prints."""

    def __init__(self, total: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._pace, self._clock, self._due = TimeEstimator(total, clock), clock, float("-inf")

    def commit(self, step: int) -> None:
        """Note that this step is done, and print a line if one is due."""
        if self._clock() >= self._due:
            self._due = self._clock() + _STEP_LINE_SECONDS
            left = self._pace.left(step, least=1)
            if left:
                say(f"covey: step {step:,}/{self._pace.total:,}  ({left})")


def summarise(line: Mapping[str, Any]) -> str:
    """A line of metrics: its numbers and words, without its round."""
    shown = {
        name: f"{value:.4g}" if isinstance(value, float) else value
        for name, value in line.items()
        if name not in ("round", "loop") and not isinstance(value, list | dict)
    }
    return printable("  ".join(f"{name}={value}" for name, value in shown.items())).replace("\n", " ")


def clipped(text: str, most: int) -> str:
    """Text that fits a message's field, and that UTF-8 can hold. Secrets are masked before it is cut."""
    text = masked(text).encode(errors="backslashreplace").decode()
    half = (most - len(CUT_MARK)) // 2
    return text if len(text) <= most else f"{text[:half]}{CUT_MARK}{text[-half:]}"


def last_part(text: str, most: int) -> str:
    """The end of a text, in so many characters at most. Secrets are masked before it is cut."""
    text = masked(text)
    return text if len(text) <= most else CUT_MARK + text[len(CUT_MARK) - most :]


def name_from(text: str) -> str:
    """A job's name, made of a file's or the like."""
    return printable(text).encode()[:80].decode(errors="ignore")
