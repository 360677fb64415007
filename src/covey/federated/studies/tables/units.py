"""Noticing that sites record a column in different units, such as mg/dL and µmol/L.

Another unit multiplies all values alike. On a logarithmic scale that moves them, and leaves their spread as it was.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.core.errors import sample
from covey.core.values.arrays import Array
from covey.federated.studies.analytics.suppression import MIN_CELL
from covey.federated.studies.tables import conversions

_STEP = 0.05  # a magnitude leaves its site rounded to this, which is 5% of the values
_LEAST_RATIO = 7.5  # units mostly differ by ten or more, and real groups by less
_SURE_RATIO = 30
_TOLERANCE = 0.12  # of a known factor's logarithm: two roundings, and sites that differ a little
_MOST_COUNTED = 20
# These come in pounds, inches and Fahrenheit too, which differ from the metric units by little more than two.
_IMPERIAL_NAME = re.compile(r"(.*[\W_])?(body)?(weight|wt|height|ht|waist|temp|temperature)([\W_].*)?")
_COORDINATE_NAME = re.compile(r"(.*[\W_])?(lat|latitude|lon|lng|long|longitude)")  # these say where a site is
_LEAST_IMPERIAL_RATIO, _MOST_IMPERIAL_RATIO = 1.9, 3.0


class Magnitude(NamedTuple):
    """The mean and the deviation of the logarithms of a column's absolute values at one site."""

    centre: float
    spread: float


def magnitude(column: Array, min_cell: int = MIN_CELL) -> Magnitude | None:
    """Measure a column's magnitude, or return None if it has too few values to hide among.

    A column that hardly varies describes its site, and has none either.
    """
    sizes = np.abs(column[~np.isnan(column) & (column != 0)])
    if len(sizes) < min_cell or len(np.unique(sizes)) < 3:
        return None
    # Small whole numbers among zeros are counts or grades, which have no unit.
    if (column == 0).any() and sizes.max() <= _MOST_COUNTED and (sizes == np.floor(sizes)).all():
        return None
    logs = np.log(sizes)
    logs = np.clip(logs, *np.quantile(logs, [0.05, 0.95]))
    return Magnitude(*(round(float(number) / _STEP) * _STEP for number in (logs.mean(), logs.std(ddof=1))))


def first_of_two(column: Array, min_cell: int) -> float:
    """0 for a column of 0 and 1, and 1 for a column of 1 and 2, which both stand for two levels. Otherwise NaN."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return float(distinct[0]) if distinct.tolist() in ([0, 1], [1, 2]) and counts.min() >= min_cell else math.nan


def objection_to_coding(column: str, firsts: Mapping[str, float], sites: int) -> str | None:
    """Say if sites number a column's two levels differently, going by the `count` and `mean` of `first_of_two`."""
    if firsts["count"] < sites or firsts["mean"] in (0, 1):
        return None
    return (
        f"the column {column!r} has 1 and 2 at {round(firsts['mean'] * sites)} of the {sites} sites, and 0 and 1 at "
        f"the rest; write it alike at every site, or leave it out with --set exclude={column!r}. "
        f"If the difference is real, add --set unchecked={column!r}"
    )


def may_differ(column: str, centres: Mapping[str, float]) -> bool:
    """Whether two sites can be far apart at all, going by the `count` and the `variance` of the sites' centres."""
    if _COORDINATE_NAME.fullmatch(column):
        return False
    widest = math.sqrt(2 * (centres["count"] - 1) * centres["variance"]) if centres["count"] > 1 else 0
    least = min([conversions.POUNDS, *conversions.factors_of(column, conversions.BODY_CELSIUS)])
    return widest >= min(math.log(least) - _TOLERANCE, math.log(_LEAST_IMPERIAL_RATIO))


