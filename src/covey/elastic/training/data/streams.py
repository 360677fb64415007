"""Loops over a stream: a data set that can only be read in order, such as an IterableDataset."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.data.draws import DrawState
from covey.elastic.training.data.order import DataPosition
from covey.elastic.training.data.source import Bookmark, LoopSource, LoopStep, marking_last
from covey.elastic.training.data.stream_probe import StreamTraits, probe
from covey.elastic.training.data.stream_reader import StreamChunk, StreamPlace, StreamReading
from covey.elastic.training.world import Collectives


def is_stream(dataset: Any) -> bool:
    """Whether a data set can only be read in order."""
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not hasattr(dataset, "__len__"))


def note_epoch_restart(world: Collectives, why: str) -> None:
    """Say that an epoch begins again after a resize, so that some samples come twice and none is skipped."""
    if not world.rank:
        say(f"covey: the workers or their batches have changed, so this epoch begins again: {why}")


class StreamTurn(NamedTuple):
    """What all ranks have read for one step."""

    sizes: list[int]  # by rank
    goes_on: list[bool]  # whether the rank has another chunk
    is_same: bool  # all have read the same


class StreamSource(LoopSource):
    """What the two loops over a stream share: epochs, bookmarks, and the ranks' agreement on each step.

    A position's offset counts steps. Its cursor has the stream's `draws` as they were before the epoch. Inside an epoch
    it also has its `traits`, the `seeds`, each reader's `places`, whose `turn` it is, the `samples` so far, and the
    `layout` that all this holds for.
    """

    is_slow_to_start = True

    def __init__(
        self, stream: Any, epochs: int, world: Collectives, loading: Mapping[str, Any], *, is_saved: bool
    ) -> None:
        if isinstance(stream, Iterator) and not isinstance(stream, IterableDataset):
            raise UsageError(
                f"a {type(stream).__name__} has no position that a restart could go on from; give an IterableDataset, "
                "whose __iter__ begins anew at each call"
            )
        self._stream, self._epochs, self._world, self._loading = stream, epochs, world, loading
        self._is_saved, self._readers = is_saved, max(loading["num_workers"], 1)
        self.shape = [0, "stream"]
        self._draws = DrawState([stream], {})
        self._traits: StreamTraits | None = None
        self._is_shared = False  # every rank reads all of it, and keeps its part
        self.start = self._before(0)

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield the steps that are left. With several epochs, the stream's `set_epoch` is called before each."""
        sets_epoch = self._epochs > 1 and hasattr(self._stream, "set_epoch")
        first_epoch = int(getattr(self._stream, "epoch", 0)) if sets_epoch else 0
        start = self.start
        self._restore_draws(start)
        try:
            for epoch in range(start.position.epoch, self._epochs):
                if sets_epoch:
                    self._stream.set_epoch(first_epoch + epoch)
                for step in self._epoch(self._entered(start), first):
                    yield step
                    first += 1
                start = self._before(epoch + 1)
        finally:
            if sets_epoch:
                self._stream.set_epoch(first_epoch)

    def follow(self, bookmark: Bookmark) -> None:
        """Give the stream the generators that it had at the end of the loop before."""
        self._restore_draws(bookmark)
        self.start = self._before(0)

    def _restore_draws(self, bookmark: Bookmark) -> None:
        """After a resize the cursor may be another rank's, which will do only if all have the same stream."""
        cursor = bookmark.cursor
        if cursor and "draws" in cursor and (cursor["is_shared"] or cursor["world"] == self._world.size):
            with generators.kept():
                self._draws.restore(cursor["draws"], keeps_set_epoch=True)

    def _before(self, epoch: int) -> Bookmark:
        cursor = {"draws": self._draws.capture(), "is_shared": self._is_shared, "world": self._world.size}
        return Bookmark(DataPosition(epoch), cursor)

    def _entered(self, start: Bookmark) -> Bookmark:
        """Return the bookmark to read an epoch from, which is its beginning if the saved one no longer holds."""
        if start.cursor and "places" in start.cursor:
            self._traits, self._is_shared = StreamTraits(*start.cursor["traits"]), start.cursor["is_shared"]
            if start.cursor["layout"] == self._layout():
                return start
            note_epoch_restart(self._world, "the position in a stream holds only for the way in which it was split")
            self._traits = None
        seeds = self._seeds(start.position.epoch)
        self._traits = self._traits or self._tried(seeds)
        position, cursor = self._before(start.position.epoch)
        assert cursor
        cursor |= {"traits": self._traits, "layout": self._layout(), "seeds": seeds}
        return Bookmark(position, cursor | {"places": [StreamPlace()] * self._readers, "turn": 0, "samples": 0})

    def _tried(self, seeds: Sequence[int]) -> StreamTraits:
        traits = probe(self._stream, seeds)
        if self._is_saved and not (traits.repeats or traits.uses_state):
            raise UsageError(
                f"{type(self._stream).__name__} has no position that a restart could go on from: it gives other "
                "samples each time; seed it, or give it state_dict() and load_state_dict()"
            )
        if self._is_saved and traits.is_lossy and not self._world.rank:
            say(
                "covey: the stream's own position would lose samples, as that of a shuffle buffer does, "
                "so a restart will read its epoch again up to where it was"
            )
        return traits

    def _epoch(self, start: Bookmark, first: int) -> Iterator[LoopStep]:
        assert start.cursor
        assert self._traits
        cursor, (epoch, offset) = start.cursor, start.position
        reading = self._reading(cursor["seeds"])
        reading.places, reading.turn = [StreamPlace(*place) for place in cursor["places"]], cursor["turn"]
        reading.uses_state, reading.is_checked = self._traits.uses_state, self._traits.repeats
        chunks = marking_last(reading.read())
        while True:
            chunk, is_last = next(chunks, (None, True))
            round = self._agree(chunk, is_last)
            if not self._has_step(round.sizes):
                raise UsageError(
                    f"the stream gives no batch in epoch {epoch}; its __iter__ has to begin anew each time"
                )
            ends_epoch = not self._has_step(round.goes_on)
            item, samples, total = self._item(chunk, round, cursor, first, epoch, ends_epoch)
            cursor = _advanced(cursor, chunk, total)
            offset, first = offset + 1, first + 1
            end = self._before(epoch + 1) if ends_epoch else Bookmark(DataPosition(epoch, offset), cursor)
            yield LoopStep(item, start, end, samples, ends_epoch and epoch + 1 == self._epochs)
            if ends_epoch:
                return
            start = end

    def _agree(self, chunk: StreamChunk | None, is_last: bool) -> StreamTurn:
        """One small all-reduce, since any rank's stream may end at any step."""
        size, rank, digest = self._world.size, self._world.rank, chunk.digest if chunk else 0
        ours = [0.0] * 2 * size
        ours[rank], ours[size + rank] = chunk.size if chunk else 0, not is_last
        *both, highest, minus_lowest = self._world.greatest([*ours, digest, -digest])
        return StreamTurn(list(map(int, both[:size])), list(map(bool, both[size:])), highest == -minus_lowest)

    @abstractmethod
    def _seeds(self, epoch: int) -> list[int]:
        """The seeds of what the stream draws from the global generators in this epoch."""

    @abstractmethod
    def _layout(self) -> list[Any]:
        """All that a position in the stream depends on."""

    @abstractmethod
    def _reading(self, seeds: Sequence[int]) -> StreamReading:
        """A reading of one epoch."""

    @abstractmethod
    def _has_step(self, has_data: Sequence[int]) -> bool:
        """Whether there is a step, given which ranks have data for it."""

    @abstractmethod
    def _item(
        self,
        chunk: StreamChunk | None,
        round: StreamTurn,
        cursor: dict[str, Any],
        step: int,
        epoch: int,
        ends_epoch: bool,
    ) -> tuple[Any, int, int]:
        """What the script gets for a step, with the number of samples on this rank and on all."""


def _advanced(cursor: dict[str, Any], chunk: StreamChunk | None, samples: int) -> dict[str, Any]:
    cursor = cursor | {"samples": cursor["samples"] + samples}
    if chunk:
        cursor["places"] = places = list(cursor["places"])
        places[chunk.reader] = chunk.after
        cursor["turn"] = (chunk.reader + 1) % len(places)
    return cursor
