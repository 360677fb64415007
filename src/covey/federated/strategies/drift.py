"""Strategies that keep clients with unlike data from drifting apart, by correcting each step's gradients."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.text import checks
from covey.core.values.arrays import Array, Arrays, as_array, dtype_name
from covey.core.values.nested import Value
from covey.federated.aggregate.differences import is_learned
from covey.federated.aggregate.layout import Layout
from covey.federated.client import Result
from covey.federated.journal.state import RunState
from covey.federated.strategies.optimizers import PlainStep
from covey.federated.strategies.round import Round
from covey.federated.strategies.strategy import Strategy
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext
from covey.federated.transforms.validation import Refused

_CONTROL = "control variates"  # beside the model's own names
_SLACK = 0.05  # so that rounding, and the noise of small batches, are seldom taken for divergence


@dataclass(frozen=True)
class FedProx(Strategy):
    """FedAvg with a pull of `mu` towards the round's model. The task calls `client.correct` in each step.

    Li et al., "Federated Optimization in Heterogeneous Networks", 2020.
    """

    mu: float = 0.01

    def __post_init__(self) -> None:
        checks.number("mu", self.mu, least=0)

    def _prepare(self, round: Round) -> None:
        round.use(Proximal(float(self.mu)))


@dataclass(frozen=True)
class Scaffold(PlainStep):
    """SCAFFOLD: each client swaps its own usual gradient for everybody's. The task calls `client.correct` in each step.

    Every client has the same weight, and the control variates double the traffic.
    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.
    """

    incompatible: ClassVar = {
        "privacy": "its control variates would carry each client's gradients unclipped",
        "aggregate": "the server's control variate has to stay the mean of the clients'",
    }

    def initial_state(self, model: Arrays) -> dict[str, Value]:
        if not (
            isinstance(model, dict) and all(isinstance(array, np.ndarray | np.generic) for array in model.values())
        ):
            raise UsageError("Scaffold takes the model as a flat dict of arrays")
        learned = {name: array for name, array in model.items() if is_learned((name,), dtype_name(array.dtype) or "")}
        return super().initial_state(model) | {
            "control": {name: _widened(np.zeros_like(array)) for name, array in learned.items()}
        }

    def train(self, round: Round, state: RunState) -> Mapping[str, Any]:
        if round._transforms:
            raise UsageError(
                f"Scaffold cannot go with {type(round._transforms[0]).__name__}: its control variates would carry "
                "each client's gradients past any transform. Do that work in the task"
            )
        trained = round.gather(ControlVariates(state.control), like={**round.model, _CONTROL: state.control})
        changes, share = trained.value.pop(_CONTROL), len(trained.clients) / len(round.run.clients)
        state.control = {name: np.asarray(old + share * changes[name]) for name, old in state.control.items()}
        self._move(state, trained.value)
        return trained.metrics


@dataclass(frozen=True)
class Proximal(Transform):
    """FedProx's client half, which adds `mu` times a weight's distance from the round's model to its gradient."""

    mu: float

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        start = _Addends(context.model)
        return _corrected(
            inner, client, context, "FedProx", lambda name, _, weight: self.mu * (weight - start(name, weight))
        )


@dataclass(frozen=True)
class ControlVariates(Transform):
    """SCAFFOLD's client half, which shifts each gradient by the server's control variate minus the client's.

    A client's variate is the mean of its last round's gradients: the paper's option II, for any optimiser.

    Those gradients lie on a path that the old variate has bent. If the steps are too long for this client's loss, each
    variate makes the next one larger, until it wrecks the model. Such a client takes the server's variate instead, so
    that its next round has next to no correction.
    """

    server: Arrays

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        key, zeros = f"control/{context.task}", {name: np.zeros_like(array) for name, array in self.server.items()}
        own = client.memory.get(key)
        own = own if own and Layout(own) == Layout(zeros) else zeros
        shifts = {name: self.server[name] - own[name] for name in own}
        shift, zero = _Addends(shifts), _Addends(zeros)
        sums: dict[str, tuple[Any, int]] = {}
        firsts: Arrays = {}

        def term(name: str, gradient: Any, _: Any) -> Any:
            total, steps = sums.get(name) or (zero(name, gradient), 0)
            sums[name] = total + gradient, steps + 1
            if not steps:
                firsts[name] = np.asarray(as_array(sums[name][0]), own[name].dtype)
            return shift(name, gradient)

        result = _corrected(inner, client, context, "SCAFFOLD", term)
        means = {name: np.asarray(as_array(total / steps), own[name].dtype) for name, (total, steps) in sums.items()}
        new = self.server if own is not zeros and _has_overshot(means, firsts, shifts) else own | means
        client.memory[key] = new
        return replace(
            result, value={**result.value, _CONTROL: {name: new[name] - own[name] for name in own}}, weight=1
        )


