"""A loop over a script's own DataLoader, which goes on in the middle of an epoch without loading what it skips."""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.data import samplers
from covey.elastic.training.data.order import DataPosition
from covey.elastic.training.data.source import Bookmark, LoopSource, LoopStep, marking_last
from covey.elastic.training.data.stream_loaders import LoaderStreamSource
from covey.elastic.training.data.streams import note_epoch_restart
from covey.elastic.training.stopping import start_loader_process
from covey.elastic.training.world import Collectives

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def loader_source(loader: Any, epochs: int, world: Collectives, *, is_saved: bool) -> LoopSource:
    """Make the source for `state.loader`. Refuses a loader that loads in some way of its own."""
    # torchdata's StatefulDataLoader loads as torch's does, and only adds a position.
    is_usual = isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
    if not is_usual:
        raise UsageError(
            f"state.loader takes a torch DataLoader, and cannot tell what a {type(loader).__name__} loads; "
            "give it the DataLoader inside, or give a data set to state.batches"
        )
    if isinstance(loader.dataset, IterableDataset):
        return LoaderStreamSource(loader, epochs, world, is_saved=is_saved)
    return LoaderSource(loader, epochs, world, is_saved=is_saved)


class LoaderSource(LoopSource):
    """The batches of a DataLoader over a data set that has indices.

    A position's offset counts batches. Its cursor has the `layout` that they were cut for, and the `sampler` as it
    was before the epoch. Inside an epoch it also has the loader's `seed`, a `checksum` of the last batch's indices,
    and either the samples that were `done` before a resize, or the whole `order` of a sampler that does not repeat.
    """

    kind = "loader"

    def __init__(
        self,
        loader: Any,
        epochs: int,
        world: Collectives,
        *,
        is_saved: bool,
        sampling: samplers.LoaderSampling | None = None,
    ) -> None:
        self._loader, self._epochs, self._world = loader, epochs, world
        self._sampling = sampling or samplers.LoaderSampling(loader)
        if self._sampling.length == 0:
            raise UsageError(
                "the DataLoader gives no batch: its data set is empty, or less than a batch with drop_last"
            )
        self._layout = [world.size, self._sampling.replicas, self._sampling.batch_size]
        self._repeats = None if is_saved and not self._sampling.is_torchs_own else True  # None until it is tried
        self.shape = [len(loader.dataset) if self._sampling.replicas else 0, ""]
        self.terms = {"the number of batches in an epoch": self._sampling.length, "epochs": epochs}
        self.start = self._before(0)

    def follow(self, bookmark: Bookmark) -> None:
        """Give the sampler the generators that it had at the end of the loop before."""
        if bookmark.cursor and bookmark.cursor["layout"] == self._layout:
            with generators.kept():
                self._sampling.draws.restore(bookmark.cursor["sampler"], keeps_set_epoch=True)
            self.start = self._before(0)

    def steps_left(self) -> int | None:
        """Count the batches that are left. After a resize, the count for the epoch in hand is an estimate."""
        length, (epoch, offset) = self._sampling.length, self.start.position
        return None if length is None else max(length * (self._epochs - epoch) - offset, 0)

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield the batches that are left. With several epochs, the sampler's `set_epoch` is called before each."""
        feed = _IndexFeed(is_seeded=self._loader.num_workers > 0)
        loading = _loader_over(feed, self._loader)
        first_epoch, start = self._sampling.epoch(), self.start
        self._restore_sampler(start)
        try:
            for epoch in range(start.position.epoch, self._epochs):
                if self._epochs > 1:
                    self._sampling.set_epoch(first_epoch + epoch)
                order, offset, cursor = self._go_on(start) if start.position.offset else self._begin()
                feed.begin(order, offset, cursor["seed"])
                loading.generator.manual_seed(cursor["seed"])
                for number, item in enumerate(loading, offset + 1):
                    indices, ends_epoch = feed.sent.popleft()
                    if ends_epoch:
                        end = self._before(epoch + 1)
                    else:
                        end = Bookmark(DataPosition(epoch, number), cursor | {"checksum": _checksum(indices)})
                    samples = len(indices) if isinstance(indices, list) else 1
                    yield LoopStep(item, start, end, samples, ends_epoch and epoch + 1 == self._epochs)
                    start = end
                if start.position.epoch == epoch:  # a resize has left less than a batch
                    start = self._before(epoch + 1)
        finally:
            if self._epochs > 1:
                self._sampling.set_epoch(first_epoch)

    def _before(self, epoch: int) -> Bookmark:
        return Bookmark(DataPosition(epoch), {"layout": self._layout, "sampler": self._sampling.draws.capture()})

    def _restore_sampler(self, start: Bookmark) -> None:
        """After a resize the cursor may be another rank's, and that rank's generators are not for this one."""
        if start.cursor and start.cursor["layout"] == self._layout:
            with generators.kept():
                self._sampling.draws.restore(start.cursor["sampler"])

    def _begin(self) -> tuple[Iterator[Any], int, dict[str, Any]]:
        """Begin an epoch. Return its batches of indices, the number of the first, and the cursor."""
        # A DataLoader draws this first, so the script's later draws are those of a plain loop.
        seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self._loader.generator).item())
        cursor: dict[str, Any] = {"layout": self._layout, "sampler": self._sampling.draws.capture(), "seed": seed}
        if self._repeats is None:
            self._repeats = self._sampling.repeats(cursor["sampler"], seed)
        if self._repeats:
            return self._sampling.draw(seed), 0, cursor
        order = self._sampling.written_out(seed)
        return samplers.read_out(order), 0, cursor | {"order": order}

    def _go_on(self, start: Bookmark) -> tuple[Iterator[Any], int, dict[str, Any]]:
        """Go on in the middle of an epoch. Return the same as `_begin`."""
        cursor, offset = start.cursor, start.position.offset
        assert cursor
        if "seed" not in cursor:  # the place is from a trainer's own checkpoint
            order, _, cursor = self._begin()
            return itertools.islice(order, offset, None), offset, cursor
        if cursor["layout"] != self._layout:
            return self._go_on_resized(cursor, offset)
        if "order" in cursor:
            order = samplers.read_out(cursor["order"])
        elif "done" in cursor:
            order = self._sampling.dealt_from(cursor["done"])
        else:
            with generators.kept():
                self._sampling.draws.restore(cursor["sampler"])
                order = self._sampling.draw(cursor["seed"])
        last = next(itertools.islice(order, offset - 1, None), None)
        if _checksum(last) != cursor["checksum"]:
            raise UsageError(
                "the checkpoint is from the middle of an epoch, and the DataLoader's sampler now gives another order "
                "than it did then; put the data set and the sampler back as they were, or start afresh"
            )
        return order, offset, cursor

    def _go_on_resized(self, cursor: dict[str, Any], offset: int) -> tuple[Iterator[Any], int, dict[str, Any]]:
        _, replicas, batch_size = cursor["layout"]
        if not (replicas and self._sampling.replicas):
            note_epoch_restart(self._world, "this sampler cannot deal out the rest of an epoch anew")
            return self._begin()
        done = cursor.get("done", 0) + offset * batch_size * replicas
        cursor = {
            "layout": self._layout,
            "sampler": self._sampling.draws.capture(),
            "seed": cursor["seed"],
            "done": done,
        }
        return self._sampling.dealt_from(done), 0, cursor


