"""Drawing an epoch's order from a script's own sampler, in a way that a restart can repeat."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.data.draws import DrawState

_BLOCK = 256  # batches that are drawn at a time


class LoaderSampling:
    """The sampler and the batch sampler of a DataLoader, with the generators and counters that their order follows."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._parts = [self._batches]
        while (inner := _inside(self._parts[-1])) is not None:
            self._parts.append(inner)
        self.draws = DrawState(self._parts, {} if loader.generator is None else {"loader": loader.generator})
        self.length = len(self._batches) if all(hasattr(part, "__len__") for part in self._measured()) else None

    @property
    def batch_size(self) -> int | None:
        """How many samples this rank gets in a batch, if the loader knows."""
        return self._loader.batch_size  # type: ignore[no-any-return]

    @property
    def replicas(self) -> int | None:
        """Among how many ranks torch's own DistributedSampler deals, or None for any other sampler."""
        sampler = self._loader.sampler
        is_plain = type(self._batches) is BatchSampler and self._batches.sampler is sampler
        return sampler.num_replicas if is_plain and type(sampler).__iter__ is DistributedSampler.__iter__ else None

    @property
    def is_torchs_own(self) -> bool:
        """Whether all its parts come from torch, and so are known to draw from nothing but their generators."""
        return all(type(part).__module__.startswith("torch.") for part in self._parts)

    def epoch(self) -> int:
        """Return the epoch that `set_epoch` was last given."""
        known = (getattr(part, "epoch", None) for part in self._parts if hasattr(part, "set_epoch"))
        return next((epoch for epoch in known if isinstance(epoch, int)), 0)

    def set_epoch(self, epoch: int) -> None:
        """Tell the epoch to each part that wants to know."""
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def draw(self, seed: int) -> Iterator[Any]:
        """Begin an epoch, and return its batches of indices.

        The first block draws from the global generators, as in a plain loop. Later ones would take turns with the
        training's draws, which a restart does not repeat, so they have generators of their own.
        """
        batches = iter(self._batches)

        def blocks(block: list[Any]) -> Iterator[Any]:
            for number in itertools.count():
                yield from block
                if len(block) < _BLOCK:
                    return
                with generators.seeded([seed] * 3, number):
                    block = _block_of(batches)

        return blocks(_block_of(batches))

    def dealt_from(self, offset: int) -> Iterator[Any]:
        """Return this rank's batches if a DistributedSampler dealt only the samples from `offset` on."""
        sampler, loader = self._loader.sampler, self._loader
        whole = copy.copy(sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(sampler.dataset)
        rest = list(whole)[offset:]
        # Padded even with `drop_last`, since a resize must skip no sample.
        multiple = sampler.num_replicas * (loader.batch_size if loader.drop_last else 1)
        padding = itertools.islice(itertools.cycle(rest), -len(rest) % multiple)
        ours = [*rest, *padding][sampler.rank :: sampler.num_replicas]
        return iter(list(BatchSampler(ours, loader.batch_size, loader.drop_last)))

    def repeats(self, captured: dict[str, Any], seed: int) -> bool:
        """Whether the order begins the same way twice from what was `captured`. That is put back afterwards."""
        beginnings = []
        for _ in range(2):
            beginnings.append(list(map(describe, itertools.islice(self.draw(seed), _BLOCK))))
            self.draws.restore(captured)
        return beginnings[0] == beginnings[1]

    def written_out(self, seed: int) -> dict[str, Any]:
        """Begin an epoch, and return its whole order as arrays. This is for a sampler that does not repeat."""
        batches = [] if self.length is None else [np.asarray(batch) for batch in self.draw(seed)]
        if not batches or any(batch.ndim != 1 or batch.dtype.kind not in "iu" for batch in batches):
            raise UsageError(
                f"{type(self._parts[-1]).__name__} gives another order each time, and one that cannot be saved, so "
                "a restart could not find its place; have it draw from a generator that is one of its attributes"
            )
        return {"indices": np.concatenate(batches), "ends": np.cumsum([len(batch) for batch in batches])}

    def _measured(self) -> list[Any]:
        """A BatchSampler's length is that of its sampler, which may have none."""
        return self._parts[: 2 if isinstance(self._batches, BatchSampler) else 1]


def read_out(order: dict[str, Any]) -> Iterator[list[int]]:
    """Return the batches of an order that was `written_out`."""
    return (batch.tolist() for batch in np.split(order["indices"], order["ends"][:-1]))


def describe(indices: Any) -> str:
    """Return a batch of indices as text that is the same in every process."""
    return repr(indices.tolist() if hasattr(indices, "tolist") else indices)


def _inside(part: Any) -> Any:
    """The sampler that this one draws from. Accelerate's draws from a batch sampler."""
    sampler = getattr(part, "sampler", None)
    return getattr(part, "batch_sampler", None) if sampler is None else sampler


def _block_of(batches: Iterator[Any]) -> list[Any]:
    """Copied, since a batch sampler may fill the same list again."""
    return list(map(copy.copy, itertools.islice(batches, _BLOCK)))
