"""`state.batches` over a stream."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from torch.utils.data import default_collate

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.data.batches import Batch
from covey.elastic.training.data.order import cut
from covey.elastic.training.data.source import Bookmark
from covey.elastic.training.data.splitting import Splitter
from covey.elastic.training.data.stream_probe import StreamTraits, first_sample, probe
from covey.elastic.training.data.stream_reader import StreamChunk, StreamReading
from covey.elastic.training.data.streams import StreamSource, StreamTurn
from covey.elastic.training.world import Collectives


class BatchStreamSource(StreamSource):
    """A stream in global batches. If all ranks have the same stream it is dealt out, and otherwise each has its own."""

    kind = "batches"

    def __init__(
        self,
        stream: Any,
        batch_size: int,
        epochs: int,
        key: str,
        collate: Callable[[list[Any]], Any] | None,
        world: Collectives,
        loading: Mapping[str, Any],
        *,
        drop_last: bool,
        is_saved: bool,
    ) -> None:
        super().__init__(stream, epochs, world, loading, is_saved=is_saved)
        self._size, self._key, self._drop_last = batch_size, key, drop_last
        self._collate = collate or default_collate
        self._splitter = Splitter((lambda indices: self._copies(len(indices))) if collate else None)
        self.terms = {"batch_size": batch_size, "epochs": epochs, "the seed": key, "drop_last": drop_last}

    def _tried(self, seeds: Sequence[int]) -> StreamTraits:
        traits = super()._tried(seeds)
        highest, minus_lowest = self._world.greatest([traits.digest, -traits.digest])
        # Samples that all look alike may still differ, and dealing those out again would skip some.
        (are_alike,) = self._world.greatest([traits.are_alike])
        self._is_shared = highest == -minus_lowest and not (are_alike and self._world.size > 1)
        if self._size < self._world.size and not self._is_shared:
            raise UsageError(
                f"each of {self._world.size} ranks has a stream of its own, and batch_size is {self._size}"
            )
        return traits

    def _seeds(self, epoch: int) -> list[int]:
        return [generators.seed_from(self._key, epoch)] * 3

    def _layout(self) -> list[Any]:
        return [self._size, self._readers, None if self._is_shared and self._is_whole else self._world.size]

    @cached_property
    def _is_whole(self) -> bool:
        """Whether the ranks still have the stream that they had. A script may split it once there are two of them."""
        saved = self.start.cursor
        if not (saved and "places" in saved and saved["world"] != self._world.size):
            return True
        digest = probe(self._stream, saved["seeds"]).digest
        (differs,) = self._world.greatest([digest != StreamTraits(*saved["traits"]).digest])
        return not differs

    def _entered(self, start: Bookmark) -> Bookmark:
        position, cursor = super()._entered(start)
        self._is_whole = True
        assert cursor
        return Bookmark(position, cursor | {"world": self._world.size, "layout": self._layout()})

    def _reading(self, seeds: Sequence[int]) -> StreamReading:
        rank, world = self._world.rank, self._world.size
        prepare: Callable[[list[Any]], Any]
        if self._is_shared:
            size, prepare = self._size, partial(_collated_share, self._collate, rank, world)
        else:
            share = cut(self._size, rank, world)
            size, prepare = share.stop - share.start, self._collate
        return StreamReading(self._stream, size, prepare, seeds, drop_last=self._drop_last, loading=self._loading)

    def _has_step(self, has_data: Sequence[int]) -> bool:
        return any(has_data)

    def _item(
        self,
        chunk: StreamChunk | None,
        round: StreamTurn,
        cursor: dict[str, Any],
        step: int,
        epoch: int,
        ends_epoch: bool,
    ) -> tuple[Any, int, int]:
        rank, world = self._world.rank, self._world.size
        if self._is_shared:
            if not round.is_same or len(set(round.sizes)) > 1:
                raise UsageError(
                    "the ranks' streams began with the same samples and now differ; "
                    "give all ranks the same stream, or each a part of its own"
                )
            total, share = round.sizes[0], cut(round.sizes[0], rank, world)
            before, count, longest = share.start, share.stop - share.start, math.ceil(total / world)
        else:
            total, before, count, longest = (
                sum(round.sizes),
                sum(round.sizes[:rank]),
                round.sizes[rank],
                max(round.sizes),
            )
        indices = [cursor["samples"] + before + number for number in range(count)] or [cursor["samples"]]
        data = chunk.data if chunk else self._copies(1)
        return (
            Batch(indices, data, count * world / total, step, epoch, ends_epoch, longest, self._splitter),
            count,
            total,
        )

    def _copies(self, count: int) -> Any:
        """A batch of copies of one sample, for a rank that has run out, and to learn how batches are laid out."""
        with generators.kept():
            return self._collate([self._filler] * count)

    @cached_property
    def _filler(self) -> Any:
        return first_sample(self._stream, self._seeds(0))


def _collated_share(collate: Callable[[list[Any]], Any], rank: int, world: int, samples: list[Any]) -> Any:
    return collate(samples[cut(len(samples), rank, world)] or samples[:1])
