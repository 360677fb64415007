"""Telling measurements and categories from ids, codes, dates and free text. This runs at the site."""

import re
from collections import Counter
from collections.abc import Collection
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from covey.core.values.arrays import Array
from covey.federated.studies.analytics.suppression import MIN_CELL
from covey.federated.studies.tables.files.cells import label

if TYPE_CHECKING:
    from pandas import Series

MAX_LEVELS = 60

_THING = (
    "patient|pat|pt|subject|subj|usubj|person|participant|respondent|user|customer|client|member|employee|student|"
    "passenger|case|record|sample|study|encounter|order|account|household|row|serial|animal|mouse|donor|specimen|chart"
)
# These go by a name's words, joined with spaces.
_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|mrn|ssn|identifier|pseudonym)|id .*|(.* )?({_THING}) ?(id|no|nr|nbr|num|number|key|names?)|"
    r"patient|subject|subj|person|individual|participant|respondent|pid|uid|unnamed 0|"
    r"(first|last|full|sur|family|given)? ?name"
)
_LIKELY_ID_NAME = re.compile(r"(.* )?(no|nr|nbr|num|number|nummer|key|ref)|index|idx|.*id")
_WORD_ENDING_IN_ID = re.compile(r".*(lip|ac|flu|pa|val|o|cov|sol|liqu|hum|rap|gr|b)id")
_CODE_NAME = re.compile(r"(.* )?((zip|post|postal|area)?code|zip|fips|(tele)?phone( number)?|icd ?\d*)")
_MEASURE_NAME = re.compile(
    r"(.* )?(age|years?|months?|weeks?|days?|time|dose|weight|height|dist|distance|count|pop|population|volume|score|"
    r"amount|price|cost|income|salary|revenue|sales|total)( .*)?"
)
_DATE = re.compile(r"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[-/ ][a-z]{3,9}[-/ ]\d{2,4}|[a-z]{3,9} \d\d?, \d{4})(\D.*)?")
_CODE = re.compile(r"[a-z/. ]*[-_ ]?\d[\d.]*[a-z]?|[0-9a-f-]{16,}")
_SERIAL = re.compile(r"[a-z]+[-_ ]?(0\d\d+|\d{5,})|[0-9a-f-]{16,}|\S+@\S+\.\w+")
_MOST_CODED_LEVELS = 12  # up to so many, values such as "a11" or "stage 2" are a category's


class ColumnKind(StrEnum):
    """What a column holds at one site."""

    EMPTY = "empty"
    NUMBERS = "numbers"
    CATEGORY = "category"
    TEXT = "text"  # with too many different values for a category
    ID = "id"
    CODE = "code"
    DATE = "date"
    MIXED = "mixed"  # numbers, with text that may be a slip
    EXCLUDED = "excluded"


def judge(name: str, column: "Series", is_asked_for: bool, min_cell: int = MIN_CELL) -> tuple[ColumnKind, list[str]]:
    """Return a column's kind, and the levels that may leave the site. One that the app has named is never an id."""
    known = column.dropna()
    words = " ".join(re.findall(r"[^\W_]+", name))
    if known.empty:
        return ColumnKind.EMPTY, []
    if column.dtype == float:
        return ColumnKind.NUMBERS if is_asked_for else _of_numbers(words, known.to_numpy()), []
    counts: Counter[str] = Counter()
    for value, count in known.value_counts().items():
        counts[label(value)] += count
    kind = None if is_asked_for else _of_text(words, counts)
    if kind:
        return kind, []
    if len(counts) > MAX_LEVELS and not _has_long_tail(counts):
        return ColumnKind.TEXT, []
    common = sorted(level for level, count in counts.most_common(MAX_LEVELS) if count >= min_cell)
    # Where most rows have a value of their own, the few that repeat are no levels, but perhaps one family's name.
    if len(counts) > max(20, len(known) / 2):
        return ColumnKind.CATEGORY, []
    return ColumnKind.CATEGORY, common


def _has_long_tail(counts: Counter[str]) -> bool:
    """Whether a few values fill most rows, as with countries of birth."""
    return sum(count for _, count in counts.most_common(MAX_LEVELS // 3)) >= 0.8 * counts.total()


def _of_text(words: str, values: Collection[str]) -> ColumnKind | None:
    def most_are(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(value)) for value in values) > len(values)

    if _ID_NAME.fullmatch(words) and not set(values) <= {"yes", "no", "y", "n"}:
        return ColumnKind.ID
    if most_are(_DATE):
        return ColumnKind.DATE
    if most_are(_SERIAL):
        return ColumnKind.ID
    if len(values) > _MOST_CODED_LEVELS and most_are(_CODE) and any(value[0].isalpha() for value in values if value):
        return ColumnKind.CODE
    return None


def _of_numbers(words: str, values: Array) -> ColumnKind:
    distinct = np.unique(values)
    if len(distinct) <= 2 or (distinct != np.floor(distinct)).any():
        return ColumnKind.NUMBERS
    if _ID_NAME.fullmatch(words):
        return ColumnKind.ID
    if _CODE_NAME.fullmatch(words):
        return ColumnKind.CODE
    if len(distinct) < max(10, 0.95 * len(values)) or distinct[0] < 0 or _MEASURE_NAME.fullmatch(words):
        return ColumnKind.NUMBERS
    is_named_so = _LIKELY_ID_NAME.fullmatch(words) and not _WORD_ENDING_IN_ID.fullmatch(words)
    return ColumnKind.ID if is_named_so or _are_serial_numbers(values, distinct) else ColumnKind.NUMBERS


def _are_serial_numbers(values: Array, distinct: Array) -> bool:
    """Whether whole numbers that hardly repeat are too orderly to have been measured."""
    gaps = np.diff(distinct)
    repeats = len(values) - len(distinct)
    # Measurements that so often lie side by side would coincide about half as often.
    neighbours = np.count_nonzero(gaps == gaps.min())
    if neighbours == len(gaps) or neighbours >= 20 + 20 * repeats:
        return True
    if repeats or len(values) < 30:
        return False
    has_fixed_length = distinct[0] >= 1e6 and len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    # A table that is sorted by a measurement has wider gaps at its ends than in its middle.
    tenth, middle = len(gaps) // 10, np.median(gaps)
    is_even = max(np.median(gaps[:tenth]), np.median(gaps[-tenth:])) <= 3 * middle
    return bool(has_fixed_length or (is_even and (values == distinct).all()))
