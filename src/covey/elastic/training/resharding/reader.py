"""Filling tensors from a snapshot, however it was sharded, a few megabytes at a time.

A rank reads the parts that its node holds. Ranks of other nodes read the rest for it, and send that over gloo.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from covey.core.errors import CoveyError, UsageError
from covey.elastic.header import reading
from covey.elastic.training.resharding.parts import SavedShard, read_index
from covey.elastic.training.sharding import regions
from covey.elastic.training.sharding.dtensors import LocalShard
from covey.elastic.training.sharding.regions import Region, Shape
from covey.elastic.training.snapshot import DeferredTensor, Snapshot, read_into
from covey.elastic.training.world import Collectives

_READ_BYTES = 4 << 20
_COMMON = -1  # in place of a part's number, for a tensor that was saved whole

Wanted: TypeAlias = tuple[DeferredTensor, LocalShard]  # a saved tensor, and the memory for this rank's shard of it


class BoxRead(NamedTuple):
    """A box of elements in a part, from the byte at `offset`."""

    part: int
    offset: int
    dtype: str
    shape: Shape
    strides: Shape


_Copy: TypeAlias = tuple[BoxRead, Any]  # with the view that it goes into


class ShardReader:
    """Reads tensors from a snapshot, of which this node holds the parts in `held`: each a file and an offset.

    With no `world`, it is on its own and holds them all. Copies of a tensor that differ among groups of ranks go to no
    other rank, unless it `takes_any_copy`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        held: Mapping[int, tuple[int, int]],
        world: Collectives | None,
        *,
        takes_any_copy: bool,
    ) -> None:
        self.part_count = len(snapshot.parts)
        self.held = {**held, _COMMON: (snapshot.fd, 0)}
        self._world, self._takes_any_copy = world if world and world.size > 1 else None, takes_any_copy
        self._rank = world.rank if world else 0
        self._own = self._read_index(self._rank) if self._rank in held else {}
        self._index: dict[str, list[SavedShard]] | None = None
        self._holders: dict[int, list[int]] = defaultdict(list)  # ranks, by part

    def fill(self, wanted: Sequence[Wanted]) -> None:
        """Fill the tensors. Every rank has to call this, though each may want others."""
        rest = [(saved, target) for saved, target in wanted if not self._fill_alone(saved, target)]
        is_needed = self._world.greatest([bool(rest)])[0] if self._world and self.part_count else rest
        if not is_needed:
            return
        index = self._whole_index()
        remote: dict[int, list[_Copy]] = defaultdict(list)  # by the rank that is to read them
        for saved, target in rest:
            for read, view in _copies(saved, target, self._chosen(saved, target, index.get(saved.name, []))):
                if read.part in self.held:
                    view.copy_(self._read(read))
                else:
                    holders = self._holders[read.part]
                    remote[holders[self._rank % len(holders)]].append((read, view))
        if self._world:
            self._exchange(self._world, remote)

    def holders(self) -> Mapping[int, Sequence[int]]:
        """Return the ranks that can read each part. Every rank has to call this."""
        if not self._holders:
            for rank, numbers in enumerate(self._gathered(sorted(self.held.keys() - {_COMMON}))):
                for number in numbers:
                    self._holders[number].append(rank)
            if len(self._holders) < self.part_count:
                raise CoveyError("no node has all the parts of the snapshot that the job goes on from")
        return self._holders

    def _fill_alone(self, saved: DeferredTensor, target: LocalShard) -> bool:
        """Fill a tensor that was saved whole, or that this rank has saved as it is now."""
        if not target.tensor.numel():
            return True
        shard = self._own.get(saved.name)
        if saved.offset is not None:
            shard = SavedShard(_COMMON, saved.offset, saved.dtype, regions.whole(saved.shape))
        elif not (shard and shard.region == target.region and shard.group in (None, target.mesh and target.mesh.group)):
            return False
        for read, view in _copies(saved, target, [shard]):
            view.copy_(self._read(read))
        return True

    def _chosen(self, saved: DeferredTensor, target: LocalShard, shards: list[SavedShard]) -> list[SavedShard]:
        """One copy of each region: that of this rank's group, if the group was there then."""
        own = [shard for shard in shards if target.mesh and shard.group == target.mesh.group]
        chosen: dict[Region, SavedShard] = {}
        for shard in own or shards:
            if chosen.setdefault(shard.region, shard).checksum != shard.checksum and not self._takes_any_copy:
                raise UsageError(
                    f"{saved.name} differs among the groups of ranks that had a copy of it, so it cannot be sharded "
                    "anew; go on with as many workers as before, or add --force to --resume for the first group's"
                )
        return list(chosen.values())

    def _whole_index(self) -> dict[str, list[SavedShard]]:
        """Every part's shards, by their tensors' names. Each part's index is read by one rank that has it."""
        if self._index is None:
            ours = [part for part, ranks in self.holders().items() if ranks[part % len(ranks)] == self._rank]
            said = self._gathered([item for part in ours for item in self._read_index(part).items()])
            self._index = defaultdict(list)
            for name, fields in sorted(itertools.chain(*said), key=lambda item: item[1][0]):
                self._index[name].append(SavedShard.from_json(fields))
        return self._index

    def _exchange(self, world: Collectives, remote: Mapping[int, list[_Copy]]) -> None:
        """In each round, every rank sends to one rank and receives from one, so none waits for a third."""
        requests = self._gathered({rank: [read for read, _ in copies] for rank, copies in remote.items()})
        for shift in range(1, world.size):
            to, source = (world.rank + shift) % world.size, (world.rank - shift) % world.size
            for asked, copy in itertools.zip_longest(requests[to].get(str(world.rank), ()), remote.get(source, ())):
                given = self._read(BoxRead(*asked)).contiguous() if asked else None
                taken = torch.empty(copy[0].shape, dtype=_dtype(copy[0].dtype), device="cpu") if copy else None
                world.swap(given, to, taken, source)
                if copy:
                    copy[1].copy_(taken)

    def _gathered(self, value: Any) -> list[Any]:
        if not self._world:
            return [value]
        return list(map(json.loads, self._world.gathered_once(json.dumps(value).encode())))

    def _read_index(self, part: int) -> dict[str, SavedShard]:
        return read_index(*self.held[part], part)

    def _read(self, read: BoxRead) -> Any:
        fd, start = self.held[read.part]
        elements = torch.empty(regions.reach(read.shape, read.strides), dtype=_dtype(read.dtype), device="cpu")
        read_into(elements, fd, start + read.offset, "a shard")
        return elements.as_strided(read.shape, read.strides)


