"""The aggregates that a minority of clients cannot steer, whatever they send."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from covey.core.errors import CoveyError, counted
from covey.core.text import checks
from covey.core.values.arrays import Array
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.robust import averages
from covey.federated.aggregate.robust.columns import UpdateTable
from covey.federated.aggregate.robust.distances import squared_distances
from covey.federated.client import Result


class TooFewUpdates(CoveyError):
    """There are fewer results with a weight above 0 than a robust aggregate needs."""


class Robust(ABC):
    """The base of the robust aggregates.

    Each result counts once, since a client could lie about its weight; one of weight 0 is left out. Arrays keep their
    dtype and shape, and integers are rounded to nearest. A tie goes to the lower client index.
    """

    @property
    def fewest(self) -> int:
        """The least number of results that it works on."""
        return 1

    def __call__(self, results: Mapping[int, Result]) -> Value:
        weighed = results.replies if isinstance(results, Results) else results  # looking a result up would load it
        clients = sorted(index for index in weighed if weighed[index].weight > 0)
        if len(clients) < self.fewest:
            needs = f"{self!r} needs at least {counted(self.fewest, 'result')} and got {len(clients)}"
            empty = len(results) - len(clients)
            if empty:
                raise TooFewUpdates(f"{needs}, not counting {empty} of weight 0. Do the clients have data?")
            raise TooFewUpdates(f"{needs}; ask more clients")
        with UpdateTable(results, clients) as table:
            return self._combine(table)

    @abstractmethod
    def _combine(self, table: UpdateTable) -> Value: ...


@dataclass(frozen=True)
class Median(Robust):
    """The median of each coordinate.

    Yin et al. 2018, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".
    """

    def _combine(self, table: UpdateTable) -> Value:
        return _trimmed_mean(table, (len(table) - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean(Robust):
    """The mean of each coordinate, without the `int(trim * n)` lowest and as many highest of its n values.

    Yin et al. 2018, "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".
    """

    trim: float = 0.2

    def __post_init__(self) -> None:
        checks.number("trim, the share cut from each end,", self.trim, least=0, below=0.5)

    def _combine(self, table: UpdateTable) -> Value:
        return _trimmed_mean(table, int(self.trim * len(table)))


@dataclass(frozen=True)
class _ByDistance(Robust):
    faulty: int

    def __post_init__(self) -> None:
        checks.whole_number("faulty, how many clients may be hostile,", self.faulty, least=0)

    @property
    def fewest(self) -> int:
        return 2 * int(self.faulty) + 3

    def _best(self, table: UpdateTable, count: int) -> list[int]:
        """The rows with the lowest scores, in rising order of client."""
        distances = squared_distances(table)
        distances.sort()
        return sorted(np.argsort(self._scores(distances), kind="stable")[:count].tolist())

    def _scores(self, ordered: Array) -> Array:
        """Add up the n - faulty - 2 nearest in each sorted row of distances, which begins with a 0 for itself."""
        return np.asarray(ordered[:, 1 : 1 + max(len(ordered) - int(self.faulty) - 2, 1)].sum(axis=1))


@dataclass(frozen=True)
class KrumRule(_ByDistance):
    """The one value whose squared distances to its n - faulty - 2 nearest neighbours have the least sum.

    Blanchard et al. 2017, "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent".
    """

    def _combine(self, table: UpdateTable) -> Value:
        return table.value(self._best(table, 1)[0])


@dataclass(frozen=True)
class MultiKrumRule(_ByDistance):
    """The mean of the `keep` values that Krum scores best: n - faulty, unless given.

    Blanchard et al. 2017, "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent".
    """

    keep: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None:
            checks.whole_number("keep, how many results to average,", self.keep, least=1)

    @property
    def fewest(self) -> int:
        return max(super().fewest, int(self.keep or 0))

    def _combine(self, table: UpdateTable) -> Value:
        return table.combine(averages.mean, self._best(table, self.keep or len(table) - int(self.faulty)))


@dataclass(frozen=True)
class BulyanRule(_ByDistance):
    """Krum picks n - 2 faulty values in turn; each coordinate is the mean of the n - 4 faulty nearest their median.

    El Mhamdi et al. 2018, "The Hidden Vulnerability of Distributed Learning in Byzantium".
    """

    @property
    def fewest(self) -> int:
        return 4 * int(self.faulty) + 3

    def _combine(self, table: UpdateTable) -> Value:
        spared = 2 * int(self.faulty)
        rows = self._pick(squared_distances(table), spared) if spared else range(len(table))
        return table.combine(lambda values: averages.mean_around_median(values, len(rows) - spared), rows)

    def _pick(self, distances: Array, spared: int) -> Sequence[int]:
        """Take Krum's choice out of those left until `spared` remain. The distances are sorted only once."""
        neighbours = distances.argsort().astype(np.int32)
        distances.sort()
        left, picked = list(range(len(distances))), []
        while len(left) > spared:
            best = int(np.argsort(self._scores(distances), kind="stable")[0])
            picked.append(left.pop(best))
            stays = neighbours != picked[-1]
            stays[best] = False
            neighbours, distances = (square[stays].reshape(len(left), -1) for square in (neighbours, distances))
        return sorted(picked)


def _trimmed_mean(table: UpdateTable, cut: int) -> Value:
    return table.combine(lambda values: averages.trimmed_mean(values, cut), range(len(table)))
