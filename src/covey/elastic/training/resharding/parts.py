"""A part of a sharded snapshot: one rank's shards, with their regions in the whole tensors.

A part is a snapshot of its own, with two values. `tensors` is a list. `index` is JSON that has, for the name of each
sharded tensor, [its number in that list, its region, its mesh's group, a checksum]. The last two are null unless the
mesh has only some of the ranks, in which case each group has saved its own copy.

If the state has keyed rows, the part ends with an area for them, which `row_area.py` describes.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from covey.elastic.header import reading
from covey.elastic.training.resharding.row_area import RowArea, RowLayout
from covey.elastic.training.sharding import regions
from covey.elastic.training.sharding.dtensors import LocalShard
from covey.elastic.training.sharding.regions import Region
from covey.elastic.training.snapshot import PartsSummary, Snapshot, SnapshotPlan

_ALIGNMENT = 64


class SavedShard(NamedTuple):
    """A shard in a part, at an offset from the part's start."""

    part: int
    offset: int
    dtype: str
    region: Region
    group: int | None = None
    checksum: int | None = None

    @classmethod
    def from_json(cls, fields: list[Any]) -> "SavedShard":
        """Rebuild one that has travelled as JSON."""
        shard = cls(*fields)
        return shard._replace(region=_region(shard.region))


class PartPlan(NamedTuple):
    """The layout of a part that is yet to be written."""

    head: SnapshotPlan
    area: RowArea | None

    @classmethod
    def of(cls, listed: SnapshotPlan, world: int, layout: RowLayout) -> "PartPlan":
        """Lay out the shards and the rows that a plan has listed."""
        area = layout.area_for(listed.rows) if listed.rows else None
        return cls(plan_part(listed.shards, world, area), area)

    @property
    def size(self) -> int:
        """The size of the whole part."""
        return self.head.size + (self.area.size if self.area else 0)


def plan_part(shards: Mapping[str, LocalShard], world: int, area: RowArea | None = None) -> SnapshotPlan:
    """Lay out this rank's part, up to its area for rows. Tied weights are in it once."""
    tensors: list[Any] = []
    numbers: dict[object, int] = {}
    index = {}
    for name, shard in shards.items():
        share = shard.share()
        if not share:
            continue
        tensor = share.tensor
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in numbers:
            numbers[memory] = len(tensors)
            tensors.append(tensor)
        index[name] = [numbers[memory], share.region, None, None]
        if share.mesh and not share.is_on_all(world):
            index[name][2:] = [share.mesh.group, SnapshotPlan({"": tensor}).checksum()]
    values = {"tensors": tensors, "index": json.dumps(index)}
    if not area:
        return SnapshotPlan(values)
    padding = bytes(-sum(tensor.nbytes for tensor in tensors) % _ALIGNMENT)  # the area's start decides the part's
    return SnapshotPlan(values | {"rows": area.described(), "padding": padding}, parts=PartsSummary([area.size], {}))


def read_index(fd: int, start: int, part: int) -> dict[str, SavedShard]:
    """Read which shards a part has, by their tensors' names."""
    snapshot, shards = Snapshot(fd, start), {}
    with reading():
        tensors = snapshot.read("tensors", defers=True)
        for name, (number, spans, group, checksum) in json.loads(snapshot.read("index")).items():
            tensor, region = tensors[number], _region(spans)
            if regions.shape_of(region) != tensor.shape:
                raise ValueError(f"the shard of {name} does not fit its region")
            shards[name] = SavedShard(part, tensor.offset - start, tensor.dtype, region, group, checksum)
    return shards


def layout_of(shards: Mapping[str, LocalShard]) -> dict[str, str]:
    """Describe each DTensor in a way that has to be the same on all ranks."""
    return {name: _described(shard) for name, shard in shards.items() if shard.mesh}


def layout_checksum(shards: Mapping[str, LocalShard]) -> int:
    """Return a checksum of `layout_of`, which is far shorter to compare."""
    return zlib.crc32(repr(sorted(layout_of(shards).items())).encode())


def _described(shard: LocalShard) -> str:
    assert shard.mesh
    cuts = ", ".join(
        "Replicate()" if dim is None else f"Shard({dim})" if factor == 1 else f"_StridedShard({dim}, {factor})"
        for dim, factor in shard.cuts or ()
    )
    return f"{shard.tensor.dtype} {shard.shape} as {cuts} on a mesh of {list(shard.mesh.shape)}"


def _region(spans: Any) -> Region:
    region = tuple(tuple((start, stop) for start, stop in dim) for dim in spans)
    if not all(type(start) is type(stop) is int and 0 <= start < stop for dim in region for start, stop in dim):
        raise ValueError("a shard has an impossible region")
    return region
