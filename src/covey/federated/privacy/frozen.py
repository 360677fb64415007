"""The arrays of a model that noise must leave alone, and the variances that it must leave positive.

Both follow from what the server knows before it asks: its model, and the options. So neither costs any privacy.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.values.arrays import dtype_name, is_integral
from covey.core.values.nested import Value, Where, locate
from covey.federated.aggregate.differences import dotted, find_variances, is_learned
from covey.federated.aggregate.layout import flatten, replace_leaves
from covey.federated.exchange.privacy_options import Privacy
from covey.federated.weights.roles import ArrayRole

# The vectors that spectral normalisation updates in each step, in torch and Keras.
_SINGULAR_VECTOR = re.compile(r"(weight_|vector_|\._)[uv]$")


class FrozenArrays(NamedTuple):
    """The arrays that stay as they are."""

    places: list[Where]
    assumed: list[Where]  # those of them that nobody has declared, so a task that changes one is told


def find_frozen(privacy: Privacy, model: Mapping[Where, Value], roles: Mapping[Where, ArrayRole]) -> FrozenArrays:
    """Find the frozen arrays, from what the options declare and what `get_weights` has shown. `model` is flat."""
    floats = [where for where, array in model.items() if not is_integral(dtype_name(array.dtype) or "")]
    statistics = [where for where in floats if not is_learned(where, "float") or _SINGULAR_VECTOR.search(dotted(where))]
    weights = set(floats).difference(statistics)
    untrained = {where for where in weights if roles.get(where, ArrayRole.TRAINED) is not ArrayRole.TRAINED}
    if untrained == weights:  # the server's copy is only for scoring, and says nothing of what clients train
        untrained = {where for where in weights if roles[where] is ArrayRole.BUFFER}
    if untrained == weights:  # it has no parameters, so its buffers are what is learned
        untrained = set()
    declared, unfrozen = _matches("frozen", privacy.frozen, model), _matches("unfrozen", privacy.unfrozen, model)
    fixed = (untrained - unfrozen) | declared
    fixed |= _of_frozen_layers(statistics, weights, fixed) - unfrozen
    places = [where for where in floats if where in fixed]
    if places and places == floats:
        raise UsageError(
            "every array of the model is frozen, so nothing would be trained; narrow the privacy option frozen=, "
            "or name what the task changes in unfrozen="
        )
    return FrozenArrays(places, [where for where in places if where not in declared])


def noisy_variances(model: Mapping[Where, Value], frozen: FrozenArrays) -> list[Where]:
    """The variances that get noise. What only has the name of one, such as its logarithm, is told by its values."""
    return [
        where
        for where in sorted(find_variances(model).difference(frozen.places), key=repr)
        if not is_learned(where, "float") or ((model[where] >= 0).all() and model[where].any())
    ]


def refuse_bare_changes(variances: Sequence[Where]) -> None:
    """Refuse noisy variances in results that are changes rather than the model itself.

    The app applies those changes, so nothing here can keep its variances positive.
    """
    if variances:
        raise UsageError(
            f"noise on a change to {locate(variances[0])} could make that variance negative. Have the task return the "
            "model itself, for Mean() with relative=True, or leave the statistics out of its result"
        )


@np.errstate(over="ignore", under="ignore")
def floored(value: Value, variances: Sequence[Where], deviation: float) -> Value:
    """Raise variances to the noise's deviation. A smaller one cannot be told from 0, and layers divide by its root."""
    flat = flatten(value)
    arrays = {where: np.asarray(flat[where]) for where in variances}
    return replace_leaves(
        value,
        {where: np.where(array < deviation, array.dtype.type(deviation), array) for where, array in arrays.items()},
    )


def _matches(option: str, patterns: Sequence[str], model: Mapping[Where, Value]) -> set[Where]:
    names = {dotted(where): where for where in model}
    found = set[Where]()
    for pattern in patterns:
        matching = [where for name, where in names.items() if fnmatchcase(name, pattern)]
        if not matching:
            has = f"It has: {sample(list(names))}" if names else "No argument of the task has the layout of like="
            raise UsageError(f"{pattern!r} in {option}= matches no array of the model. {has}")
        found.update(matching)
    return found


def _of_frozen_layers(statistics: Sequence[Where], weights: set[Where], frozen: set[Where]) -> set[Where]:
    """A statistic goes with the weights of its layer or, if that has none, of the nearest one around it."""

    def layers(where: Where) -> list[tuple[str, ...]]:
        steps = [step for step in re.split("[./]", dotted(where)) if step not in ("params", "batch_stats")]  # Flax's
        return [tuple(steps[:depth]) for depth in reversed(range(len(steps)))]

    is_frozen = defaultdict[tuple[str, ...], bool](lambda: True)
    for where in weights:
        for layer in layers(where):
            is_frozen[layer] &= where in frozen
    return {where for where in statistics if next((is_frozen[at] for at in layers(where) if at in is_frozen), False)}
