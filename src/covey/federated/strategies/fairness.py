"""Giving more say to the clients that the model serves worst."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from covey.core.text import checks
from covey.core.values.arrays import Arrays
from covey.core.values.nested import Value
from covey.federated.aggregate.differences import apply_update, get_update, norm
from covey.federated.client import Result
from covey.federated.journal.state import RunState
from covey.federated.strategies.round import Round
from covey.federated.strategies.strategy import Strategy
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext
from covey.federated.transforms.validation import Refused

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

    incompatible: ClassVar = {
        "privacy": "its weights depend on the clients' data",
        "aggregate": "its step is defined on a weighted mean",
    }

    def __post_init__(self) -> None:
        checks.number("client_lr", self.client_lr, above=0)
        checks.number("q", self.q, least=0, most=15)

    def initial_state(self, model: Arrays) -> dict[str, Value]:
        return {"usual_loss": 1.0}

    def train(self, round: Round, state: RunState) -> Mapping[str, Any]:
        trained = round.gather(Reweigh(float(self.q), float(self.client_lr), self.loss, state.usual_loss))
        metrics = dict(trained.metrics)
        curvature = max(1.0, metrics.pop(_CURVATURE, 1.0))  # less could only come from a client that lies
        state.model = apply_update(state.model, get_update(state.model, trained.value) / curvature, trained.value)
        state.usual_loss = min(max(_LEAST_LOSS, metrics.get(self.loss, 1.0)), _MOST_LOSS)
        return metrics


@dataclass(frozen=True)
class Reweigh(Transform):
    """q-FedAvg's client half, which sets a result's weight from its loss and reports its curvature.

    The paper's sum of Δ over its sum of h becomes one weighted mean over another, which masks can add.
    """

    q: float
    client_lr: float
    loss: str
    usual: float  # changes no mean, but keeps the weights near 1 as the losses fall

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        result = context._checked_as_sent(inner())
        if not result.weight:
            return result
        metrics = dict(result.metrics or {})
        loss = metrics.get(self.loss)
        if not (isinstance(loss, int | float) and 0 <= loss < _MOST_LOSS):
            raise Refused(f"sent no metric {self.loss!r} from 0 to 1e10, which QFedAvg needs: the loss before training")
        loss, moved = max(loss, _LEAST_LOSS), norm(get_update(context.model, result.value))
        curvature = 1 + self.q * moved * moved / (self.client_lr * loss)
        if not math.isfinite(curvature):
            raise Refused("sent an update that is too large for QFedAvg")
        return Result(result.value, (loss / self.usual) ** self.q, metrics | {_CURVATURE: curvature})
