"""The small-cell rule: which statistics are withheld, since they rest on a few rows or would give those away.

All of Covey's own statistics decide that here, from counts of rows over all sites. `min_cell` is the fewest rows that
a published number may rest on. A count of 0 tells of nobody, and is not small.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from covey.core.values.arrays import Array

MIN_CELL = 5

_OUTLIER_SHARE = 0.9


def is_small(count: int, min_cell: int) -> bool:
    """Whether a count of rows is too small to publish: above 0, and below `min_cell`."""
    return bool(0 < count < min_cell)


def withheld_cells(counts: ArrayLike, min_cell: int, *, unlisted: Sequence[int] = (), margins: int = 1) -> Array:
    """Which cells of a table to withhold, with all that is said of their rows, such as their mean.

    If a cell is small, cells are withheld from the smallest up, until they are more than the margins can be solved
    for, hold `min_cell` rows together, and are not all alike. Equal cells go together, so whoever knows this rule
    still cannot tell one withheld cell from another.

    Args:
        counts: The rows in each cell. No row is in two.
        min_cell: The fewest rows that a number may rest on.
        unlisted: Other groups of rows that belong to the total, such as those with a missing value.
        margins: How many sums over the cells are known: 1 for their total, and 3 with its mean and variance.
    """
    listed = np.asarray(counts, np.int64)
    # A large group may be published elsewhere, so it hides nothing.
    cells = np.append(listed, [count for count in unlisted if is_small(count, min_cell)])
    filled = cells[cells > 0]
    if not (filled < min_cell).any():
        return np.zeros(listed.shape, bool)
    for largest in np.unique([min_cell - 1, *filled[filled >= min_cell]]):
        hidden = filled[filled <= largest]
        if len(hidden) > margins and hidden.sum() >= min_cell and hidden.min() < hidden.max():
            return np.asarray(listed <= largest)
    return np.ones(listed.shape, bool)


def withheld_moments(count: int, missing: int, value_counts: Sequence[int], min_cell: int) -> set[str]:
    """Which of a column's `count`, `missing`, `mean` and `variance` to withhold.

    `value_counts` has the rows that hold each of its different values. Common values can be guessed, so the mean of
    a column that nearly always has the same one tells of the other rows. With the variance, it counts up to three.
    """
    withheld = set()
    if is_small(count, min_cell) or is_small(missing, min_cell):  # each is the table's rows less the other
        withheld |= {"count", "missing"}
    has_rare_value = any(is_small(rows, min_cell) for rows in value_counts)
    commonest = max(value_counts, default=0)
    is_nearly_constant = commonest >= min_cell and is_small(count - commonest, min_cell)
    if is_small(count, min_cell) or is_nearly_constant or (has_rare_value and len(value_counts) <= 2):
        withheld |= {"mean", "variance"}
    if has_rare_value and len(value_counts) <= 3:
        withheld.add("variance")
    if "count" in withheld and len(value_counts) == 2:  # the mean fixes their variance, but for its divisor
        withheld.add("variance")
    return withheld


def has_outlier(count: int, concentration: float, min_cell: int) -> bool:
    """Whether one row makes nearly all of a column's variance, so that its value follows from that and the mean.

    `concentration` is the sum of the deviations' fourth powers, over the square of the sum of their squares. It is
    greatest where all rows but one are alike.
    """
    if min_cell == 1 or count < MIN_CELL:
        return False
    greatest = (count**2 - 3 * count + 3) / (count**2 - count)
    return concentration > _OUTLIER_SHARE * greatest


def withheld_ranks(ranks: Sequence[int], count: int, min_cell: int) -> list[bool]:
    """Which quantiles to withhold, given their ranks from 1 to `count`.

    From a published quantile to the next, and to either end, there are `min_cell` rows. The median goes first.
    """
    published: set[int] = set()
    for rank in sorted(set(ranks), key=lambda rank: (abs(2 * rank - count - 1), rank)):
        if all(abs(rank - other) + 1 >= min_cell for other in (1, count, *published)):
            published.add(rank)
    return [rank not in published for rank in ranks]


def withheld_overlaps(counts: Array, earlier: Array, was_withheld: Array, min_cell: int) -> Array:
    """Which cells to withhold because an earlier histogram has divided the same rows by other edges.

    Those are the cells that reach into an earlier one that was withheld, or from which they cut a small piece.
    Both histograms begin and end with the rows beyond their edges. A cell is taken as a range of the rows' ranks.
    """
    ends, earlier_ends = counts.cumsum(), earlier.cumsum()
    cuts = np.unique([0, *ends, *earlier_ends])
    small_pieces = cuts[1:][np.diff(cuts) < min_cell]  # the rank at which each ends
    is_closed = was_withheld.copy()
    is_closed[earlier_ends.searchsorted(small_pieces)] = True
    if is_small(earlier[0], min_cell) or is_small(earlier[-1], min_cell):  # only their sum is known so far
        is_closed[[0, -1]] = True
    starts, withheld = ends - counts, np.zeros(len(counts), bool)
    for low, high in zip((earlier_ends - earlier)[is_closed], earlier_ends[is_closed], strict=True):
        withheld |= (starts < high) & (ends > low)
        withheld |= (counts == 0) & (low <= ends) & (ends <= high)
    return withheld


def rounded_moments(mean: float, variance: float, value_counts: Sequence[int], min_cell: int) -> tuple[float, float]:
    """The mean and variance of a column whose count is withheld, rounded until they fit every count that it may be.

    An exact mean of whole numbers is a fraction whose digits show its denominator, and so for any values on a grid.
    """
    count, commonest = sum(value_counts), max(value_counts, default=0)
    if commonest == count or not variance > 0:
        return mean, variance
    # On a grid of this spacing or less, since values that seldom repeat must spread over many of its points.
    spacing = math.sqrt(12 * variance / ((count / commonest) ** 2 - 1))
    mean_step = spacing / max(count - min_cell, 1)  # how far one row moves the mean by going to the next point
    variance_step = 2 * spacing * mean_step
    return _rounded(mean, mean_step), _rounded(variance, variance_step) or math.nan  # 0 would be untrue


def _rounded(number: float, least_step: float) -> float:
    """To a multiple of the next step of the series 1, 2, 5, 10, 20 and so on."""
    exponent = math.floor(math.log10(least_step))
    step = next(factor * 10.0**exponent for factor in (1, 2, 5, 10) if factor >= least_step / 10.0**exponent)
    return round(round(number / step) * step, -exponent)
