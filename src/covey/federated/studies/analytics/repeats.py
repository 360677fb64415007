"""How often a column's values repeat over all clients, from counts that can be added up and that list no value.

It is a count-min sketch (Cormode and Muthukrishnan 2005): each of its rows counts the values by another hash.
"""

import numpy as np

from covey.core.values.arrays import Array

_HASHES, _BITS = 4, 6
SHAPE = (_HASHES, 2**_BITS)


def sketch(column: Array) -> Array:
    """The sketch of a float64 column's known values."""
    bits = (column[~np.isnan(column)] + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # as in SplitMix64
        bits = (bits ^ (bits >> 32)) * factor
    buckets = (((bits >> (64 - _BITS * row)) % SHAPE[1]).astype(np.int64) for row in range(1, _HASHES + 1))
    return np.array([np.bincount(own, minlength=SHAPE[1]) for own in buckets])


def value_counts(summed: Array) -> list[int]:
    """The rows that hold each different value, by the hash that tells most apart. Of many values, some are merged."""
    best = max(summed, key=lambda row: (np.count_nonzero(row), -row.max()))
    return [int(rows) for rows in best if rows]
