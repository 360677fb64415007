"""A rank's share of each step, and fetching its data."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.checks import as_count
from covey.elastic.training.data.order import RankShare, SampleOrder, cut
from covey.elastic.training.data.source import Bookmark, LoopSource, LoopStep, T
from covey.elastic.training.data.splitting import Splitter
from covey.elastic.training.data.stream_reader import unchanged
from covey.elastic.training.stopping import start_loader_process
from covey.elastic.training.world import Collectives

_LONGEST_RUN = 32


@dataclass(frozen=True)
class Batch:
    """This rank's share of one optimiser step. Multiply its mean loss by `scale`."""

    indices: list[int]
    data: Any = field(repr=False)  # None if `batches` was given just a length
    scale: float
    step: int
    epoch: int
    ends_epoch: bool
    _longest: int = field(repr=False)  # of all the ranks' shares
    _splitter: Splitter = field(repr=False, compare=False)

    def __getitem__(self, key: object) -> NoReturn:
        """Refuse to be indexed or unpacked as a DataLoader's batch would be, and say where the data is."""
        raise UsageError("state.batches yields a Batch, whose samples are in `batch.data`; index or unpack that")

    def split(self, size: int) -> list["Batch"]:
        """Micro-batches of at most `size` samples, for gradient accumulation. Every rank gets equally many."""
        count, length = math.ceil(self._longest / as_count(size, "size")), len(self.indices)
        pieces = []
        for part in (cut(length, number, count) for number in range(count)):
            scale = self.scale * (part.stop - part.start) / length
            part = part if part.stop > part.start else slice(0, 1)
            data, longest = self._splitter.rows(self.data, self.indices, part), math.ceil(self._longest / count)
            pieces.append(replace(self, indices=self.indices[part], data=data, scale=scale, _longest=longest))
        return pieces


class BatchSource(LoopSource):
    """A data set that has indices, or just a length, dealt out in global batches. An offset counts samples."""

    kind = "batches"

    def __init__(
        self,
        dataset: Any,
        order: SampleOrder,
        key: str,
        collate: Callable[[list[Any]], Any] | None,
        world: Collectives,
        loading: Mapping[str, Any],
        own_generators: Mapping[str, Any],
    ) -> None:
        if order.length < (order.batch_size if order.drop_last else 1):
            with_drop_last = " with drop_last" * order.drop_last
            raise UsageError(f"the dataset has {order.length} samples, which make no batch{with_drop_last}")
        self._dataset, self._order, self._key, self._collate = dataset, order, key, collate
        self._world, self._loading, self._generators = world, loading, own_generators
        self.shape = [order.length, order.key or ""]
        self.terms = {
            "the length": order.length,
            "batch_size": order.batch_size,
            "epochs": order.epochs,
            "the seed": order.key and order.key.split()[0],
            "drop_last": order.drop_last,
        }

    def steps_left(self) -> int:
        """Count the batches that are left."""
        return self._order.steps_from(self.start.position)

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield this rank's `Batch` for each step that is left."""
        steps = self._steps(first)
        return _in_runs(steps) if self._dataset is None else steps

    def _steps(self, first: int) -> Iterator[LoopStep]:
        size, splitter = self._world.size, Splitter(self._probe if self._collate else None)
        for step, (share, data) in enumerate(self._fetched(), first):
            scale = len(share.indices) * size / share.total  # DDP divides the ranks' sum by the world size
            place = (step, share.start.epoch, share.end.epoch > share.start.epoch)
            batch = Batch(share.indices or [share.filler], data, scale, *place, math.ceil(share.total / size), splitter)
            is_last = share.end.epoch == self._order.epochs
            yield LoopStep(batch, Bookmark(share.start), Bookmark(share.end), len(share.indices), is_last)

    def _fetched(self) -> Iterator[tuple[RankShare, Any]]:
        """Yield each share with its data. The loader runs ahead on a copy of the order, and moves no position."""
        shares = partial(self._order.shares, self.start.position, self._world.rank, self._world.size)
        if self._dataset is None:
            return ((share, None) for share in shares())
        loader = DataLoader(
            _ShareDataset(self._dataset, self._key, self._collate),
            sampler=_in_runs(shares()),
            batch_size=None,
            collate_fn=unchanged,
            generator=torch.Generator(),  # or it would draw from the script's at each restart
            worker_init_fn=partial(start_loader_process, None),
            **self._loading,
        )
        return zip(_in_runs(shares()), loader, strict=True)

    def _probe(self, indices: list[int]) -> Any:
        drawn = generators.capture(self._generators)  # after a restart this is at another step, which must not show
        try:
            return _collated(self._dataset, indices, self._collate)
        finally:
            generators.restore(drawn, self._generators)


@dataclass
class _ShareDataset:
    dataset: Any
    key: str
    collate: Callable[[list[Any]], Any] | None

    def __getitem__(self, share: RankShare) -> Any:
        indices = share.indices or [share.filler]
        if get_worker_info():  # its generators are not saved, so random transforms start from the position
            seed = generators.seed_from(self.key, share.start.epoch, indices[0])
            generators.seed_for_loading(seed, seed, seed)
        return _collated(self.dataset, indices, self.collate)


def _in_runs(items: Iterator[T]) -> Iterator[T]:
    """Make items several at a time. One by one takes far longer, as each step empties the processor's caches."""
    run_length = 1
    while run := list(itertools.islice(items, run_length)):
        yield from run
        run_length = min(2 * run_length, _LONGEST_RUN)


def _collated(dataset: Any, indices: list[int], collate: Callable[[list[Any]], Any] | None) -> Any:
    if type(dataset) is TensorDataset and not collate:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in dataset.tensors]
    fetch_all = getattr(dataset, "__getitems__", None)
    return (collate or default_collate)(fetch_all(indices) if fetch_all else [dataset[i] for i in indices])
