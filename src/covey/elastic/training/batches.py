"""A rank's share of each step, and fetching its data."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info

from covey.elastic.training import generators
from covey.elastic.training.checks import as_count
from covey.elastic.training.order import Share, cut
from covey.elastic.training.splitting import Splitter
from covey.elastic.training.stopping import leave_stopping_to_parent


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


def batch_of(share: Share, data: Any, step: int, world: int, splitter: Splitter) -> Batch:
    scale = len(share.indices) * world / share.total  # DDP divides the ranks' sum by the world size
    place = (step, share.start.epoch, share.end.epoch > share.start.epoch)
    return Batch(share.indices or [share.filler], data, scale, *place, math.ceil(share.total / world), splitter)


def splitter_for(dataset: Any, collate: Callable[[list[Any]], Any] | None, own: Mapping[str, Any]) -> Splitter:
    """Make the `Splitter` for a loop over this dataset. `own` are the script's random generators."""

    def collated(indices: list[int]) -> Any:
        drawn = generators.capture(own)  # after a restart this happens at another step, which must not show
        try:
            return _collated(dataset, indices, collate)
        finally:
            generators.restore(drawn, own)

    return Splitter(collated if collate else None)


def fetched(
    dataset: Any,
    shares: Callable[[], Iterator[Share]],
    key: str,
    collate: Callable[[list[Any]], Any] | None,
    **loading: Any,
) -> Iterator[tuple[Share, Any]]:
    """The loader runs ahead on a copy of the order, so prefetching never moves the position."""
    if dataset is None:
        return ((share, None) for share in shares())
    # With no generator of its own, a loader would draw from the script's at each restart.
    options = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator(), **loading}
    options["worker_init_fn"] = leave_stopping_to_parent
    return zip(shares(), DataLoader(_Shares(dataset, key, collate), sampler=shares(), **options), strict=True)


@dataclass
class _Shares:
    dataset: Any
    key: str
    collate: Callable[[list[Any]], Any] | None

    def __getitem__(self, share: Share) -> Any:
        indices = share.indices or [share.filler]
        if get_worker_info():  # its generators are not saved, so random transforms start from the position
            text = f"{self.key} {share.start.epoch} {indices[0]}"
            generators.seed_for_loading(int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]))
        return _collated(self.dataset, indices, self.collate)


def _collated(dataset: Any, indices: list[int], collate: Callable[[list[Any]], Any] | None) -> Any:
    if type(dataset) is TensorDataset and not collate:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in dataset.tensors]
    fetch_all = getattr(dataset, "__getitems__", None)
    return (collate or default_collate)(fetch_all(indices) if fetch_all else [dataset[i] for i in indices])


def _unchanged(data: Any) -> Any:
    return data
