"""Turning the arguments of a look-up into one list of keys, and its rows back into what was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from covey.core.errors import UsageError, sample
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.settings import TableSettings


@dataclass(frozen=True)
class _FeatureIds:
    """One tensor of ids. It is pooled if it has `offsets`."""

    ids: Any
    features: Array | None
    offsets: Any = None
    weights: Any = None


class LookUpRequest:
    """The checked arguments of one look-up. `keys` has all their ids, with repeats."""

    def __init__(self, settings: TableSettings, ids: Any, offsets: Any, weights: Any) -> None:
        self._settings = settings
        self._names = list(ids) if isinstance(ids, Mapping) else None
        if self._names is None:
            self._parts = [self._part("ids", ids, offsets, weights, None)]
        else:
            offsets, weights = _by_name("offsets", offsets, ids), _by_name("per_sample_weights", weights, ids)
            self._parts = [
                self._part(f"the ids of {name!r}", ids[name], offsets.get(name), weights.get(name), number)
                for name, number in zip(self._names, self._numbers(self._names), strict=True)
            ]
        devices = {part.ids.device for part in self._parts}
        if len(devices) > 1:
            raise UsageError(f"the ids of a look-up have to be on one device, not on {sample(list(map(str, devices)))}")
        self._device = devices.pop() if devices else torch.device("cpu")
        # The copy keeps the table from seeing what the script then does to its tensor.
        flat = [part.ids.cpu().numpy().reshape(-1) for part in self._parts]
        features = [part.features for part in self._parts if part.features is not None]
        self.keys = RowKeys.of(
            np.concatenate([np.empty(0, np.int64), *flat]),
            np.concatenate([np.empty(0, np.int16), *features]) if settings.features else None,
        )

    def answer(self, rows: Any, inverse: Array, dtype: Any) -> Any:
        """Give each id its row, which is `rows[inverse]` for `keys`, on the ids' own device, and pool the bags."""
        rows, places = rows.to(self._device), torch.from_numpy(inverse).to(self._device)
        if len(self._parts) == 1:
            answers = [self._vectors(self._parts[0], rows, places)]
        else:  # one gather for all, since the backward pass of each would fill a gradient as large as `rows`
            pieces = rows.index_select(0, places).split([part.ids.numel() for part in self._parts])
            answers = [self._vectors(part, piece, None) for part, piece in zip(self._parts, pieces, strict=False)]
        answers = [answer.to(dtype) for answer in answers]
        return answers[0] if self._names is None else dict(zip(self._names, answers, strict=True))

    def _vectors(self, part: _FeatureIds, rows: Any, places: Any) -> Any:
        """The answer for one tensor of ids, whose rows are at these places, or else in order."""
        if part.offsets is None:
            vectors = rows.clone() if places is None else rows.index_select(0, places)
            return vectors.view(*part.ids.shape, self._settings.dim)
        if not len(part.offsets):
            return rows[:0].clone()
        places = torch.arange(len(rows), device=rows.device) if places is None else places
        weights = None if part.weights is None else part.weights.reshape(-1).to(rows)
        offsets = part.offsets.to(places)
        return embedding_bag(places, rows, offsets, mode=str(self._settings.mode), per_sample_weights=weights)

    def _numbers(self, names: list[str]) -> list[int]:
        known = {name: number for number, name in enumerate(self._settings.features or ())}
        if not known:
            raise UsageError(f"to look up ids by name, make the table with features={names!r:.200}")
        unknown = [repr(name) for name in names if name not in known]
        if unknown:
            raise UsageError(f"the table has no feature {sample(unknown)}; it has {sample(list(known))}")
        return [known[name] for name in names]

    def _part(self, what: str, ids: Any, offsets: Any, weights: Any, feature: int | None) -> _FeatureIds:
        if not isinstance(ids, torch.Tensor) or ids.dtype != torch.int64 or ids.layout != torch.strided or ids.is_meta:
            found = f"{ids.dtype} on {ids.device}" if isinstance(ids, torch.Tensor) else type(ids).__name__
            raise UsageError(
                f"{what} must be a dense tensor of torch.int64, not {found}; make them int64 from the start, "
                "since floats and narrower integers merge large ids"
            )
        features = self._features(ids, feature)
        if self._settings.mode is None:
            if offsets is not None or weights is not None:
                raise UsageError('to pool bags, make the table with mode="sum" or mode="mean"')
            return _FeatureIds(ids, features)
        if weights is not None and self._settings.mode != "sum":
            raise UsageError('per_sample_weights need mode="sum", as in nn.EmbeddingBag')
        are_weights = isinstance(weights, torch.Tensor) and weights.is_floating_point() and weights.shape == ids.shape
        if weights is not None and not are_weights:
            raise UsageError(f"per_sample_weights must be a tensor of floats with the shape of {what}")
        return _FeatureIds(ids, features, _offsets(what, ids, offsets, may_lack=feature is not None), weights)

    def _features(self, ids: Any, feature: int | None) -> Array | None:
        names = self._settings.features
        if feature is not None:
            return np.full(ids.numel(), feature, np.int16)
        if not names:
            return None
        if self._settings.mode or ids.shape[-1:] != (len(names),):
            either = "" if self._settings.mode else f", or a tensor whose last dimension is {len(names)}"
            raise UsageError(
                f"a table with features takes a dict of ids by name{either}, not a tensor of shape {tuple(ids.shape)}"
            )
        return np.tile(np.arange(len(names), dtype=np.int16), ids.numel() // len(names))


def _by_name(option: str, given: Any, ids: Mapping[str, Any]) -> Mapping[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and given.keys() <= ids.keys()):
        raise UsageError(f"with a dict of ids, {option} must be a dict with some or all of the same names")
    return given or {}


def _offsets(what: str, ids: Any, offsets: Any, *, may_lack: bool) -> Any:
    """Where each bag begins. If offsets may be lacking, a list of ids without them is so many bags of one."""
    if offsets is None and (ids.dim() == 2 or (may_lack and ids.dim() == 1)):
        return torch.arange(len(ids), device=ids.device) * ids.shape[1:].numel()
    if offsets is None or ids.dim() != 1:
        raise UsageError(f"{what} must have two dimensions, with a bag in each row, or have one and come with offsets")
    if not (isinstance(offsets, torch.Tensor) and offsets.dim() == 1 and offsets.dtype in (torch.int32, torch.int64)):
        raise UsageError(f"the offsets of {what} must be a tensor of integers with one dimension")
    bounds = np.append(offsets.cpu().numpy(), len(ids))
    if bounds[0] or (np.diff(bounds) < 0).any():
        raise UsageError(f"the offsets of {what} must begin with 0, never fall, and be at most {len(ids):,}")
    return offsets
