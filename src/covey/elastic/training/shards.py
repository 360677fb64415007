"""A queue of work for ranks that need not keep in step."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from covey.core.errors import CoveyError
from covey.elastic import launcher_connection
from covey.elastic.messages.workers import ShardAnswer, ShardRequest
from covey.elastic.progress import ProgressField
from covey.elastic.training.checks import as_count, length_of
from covey.elastic.training.stopping import StopSignals

_calls = itertools.count()


def shards(work: Any, size: int | None = None) -> Iterator[Any]:
    """Hand each item of `work`, a sequence or a count, to whichever rank asks first. With `size`, runs of so many.

    A shard is done when the next is asked for. One whose worker dies before that is handed out again.
    """
    items, length = length_of(work, "shards")
    items, step = range(length) if items is None else items, 1 if size is None else as_count(size, "size")
    starts = range(0, length, step)
    numbers = _taken(next(_calls), len(starts), step)
    return (items[number] if size is None else items[starts[number] : starts[number] + step] for number in numbers)


def _taken(queue: int, count: int, size: int) -> Iterator[int]:
    launcher = launcher_connection.current
    if not launcher:
        yield from range(int(os.environ.get("RANK", "0")), count, int(os.environ.get("WORLD_SIZE", "1")))
        return
    launcher.note_stateful()
    counters, done = launcher.progress.values, None
    with StopSignals() as stopping:
        try:
            counters[ProgressField.WATCHED] = 1
            while True:
                began, is_last = time.monotonic(), stopping.asked
                launcher.channel.send(ShardRequest(queue, count, done, wants_more=not is_last))
                if is_last:
                    stopping.leave()
                answer, _ = launcher.channel.receive(ShardAnswer)
                if not answer or answer.error:
                    raise CoveyError(answer.error if answer else "the launcher is gone")
                if answer.must_stop:
                    stopping.leave()
                done = answer.shard
                if done is None:
                    return
                yield done
                counters[ProgressField.COMPLETED] += 1
                counters[ProgressField.SAMPLES] += size
                counters[ProgressField.WORKED] += time.monotonic() - began
        finally:
            counters[ProgressField.WATCHED] = 0
