"""Numbers that add up exactly, whatever their size, in a plain sum and under masks alike.

A number is written in fixed point and cut into 32-bit limbs. Each limb has an int64 to itself, so
two billion numbers can be added limb by limb with no carry.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from covey.core.values.arrays import Array

COUNT = 16
_POINT = 256


def split(numbers: Iterable[float | Fraction]) -> Array:
    """The limbs of each number, as a row. A number must be smaller than 2^255."""
    fixed = [round(Fraction(number) * 2**_POINT) for number in numbers]
    rows = [[*(whole >> 32 * at & 0xFFFFFFFF for at in range(COUNT - 1)), whole >> 32 * (COUNT - 1)] for whole in fixed]
    return np.array(rows, np.int64).reshape(-1, COUNT)


def join(sums: Array) -> list[Fraction]:
    """The exact number for each row of limbs, which may be sums of many."""
    rows = sums.reshape(-1, COUNT).tolist()
    return [Fraction(sum(limb << 32 * at for at, limb in enumerate(row)), 2**_POINT) for row in rows]
