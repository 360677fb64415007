"""Telling from the workers' progress counters whether they are stuck, and which of them hold the others up."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from covey.core.errors import plural, sample
from covey.core.text.units import show_seconds
from covey.elastic.launcher.timeouts import LauncherTimeouts
from covey.elastic.progress import ProgressField

FROZEN_SECONDS = 10.0
IDLE_SECONDS = 600.0  # waiting for a server looks the same as a deadlock. NCCL waits this long too
BUSY_SECONDS = 1800.0  # compiling or evaluating for the first time looks the same as spinning
_PAUSE_FACTOR = 5
_WINDOW_STEPS = 10
_STRAGGLING = 1.5


@dataclass
class _Rank:
    counters: Sequence[float]
    window: Sequence[float]  # the counters when stragglers were last looked for
    moved_at: float
    frozen_at: float | None = None
    has_exited: bool = False


class HealthMonitor:
    """Detects hangs and stragglers during one start of the workers.

    A `timeout` of None is learned from `longest_pause`, and 0 means that there is none.
    """

    def __init__(self, timeout: float | None, longest_pause: float) -> None:
        self._timeout, self.longest_pause = timeout, longest_pause
        self.ranks: dict[int, _Rank] = {}
        self._busy_at = 0.0
        self._named: set[int] = set()

    def hear(self, rank: int, counters: Sequence[float], frozen: bool, exited: bool, now: float) -> None:
        """Take in one reading of a rank's counters and of its process's state."""
        seen = self.ranks.setdefault(rank, _Rank(counters, counters, now))
        if counters[: ProgressField.STEP] != seen.counters[: ProgressField.STEP]:
            if seen.counters[ProgressField.WATCHED]:
                self.longest_pause = max(self.longest_pause, now - seen.moved_at)
            seen.moved_at = now
        if not seen.window[ProgressField.COMPLETED]:  # the first step is slow for reasons of its own
            seen.window = counters
        seen.counters, seen.has_exited = counters, exited
        seen.frozen_at = (now if seen.frozen_at is None else seen.frozen_at) if frozen else None

    def note_busy(self, now: float) -> None:
        """Note that some process of the job has been using a processor, or reading or writing."""
        self._busy_at = now

    def quiet_for(self, now: float) -> float:
        """Return the longest time for which a rank in a loop has made no progress."""
        watched = (one for one in self.ranks.values() if one.counters[ProgressField.WATCHED] and not one.has_exited)
        return max((now - one.moved_at for one in watched), default=0)

    def idle_for(self, now: float) -> float:
        """Return for how long some rank has made no progress while no process has been busy."""
        return min(self.quiet_for(now), now - self._busy_at)

    def hang(self, now: float) -> str | None:
        """Describe the hang if the workers are frozen or stuck. Otherwise return None."""
        if self._timeout == 0:
            return None
        limit = self._timeout or FROZEN_SECONDS
        frozen = [rank for rank, one in self.ranks.items() if one.frozen_at is not None]
        if frozen:
            longest = max(now - (self.ranks[rank].frozen_at or 0) for rank in frozen)
            if longest >= limit or self.quiet_for(now) >= (self._timeout or float("inf")):
                return f"{_ranks(frozen)} froze, stopped by a signal"
        quiet, learned = self.quiet_for(now), _PAUSE_FACTOR * self.longest_pause
        if self._timeout:
            is_hung = quiet >= self._timeout
        else:
            is_hung = self.idle_for(now) >= max(IDLE_SECONDS, learned) or quiet >= max(BUSY_SECONDS, learned)
        if is_hung:
            self.longest_pause = max(self.longest_pause, quiet)  # should it have been honest work, it gets longer
            return f"the workers hung: no step for {show_seconds(round(quiet, 1))}"
        return None

    def stragglers(self, window: float = LauncherTimeouts.straggler_window) -> list[tuple[int, str]]:
        """Return the ranks that are newly found to be slow over `window` seconds of work, each with a description.

        A rank's own time is that of its steps, less what it waits for the others.
        """
        spans = {
            rank: [now - then for now, then in zip(one.counters, one.window, strict=True)]
            for rank, one in self.ranks.items()
        }
        if len(spans) < 2 or any(
            span[ProgressField.WORKED] < window or span[ProgressField.COMPLETED] < _WINDOW_STEPS
            for span in spans.values()
        ):
            return []
        own = {
            rank: (span[ProgressField.WORKED] - span[ProgressField.WAITED]) / span[ProgressField.COMPLETED]
            for rank, span in spans.items()
        }
        usual, found = max(statistics.median_low(own.values()), 1e-6), []
        for rank, seconds in own.items():
            self.ranks[rank].window = self.ranks[rank].counters
            if seconds > _STRAGGLING * usual and rank not in self._named:
                self._named.add(rank)
                found.append(
                    (rank, f"is a straggler: {seconds * 1000:,.1f} ms a step, where {usual * 1000:,.1f} is usual")
                )
        return found


def _ranks(ranks: list[int]) -> str:
    return f"{plural(len(ranks), 'rank')} {sample(list(map(str, sorted(ranks))))}"
