"""Optimisers' state dicts that fit any sharding: ZeRO's without consolidating it, and any by its parameters' names."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from covey.elastic.training.sharding.dtensors import is_dtensor
from covey.elastic.training.sharding.rows import KeyedRows


class ScatteredDict(dict[Any, Any]):
    """This rank's entries of a dict of which each rank has some. A snapshot has them all."""


def is_zero(thing: object) -> bool:
    """Whether this is a `ZeroRedundancyOptimizer`."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(thing, module.ZeroRedundancyOptimizer)


def is_sharded(value: Any) -> bool:
    """Whether a state dict holds anything of which a rank has only a part."""
    if isinstance(value, dict):
        return isinstance(value, ScatteredDict) or any(map(is_sharded, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_sharded, value))
    return is_dtensor(value) or isinstance(value, KeyedRows)


def parameters_of(optimizer: Any) -> list[Any]:
    """Return an optimiser's parameters, in the order that numbers them in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(thing: Any) -> Any:
    """Return an object's state dict. ZeRO's is that of a plain optimiser, with only this rank's moments."""
    if not is_zero(thing):
        return thing.state_dict()
    moments = {number: thing.optim.state.get(one) for number, one in enumerate(parameters_of(thing))}
    return Optimizer.state_dict(thing) | {"state": ScatteredDict((key, one) for key, one in moments.items() if one)}


def own_entries(thing: Any, state: Any) -> Any:
    """Return a saved state dict without the moments that ZeRO now leaves to other ranks."""
    if not is_zero(thing):
        return state
    ours = _local_numbers(thing)
    return state | {"state": {number: one for number, one in state["state"].items() if number in ours}}


def load_into(thing: Any, state: Any) -> None:
    """Load what `state_of` has returned, or its `own_entries` of what any ranks have saved."""
    if not is_zero(thing):
        thing.load_state_dict(state)
        return
    Optimizer.load_state_dict(thing, state | {"state": {}})
    ours, local_groups = _local_numbers(thing), thing.optim.state_dict()["param_groups"]
    groups = [saved | {"params": own["params"]} for saved, own in zip(state["param_groups"], local_groups, strict=True)]
    moments = {ours[number]: one for number, one in state["state"].items()}
    thing.optim.load_state_dict({"state": moments, "param_groups": groups})


def parameter_names(objects: Mapping[str, Any]) -> dict[str, str]:
    """Return the names of each optimiser's parameters, one on a line, if the objects' modules have them all."""
    modules = {name: one for name, one in objects.items() if isinstance(one, torch.nn.Module)}
    names = {id(one): f"{name}.{key}" for name, module in modules.items() for key, one in module.named_parameters()}
    trained = {name: list(map(id, parameters_of(one))) for name, one in objects.items() if isinstance(one, Optimizer)}
    return {name: "\n".join(names[one] for one in ids) for name, ids in trained.items() if names.keys() >= set(ids)}


def renumbered(optimizer: Any, state: Any, names_then: str, names_now: str) -> Any:
    """Return a saved state dict for an optimiser that now has the same parameters in another order."""
    then, now = names_then.split("\n"), names_now.split("\n")
    if then == now or sorted(then) != sorted(now) or len(state["param_groups"]) != len(optimizer.param_groups):
        return state
    numbers = {name: number for number, name in enumerate(now)}
    new_numbers = {number: numbers[name] for number, name in enumerate(then)}
    groups, first = [], 0
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        last = first + len(group["params"])
        groups.append({key: saved[key] for key in saved if key != "param_names"} | {"params": [*range(first, last)]})
        first = last
    moments = {new_numbers.get(number, number): one for number, one in state["state"].items()}
    return state | {"state": moments, "param_groups": groups}


def _local_numbers(zero: Any) -> dict[int, int]:
    """For each parameter that this rank steps, by its number among all: its number in the local optimiser."""
    numbers = {id(one): number for number, one in enumerate(parameters_of(zero))}
    return {numbers[id(one)]: local for local, one in enumerate(parameters_of(zero.optim))}
