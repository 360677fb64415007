"""Refusing, as the State is made, a sharding that could not be restored or on which the ranks disagree."""

import json
import math
import sys
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from covey.core.errors import UsageError
from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.training.resharding import parts
from covey.elastic.training.sharding import optimizers
from covey.elastic.training.sharding.dtensors import LocalShard, is_dtensor
from covey.elastic.training.snapshot import SnapshotPlan
from covey.elastic.training.world import Collectives, StoreCollectives


def check_objects(objects: Mapping[str, Any], world: int) -> None:
    """Refuse the kinds of sharding whose state dicts say nothing of the whole."""
    first_fsdp = sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel")
    for name, one in objects.items():
        layers = one.modules() if first_fsdp and isinstance(one, torch.nn.Module) else ()
        if first_fsdp and any(isinstance(layer, first_fsdp.FullyShardedDataParallel) for layer in layers):
            raise UsageError(
                f"cannot save {name}, which is wrapped in FullyShardedDataParallel; shard it with FSDP2's fully_shard"
            )
        if not optimizers.is_zero(one):
            continue
        if one._overlap_with_ddp:
            raise UsageError(f"cannot restore {name}, a ZeroRedundancyOptimizer with overlap_with_ddp; turn that off")
        if one.world_size != world or any(map(is_dtensor, optimizers.parameters_of(one))):
            raise UsageError(
                f"cannot save {name}: a ZeroRedundancyOptimizer has to span all ranks, and train weights that are whole"
            )


def check_nodes(launcher: LauncherConnection) -> None:
    """Refuse sharded state on nodes that could not copy it to each other."""
    if not launcher.exchanges_parts:  # even on one node, since others may join it
        raise UsageError(
            "the nodes have to copy sharded state to each other, and without a key they give each other nothing; "
            "set COVEY_RENDEZVOUS_KEY to the same secret on every node"
        )


def check_agreement(shards: Mapping[str, LocalShard], world: Collectives, *, compares_replicas: bool) -> None:
    """Refuse DTensors that the ranks do not see alike. Every rank has to call this."""
    if not world.greatest([bool(shards)])[0]:
        return
    meshes = sorted({(shard.mesh.group, math.prod(shard.mesh.shape)) for shard in shards.values() if shard.mesh})
    replicas = _replica_checksums(shards) if compares_replicas else []
    said = world.gathered_once(json.dumps([parts.layout_checksum(shards), meshes, replicas]).encode())
    layouts, all_meshes, all_replicas = zip(*map(json.loads, said), strict=True)
    if len(set(layouts)) > 1:
        refuse_layouts(shards, world)
    members = Counter((group, size) for meshes in all_meshes for group, size in meshes)
    if any(count != size for (_, size), count in members.items()):
        raise UsageError("the ranks disagree on which of them a device mesh has; make it alike on all ranks")
    first: dict[tuple[str, int], tuple[int, int]] = {}
    for rank, replicas in enumerate(all_replicas):
        for name, place, checksum in replicas:
            other, expected = first.setdefault((name, place), (rank, checksum))
            if checksum != expected:
                raise UsageError(
                    f"the ranks disagree on {name}: it is replicated, but has other values on rank {rank} than on "
                    f"rank {other}; give all ranks the same torch.manual_seed before making the model"
                )


def refuse_layouts(shards: Mapping[str, LocalShard], world: Collectives | StoreCollectives) -> NoReturn:
    """Name a tensor on which the ranks disagree, once their `layout_checksum` has. Every rank has to call this."""
    layouts = list(map(json.loads, world.gathered(json.dumps(parts.layout_of(shards)).encode())))
    first = layouts[0]
    rank, other = next((rank, layout) for rank, layout in enumerate(layouts) if layout != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    absent = "missing or not sharded"
    raise UsageError(
        f"the ranks disagree on {name}: it is {first.get(name, absent)} on rank 0, and {other.get(name, absent)} on "
        f"rank {rank}; all have to shard the same model in the same way, so pipeline stages cannot be saved"
    )


def _replica_checksums(shards: Mapping[str, LocalShard]) -> list[tuple[str, int, int]]:
    """For each shard that other ranks have too: its tensor's name, a checksum of its place, and one of its values."""
    return [
        (name, zlib.crc32(repr((one.mesh.group, one.region)).encode()), SnapshotPlan({"": one.tensor}).checksum())
        for name, one in shards.items()
        if one.mesh and one.replica()[0] > 1
    ]
