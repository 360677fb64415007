"""Which elements of a tensor a rank has, and how two such regions overlap. This is arithmetic alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Spans: TypeAlias = tuple[tuple[int, int], ...]  # starts and stops along one dimension, in the order that a rank has
Region: TypeAlias = tuple[Spans, ...]  # one for each dimension


class MeshCut(NamedTuple):
    """How one dimension of a device mesh divides a tensor. With no `dim`, its ranks have the same elements."""

    dim: int | None = None
    split_factor: int = 1  # of a strided shard: the dimension has so many blocks, and each is divided alone


class Overlap(NamedTuple):
    """A box that two regions share, and where it begins in the local tensor of each."""

    source: Shape
    target: Shape
    shape: Shape


def whole(shape: Sequence[int]) -> Region:
    """Return the region of all of a tensor."""
    return tuple(((0, length),) if length else () for length in shape)


def shape_of(region: Region) -> Shape:
    """Return the shape of the local tensor that holds a region."""
    return tuple(map(_length, region))


def chunk(spans: Spans, count: int, index: int) -> Spans:
    """Return one of `count` chunks, cut as `torch.chunk` does. The last ones may be short or empty."""
    size = -(-_length(spans) // count)
    first, last = index * size, (index + 1) * size
    kept = [(start + max(first - at, 0), min(stop, start + last - at)) for at, start, stop in _placed(spans)]
    return tuple((start, stop) for start, stop in kept if start < stop)


@lru_cache(maxsize=4096)
def region_of(shape: Shape, cuts: tuple[MeshCut, ...], mesh: Shape, coordinate: Shape) -> Region:
    """Return what the rank at a coordinate of the mesh has of a tensor."""
    region, late = list(whole(shape)), list[tuple[int, int]]()
    for at, (dim, factor) in enumerate(cuts):
        if dim is None:
            continue
        later = math.prod(mesh[other] for other in range(at + 1, len(cuts)) if cuts[other].dim == dim)
        if factor == later > 1:  # FSDP has divided what tensor parallelism had left to each rank
            late.insert(0, (at, dim))
        else:
            blocks = [chunk(region[dim], factor, number) for number in range(factor)]
            region[dim] = tuple(span for block in blocks for span in chunk(block, mesh[at], coordinate[at]))
    for at, dim in late:
        region[dim] = chunk(region[dim], mesh[at], coordinate[at])
    return tuple(region)


def overlaps(source: Region, target: Region) -> list[Overlap]:
    """Return all that two regions of one tensor have in common."""
    by_dim = [list(_shared(ours, theirs)) for ours, theirs in zip(source, target, strict=True)]
    return [
        Overlap(*(tuple(side[field] for side in sides) for field in range(3))) for sides in itertools.product(*by_dim)
    ]


def strides_of(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor, in elements."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def reach(shape: Shape, strides: Shape) -> int:
    """Return how many elements lie between the first and the last of a box, both included."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def halved(overlap: Overlap, strides: Shape, most: int) -> Iterator[Overlap]:
    """Cut an overlap into boxes that each reach over at most `most` elements of the source."""
    if reach(overlap.shape, strides) <= most:
        yield overlap
        return
    source, target, shape = overlap
    dim = next(dim for dim, length in enumerate(shape) if length > 1)
    half = shape[dim] // 2
    yield from halved(Overlap(source, target, _moved(shape, dim, half - shape[dim])), strides, most)
    rest = Overlap(_moved(source, dim, half), _moved(target, dim, half), _moved(shape, dim, -half))
    yield from halved(rest, strides, most)


def _length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def _placed(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Each span, after its position in the local tensor."""
    at = 0
    for start, stop in spans:
        yield at, start, stop
        at += stop - start


def _shared(source: Spans, target: Spans) -> Iterator[tuple[int, int, int]]:
    for source_at, source_start, source_stop in _placed(source):
        for target_at, target_start, target_stop in _placed(target):
            start, stop = max(source_start, target_start), min(source_stop, target_stop)
            if start < stop:
                yield source_at + start - source_start, target_at + start - target_start, stop - start


def _moved(values: Shape, dim: int, by: int) -> Shape:
    return (*values[:dim], values[dim] + by, *values[dim + 1 :])
