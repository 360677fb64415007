"""The parts of a state that differ from rank to rank, such as a running total or batch normalisation's statistics.

At each save the ranks compare checksums of the entries of their state dicts. A snapshot holds one whole state, and
beside it, for each rank, a small snapshot of that rank's entries that were not the same on all.
"""

import copy
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from covey.elastic.training.sharding.dtensors import is_dtensor
from covey.elastic.training.snapshot import SnapshotPlan, is_dense, tensor_checksum

# For each object: a checksum of the keys of its state dict, and then one of each value.
Checksums: TypeAlias = dict[str, list[int]]


def checksums_of(states: Mapping[str, Any], *, with_shards: bool = False) -> Checksums:
    """Compute the checksums of state dicts, by the objects' names. With shards, they differ from rank to rank."""
    checksums = {}
    for name, state in states.items():
        if isinstance(state, dict):
            values = [_entry_checksum(name, key, value, with_shards) for key, value in state.items()]
            checksums[name] = [zlib.crc32(repr(list(state)).encode()), *values]
        else:
            checksums[name] = [SnapshotPlan({name: state}).checksum(with_shards=with_shards)]
    return checksums


def _entry_checksum(name: str, key: Any, value: Any, with_shards: bool) -> int:
    if is_dtensor(value) and not with_shards:  # all that is left is its layout, which a save compares anyway
        return 0
    if is_dense(value):  # as most are, and a plan for each would take longer than reading a small one
        return tensor_checksum(value, zlib.crc32(f"{value.dtype} {value.shape}".encode()))
    return SnapshotPlan({name: {key: value}}).checksum(with_shards=with_shards)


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


def is_replica(thing: Any) -> bool:
    """Whether nothing is lost with one rank's copy, as with a model's."""
    if isinstance(thing, torch.nn.Module):
        return any(True for _ in thing.parameters()) or any("running_" in name for name, _ in thing.named_buffers())
    return isinstance(thing, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler)
