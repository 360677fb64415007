"""Noticing that sites record a column in different units, such as mg/dL and µmol/L.

Another unit multiplies all values alike. On a logarithmic scale that moves them, and leaves their spread as it was.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.core.arrays import Array
from covey.core.errors import sample
from covey.federated.tables.kinds import FEWEST_ROWS

_STEP = 0.05  # a magnitude leaves its site rounded to this, which is 5% of the values
_LEAST_RATIO = 7.5  # units mostly differ by ten or more, and real groups by less
_SURE_RATIO = 30
_MOST_COUNTED = 20
# These come in pounds, inches and Fahrenheit too, which differ from the metric units by little more than two.
_IMPERIAL_NAME = re.compile(r"(.*[\W_])?(body)?(weight|wt|height|ht|waist|temp|temperature)([\W_].*)?")
_COORDINATE_NAME = re.compile(r"(.*[\W_])?(lat|latitude|lon|lng|long|longitude)")  # these say where a site is
_LEAST_IMPERIAL_RATIO, _MOST_IMPERIAL_RATIO = 1.9, 3.0


class Magnitude(NamedTuple):
    """The mean and the deviation of the logarithms of a column's absolute values at one site."""

    centre: float
    spread: float


def magnitude(column: Array) -> Magnitude | None:
    """None for too few values to hide among. A column that hardly varies describes its site, and has none either."""
    sizes = np.abs(column[~np.isnan(column) & (column != 0)])
    if len(sizes) < FEWEST_ROWS or len(np.unique(sizes)) < 3:
        return None
    # Small whole numbers among zeros are counts or grades, which have no unit.
    if (column == 0).any() and sizes.max() <= _MOST_COUNTED and (sizes == np.floor(sizes)).all():
        return None
    logs = np.log(sizes)
    logs = np.clip(logs, *np.quantile(logs, [0.05, 0.95]))
    return Magnitude(*(round(float(number) / _STEP) * _STEP for number in (logs.mean(), logs.std(ddof=1))))


def first_of_two(column: Array) -> float:
    """0 for a column of 0 and 1, and 1 for a column of 1 and 2, which both stand for two levels. Otherwise NaN."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return float(distinct[0]) if distinct.tolist() in ([0, 1], [1, 2]) and counts.min() >= FEWEST_ROWS else math.nan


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
    return widest >= math.log(_LEAST_IMPERIAL_RATIO if _IMPERIAL_NAME.fullmatch(column) else _LEAST_RATIO)


def objection(column: str, sites: Mapping[str, Magnitude]) -> str | None:
    """Say which sites stand apart from the others, if there is a gap between them that no site bridges."""
    names = sorted(sites, key=lambda name: sites[name].centre)
    if len(names) < 2:
        return None
    gaps = np.diff([sites[name].centre for name in names])
    cut = int(gaps.argmax()) + 1
    lower, upper = names[:cut], names[cut:]
    low, high = (_mean([sites[name] for name in group]) for group in (lower, upper))
    ratio = math.exp(min(high.centre - low.centre, 700))
    if gaps.max() < 0.6 * math.log(ratio) or not _is_other_unit(column, ratio, gaps.max(), low.spread, high.spread):
        return None
    odd, usual, how = (lower, upper, "smaller") if len(lower) < len(upper) else (upper, lower, "larger")
    return (
        f"the column {column!r} is about {float(f'{ratio:.2g}'):,g} times {how} at {sample(odd)} than at "
        f"{sample(usual)}, as if it were in another unit; convert it so that all sites use one, "
        f"or leave it out with --set exclude={column!r}. If the difference is real, add --set unchecked={column!r}"
    )


def _mean(group: Sequence[Magnitude]) -> Magnitude:
    return Magnitude(*np.mean(group, axis=0).tolist())


def _is_other_unit(column: str, ratio: float, gap: float, *spreads: float) -> bool:
    are_alike = max(spreads) <= 2 * min(spreads) + _STEP
    if _IMPERIAL_NAME.fullmatch(column) and _LEAST_IMPERIAL_RATIO <= ratio <= _MOST_IMPERIAL_RATIO:
        return are_alike and gap >= 2.5 * max(spreads)
    return ratio >= (_LEAST_RATIO if are_alike else _SURE_RATIO) and gap >= 1.5 * max(spreads)
