"""Noticing that a query is about the rows of earlier ones but for a small group, which their difference would show.

That goes for whole columns, and for the bins of two histograms of one column.

Rows have no ids, so columns' sketches stand for them: that of a subset is nowhere larger than that of the whole.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from covey.core.values.arrays import Array
from covey.federated.run import Run
from covey.federated.studies.analytics.suppression import is_small, withheld_overlaps
from covey.federated.studies.analytics.totals import ColumnTotals

_TELLING_VALUES = 8  # with fewer different values, one group's sketch often lies within another's by chance


class PublishedColumns:
    """The sketches of the columns that a round's queries have published, to check later queries against."""

    def __init__(self, place: tuple[int, int]) -> None:
        self.place = place
        self._sketches: defaultdict[str, list[Array]] = defaultdict(list)  # by the column's name, the latest first
        # By a column's name and sketch: each histogram's counts, and which of them were withheld.
        self._histograms: defaultdict[tuple[str, bytes], list[tuple[Array, Array]]] = defaultdict(list)

    def admit(self, columns: Mapping[str, ColumnTotals], min_cell: int) -> set[str]:
        """Note a query's columns, and return those that have to be withheld instead."""
        new = {
            name: own.sketch
            for name, own in columns.items()
            if own.sketch is not None
            and own.known >= min_cell
            and not any(np.array_equal(own.sketch, earlier) for earlier in self._sketches[name])
        }
        withheld = {name for name, own in new.items() if _isolates_few(own, self._sketches[name], min_cell)}
        if not any(len(columns[name].value_counts) >= _TELLING_VALUES for name in withheld):
            withheld = set()
        for name in new.keys() - withheld:
            self._sketches[name].insert(0, new[name])
        return withheld

    def admit_bins(self, name: str, sketch: Array, counts: Array, withheld: Array, min_cell: int) -> Array:
        """Note a histogram, and return the bins that it withholds, with those that earlier ones make it withhold.

        `counts` begins and ends with the rows beyond the edges, which `withheld` leaves out.
        """
        histograms, cells = self._histograms[name, sketch.tobytes()], np.pad(withheld, 1)
        for earlier, was_withheld in histograms:
            if np.array_equal(counts, earlier):
                return np.asarray(withheld | was_withheld[1:-1])
            cells |= withheld_overlaps(counts, earlier, was_withheld, min_cell)
        histograms.append((counts, cells))
        return cells[1:-1]


_by_run: WeakKeyDictionary[Run, PublishedColumns] = WeakKeyDictionary()


def published_columns(run: Run) -> PublishedColumns:
    """Return what the current round has published. Each round begins afresh, so a resumed run withholds the same."""
    place = (run._commits.loop, run._commits.round)
    if run not in _by_run or _by_run[run].place != place:
        _by_run[run] = PublishedColumns(place)
    return _by_run[run]


def _isolates_few(new: Array, earlier: Sequence[Array], min_cell: int) -> bool:
    """Whether the new rows, as a whole or as a part of an earlier whole, leave a small group over."""
    rests = [new, *(whole - new for whole in earlier if (whole >= new).all())]
    return any(_leaves_few(rest, earlier, min_cell) for rest in rests)


def _leaves_few(rest: Array, parts: Sequence[Array], min_cell: int) -> bool:
    """Whether a small group is left as it is, less any one part, or less one part after another."""
    left = [rest, *(rest - part for part in parts if (rest >= part).all())]
    for part in parts:
        if (rest >= part).all():
            rest = rest - part
            left.append(rest)
    return any(is_small(int(sketch[0].sum()), min_cell) for sketch in left)
