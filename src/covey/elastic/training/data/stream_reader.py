"""Reading one epoch of a stream in chunks, from its start or from where an earlier reading has got to.

A stream may have a position of its own, as in torchdata's protocol: `state_dict()` and `load_state_dict()` on itself,
on its iterator, or on both. One that has none is read again from its start, and what was trained on is passed over.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.stopping import start_loader_process

_DIGEST_DEPTH = 8  # a sample may point back at its data set


class StreamPlace(NamedTuple):
    """How far one reader has got. There is a reader in each loader process, or one if there are none."""

    chunks: int = 0
    state: Any = None  # the stream's own position
    digest: int | None = None  # of the next sample
    is_done: bool = False


class StreamChunk(NamedTuple):
    """Some samples in a row, as `prepare` has made them ready."""

    data: Any
    size: int
    digest: int  # of the first sample
    reader: int
    after: StreamPlace


@dataclass
class StreamReading(IterableDataset):  # type: ignore[misc]
    """One epoch of a stream. Iterating it gives one reader's chunks, and `read` gives those of all in turn.

    The global generators are seeded for each chunk, so what a stream draws does not depend on what training draws.
    """

    stream: Any
    size: int
    prepare: Callable[[list[Any]], Any]
    seeds: Sequence[int]
    places: Sequence[StreamPlace] = (StreamPlace(),)  # by reader
    turn: int = 0  # the reader that comes first
    drop_last: bool = False
    uses_state: bool = False
    is_checked: bool = False  # the stream repeats itself, so it must go on with the sample that was next
    loading: Mapping[str, Any] = field(default_factory=dict)  # options of a DataLoader

    def read(self) -> Iterator[StreamChunk]:
        """Yield the chunks of all readers, in an order that a restart does not change."""
        options = {**self.loading, "worker_init_fn": partial(_start_reader, self.loading.get("worker_init_fn"))}
        loader = DataLoader(self, batch_size=None, collate_fn=unchanged, generator=torch.Generator(), **options)
        return (chunk for chunk in loader if chunk)

    def __iter__(self) -> Iterator[StreamChunk | None]:
        # In a loader's process, `get_worker_info` is that process's. Otherwise there is none.
        reader = get_worker_info().id if get_worker_info() else 0
        place = self.places[reader]
        if reader < self.turn:  # a DataLoader always begins with its first process
            yield None
        if place.is_done:
            return
        stream, samples, chunk = self._resumed(reader, place)
        number, digest = place.chunks, digest_of(chunk[:1])
        while chunk:
            state = position_of(stream, samples) if self.uses_state else None
            with self._seeded(reader, f"{number} prepared"):
                data, size, first = self.prepare(chunk), len(chunk), digest
            number += 1
            chunk = self._take(samples, reader, number) if size == self.size else []
            digest = digest_of(chunk[:1])
            yield StreamChunk(data, size, first, reader, StreamPlace(number, state, digest, is_done=not chunk))

    def _resumed(self, reader: int, place: StreamPlace) -> tuple[Any, Iterator[Any], list[Any]]:
        """Return the stream, an iterator over it, and the chunk at `place`, which that iterator has given.

        A position of its own may hold early on and lose samples later, once a shuffle buffer has been refilled.
        """
        is_moved = "stream" in (place.state or {}) and not is_hugging_face(self.stream)
        at_start = copy.deepcopy(self.stream.state_dict()) if is_moved and self.is_checked else None
        for tried in [place, place._replace(state=None)] if place.state else [place]:
            stream, samples = self._opened(reader, tried)
            chunk = self._take(samples, reader, place.chunks)
            if not self.is_checked or place.digest in (None, digest_of(chunk[:1])):
                return stream, samples, chunk
            if is_moved:
                self.stream.load_state_dict(at_start)
        raise UsageError(
            "the stream does not go on with the sample that was next when the checkpoint was saved; "
            "put its data back as it was, or start afresh"
        )

    def _opened(self, reader: int, place: StreamPlace) -> tuple[Any, Iterator[Any]]:
        """Return the stream, and an iterator over it that is at `place`."""
        stream, state = self.stream, place.state or {}
        if "stream" in state:
            # A Hugging Face stream would begin every later epoch at a position that it was given once.
            stream = _shallow_copy(stream) if is_hugging_face(stream) else stream
            stream.load_state_dict(copy.deepcopy(state["stream"]))
        with self._seeded(reader, "opened"):
            samples = iter(stream)
        if "iterator" in state:
            samples.load_state_dict(copy.deepcopy(state["iterator"]))
        if not state:
            for number in range(place.chunks):
                self._take(samples, reader, number)
        return stream, samples

    def _take(self, samples: Iterator[Any], reader: int, number: int) -> list[Any]:
        with self._seeded(reader, number):
            chunk = list(itertools.islice(_Forward(samples), self.size))
        return [] if self.drop_last and len(chunk) < self.size else chunk

    def _seeded(self, reader: int, what: object) -> Any:
        if get_worker_info():  # nothing else draws there
            generators.seed_globally(self.seeds, f"{reader} {what}")
            return nullcontext()
        return generators.seeded(self.seeds, f"{reader} {what}")


class _Forward:
    """Keeps `islice` from calling `__iter__` again, which a data set that is its own iterator takes for a reset."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> "_Forward":
        return self

    def __next__(self) -> Any:
        return next(self._samples)


def _start_reader(own: Callable[[int], None] | None, number: int) -> None:
    """Start a loader's process. A script's own code finds the stream as its data set, and may shard it there."""
    info = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.stream)
    start_loader_process(own, number)


def _shallow_copy(stream: Any) -> Any:
    """With `copy.copy`, a Hugging Face stream and its copy would have one `__dict__` between them."""
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream))
    return twin


def position_of(stream: Any, samples: Iterator[Any]) -> dict[str, Any]:
    """Return a copy of the state of a stream and of its iterator. It is empty if neither has one."""
    holders: dict[str, Any] = {"stream": stream} if samples is stream else {"stream": stream, "iterator": samples}
    return {name: copy.deepcopy(one.state_dict()) for name, one in holders.items() if has_position(one)}


def has_position(thing: Any) -> bool:
    """Whether a stream or an iterator follows torchdata's protocol."""
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def is_hugging_face(stream: Any) -> bool:
    """Whether this is a streaming data set of Hugging Face's `datasets`."""
    return type(stream).__module__.startswith("datasets.")


def digest_of(value: Any, crc: int = 0, depth: int = 0) -> int:
    """Return a checksum of a sample that is the same in every process. What lies deep counts only by its type."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if hasattr(value, "tobytes") and getattr(value, "dtype", None) != "object":  # arrays and images
        value = value.tobytes()
    if isinstance(value, bytes):
        return zlib.crc32(value, crc)
    if isinstance(value, str | int | float | PurePath):
        return zlib.crc32(ascii(value).encode(), crc)
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple | type) and (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        value = [object.__getstate__(value)]  # its attributes
    if isinstance(value, list | tuple) and depth < _DIGEST_DEPTH:
        for item in value:
            crc = digest_of(item, crc, depth + 1)
        return crc
    return zlib.crc32(type(value).__name__.encode(), crc)


def unchanged(data: Any) -> Any:
    """Stand in for a `collate_fn` where there is nothing to collate."""
    return data
