"""Codes that stand for a missing value, such as -999: noticing them, and emptying the cells that hold declared ones."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from covey.core.values.arrays import Array
from covey.federated.studies.tables.files.cells import Cell, label, tidy

_CODE = re.compile(r"-?(9{2,}(\.9+)?|9+[78]|7{3,}|8{3,})|-9|-77|-88")
_FEWEST_OTHERS = 8  # with fewer, nobody can say what is far from them
_OFTEN = 5
_MOST_PRICES = 100  # of a column's highest values, to look at


def declared(missing: Iterable[str], column: str) -> set[str]:
    """The codes that hold for a column. Each is written `CODE`, or `COLUMN:CODE` if it is for one column only."""
    parts = (entry.rpartition(":") for entry in missing)
    return {label(code) for name, _, code in parts if tidy(name) in ("", column)}


def emptied(cells: Sequence[Cell], codes: set[str]) -> Sequence[Cell]:
    """The cells, with an empty one wherever a code stood."""
    found = {cell for cell in set(cells) if label(cell) in codes} if codes else ()
    return ["" if cell in found else cell for cell in cells] if found else cells


def find_code(column: Array) -> float | None:
    """A number that is written like a code, and lies too far from the column's other values to be one of them."""
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    is_candidate = np.zeros(len(distinct), bool)
    for at in {*range(len(distinct))[:4], *range(len(distinct))[-4:]}:
        is_candidate[at] = bool(_CODE.fullmatch(f"{distinct[at]:.15g}"))
    others, other_rows = distinct[~is_candidate], counts[~is_candidate].sum()
    for value, count in zip(distinct[is_candidate].tolist(), counts[is_candidate], strict=True):
        if other_rows >= _FEWEST_OTHERS and _stands_apart(value, count, others):
            return float(value)
        if other_rows < _FEWEST_OTHERS and value <= -999 and not (others < 0).any():
            return float(value)
    # Among many different values that are all above 0, a -1 is none of them.
    if len(distinct) > _FEWEST_OTHERS and distinct[0] == -1 and counts[0] >= _OFTEN and distinct[1] > 0:
        return -1.0
    # Surveys write 9 for no answer to a question of yes or no.
    if distinct.tolist() in ([0, 1, 9], [1, 2, 9]) and counts[-1] >= _OFTEN:
        return 9.0
    return float(distinct[0]) if len(distinct) == 1 and is_candidate[0] and distinct[0] >= 999 else None


def _stands_apart(value: float, count: int, others: Array) -> bool:
    low, high = float(others[0]), float(others[-1])
    if abs(value) < 99 and count < _OFTEN:  # a lone -9 or 98 is as likely an outlier
        return False
    if value < 0:
        return low >= 0 or (value < -9 and low - value > high - low)
    if value <= 1.5 * high or _are_prices(others):  # such as the year 99 after 92 to 95
        return False
    gap = value - high
    if gap > 5 * (high - low):
        return True
    # Amounts such as incomes have a long tail, so there the gap must be wide in ratio too.
    positive = others[others > 0]
    return gap > high - low and len(positive) > 0 and math.log(value / high) > math.log(high / positive[0]) / 2


def _are_prices(values: Array) -> bool:
    """Whether most end in a 9, as 19, 49 and 4.99 do, so that 999 or 99.99 is just one more."""
    nines = sum(f"{value:.15g}".endswith("9") for value in values[-_MOST_PRICES:])
    return nines >= 3 and 2 * nines > len(values[-_MOST_PRICES:])
