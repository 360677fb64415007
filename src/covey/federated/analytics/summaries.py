"""The client's half of a query: the task gives a table, and only sums over its rows travel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from covey.core.arrays import Array
from covey.federated import limbs
from covey.federated.called import CalledClient
from covey.federated.client import Result
from covey.federated.vetting import Refused
from covey.federated.wrapping import Basis, Inner, Step

_LARGEST = 1e30


@dataclass(frozen=True)
class Moments(Step):
    """For each column: its missing values, and the count, sum and sum of squares of the rest."""

    columns: list[str]

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        return Result([limbs.split(_moments(column)) for column in _columns(inner(), self.columns)])


@dataclass(frozen=True)
class Counts(Step):
    """For each column: how many values lie below the first edge, between each two, and from the last one on."""

    edges: dict[str, Array]

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        counts = {}
        for (name, edges), column in zip(self.edges.items(), _columns(inner(), list(self.edges)), strict=True):
            bins = np.searchsorted(edges, column[~np.isnan(column)], side="right")
            counts[name] = np.bincount(bins, minlength=len(edges) + 1)
        return Result(counts)


def _moments(column: Array) -> list[float | Fraction]:
    """From deviations, and then exactly, so that a large mean does not swallow a small variance."""
    known = column[~np.isnan(column)]
    count, centre = len(known), float(known.mean()) if len(known) else 0.0
    deviations, shift = known - centre, Fraction(centre)
    first, second = Fraction(float(deviations.sum())), Fraction(float(np.square(deviations).sum()))
    return [len(column) - count, count, first + count * shift, second + 2 * shift * first + count * shift**2]


def _columns(result: Any, names: list[str]) -> Iterator[Array]:
    """The reasons for a refusal go to the server, so they quote nothing from the table."""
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
