"""The gradients that FSDP2 keeps to itself while their reduction is turned off, as it is to accumulate them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def parameter_groups(things: Iterable[Any]) -> list[Any]:
    """Return FSDP2's groups of parameters in the modules among these things."""
    layers = (layer for thing in things if isinstance(thing, torch.nn.Module) for layer in thing.modules())
    groups: list[Any] = []
    for state in (layer._get_fsdp_state() for layer in layers if hasattr(layer, "_get_fsdp_state")):
        # Older versions of torch have one group at most.
        groups += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def unreduced_gradient(groups: Iterable[Any]) -> Any:
    """Return a gradient that has yet to reach its sharded parameter, or None. torch has no public way to these."""
    return next((one for group in groups for one in _hiding_places(group) if one is not None), None)


def _hiding_places(group: Any) -> Iterator[Any]:
    yield getattr(group, "_partial_reduce_output", None)  # reduced within a replica, and not yet among them
    for parameter in group.fsdp_params:
        yield getattr(parameter, "unsharded_accumulated_grad", None)
        yield getattr(getattr(parameter, "_unsharded_param", None), "grad", None)
