"""The parts of a state that differ from rank to rank, such as a running total or batch normalisation's statistics.

At each save the ranks compare checksums of the entries of their state dicts. A snapshot holds one whole state, and
beside it, for each rank, a small snapshot of that rank's entries that were not the same on all.
"""

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from covey.elastic.training.snapshot import Draft, Snapshot

# For each object: a checksum of the keys of its state dict, and then one of each value.
Checksums: TypeAlias = dict[str, list[int]]


def checksums_of(states: Mapping[str, Any]) -> Checksums:
    """Compute the checksums of state dicts, by the objects' names."""
    checksums = {}
    for name, state in states.items():
        if isinstance(state, dict):
            values = [Draft({name: {key: value}}).checksum() for key, value in state.items()]
            checksums[name] = [zlib.crc32(repr(list(state)).encode()), *values]
        else:
            checksums[name] = [Draft({name: state}).checksum()]
    return checksums


def own_parts(states: Mapping[str, Any], by_rank: Sequence[Checksums]) -> dict[str, Any]:
    """This rank's values of what differs among the ranks: {NAME: {"entries": {...}} or {"whole": STATE}}."""
    parts: dict[str, Any] = {}
    for name, state in states.items():
        lists = [checksums[name] for checksums in by_rank]
        if len({(one[0], len(one)) for one in lists}) > 1:
            parts[name] = {"whole": state}
        elif any(one != lists[0] for one in lists):
            _, *columns = zip(*lists, strict=True)
            keys = [key for key, column in zip(state, columns, strict=True) if len(set(column)) > 1]
            parts[name] = {"entries": {key: state[key] for key in keys}}
    return parts


def with_part(state: Any, part: Mapping[str, Any]) -> Any:
    """A state dict with one of `own_parts` put in."""
    if "whole" in part:
        return part["whole"]
    merged = copy.copy(state)  # which keeps a module's metadata
    for key, value in part["entries"].items():
        merged[key] = value
    return merged


def part_for_new_rank(thing: Any, first: Mapping[str, Any]) -> dict[str, Any]:
    """What a rank gets that the snapshot did not have, given rank 0's part.

    Tensors, which may be weights, are copied from rank 0. Plain values start afresh, or a total would count twice.
    """
    if is_replica(thing) or Draft({"part": first}).tensors:
        return dict(first)
    fresh = thing.state_dict()
    if "whole" in first:
        return {"whole": fresh}
    return {"entries": {key: fresh.get(key, value) for key, value in first["entries"].items()}}


def is_replica(thing: Any) -> bool:
    """Whether one rank's copy can stand in for another's, as a model's can."""
    if isinstance(thing, torch.nn.Module):
        return any(True for _ in thing.parameters()) or any("running_" in name for name, _ in thing.named_buffers())
    return isinstance(thing, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)


def read_part(ranks: Sequence[Snapshot], rank: int, name: str, thing: Any, device: str | None) -> dict[str, Any]:
    """Read one object's part for a rank, which need not be among those that saved."""
    if rank < len(ranks):
        return dict(ranks[rank].read(name, device))
    return part_for_new_rank(thing, ranks[0].read(name, device))