class _IndexFeed:
    """Stands in for the script's sampler. `sent` has what the loader has taken, and the script has yet to get."""

    def __init__(self, *, is_seeded: bool) -> None:
        self._is_seeded = is_seeded
        self.sent = collections.deque[tuple[Any, bool]]()

    def begin(self, order: Iterator[Any], offset: int, seed: int) -> None:
        self._order, self._offset, self._seed = order, offset, seed

    def __iter__(self) -> Iterator[Any]:
        for number, (indices, is_last) in enumerate(marking_last(self._order), self._offset):
            self.sent.append((indices, is_last))
            yield _SeededIndices(indices, self._seed, number) if self._is_seeded else indices


@dataclass
class _SeededIndices:
    """Arrives in a loader's process as plain indices, and seeds its generators on the way in.

    That process's generators are not saved, so random transforms have to start from the batch's place.
    """

    indices: Any
    seed: int
    number: int

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _after_seeding, (self.indices, self.seed, self.number)


def _after_seeding(indices: Any, seed: int, number: int) -> Any:
    generators.seed_globally([seed] * 3, f"batch {number}")
    return indices


def _loader_over(feed: _IndexFeed, loader: Any) -> Any:
    """A DataLoader like the script's, but for where its indices come from."""
    sampling = {"sampler": feed, "batch_size": None} if loader.batch_sampler is None else {"batch_sampler": feed}
    return DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=partial(start_loader_process, loader.worker_init_fn),
        generator=torch.Generator(),
        **sampling,
        **{name: getattr(loader, name) for name in _OPTIONS},
    )


def _checksum(indices: Any) -> int:
    return zlib.crc32(samplers.describe(indices).encode())
