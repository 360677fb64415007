"""One rank's shard of a DTensor, as FSDP2 and tensor parallelism make them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from covey.core.errors import UsageError
from covey.elastic.training.sharding import regions
from covey.elastic.training.sharding.regions import MeshCut, Region, Shape


class MeshPosition(NamedTuple):
    """Where this rank is in a device mesh."""

    shape: Shape
    coordinate: Shape
    group: int  # a checksum of the mesh's ranks, which tells it from meshes of other ranks


class LocalShard(NamedTuple):
    """What this rank has of a tensor. One with no `mesh` is a plain tensor, of which it has all."""

    tensor: Any
    shape: Shape  # of the whole
    region: Region
    cuts: tuple[MeshCut, ...] | None = None
    mesh: MeshPosition | None = None

    def replica(self) -> tuple[int, int]:
        """Return how many ranks of the mesh have these same elements, and which of them this rank is."""
        count, index = 1, 0
        if self.cuts and self.mesh:
            for cut, length, at in zip(self.cuts, self.mesh.shape, self.mesh.coordinate, strict=True):
                if cut.dim is None:
                    count, index = count * length, index * length + at
        return count, index

    def share(self) -> "LocalShard | None":
        """Return the rows that this rank has to save, if any. Replicas share the work."""
        count, index = self.replica()
        if count == 1 or not self.shape:
            return self if self.tensor.numel() and not index else None
        size = -(-len(self.tensor) // count)
        rows = self.tensor[index * size : (index + 1) * size]
        region = (regions.chunk(self.region[0], count, index), *self.region[1:])
        return self._replace(tensor=rows, region=region) if rows.numel() else None

    def is_on_all(self, world: int) -> bool:
        """Whether the tensor is one for all ranks. Otherwise each group of ranks has its own, which may differ."""
        return not self.mesh or math.prod(self.mesh.shape) >= world


def is_dtensor(value: object) -> bool:
    """Whether this is a DTensor. Its module has moved between versions of torch, and is slow to import."""
    return isinstance(value, torch.Tensor) and hasattr(value, "_local_tensor") and hasattr(value, "device_mesh")


def dtensors_in(value: Any) -> Iterator[Any]:
    """Yield the DTensors in a state dict."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from dtensors_in(item)
    elif is_dtensor(value):
        yield value


def local_of(tensor: Any) -> Any:
    """Return the plain tensor with this rank's elements of any tensor. It shares their memory."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    return (local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local).detach()


def shard_of(tensor: Any, name: str) -> LocalShard:
    """Describe what this rank has of any tensor. Refuses a sharding that could not be restored."""
    local, shape = local_of(tensor), tuple(tensor.shape)
    if not is_dtensor(tensor):
        return LocalShard(local, shape, regions.whole(shape))
    if local.is_meta:
        raise UsageError(f"cannot save {name}, which is on the meta device; give it values before making the State")
    if type(local) is not torch.Tensor or local.layout != torch.strided:
        raise UsageError(f"cannot save {name}: its shard is a {type(local).__name__}, and no plain dense tensor")
    mesh = _position_in(tensor.device_mesh)
    if not mesh:
        raise UsageError(f"cannot save {name}: this rank is not in its device mesh, as in pipeline parallelism")
    cuts = tuple(_cut(placement, len(shape), name) for placement in tensor.placements)
    region = regions.region_of(shape, cuts, mesh.shape, mesh.coordinate)
    expected = regions.shape_of(region)
    if expected != local.shape and (local.numel() or math.prod(expected)):
        raise UsageError(
            f"cannot save {name}: its shard here has the shape {tuple(local.shape)}, though {tensor.placements} of "
            f"{shape} gives {expected}; shard it as torch.chunk would, or give from_local its true shape and stride"
        )
    return LocalShard(local, shape, region, cuts, mesh)


def empty_on(mesh: Any, shape: Shape, dtype: Any, cuts: Sequence[MeshCut] | None) -> Any:
    """Make a DTensor with these cuts if they fit the mesh, and otherwise one that is replicated."""
    from torch.distributed import _tensor  # the name that all versions have

    if not cuts or len(cuts) != mesh.ndim or any(cut.split_factor > 1 for cut in cuts):
        cuts = [MeshCut()] * mesh.ndim
    placements = [_tensor.Replicate() if cut.dim is None else _tensor.Shard(cut.dim) for cut in cuts]
    return _tensor.empty(torch.Size(shape), dtype=dtype, device_mesh=mesh, placements=placements)


@cache  # so that a last save works after the script has destroyed its process group
def _position_in(mesh: Any) -> MeshPosition | None:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    ranks = sorted(mesh.mesh.flatten().tolist())
    return MeshPosition(tuple(mesh.shape), tuple(coordinate), zlib.crc32(repr(ranks).encode()))


def _cut(placement: Any, dims: int, name: str) -> MeshCut:
    match type(placement).__name__:
        case "Replicate":
            return MeshCut()
        case "Shard" | "_StridedShard":
            return MeshCut(placement.dim % dims, int(getattr(placement, "split_factor", 1)))
    raise UsageError(
        f"cannot save {name}, which has the placement {placement!r}; redistribute it to Shard or Replicate, "
        "or keep its full_tensor()"
    )
