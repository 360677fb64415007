"""Giving each saved tensor the sharding that the script's objects have now."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from covey.core.errors import UsageError
from covey.elastic.training.resharding.reader import ShardReader, Wanted, box_of
from covey.elastic.training.resharding.row_reader import RowReader
from covey.elastic.training.sharding import dtensors, optimizers, regions
from covey.elastic.training.sharding.dtensors import is_dtensor
from covey.elastic.training.sharding.row_copies import DeferredRows
from covey.elastic.training.sharding.rows import KeyedRows
from covey.elastic.training.snapshot import DeferredTensor, at_hand
from covey.elastic.training.values import PlainValue


class _MomentsOf(NamedTuple):
    """Stands in for an optimiser's state for one parameter, which a fresh optimiser does not have."""

    parameter: Any


class StatePlacer:
    """Turns saved state dicts, whose tensors are yet to be read, into those that the `objects` can load."""

    def __init__(self, reader: ShardReader, rows: RowReader, objects: Mapping[str, Any]) -> None:
        self._reader, self._rows, self._objects = reader, rows, objects
        self._wanted: list[Wanted] = []
        self._is_module = self._is_plain = False

    def placed(self, name: str, saved: Any) -> Any:
        """Return the state dict for one of the objects. Every rank has to call this."""
        one = self._objects[name]
        saved, now = optimizers.own_entries(one, saved), optimizers.state_of(one)
        if isinstance(one, torch.optim.Optimizer) and isinstance(now, dict) and "state" in now:
            moments = dict(enumerate(map(_MomentsOf, optimizers.parameters_of(one))))
            now = now | {"state": {**now["state"], **moments}}
        self._is_module, self._is_plain = isinstance(one, torch.nn.Module), isinstance(one, PlainValue)
        state = self._place(saved, now, name)
        wanted, self._wanted = self._wanted, []
        self._reader.fill(wanted)
        return state

    def _place(self, saved: Any, now: Any, key: Any) -> Any:
        if isinstance(saved, DeferredRows):
            is_live = isinstance(now, KeyedRows) and not self._is_plain
            rows = now if is_live else self._rows.room_for_copy(saved, is_possible=not self._is_module)
            self._rows.fill(saved, rows)
            return rows
        if isinstance(saved, dict):
            mapping = copy.copy(saved)  # which keeps a module's metadata
            for inner, item in saved.items():
                mapping[inner] = self._place(item, _inside(now, inner), inner)
            return mapping
        if type(saved) in (list, tuple):
            return type(saved)(self._place(item, _inside(now, number), key) for number, item in enumerate(saved))
        if isinstance(saved, DeferredTensor):
            tensor = self._memory_for(saved, now, key)
            self._wanted.append((saved, dtensors.shard_of(tensor, saved.name)))
            return tensor
        return self._sharded(saved, now, key) if type(saved) is torch.Tensor else saved

    def _memory_for(self, saved: DeferredTensor, now: Any, key: Any) -> Any:
        dtype, like = getattr(torch, saved.dtype), _model_for(saved.shape, now, key)
        if like is not None:
            # A module would copy into its own tensor, so a second one would only take room.
            return like if self._is_module and like.dtype == dtype else torch.empty_like(like.detach(), dtype=dtype)
        if is_dtensor(now) and self._is_module:
            raise UsageError(
                f"{saved.name} has the shape {saved.shape} in the checkpoint, and {tuple(now.shape)} in the script; "
                "put that back, or start afresh with another --out"
            )
        if isinstance(now, _MomentsOf):
            # Under DDP and ZeRO all moments were plain tensors. Otherwise, one that was plain is meant to be.
            were_all_plain = saved.offset is None or not self._reader.part_count
            is_distributed = saved.cuts is not None or (saved.shape and key != "step" and were_all_plain)
            if is_distributed and is_dtensor(now.parameter):  # as Adafactor's, which have shapes of their own
                return dtensors.empty_on(now.parameter.device_mesh, saved.shape, dtype, saved.cuts)
        elif saved.cuts is not None and (is_dtensor(now) or not isinstance(now, torch.Tensor)):
            weights = [now] if is_dtensor(now) else self._weights()
            alike = [weight for weight in weights if weight.shape == saved.shape]
            if alike:
                like = max(alike, key=lambda weight: dtensors.shard_of(weight, saved.name).cuts == saved.cuts)
                return torch.empty_like(like.detach(), dtype=dtype)
            if weights:
                return dtensors.empty_on(weights[0].device_mesh, saved.shape, dtype, saved.cuts)
        if self._is_module and type(now) is torch.Tensor and (now.shape, now.dtype) == (saved.shape, dtype):
            return now
        return torch.empty(saved.shape, dtype=dtype, device="cpu" if self._is_module else at_hand(saved.device))

    def _sharded(self, tensor: Any, now: Any, key: Any) -> Any:
        """Shard a tensor that is in memory, such as one that `on_resize` has returned, if it has to be."""
        like = _model_for(tuple(tensor.shape), now, key)
        if like is None:
            return tensor
        sharded = torch.empty_like(like.detach(), dtype=tensor.dtype)
        shard = dtensors.shard_of(sharded, str(key))
        for source, target, shape in regions.overlaps(regions.whole(tensor.shape), shard.region):
            box_of(shard.tensor, target, shape).copy_(box_of(tensor, source, shape))
        return sharded

    def _weights(self) -> list[Any]:
        """The DTensors of the State's modules. A tensor that the script makes later is sharded like one of them."""
        modules = [one for one in self._objects.values() if isinstance(one, torch.nn.Module)]
        return [tensor for module in modules for tensor in dtensors.dtensors_in(module.state_dict())]


def _inside(now: Any, key: Any) -> Any:
    if isinstance(now, _MomentsOf):
        return now
    if isinstance(now, dict):
        return now.get(key)
    return now[key] if isinstance(now, list | tuple) and isinstance(key, int) and 0 <= key < len(now) else None


def _model_for(shape: tuple[int, ...], now: Any, key: Any) -> Any:
    """The DTensor that a saved tensor has to be sharded like, or None."""
    if isinstance(now, _MomentsOf):
        now = None if key == "step" else now.parameter
    return now if is_dtensor(now) and now.shape == shape else None
