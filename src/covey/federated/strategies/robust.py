"""Strategies that withstand hostile clients: FedAvg with a robust aggregate in place of the mean."""

from dataclasses import dataclass
from typing import Any, ClassVar

from covey.federated.aggregate.robust import rules
from covey.federated.strategies.round import Round
from covey.federated.strategies.strategy import Strategy


class _Robust(Strategy):
    incompatible: ClassVar = {"aggregate": "it has an aggregate of its own"}

    def _aggregate(self) -> Any:
        return self

    def _prepare(self, round: Round) -> None:
        round._set(aggregate=self._aggregate())


@dataclass(frozen=True)
class FedMedian(_Robust):
    """Each weight becomes the median of the clients'.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.
    """

    def _aggregate(self) -> Any:
        return rules.Median()


@dataclass(frozen=True)
class FedTrimmedAvg(_Robust):
    """Each weight becomes the mean of the clients', without the share `trim` at each end.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.
    """

    trim: float = 0.2

    def __post_init__(self) -> None:
        self._aggregate()  # which checks it

    def _aggregate(self) -> Any:
        return rules.TrimmedMean(self.trim)


class Krum(rules.KrumRule, _Robust):
    """An aggregate and a strategy: the one result that is nearest to its neighbours, if `faulty` clients may lie.

    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent", 2017.
    """


class MultiKrum(rules.MultiKrumRule, _Robust):
    """An aggregate and a strategy: the mean of the `keep` results that Krum scores best, or of all but `faulty`.

    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent", 2017.
    """


class Bulyan(rules.BulyanRule, _Robust):
    """An aggregate and a strategy: Krum's choices, and of those each coordinate's values nearest the median.

    El Mhamdi et al., "The Hidden Vulnerability of Distributed Learning in Byzantium", 2018.
    """