@np.errstate(all="ignore")  # gradients that overflow are refused with their result
def _has_overshot(means: Arrays, firsts: Arrays, shifts: Arrays) -> bool:
    """Whether a client's steps have diverged, going by its mean gradient, its first one, and the shift added to each.

    Along each axis of a convex quadratic, steps that converge keep the mean between the first and minus the shift. So
    it is no longer than both together, and the corrected steps do not add up to the opposite of the first one.
    """

    def dot(one: Arrays, other: Arrays) -> float:
        """Without BLAS, whose last bits depend on its threads."""
        return sum(float(np.multiply(one[name], other[name], dtype=np.float64).sum()) for name in means)

    mean_square, shift_square = dot(means, means), dot(shifts, shifts)
    if mean_square > (1 + _SLACK) * (dot(firsts, firsts) + shift_square):
        return True
    headway = dot(means, firsts) + dot(means, shifts) + dot(firsts, shifts) + shift_square
    return mean_square > shift_square and headway < -_SLACK * shift_square


def _corrected(
    inner: Inner, client: CalledClient, context: TransformContext, strategy: str, term: Callable[[str, Any, Any], Any]
) -> Result:
    """Run the task with a `client.correct` that adds `term(name, gradient, weight)` to each gradient."""
    model, calls = context.model, 0

    def correct(gradients: MutableMapping[str, Any], weights: Mapping[str, Any]) -> None:
        nonlocal calls
        calls += 1
        for name, gradient in list(gradients.items()):
            if gradient is None:  # a frozen or unused parameter
                continue
            if name not in model or name not in weights or tuple(np.shape(gradient)) != np.shape(model[name]):
                raise ValueError(
                    f"client.correct() takes gradients and weights with the model's names and shapes, and {name!r} "
                    f"does not fit. The model has: {sample(list(model))}"
                )
            gradients[name] = _plus(gradient, term(name, _operand(gradient), _operand(weights[name])))

    client.correction = correct
    result = context.checked(inner(), like=model)
    if result.weight and not calls:
        raise Refused(f"never called client.correct(gradients, weights), which {strategy} needs before each step")
    return result


class _Addends:
    """Converts named arrays, once each, to what can be added to an operand: for torch, a tensor on its device."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._made: dict[str, Any] = {}

    def __call__(self, name: str, operand: Any) -> Any:
        if name not in self._made:
            array = _widened(self._arrays[name])
            is_array = isinstance(operand, np.ndarray)
            self._made[name] = array if is_array else sys.modules["torch"].tensor(array, device=operand.device)
        return self._made[name]


def _operand(thing: Any) -> Any:
    """A gradient or a weight to compute with.

    torch's tensors stay on their device. Those of other frameworks cannot change in place, so a copy is as good.
    """
    return thing.detach() if hasattr(thing, "detach") else np.asarray(thing)


def _plus(gradient: Any, term: Any) -> Any:
    if hasattr(gradient, "detach"):
        gradient.detach().add_(term)
        return gradient
    if isinstance(gradient, np.ndarray) and gradient.flags.writeable:
        return np.add(gradient, term, out=gradient, casting="unsafe")
    return gradient + np.asarray(term, np.asarray(gradient).dtype)


def _widened(array: Array) -> Array:
    return np.asarray(array, np.float64 if np.asarray(array).dtype == np.float64 else np.float32)
