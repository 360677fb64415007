"""Trying a stream out before training on it, to see how a restart can find its place there.

Each reading is done in a fork, so that the script's own stream stays as it was.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from covey.core.errors import UsageError
from covey.elastic.training.data.stream_reader import (
    StreamChunk,
    StreamPlace,
    StreamReading,
    digest_of,
    has_position,
)
from covey.elastic.training.snapshot import SnapshotPlan

_SIZE, _CHUNKS = 8, 3


class StreamTraits(NamedTuple):
    """What is known of a stream once it has been tried."""

    repeats: bool  # it gives the same samples each time
    uses_state: bool  # it has a position of its own, and goes on from there as if it had not stopped
    is_lossy: bool  # it has a position that loses or repeats samples, as one with a shuffle buffer does
    digest: int  # of its first samples
    are_alike: bool  # those cannot be told apart


def probe(stream: Any, seeds: Sequence[int]) -> StreamTraits:
    """Find out how a stream behaves."""
    first = _read(stream, seeds, StreamPlace())
    if not first:
        raise UsageError("the stream is empty")
    repeats = _digests(first) == _digests(_read(stream, seeds, StreamPlace()))
    place = first[0].after
    uses_state = bool(place.state)
    if uses_state:
        SnapshotPlan({"the stream's position": place.state})  # which refuses what cannot be saved
    if uses_state and repeats and not place.is_done:
        uses_state = _digests(first[1:]) == _digests(_read(stream, seeds, place))[: len(first) - 1]
    digests = [digest_of(sample) for chunk in first for sample in chunk.data]
    is_lossy = bool(place.state) and not uses_state
    return StreamTraits(repeats, uses_state, is_lossy, digest_of(digests), are_alike=len(set(digests)) == 1)


def first_sample(stream: Any, seeds: Sequence[int]) -> Any:
    """Return a stream's first sample, without taking it out of the stream."""
    return _read(stream, seeds, StreamPlace(), chunks=1)[0].data[0]


def _read(stream: Any, seeds: Sequence[int], place: StreamPlace, chunks: int = _CHUNKS) -> list[StreamChunk]:
    before = copy.deepcopy(stream.state_dict()) if has_position(stream) else None
    in_fork = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
    reading = StreamReading(stream, _SIZE, list, seeds, [place], uses_state=True, loading=in_fork)
    found = list(itertools.islice(reading.read(), chunks))
    if before is not None and digest_of(before) != digest_of(stream.state_dict()):  # the fork shares its open files
        stream.load_state_dict(before)
    return found


def _digests(chunks: Sequence[StreamChunk]) -> list[int]:
    return [digest_of(chunk.data) for chunk in chunks]
