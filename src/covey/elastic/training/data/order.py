"""Which samples make up each step. That depends on the seed and the position alone, never on the world size."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]

_ROUNDS = 6
_BLOCK = 1 << 14  # positions shuffled at a time


class DataPosition(NamedTuple):
    """The position of the first sample that has not been trained on."""

    epoch: int = 0
    offset: int = 0


class RankShare(NamedTuple):
    """One rank's part of a step."""

    start: DataPosition
    end: DataPosition
    indices: list[int]  # may be empty
    filler: int  # a sample to compute on, at scale 0
    total: int  # of all the ranks


@dataclass(frozen=True)
class SampleOrder:
    """The order of the samples over all epochs of one loop, and how it is cut into steps."""

    length: int
    batch_size: int
    epochs: int
    key: str | None  # None leaves the samples in order
    drop_last: bool

    def shares(self, start: DataPosition, rank: int, world: int) -> Iterator[RankShare]:
        """Yield one rank's share of each step, from `start` on."""
        size = self.batch_size
        stride = max(_BLOCK // size, 1) * size
        for epoch in range(start.epoch, self.epochs):
            first = start.offset if epoch == start.epoch else 0
            last = self.length - (self.length - first) % size * self.drop_last
            for block in range(first, last, stride):
                samples = self.samples(epoch, block, min(block + stride, last))
                for at in range(0, len(samples), size):
                    batch, offset = samples[at : at + size], block + at
                    end = (
                        DataPosition(epoch, offset + len(batch))
                        if offset + len(batch) < last
                        else DataPosition(epoch + 1)
                    )
                    ours = batch[cut(len(batch), rank, world)].tolist()
                    yield RankShare(DataPosition(epoch, offset), end, ours, int(batch[0]), len(batch))

    def steps_from(self, start: DataPosition) -> int:
        """Count the steps that are left from `start` on."""
        if start.epoch >= self.epochs:
            return 0
        spare = 0 if self.drop_last else self.batch_size - 1
        this_epoch, each = ((self.length - first + spare) // self.batch_size for first in (start.offset, 0))
        return this_epoch + each * (self.epochs - start.epoch - 1)

    def samples(self, epoch: int, start: int, stop: int) -> Indices:
        """Return the indices of the samples between two positions of an epoch."""
        positions = np.arange(start, stop, dtype=np.int64)
        return positions if self.key is None else permute(positions, self.length, f"{self.key} {epoch}")


def cut(length: int, part: int, parts: int) -> slice:
    """Cut a length into `parts` runs that differ by 1 at most, the longer ones first. Return the run number `part`."""
    size, longer = divmod(length, parts)
    return slice(part * size + min(part, longer), (part + 1) * size + min(part + 1, longer))


def permute(positions: Indices, length: int, key: str) -> Indices:
    """Where a keyed permutation of range(length) takes these positions.

    A Feistel network with cycle walking (Black and Rogaway, 2002). It needs no table, so a restart in a billion
    samples costs nothing, and no version of NumPy can change it. Checkpoints rest on it, so it must stay as it is.
    """
    keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    half = max(((length - 1).bit_length() + 1) // 2, 3)
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    values, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = values[outside] >> shift, values[outside] & mask
        for round_key in keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(64 - half))
        values[outside] = (left << shift) | right
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)
