"""A loop over a DataLoader that Accelerate has prepared.

Accelerate's wrapper deals out batches, moves them to the device, and tells `accumulate` where an epoch ends. It has
no position of its own, so the DataLoader inside it is read as any other, and the wrapper's work is done here.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from covey.core.errors import UsageError
from covey.elastic.training.data import loaders, stream_batches, stream_loaders
from covey.elastic.training.data.samplers import LoaderSampling
from covey.elastic.training.data.source import Bookmark, LoopSource, LoopStep
from covey.elastic.training.world import Collectives


def source_of(loader: Any, epochs: int, world: Collectives, *, is_saved: bool) -> LoopSource:
    """Make the source for a DataLoader, whether Accelerate has prepared it or not."""
    if type(loader).__module__ == "accelerate.data_loader" and hasattr(loader, "base_dataloader"):
        return PreparedLoaderSource(loader, epochs, world, is_saved=is_saved)
    return loaders.loader_source(loader, epochs, world, is_saved=is_saved)


class PreparedLoaderSource(LoopSource):
    """The batches of a prepared DataLoader. Its cursors also have the loop's first epoch, and the sampler's seed."""

    kind = "loader"

    def __init__(self, loader: Any, epochs: int, world: Collectives, *, is_saved: bool) -> None:
        from accelerate.utils import synchronize_rng_states

        self._loader, self._epochs = loader, epochs
        self._is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"
        self._sampler = _sampler_of(loader.base_dataloader)
        if not self._is_dispatched and loader.rng_types is not None:
            synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
        self._set_first_epoch(loader.iteration)
        self._inner = self._source_inside(world, is_saved=is_saved)
        self.shape, self.terms = self._inner.shape, self._inner.terms
        self.is_slow_to_start = self._inner.is_slow_to_start
        self.start = self._marked(self._inner.start)

    def resume(self, bookmark: Bookmark) -> None:
        """Begin at a saved bookmark, with the epoch and the seed that its order followed from."""
        self._take_over(bookmark, 0)
        self._inner.resume(bookmark)
        self.start = bookmark

    def follow(self, bookmark: Bookmark) -> None:
        """Count on from the epochs of the loop before."""
        self._take_over(bookmark, bookmark.position.epoch)
        self._inner.follow(bookmark)
        self.start = self._marked(self._inner.start)

    def steps_left(self) -> int | None:
        """Count the batches that are left."""
        return self._inner.steps_left()

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield the batches that are left, on this rank's device."""
        from accelerate.utils import send_to_device

        loader = self._loader
        device = loader.state.device if self._is_dispatched else loader.device
        loader.begin()
        try:
            for step in self._inner.steps(first):
                item = step.item.data if isinstance(self._inner, stream_batches.BatchStreamSource) else step.item
                if device is not None:
                    item = send_to_device(item, device, non_blocking=loader._non_blocking)
                loader.end_of_dataloader = not step.end.position.offset
                yield step._replace(item=item, start=self._marked(step.start), end=self._marked(step.end))
        finally:
            loader.end()

    def _source_inside(self, world: Collectives, *, is_saved: bool) -> LoopSource:
        from accelerate.data_loader import IterableDatasetShard

        inside, epochs = self._loader.base_dataloader, self._epochs
        stream, size, drop_last = inside.dataset, inside.batch_size, inside.drop_last
        if not isinstance(stream, IterableDataset):
            if self._is_dispatched:
                raise UsageError("a restart cannot find its place with dispatch_batches=True; set it to False")
            return loaders.LoaderSource(inside, epochs, world, is_saved=is_saved, sampling=ShardSampling(inside))
        if isinstance(stream, IterableDatasetShard):
            stream, size = stream.dataset, size and size * world.size
        elif not self._is_dispatched:  # each rank has a part of its own
            return stream_loaders.LoaderStreamSource(inside, epochs, world, is_saved=is_saved)
        elif size and not self._loader.split_batches:
            size *= world.size
        if not size:
            raise UsageError("a prepared DataLoader over a stream needs a batch_size, so that it can be dealt out")
        loading = {name: getattr(inside, name) for name in stream_loaders.LOADING_OPTIONS}
        key = f"prepared {self._first_epoch}"
        return stream_batches.BatchStreamSource(
            stream, size, epochs, key, inside.collate_fn, world, loading, drop_last=drop_last, is_saved=is_saved
        )

    def _set_first_epoch(self, epoch: int) -> None:
        """The wrapper counts its passes now, since a loop that was done before a restart takes no step."""
        self._first_epoch = epoch
        self._loader.set_epoch(epoch)
        self._loader.iteration = epoch + self._epochs

    def _take_over(self, bookmark: Bookmark, epochs_since: int) -> None:
        if bookmark.cursor and "prepared" in bookmark.cursor:
            first_epoch, seed = bookmark.cursor["prepared"]
            self._set_first_epoch(first_epoch + epochs_since)
            if seed is not None and hasattr(self._sampler, "initial_seed"):
                self._sampler.initial_seed = seed

    def _marked(self, bookmark: Bookmark) -> Bookmark:
        ours = {"prepared": [self._first_epoch, getattr(self._sampler, "initial_seed", None)]}
        return Bookmark(bookmark.position, (bookmark.cursor or {}) | ours)


class ShardSampling(LoaderSampling):
    """The sampling of a prepared DataLoader, in which all ranks draw one order and take turns at its batches."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._sampler = _sampler_of(loader)
        self._whole = getattr(self._batches, "batch_sampler", self._batches)
        self._ranks: int = getattr(self._batches, "num_processes", 1)

    @property
    def batch_size(self) -> int | None:
        """How many samples this rank gets in a batch."""
        size: int | None = getattr(self._whole, "batch_size", None)
        return size // self._ranks if size and getattr(self._batches, "split_batches", False) else size

    @property
    def replicas(self) -> int | None:
        """Among how many ranks the order is dealt, or None if another number of ranks would draw another order."""
        from accelerate.data_loader import SeedableRandomSampler

        is_fixed = type(self._whole) is BatchSampler and type(self._sampler) in (
            SeedableRandomSampler,
            SequentialSampler,
        )
        return self._ranks if is_fixed and len(self._sampler) == len(self._loader.dataset) else None

    def dealt_from(self, offset: int) -> Iterator[Any]:
        """Return this rank's batches if only the samples from `offset` on were dealt."""
        assert self.batch_size
        rest = list(copy.copy(self._sampler))[offset:]  # a copy, since it counts its own epochs
        multiple = self._ranks * self.batch_size if self._ranks > 1 or self._whole.drop_last else 1
        padding = itertools.islice(itertools.cycle(rest), -len(rest) % multiple)
        batches = list(BatchSampler([*rest, *padding], self.batch_size, drop_last=False))
        return iter(batches[getattr(self._batches, "process_index", 0) :: self._ranks])


def _sampler_of(loader: Any) -> Any:
    """The sampler under Accelerate's wrapper and the batch sampler."""
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(getattr(batches, "batch_sampler", batches), "sampler", None)