def objections(columns: Mapping[str, Mapping[str, Magnitude]]) -> list[str]:
    """Name the columns that seem to be in another unit at some sites, given each column's magnitudes by site.

    A ratio as small as that of pounds to kilograms may also be one between children and adults. But other people differ
    in other columns too, so such a ratio counts only if the same sites stand apart in nothing but conversions.
    """
    widest = {column: _widest_gap(sites) for column, sites in columns.items()}
    gaps = {column: gap for column, gap in widest.items() if gap}
    sure = {column for column, gap in gaps.items() if _is_other_unit(column, gap)}
    converted = {column for column, gap in gaps.items() if _is_conversion(column, gap)}
    other_people = [gap.groups for column, gap in gaps.items() if gap.is_clear and column not in sure | converted]
    found = sure | {column for column in converted if gaps[column].groups not in other_people}
    return [_objection(column, gap) for column, gap in gaps.items() if column in found]


class _Gap(NamedTuple):
    """Between the sites at which a column is low and those at which it is high, on the logarithmic scale."""

    lower: list[str]
    upper: list[str]
    low: Magnitude
    high: Magnitude
    width: float

    @property
    def ratio(self) -> float:
        return math.exp(min(self.high.centre - self.low.centre, 700))

    @property
    def spreads(self) -> list[float]:
        """The smaller first."""
        return sorted((self.low.spread, self.high.spread))

    @property
    def groups(self) -> set[frozenset[str]]:
        return {frozenset(self.lower), frozenset(self.upper)}

    @property
    def is_clear(self) -> bool:
        """Whether most values on one side lie beyond most on the other."""
        return self.width > sum(self.spreads)


def _widest_gap(sites: Mapping[str, Magnitude]) -> _Gap | None:
    """None if sites in between bridge it."""
    names = sorted(sites, key=lambda name: sites[name].centre)
    if len(names) < 2:
        return None
    widths = np.diff([sites[name].centre for name in names])
    cut = int(widths.argmax()) + 1
    low, high = (_mean([sites[name] for name in group]) for group in (names[:cut], names[cut:]))
    gap = _Gap(names[:cut], names[cut:], low, high, float(widths.max()))
    return gap if gap.width >= 0.6 * math.log(gap.ratio) else None


def _objection(column: str, gap: _Gap) -> str:
    is_low = len(gap.lower) < len(gap.upper)
    odd, usual, how = (gap.lower, gap.upper, "smaller") if is_low else (gap.upper, gap.lower, "larger")
    return (
        f"the column {column!r} is about {float(f'{gap.ratio:.2g}'):,g} times {how} at {sample(odd)} than at "
        f"{sample(usual)}, as if it were in another unit; convert it so that all sites use one, "
        f"or leave it out with --set exclude={column!r}. If the difference is real, add --set unchecked={column!r}"
    )


def _mean(group: Sequence[Magnitude]) -> Magnitude:
    return Magnitude(*np.mean(group, axis=0).tolist())


def _is_other_unit(column: str, gap: _Gap) -> bool:
    """Whether the gap is one that no difference between people explains."""
    least, most = gap.spreads
    are_alike = most <= 2 * least + _STEP
    if _IMPERIAL_NAME.fullmatch(column) and _LEAST_IMPERIAL_RATIO <= gap.ratio <= _MOST_IMPERIAL_RATIO:
        return are_alike and gap.width >= 2.5 * most
    return gap.ratio >= (_LEAST_RATIO if are_alike else _SURE_RATIO) and gap.width >= 1.5 * most


def _is_conversion(column: str, gap: _Gap) -> bool:
    """Whether the values hardly overlap, vary alike, and differ by a factor that is known for such a column."""
    least, most = gap.spreads
    # Degrees are shifted too, which changes their spread.
    are_alike = most <= 1.3 * least + _STEP * 1.01 or conversions.is_temperature(column)
    factors = conversions.factors_of(column, math.exp(min(gap.low.centre, 700)))
    is_known = any(abs(math.log(gap.ratio / factor)) <= _TOLERANCE for factor in factors)
    return is_known and are_alike and gap.width >= 2.9 * most