def box_of(tensor: Any, start: Shape, shape: Shape) -> Any:
    """Return a view of the box in a tensor that has this start and shape."""
    return tensor[tuple(slice(first, first + length) for first, length in zip(start, shape, strict=True))]


def _copies(saved: DeferredTensor, target: LocalShard, shards: Sequence[SavedShard]) -> Iterator[_Copy]:
    """What to read for a tensor, and where each box goes. Refuses shards that do not cover it."""
    with reading():
        found = [(shard, overlap) for shard in shards for overlap in regions.overlaps(shard.region, target.region)]
    if sum(math.prod(overlap.shape) for _, overlap in found) != target.tensor.numel():
        raise CoveyError(f"the checkpoint is damaged: its shards of {saved.name} do not add up to the tensor")
    for shard, overlap in found:
        strides, width = regions.strides_of(regions.shape_of(shard.region)), _dtype(shard.dtype).itemsize
        for source, at, shape in regions.halved(overlap, strides, _READ_BYTES // width):
            first = sum(index * stride for index, stride in zip(source, strides, strict=True))
            view = box_of(target.tensor, at, shape)
            yield BoxRead(shard.part, shard.offset + first * width, shard.dtype, shape, strides), view


def _dtype(name: str) -> Any:
    return getattr(torch, name)
