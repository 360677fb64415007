"""Keeping a job's record: how much of its time has gone into steps that count, and how fast it is at each size."""

import math
from collections.abc import Sequence

from covey.elastic.progress import ProgressField
from covey.protocol.training import MAX_CAUSES, Course, Throughput, TrainingRecord

_SLOTS = 128
_LEAST_SLOT_SECONDS = 0.5


class GoodputTracker:
    """Keeps the job's record up to date during one start of the workers.

    Times are seconds since the epoch, since another node may go on with the record.
    """

    def __init__(self, record: TrainingRecord, nodes: int, workers: int, step: int, now: float) -> None:
        """`step` is the snapshot's, so the time of any later steps is counted as lost."""
        self._record, self._workers = record, workers
        record.useful = max(record.useful - (record.step - step) * record.step_seconds, 0)
        record.attempts, record.workers, record.step = record.attempts + 1, workers, step
        record.began = record.began or now
        record.revision += 1
        self._size = next((one for one in record.throughput if one.workers == workers), None) or Throughput(
            nodes, workers
        )
        self._sums, self._updated_at = [0.0] * len(ProgressField), now

    def update(self, by_rank: Sequence[Sequence[float]], now: float) -> None:
        """Add the progress since the last update, given the counters of all ranks."""
        record, sums = self._record, [sum(counters[field] for counters in by_rank) for field in ProgressField]
        samples, worked = (sums[field] - self._sums[field] for field in (ProgressField.SAMPLES, ProgressField.WORKED))
        worked /= self._workers
        record.step = max([record.step, *(int(counters[ProgressField.STEP]) for counters in by_rank)])
        if worked > 0:
            if not record.step_seconds:  # goodput counts from the first step, and so far only the workers' time has
                record.began, record.useful = now - worked, 0
            if self._sums[ProgressField.COMPLETED] >= self._workers:  # the first step is slow for reasons of its own
                self._size.samples, self._size.seconds = self._size.samples + samples, self._size.seconds + worked
                record.throughput += [self._size] * (self._size not in record.throughput)
            record.course = _extended(record.course or [(now - worked, 0, self._workers)], now, samples, self._workers)
            record.step_seconds = sums[ProgressField.WORKED] / max(sums[ProgressField.COMPLETED], 1)
        elif not record.step_seconds:  # of a script that shows no steps, all the time that its workers are up
            worked = now - self._updated_at
        if worked > 0:
            record.useful, record.elapsed = record.useful + worked, now - record.began
            record.goodput = min(record.useful / max(record.elapsed, 1e-9), 1)
        self._sums, self._updated_at = sums, now
        record.revision += 1

    def restart(self, cause: str) -> None:
        """Record a restart that a failure has caused."""
        self._record.restarts += 1
        self._record.causes = [*self._record.causes, cause][-MAX_CAUSES:]
        self._record.revision += 1


def _extended(course: Course, now: float, samples: float, workers: int) -> Course:
    """Add a point to the job's course. It keeps the last point of each time slot, and slots widen as it grows."""
    first, points = course[0], [*course[1:], (now, course[-1][1] + samples, workers)]
    slot = 2.0 ** math.ceil(math.log2(max((now - first[0]) / _SLOTS, _LEAST_SLOT_SECONDS)))
    return [first, *{(point[0] - first[0]) // slot: point for point in points}.values()]


def between_failures(record: TrainingRecord) -> float | None:
    """Return the mean seconds between two starts of the workers, or None before the first restart."""
    return record.elapsed / (record.attempts - 1) if record.attempts > 1 and record.elapsed else None
