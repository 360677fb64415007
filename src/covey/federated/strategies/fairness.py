"""Giving more say to the clients that the model serves worst."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from covey.core import checks
from covey.core.arrays import Arrays
from covey.core.values import Value
from covey.federated.called import CalledClient
from covey.federated.client import Result
from covey.federated.differences import Differences, norm
from covey.federated.layout import flatten
from covey.federated.state import State
from covey.federated.strategies.strategy import Ask, Strategy
from covey.federated.vetting import Refused
from covey.federated.wrapping import Basis, Inner, Step

_CURVATURE = "q-FedAvg's curvature"
_LEAST_LOSS, _MOST_LOSS = 1e-10, 1e10


@dataclass(frozen=True)
class QFedAvg(Strategy):
    """q-FedAvg: a client's weight is its loss to the power `q`, in the model's mean and in the metrics'.

    `client_lr` is the task's learning rate, and `loss` names its metric of the loss before training.
    Li et al., "Fair Resource Allocation in Federated Learning", 2020.
    """

    _: KW_ONLY
    client_lr: float
    q: float = 0.1
    loss: str = "loss"

    _refuses: ClassVar = {
        "privacy": "its weights depend on the clients' data",
        "aggregate": "its step is defined on a weighted mean",
    }

    def __post_init__(self) -> None:
        checks.number("client_lr", self.client_lr, above=0)
        checks.number("q", self.q, least=0, most=15)

    def _memory(self, model: Arrays) -> dict[str, Value]:
        return {"usual_loss": 1.0}

    def _train(self, ask: Ask, state: State) -> Mapping[str, Any]:
        trained = ask.gather(Reweigh(float(self.q), float(self.client_lr), self.loss, state.usual_loss))
        metrics, differences = dict(trained.metrics), Differences.around(state.model)
        curvature = max(1.0, metrics.pop(_CURVATURE, 1.0))  # less could only come from a client that lies
        state.model = differences.applied(differences.of(trained.value) / curvature, flatten(trained.value))
        state.usual_loss = min(max(_LEAST_LOSS, metrics.get(self.loss, 1.0)), _MOST_LOSS)
        return metrics


@dataclass(frozen=True)
class Reweigh(Step):
    """The paper's sum of Δ over its sum of h, as one weighted mean over another, which masks can add."""

    q: float
    client_lr: float
    loss: str
    usual: float  # changes no mean, but keeps the weights near 1 as the losses fall

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        result = basis.checked(inner(), basis.like.narrow)
        if not result.weight:
            return result
        metrics = dict(result.metrics or {})
        if not (isinstance(loss := metrics.get(self.loss), int | float) and 0 <= loss < _MOST_LOSS):
            raise Refused(f"sent no metric {self.loss!r} from 0 to 1e10, which QFedAvg needs: the loss before training")
        loss, moved = max(loss, _LEAST_LOSS), norm(Differences.around(basis.arguments[0][0]).of(result.value))
        if not math.isfinite(curvature := 1 + self.q * moved * moved / (self.client_lr * loss)):
            raise Refused("sent an update that is too large for QFedAvg")
        return Result(result.value, (loss / self.usual) ** self.q, metrics | {_CURVATURE: curvature})
