"""Federated averaging, and a form of it that goes on after a failed round."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from covey.core.text import checks
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.journal.state import RunState
from covey.federated.strategies.round import Round
from covey.federated.strategies.strategy import Strategy

logger = logging.getLogger("covey")


@dataclass(frozen=True)
class FedAvg(Strategy):
    """Each round, the model becomes the weighted mean of the models that a cohort trained from it.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
    """


@dataclass(frozen=True)
class FaultTolerantFedAvg(Strategy):
    """FedAvg that goes on when too small a share of a cohort answers.

    Below `min_train` the model stays as it was, and the round logs `skipped`. Below `min_evaluate` the
    round has no scores. Bonawitz et al., "Towards Federated Learning at Scale: System Design", 2019.
    """

    min_train: float = 0.5
    min_evaluate: float = 0.5

    incompatible: ClassVar = {
        "min_clients": "its minimums are the shares min_train and min_evaluate",
        "privacy": "a skipped round would show how many clients answered",
    }

    def __post_init__(self) -> None:
        checks.number("min_train", self.min_train, least=0, most=1)
        checks.number("min_evaluate", self.min_evaluate, least=0, most=1)

    def train(self, round: Round, state: RunState) -> Mapping[str, Any]:
        trained = _attempt(round, self.min_train, "The model stays as it was")
        if trained is None:
            return {"skipped": True}
        state.model = trained.value
        return trained.metrics

    def evaluate(self, round: Round) -> Mapping[str, Any]:
        scores = _attempt(round, self.min_evaluate, "The round has no scores")
        return scores.metrics if scores else {}


def _attempt(current: Round, share: float, otherwise: str) -> Gathered | None:
    """Gather with that share of the cohort as the minimum. If the round fails, warn and return None."""
    current._set(min_clients=max(math.ceil(round(share * current.cohort_size, 9)), 1))
    try:
        return current.gather()
    except RoundFailed as error:
        logger.warning("%s\n%s, and the run goes on", error, otherwise)
        return None
