"""Noticing that an app's own arithmetic on a 16-bit model rounds its updates away.

`model - lr * gradient` in bfloat16 leaves a weight as it was unless the step is above a 256th of it. Covey cannot mend
that, but it can see in a loop's first rounds that clients keep pushing weights which never move.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import Array, dtype_name
from covey.core.values.nested import Value, Where, leaves
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.layout import flatten, is_half
from covey.federated.position import RunPosition
from covey.federated.task import Call

_ROUNDS = 8  # later on, a model may stand still because it has converged
_SAMPLED = 256  # weights of each array
_MOST_RESULTS = 32


class _Sample(NamedTuple):
    weights: Array
    pushes: Array  # the sign of the change that the clients' results ask for


class StallWatch:
    """Looks at each exchange of a run for a 16-bit model that stands still. `held` gives the run's states."""

    def __init__(self, held: Callable[[], Value]) -> None:
        self._held = held
        self._samples: defaultdict[tuple[int, int, str], list[_Sample]] = defaultdict(list)

    def check(self, call: Call, position: RunPosition, outcome: Value) -> None:
        """Raise `UsageError` if the model that this call sends has lost most of its updates so far."""
        if call.widens or not 1 <= position.round <= _ROUNDS:
            return
        model = max(map(_halves, (*call.args, *call.kwargs.values())), key=len, default={})
        sample = _sample(model, outcome) if model else None
        if not sample:
            return
        samples = self._samples[position.loop, position.call, call.task]
        samples.append(sample)
        if len(samples) == _ROUNDS and _has_stalled(samples) and self._is_all_that_is_kept(model):
            dtype = dtype_name(next(iter(model.values())).dtype)
            raise UsageError(
                f"in {_ROUNDS} rounds, most of the weights that {call.task} asks to change have not moved: the server "
                f"function's arithmetic in {dtype} rounds such small updates away. Keep the model in float32 in "
                f"run.state, and cast it to {dtype} in the task; or use a strategy's fit()"
            )

    def _is_all_that_is_kept(self, model: Mapping[Where, Array]) -> bool:
        """An app that has a float32 copy, or a remainder, loses nothing while its 16-bit model stands still."""
        held = [leaf for _, leaf in leaves(self._held()) if isinstance(leaf, np.ndarray)]
        size = sum(array.size for array in model.values())
        return sum(array.size for array in held if is_half(array)) >= size > sum(array.size for array in held) / 2


def _halves(value: Value) -> dict[Where, Array]:
    return {where: leaf for where, leaf in flatten(value).items() if is_half(leaf) and leaf.size}


def _sample(model: Mapping[Where, Array], outcome: Value) -> _Sample | None:
    """None unless the results are laid out as the model is."""
    results = (one.value for one in outcome.values()) if isinstance(outcome, Results) else [outcome]
    found = []
    for result in map(flatten, islice(results, _MOST_RESULTS)):
        if not all(getattr(result.get(where), "shape", None) == array.shape for where, array in model.items()):
            return None
        found.append(_some([result[where] for where in model]))
    if not found:
        return None
    weights, mean = _some(list(model.values())), np.mean(found, axis=0)
    is_model = np.abs(mean - weights).sum() < np.abs(mean).sum()  # or else it is a gradient, or a difference
    return _Sample(weights, np.sign(mean - weights if is_model else mean))


def _some(arrays: list[Array]) -> Array:
    return np.concatenate([array.flat[:: max(array.size // _SAMPLED, 1)].real.astype(np.float64) for array in arrays])


def _has_stalled(samples: list[_Sample]) -> bool:
    if len({len(sample.weights) for sample in samples}) > 1:
        return False
    weights, pushes = np.array([one.weights for one in samples]), np.array([one.pushes for one in samples[:-1]])
    net = np.abs(pushes.sum(axis=0))
    is_pushed = (net >= 2) & (net == np.abs(pushes).sum(axis=0))  # again and again, and never back
    is_stuck = is_pushed & (weights == weights[0]).all(axis=0)
    return bool(is_stuck.sum() > max(is_pushed.sum() / 2, len(is_stuck) / 20))
