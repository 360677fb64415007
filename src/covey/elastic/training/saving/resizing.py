"""What becomes of values that differ among ranks when the number of ranks changes.

No rank gets another's, unless the script says how in `on_resize`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from covey.elastic.training.snapshot import SnapshotPlan

# From the old ranks' values or state dicts, the new rank and the new number of ranks, to that rank's.
ResizeRule: TypeAlias = Callable[[list[Any], int, int], Any]

MISSING: Any = object()


def agreed(values: Sequence[Any], fresh: Any) -> Any:
    """Return what a new rank starts with: all that the old ranks had in common, and `fresh` values for the rest."""
    first = values[0]
    if len({SnapshotPlan({"": value}).checksum() for value in values}) == 1:
        return first
    if not all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        return fresh
    merged = copy.copy(first)  # which keeps a module's metadata
    for key in first:
        merged[key] = agreed(
            [value[key] for value in values], fresh.get(key, MISSING) if isinstance(fresh, dict) else MISSING
        )
        if merged[key] is MISSING:
            del merged[key]
    return merged


def are_weights_apart(thing: Any, part: dict[str, Any]) -> bool:
    """Whether what differs among the ranks is trained, so that a new rank could not start afresh on it."""
    keys = part["entries"].keys() if "entries" in part else None
    if isinstance(thing, torch.nn.Module):
        return any(keys is None or name in keys for name, _ in thing.named_parameters())
    return isinstance(thing, torch.optim.Optimizer) and (keys is None or "state" in keys)
