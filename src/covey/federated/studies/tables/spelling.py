"""Noticing that sites write the same levels or classes in different ways, such as "m" and "male".

Sites may also truly differ, in their wards or in their classes, so a level of one site alone proves nothing.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations
from typing import TypeAlias

from covey.core.errors import sample

Levels: TypeAlias = frozenset[str]

_LONGEST_ABBREVIATION = 3
_MOST_COMPARED = 30  # different sets of levels, the commonest first
_ROMAN_NUMERAL = re.compile(r"[ivx]+[a-c]?")
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[-_ ./]+(?=\w)|(?<=[^\W\d_])\.$")


def objection(column: str, held: Mapping[str, Iterable[str]], *, is_target: bool = False) -> str | None:
    """Return a message if some sites seem to spell a column's levels differently. `held` has each site's levels."""
    sites: dict[Levels, list[str]] = {}
    for name, levels in held.items():
        sites.setdefault(frozenset(levels), []).append(name)
    counts = Counter({levels: len(names) for levels, names in sites.items()})
    for one, other in permutations([levels for levels, _ in counts.most_common(_MOST_COMPARED)], 2):
        # Sites often have classes that no other has, but seldom categories.
        if _are_respelt(one - other, other - one) or (not is_target and _are_other_words(one, other, counts)):
            first, second = (sample(list(map(repr, sorted(own)))) for own in (one - other, other - one))
            leave_out = "" if is_target else f", or leave it out with --set exclude={column!r}"
            return (
                f"the column {column!r} has {first} at {sample(sites[one])}, but {second} at {sample(sites[other])}; "
                f"write it alike at every site{leave_out}. If they really differ, add --set unchecked={column!r}"
            )
    return None


def _are_respelt(ours: Levels, theirs: Levels) -> bool:
    """Whether one of our levels is theirs but for hyphens or spaces, or each of ours abbreviates one of theirs."""
    if {*_joined(ours)} & {*_joined(theirs)}:
        return True
    return bool(ours) and all(any(_abbreviates(short, word) for word in theirs) for short in _joined(ours))


def _joined(levels: Levels) -> Iterator[str]:
    return (_SEPARATOR.sub("", level) for level in levels)


def _abbreviates(short: str, word: str) -> bool:
    """The blood group "a" is not short for "ab", nor the stage "i" for "iii"."""
    if not (short.isalpha() and len(short) <= _LONGEST_ABBREVIATION and word.startswith(short)):
        return False
    is_word = word == "no" or (len(word) > 2 and word[:3].isalpha() and not _ROMAN_NUMERAL.fullmatch(word))
    return is_word and word != short


def _are_other_words(one: Levels, other: Levels, counts: Mapping[Levels, int]) -> bool:
    """Whether `one` shares no level with any other set, though `other` is several sites' or both are mere pairs."""
    if len(one) < 2 or len(other) < 2 or any(one & levels for levels in counts if levels != one):
        return False
    is_usual = counts[other] > 1 and 2 * counts[other] >= sum(counts.values())
    return is_usual or (len(counts) == len(one) == len(other) == 2)
