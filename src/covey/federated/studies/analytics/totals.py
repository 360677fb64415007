"""What the sums of all clients say about a column, and how much of that may be published."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from covey.core.values.arrays import Array
from covey.federated.aggregate import limbs
from covey.federated.studies.analytics import repeats, suppression

_SMALLEST_SQUARES = 1e-30  # below which the fourth powers are lost in their limbs' rounding


class ColumnTotals(NamedTuple):
    """A column's exact statistics, before the small-cell rule. One that is undefined is NaN."""

    known: int
    missing: int
    mean: float
    variance: float
    value_counts: Sequence[int]
    sketch: Array | None
    is_of_one_client: bool  # no other has a value in the column
    concentration: float = 0  # the deviations' fourth powers over their squares' sum squared; 0 if that is unknown

    @classmethod
    def of(cls, sums: Array, sketch: Array | None = None) -> "ColumnTotals":
        """Read the sum of what `Moments` gave. A run that an earlier release began has only four sums and no sketch."""
        missing, count, total, squares, *more = limbs.join(sums)
        clients, cubes, fourths, too_large = more or (None, Fraction(), Fraction(), True)
        mean = float(total / count) if count > 0 else math.nan
        variance = max(float((squares - total**2 / count) / (count - 1)), 0) if count > 1 else math.nan
        value_counts = [] if sketch is None else repeats.value_counts(sketch)
        concentration = 0.0 if too_large else _concentration([count, total, squares, cubes, fourths])
        return cls(int(count), int(missing), mean, variance, value_counts, sketch, clients == 1, concentration)

    def rounded(self, min_cell: int) -> "ColumnTotals":
        """Return a copy without the digits of the mean and variance that would show a withheld count."""
        if not suppression.is_small(self.missing, min_cell):
            return self
        mean, variance = suppression.rounded_moments(self.mean, self.variance, self.value_counts, min_cell)
        return self._replace(mean=mean, variance=variance)

    @property
    def std(self) -> float:
        """The standard deviation."""
        return math.sqrt(self.variance)

    @property
    def statistics(self) -> dict[str, float]:
        """The statistics, by the names that `describe` gives them."""
        counts = {"count": self.known, "missing": self.missing}
        return {**counts, "mean": self.mean, "variance": self.variance, "std": self.std}


def withheld_statistics(columns: Mapping[str, ColumnTotals], min_cell: int) -> dict[str, set[str]]:
    """The names of the statistics to withhold for each column."""
    withheld = {
        name: suppression.withheld_moments(own.known, own.missing, own.value_counts, min_cell)
        for name, own in columns.items()
    }
    for levels in _categories(columns):
        ones = [round(columns[name].mean * columns[name].known) for name in levels]
        others = columns[levels[0]].known - sum(ones)  # those of levels too rare for a column
        for name, is_withheld in zip(
            levels, suppression.withheld_cells(ones, min_cell, unlisted=[others]), strict=True
        ):
            if is_withheld:
                withheld[name] |= {"mean", "variance"}
    return {name: own | {"std"} if "variance" in own else own for name, own in withheld.items()}


def of_one_client(columns: Mapping[str, ColumnTotals], is_secure: bool, min_cell: int) -> set[str]:
    """The columns to withhold because their secure sum is just one client's own."""
    return {name for name, own in columns.items() if own.is_of_one_client and is_secure and min_cell > 1}


def with_an_outlier(columns: Mapping[str, ColumnTotals], min_cell: int) -> set[str]:
    """The columns whose mean and variance would give away the value of one row, which lies far from all others."""
    return {name for name, own in columns.items() if suppression.has_outlier(own.known, own.concentration, min_cell)}


def shifted_sum(sums: Sequence[Fraction], power: int, shift: Fraction) -> Fraction:
    """The sum of `(x + shift) ** power`, given those of `x ** 0`, `x ** 1` and so on."""
    return sum((math.comb(power, k) * sums[k] * shift ** (power - k) for k in range(power + 1)), Fraction())


def _concentration(sums: Sequence[Fraction]) -> float:
    count, total = sums[:2]
    if not count:
        return 0.0
    squares, fourths = (shifted_sum(sums, power, -total / count) for power in (2, 4))
    return float(fourths / squares**2) if squares > _SMALLEST_SQUARES else 0.0


def _categories(columns: Mapping[str, ColumnTotals]) -> list[list[str]]:
    """The columns of 0 and 1 that are one category's levels, named as in "smoker=yes". Their counts add up."""
    levels = defaultdict(list)
    for name, own in columns.items():
        if "=" in name and len(own.value_counts) <= 2 and 0 <= own.mean <= 1:
            levels[name.partition("=")[0]].append(name)
    return list(levels.values())
