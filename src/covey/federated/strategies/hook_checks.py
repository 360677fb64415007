"""Refusing the mistakes in a strategy's hooks that would leave a run with an untrained or a broken model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.core.errors import CoveyError, UsageError
from covey.core.values import codec, nested
from covey.core.values.arrays import Array, Arrays, dtype_name, is_integral
from covey.core.values.nested import UnsupportedValue, Value, Where, locate
from covey.federated.aggregate.layout import flatten
from covey.federated.journal.state import RunState

_TO_TRAIN = "Override train(round, state): combine the results with round.gather(), and set state.model"
_TO_USE = "Override train(round, state): call round.use(...), and return super().train(round, state)"
_TO_EVALUATE = "Override evaluate(round), and give fit() the task as evaluate="
# What Flower's strategies call their hooks, and other likely guesses, each with what does that job here.
_NO_HOOKS = {
    **dict.fromkeys(("aggregate_fit", "aggregate_train"), _TO_TRAIN),
    **dict.fromkeys(("configure_fit", "configure_train", "gather"), _TO_USE),
    **dict.fromkeys(("configure_evaluate", "aggregate_evaluate"), _TO_EVALUATE),
    "initialize_parameters": "Give fit() the first model, and return other state from initial_state(model)",
}


def check_hook_names(strategy: object) -> None:
    """Refuse a method that looks like a hook, and would never be called."""
    for name, advice in _NO_HOOKS.items():
        if callable(getattr(strategy, name, None)):
            raise UsageError(
                f"{type(strategy).__name__}.{name}() is no hook of a Strategy, so fit() would never call it. {advice}. "
                "If it is a helper of yours, rename it"
            )


def checked_metrics(strategy: object, hook: str, metrics: object) -> Mapping[str, Any]:
    """Return what a hook has returned, if that is a dict."""
    if not isinstance(metrics, Mapping):
        raise _not_metrics(strategy, hook, "None" if metrics is None else f"a {type(metrics).__name__}")
    return metrics


class TrainCheck:
    """Checks what a strategy's own `train` leaves, before the round commits."""

    def __init__(self, strategy: object, model: Arrays, is_built_in: bool) -> None:
        """`model` is where training starts."""
        self._strategy = strategy
        self._name = f"{type(strategy).__name__}.train()"
        self._infinite = _not_finite(model)  # as in an attention mask
        self._first_digest = None if is_built_in else codec.digest(model)
        self._is_idle = False

    def check_round(self, before: Arrays, after: Arrays, returned: Mapping[str, Any], has_results: bool) -> None:
        """Refuse a model that `train` has returned in place of metrics, or has left with NaN or infinity.

        `before` and `after` are `state.model` as it was at those times.
        """
        if _is_model(returned, before, is_set=after is not before):
            raise _not_metrics(self._strategy, "train", "the model")
        for where, places in _not_finite(after).items():
            allowed = self._infinite.get(where)
            if allowed is None or allowed.shape != places.shape or (places & ~allowed).any():
                raise CoveyError(
                    f"{self._name} has left NaN or infinity in {locate(where)} of state.model, so the round was not "
                    "committed. Lower the server's step, and bound what it takes from the clients' metrics"
                )
        self._is_idle = has_results and after is before

    def check_last_round(self, state: RunState) -> None:
        """Refuse to end with the first model, if `train` has had results and has never put them into it."""
        if not (self._is_idle and self._first_digest) or any(rest.any() for rest in state.remainder.values()):
            return
        if codec.digest(state.model) == self._first_digest:
            raise UsageError(f"{self._name} has never set state.model, so fit() would return the untrained model")


def _not_metrics(strategy: object, hook: str, found: str) -> UsageError:
    advice = ". The new model goes in state.model" if hook == "train" else ""
    return UsageError(
        f"{type(strategy).__name__}.{hook}() returns a dict of metrics, such as the `metrics` of what it has "
        f"gathered, not {found}{advice}"
    )


def _is_model(returned: Mapping[str, Any], model: Arrays, is_set: bool) -> bool:
    """Whether it has the model's names and shapes. A model of single numbers may be logged, once it has been set."""
    if not (isinstance(model, dict) and model and returned.keys() == model.keys()):
        return False
    try:
        shapes = _shapes(nested.plain(returned))
    except UnsupportedValue:  # logging says so
        return False
    return shapes == _shapes(model) and (not is_set or any(shapes.values()))


def _shapes(value: Value) -> dict[Where, tuple[int, ...]]:
    return {where: np.shape(leaf) for where, leaf in flatten(value).items()}


def _not_finite(model: Value) -> dict[Where, Array]:
    """For each array that has NaN or infinity, the mask of those elements."""
    found = {}
    for where, leaf in flatten(nested.plain(model)).items():
        if isinstance(leaf, str | bytes | int) or is_integral(dtype_name(np.asarray(leaf).dtype) or ""):
            continue
        is_finite = np.isfinite(leaf)
        if not is_finite.all():
            found[where] = np.asarray(~is_finite)
    return found
