"""Gradients that no optimiser has used yet, which a save holds when it cannot wait for the update."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def is_savable(gradient: Any) -> bool:
    """Whether a snapshot can hold this gradient, which it cannot if that is sharded or sparse."""
    return type(gradient) is torch.Tensor and gradient.layout == torch.strided


def named_weights(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights of the optimisers among these objects, by their names in the modules where they have one."""
    modules = {name: one for name, one in objects.items() if isinstance(one, torch.nn.Module)}
    names = {weight: key for name, one in modules.items() for key, weight in one.named_parameters(name)}
    found: dict[str, Any] = {}
    for name, one in objects.items():
        if isinstance(one, torch.optim.Optimizer):
            weights = (weight for group in one.param_groups for weight in group["params"])
            found |= {names.get(weight, f"{name}.{number}"): weight for number, weight in enumerate(weights)}
    return found


def mean(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return what each rank gets after a resize. DDP averages the ranks' gradients, and so comes to the same update."""
    names = {name for one in by_rank for name in one}
    return {name: sum(one[name] for one in by_rank if name in one) / len(by_rank) for name in names}


def load(objects: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Give the weights their saved gradients."""
    for name, weight in named_weights(objects).items() if saved else ():
        if name in saved:
            weight.grad = torch.empty_like(weight, dtype=saved[name].dtype).copy_(saved[name])
