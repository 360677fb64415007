"""The keys of rows, and all that follows from a key alone: its hash, its rank and its row's first value.

Checkpoints depend on these functions, so they must never change.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

SHARD_BITS = 12  # the top bits of a hash name one of 4,096 virtual shards, and each rank has a range of those
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def mixed(words: Array) -> Array:
    """Scramble 64-bit words one to one, with the finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    words = words.copy()
    words ^= words >> np.uint64(30)
    words *= np.uint64(_FACTORS[0])
    words ^= words >> np.uint64(27)
    words *= np.uint64(_FACTORS[1])
    words ^= words >> np.uint64(31)
    return words


def unmixed(words: Array) -> Array:
    """The inverse of `mixed`."""
    for shift, factor in ((31, _FACTORS[1]), (27, _FACTORS[0]), (30, 1)):
        words = words ^ (words >> np.uint64(shift)) ^ (words >> np.uint64(2 * shift))
        words *= np.uint64(pow(factor, -1, 2**64))
    return words


@dataclass(frozen=True)
class RowKeys:
    """Some ids, each with the number of its feature if the table has features."""

    ids: Array  # int64
    features: Array | None  # int16
    hashes: Array  # uint64

    @classmethod
    def of(cls, ids: Array, features: Array | None = None) -> "RowKeys":
        """Hash these ids. Among those of one feature, no two have the same hash."""
        hashes = mixed(ids.view(np.uint64))
        if features is not None:  # the virtual shard follows from the id alone
            hashes ^= (features.astype(np.uint64) * GOLDEN) >> np.uint64(SHARD_BITS)
        return cls(ids, features, hashes)

    @classmethod
    def joined(cls, parts: list["RowKeys"]) -> "RowKeys":
        """All these keys, one after the other."""
        features = [part.features for part in parts if part.features is not None]
        ids, hashes = np.concatenate([part.ids for part in parts]), np.concatenate([part.hashes for part in parts])
        return cls(ids, np.concatenate(features) if features else None, hashes)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: Array | slice) -> "RowKeys":
        return RowKeys(self.ids[places], None if self.features is None else self.features[places], self.hashes[places])

    def equals(self, other: "RowKeys") -> bool:
        """Whether these are the same keys in the same order. An id and a hash decide the feature."""
        return self is other or (np.array_equal(self.ids, other.ids) and np.array_equal(self.hashes, other.hashes))

    def distinct(self) -> tuple["RowKeys", Array]:
        """Return each key once, in the order of hashes and so of ranks, and where each of ours is among those."""
        # Sorting numbers is several times quicker than `argsort`, so each hash carries its place in its low bits.
        low = np.uint64((1 << len(self).bit_length()) - 1)
        packed = self.hashes & ~low
        packed |= np.arange(len(self), dtype=np.uint64)
        packed.sort()
        order = (packed & low).view(np.int64)
        is_first = self._firsts(order)
        if (is_first[1:] & ((packed[1:] ^ packed[:-1]) <= low)).any():  # the bits that were kept did not suffice
            order = np.lexsort((self.ids, self.hashes))
            is_first = self._firsts(order)
        inverse = np.empty(len(self), np.int64)
        inverse[order] = np.cumsum(is_first) - 1
        return self[order[np.flatnonzero(is_first)]], inverse

    def _firsts(self, order: Array) -> Array:
        is_first, ids = np.ones(len(self), bool), self.ids[order]
        np.not_equal(ids[1:], ids[:-1], out=is_first[1:])
        if self.features is not None:
            features = self.features[order]
            is_first[1:] |= features[1:] != features[:-1]
        return is_first

    def owners(self, world: int) -> Array:
        """The rank that has each key's row."""
        return (self.hashes >> np.uint64(64 - SHARD_BITS)).view(np.int64) * world >> SHARD_BITS

    def first_values(self, dim: int, seed: int, std: float) -> Array:
        """A row for each key, uniform around 0 with this standard deviation."""
        starts = mixed(self.hashes ^ mixed(np.array([seed], np.uint64) + GOLDEN))
        words = mixed(starts[:, None] + np.arange(1, (dim + 3) // 2, dtype=np.uint64) * GOLDEN)
        values: Array = words.view(np.int32)[:, :dim].astype(np.float32)
        values *= np.float32(std * 3**0.5 / 2**31)
        return values
