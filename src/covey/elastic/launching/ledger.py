"""Keeping a job's record: how much of its time has gone into steps that count, and how fast it is at each size."""

import math
from collections.abc import Sequence

from covey.elastic.tether import Dial
from covey.protocol.training import MAX_CAUSES, Course, Record, Throughput

_SLOTS = 128
_LEAST_SLOT_SECONDS = 0.5


class Ledger:
    """For one start of the workers. Times are seconds since the epoch, since another node may go on with it."""

    def __init__(self, record: Record, nodes: int, workers: int, step: int, now: float) -> None:
        """`step` is that of the snapshot, so those since then are lost."""
        self._record, self._workers = record, workers
        record.useful = max(record.useful - (record.step - step) * record.step_seconds, 0)
        record.attempts, record.workers, record.step = record.attempts + 1, workers, step
        record.began = record.began or now
        record.revision += 1
        self._size = next((one for one in record.throughput if one.workers == workers), None) or Throughput(
            nodes, workers
        )
        self._sums, self._posted_at = [0.0] * len(Dial), now

    def post(self, boards: Sequence[Sequence[float]], now: float) -> None:
        record, sums = self._record, [sum(board[dial] for board in boards) for dial in Dial]
        samples, worked = (sums[dial] - self._sums[dial] for dial in (Dial.SAMPLES, Dial.WORKED))
        worked /= self._workers
        record.step = max([record.step, *(int(board[Dial.STEP]) for board in boards)])
        if worked > 0:
            if not record.step_seconds:  # goodput counts from the first step, and so far only the workers' time has
                record.began, record.useful = now - worked, 0
            if self._sums[Dial.BEATS] >= self._workers:  # the first step is slow for reasons of its own
                self._size.samples, self._size.seconds = self._size.samples + samples, self._size.seconds + worked
                record.throughput += [self._size] * (self._size not in record.throughput)
            record.course = _extended(record.course or [(now - worked, 0, self._workers)], now, samples, self._workers)
            record.step_seconds = sums[Dial.WORKED] / max(sums[Dial.BEATS], 1)
        elif not record.step_seconds:  # of a script that shows no steps, all the time that its workers are up
            worked = now - self._posted_at
        if worked > 0:
            record.useful, record.elapsed = record.useful + worked, now - record.began
            record.goodput = min(record.useful / max(record.elapsed, 1e-9), 1)
        self._sums, self._posted_at = sums, now
        record.revision += 1

    def restart(self, cause: str) -> None:
        self._record.restarts += 1
        self._record.causes = [*self._record.causes, cause][-MAX_CAUSES:]
        self._record.revision += 1


def _extended(course: Course, now: float, samples: float, workers: int) -> Course:
    """The longer it is, the wider the slots of time, of which each keeps its last point."""
    first, points = course[0], [*course[1:], (now, course[-1][1] + samples, workers)]
    slot = 2.0 ** math.ceil(math.log2(max((now - first[0]) / _SLOTS, _LEAST_SLOT_SECONDS)))
    return [first, *{(point[0] - first[0]) // slot: point for point in points}.values()]


def between_failures(record: Record) -> float | None:
    return record.elapsed / (record.attempts - 1) if record.attempts > 1 and record.elapsed else None
