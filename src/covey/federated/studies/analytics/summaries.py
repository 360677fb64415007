"""The client's half of a query: the task gives a table, and only sums over its rows travel.

An empty table has weight 0, so that it does not count towards the clients that a secure sum needs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from covey.core.values.arrays import Array
from covey.core.values.nested import Value
from covey.federated.aggregate import limbs
from covey.federated.client import Result
from covey.federated.studies.analytics import repeats
from covey.federated.studies.analytics.totals import shifted_sum
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext
from covey.federated.transforms.validation import Refused

_LARGEST = 1e30
_LARGEST_FOURTH_POWERS = 2**220  # of one client, so that their sum fits into its limbs


@dataclass(frozen=True)
class Moments(Transform):
    """A transform that reduces a client's table to sums, from which the server gets means and variances.

    For each column it sends the number of missing values; the count, sum and sum of squares of the rest; and a sketch
    of how those repeat.

    A client that has any value in the column also counts itself. The third and fourth powers show an outlier.
    """

    columns: list[str]

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        sums, has_rows = [], False
        for column in _columns(inner(), self.columns):
            sums.append((limbs.split(_moments(column)), repeats.sketch(column)))
            has_rows |= len(column) > 0
        return Result(sums, weight=int(has_rows))


@dataclass(frozen=True)
class Counts(Transform):
    """A transform that reduces a client's table to histograms.

    For each column it sends how many values lie below the first edge, between each two, and from the last one on.
    """

    edges: dict[str, Array]

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        counts, has_rows = {}, False
        for (name, edges), column in zip(self.edges.items(), _columns(inner(), list(self.edges)), strict=True):
            counts[name] = self._count(column, edges)
            has_rows |= len(column) > 0
        return Result(counts, weight=int(has_rows))

    def _count(self, column: Array, edges: Array) -> Value:
        bins = np.searchsorted(edges, column[~np.isnan(column)], side="right")
        return np.bincount(bins, minlength=len(edges) + 1)


@dataclass(frozen=True)
class CountsAndMoments(Counts):
    """A transform that sends each column's `Counts`, and the `Moments` by which the small-cell rule judges them."""

    def _count(self, column: Array, edges: Array) -> Value:
        return super()._count(column, edges), limbs.split(_moments(column)), repeats.sketch(column)


def _moments(column: Array) -> list[float | Fraction]:
    """Sum a column's deviations, then shift the sums exactly, so that a large mean swallows no small variance."""
    known = column[~np.isnan(column)]
    count, centre = len(known), float(known.mean()) if len(known) else 0.0
    deviations, shift = known - centre, Fraction(centre)
    squared = np.square(deviations)
    powers = (deviations, squared, squared * deviations, squared * squared)
    around_centre = [Fraction(count), *(Fraction(float(power.sum())) for power in powers)]
    total, squares, cubes, fourths = (shifted_sum(around_centre, power, shift) for power in (1, 2, 3, 4))
    higher = [cubes, fourths, 0] if fourths < _LARGEST_FOURTH_POWERS else [0, 0, 1]  # the last counts who lacks them
    return [len(column) - count, count, total, squares, int(count > 0), *higher]


def _columns(result: Any, names: list[str]) -> Iterator[Array]:
    """Yield the named columns as float64, or refuse.

    The reasons go to the server, so they quote nothing from the table.
    """
    table: Any = result.value if isinstance(result, Result) else None
    if not hasattr(table, "keys"):
        raise Refused("returned no table; this task returns Result(table), of a DataFrame or a dict of columns")
    for name in names:
        if name not in table:
            raise Refused(f"has no column {name!r}")
        given = table[name]
        try:
            if np.asarray(given).dtype.kind in "cmM":
                raise TypeError
            # pandas has its own mark for a missing value.
            column = np.asarray(given.astype(float) if hasattr(given, "isna") else given, np.float64)
        except (TypeError, ValueError):
            raise Refused(f"has something other than numbers in the column {name!r}") from None
        if column.ndim != 1:
            raise Refused(f"has more or less than one value for each row in the column {name!r}")
        if np.abs(column[~np.isnan(column)]).max(initial=-math.inf) > _LARGEST:
            raise Refused(f"has infinity, or a number beyond ±{_LARGEST:g}, in the column {name!r}")
        yield column
