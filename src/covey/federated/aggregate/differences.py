"""A result as one vector: how far it has moved from the model that it was trained from."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import Array, is_integral
from covey.core.values.nested import Value, Where, locate, plain
from covey.federated.aggregate.layout import Layout, flatten, leaf_of, widen
from covey.federated.aggregate.sums import narrow

# What torch, Keras and Flax call the statistics of batch normalisation.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance", "batch_stats")
# A name that ends in a variance, or in the wrappers that Flax NNX and Haiku put around one.
_VARIANCE = re.compile(r"(?<![a-z])(?<!log_)(var|variance)(|:0|\.value|_ema\.average|_ema\.hidden)$")


def dotted(where: Where) -> str:
    """An array's name, as patterns match it."""
    return ".".join(map(str, where))


def check_patterns(option: str, patterns: Sequence[str]) -> None:
    """Refuse what is not a list of patterns for the names of arrays."""
    is_list = isinstance(patterns, Collection) and not isinstance(patterns, str)
    if not (is_list and all(isinstance(pattern, str) for pattern in patterns)):
        raise UsageError(f"{option}= takes a list of patterns, such as ['*.ema'], not {patterns!r}")


def find_variances(places: Iterable[Where]) -> set[Where]:
    """The arrays that are named as variances, and are among the known statistics or have a mean beside them."""
    names = {dotted(where): where for where in places}
    variances = set()
    for name, where in names.items():
        if "var" in name:
            with_mean = _VARIANCE.sub(r"mean\2", name)
            if with_mean != name and (with_mean in names or not is_learned(where, "float")):
                variances.add(where)
    return variances


def is_learned(where: Where, dtype: str) -> bool:
    """Whether an array follows a gradient.

    Counters and statistics do not, and a step beyond their mean can make a variance negative.
    """
    return not is_integral(dtype) and not any(word in str(step) for step in where for word in _STATISTICS)


def find_origin(arguments: Value, like: Layout) -> dict[Where, Value]:
    """Find the model among a task's arguments: the arrays of the one that most resembles the results."""
    args, kwargs, *_ = arguments
    like = like.narrow or like
    candidates = [
        {
            where: thing
            for where, thing in flatten(argument).items()
            if isinstance(thing, np.ndarray | np.generic) and like.leaves.get(where) == leaf_of(thing, "")
        }
        for argument in (*args, *kwargs.values())
    ]
    return max(candidates, key=len, default={})


def norm(vector: Array) -> float:
    """The Euclidean norm, without overflow, and without BLAS, whose last bits depend on its threads."""
    largest = float(np.abs(vector).max(initial=0))
    with np.errstate(under="ignore"):
        return largest and largest * math.sqrt(np.square(vector / largest).sum())


class Differences:
    """Turns the chosen leaves of a value into a float64 vector, less the origin where that has them, and back.

    By default those are chosen that follow a gradient, which counters, statistics and variances do not.
    """

    def __init__(
        self, like: Layout, origin: Mapping[Where, Value], chosen: Callable[[Where, str], bool] | None = None
    ) -> None:
        for where in sorted(like.leaves, key=repr):
            dtype = like.leaves[where].dtype
            if dtype in ("str", "bytes") or dtype.startswith("complex"):
                raise UsageError(f"{locate(where)} holds {dtype}, and this works on real numbers only")
        variances = set() if chosen else find_variances(like.leaves)
        self.spans, self.size = like.spans(chosen or (lambda at, dtype: is_learned(at, dtype) and at not in variances))
        self._like = like
        self._origin = origin

    @classmethod
    def around(cls, model: Value, chosen: Callable[[Where, str], bool] | None = None) -> "Differences":
        """For values that have the layout of `model`, with that as their origin."""
        return cls(Layout(model), flatten(model), chosen)

    @np.errstate(over="ignore")  # which gives infinity, and that is refused
    def of(self, value: Value) -> Array:
        """The chosen leaves of a value, less the origin, as one vector."""
        vector, flat = np.empty(self.size), flatten(value)
        for where, span in self.spans.items():
            part = vector[span].reshape(self._like.leaves[where].shape)
            part[...] = flat[where]
            if where in self._origin:
                part -= self._origin[where]
        return vector

    @np.errstate(over="ignore", under="ignore")
    def applied(self, vector: Array, rest: Mapping[Where, Value]) -> Value:
        """The origin moved by `vector`, in the dtypes of the layout. Leaves that are not chosen come from `rest`."""
        arrays = {where: np.asarray(thing) for where, thing in rest.items()}
        for where, span in self.spans.items():
            dtype, shape = self._like.leaves[where]
            moved = vector[span].reshape(shape).astype(np.float64)
            if where in self._origin:
                moved += self._origin[where]
            if is_integral(dtype):  # noise may have pushed it out of range
                np.clip(moved, *_range(dtype), out=moved)
            arrays[where] = narrow(moved, dtype)
        return self._like.fill(arrays)


def get_update(model: Value, trained: Value) -> Array:
    """Return `trained` minus `model`, as one float64 vector.

    It covers the arrays that follow a gradient, and so no integers and no statistics of a normalisation layer.

    Args:
        model: Where training started.
        trained: A value with the same names and shapes.

    Example:
        length = np.linalg.norm(get_update(state.model, trained.value))
    """
    return Differences.around(plain(model)).of(plain(trained))


def apply_update(model: Value, update: Array, trained: Value) -> Value:
    """Return a new model: `model` plus `update`. Arrays keep their dtypes, except that 16-bit floats become float32.

    Args:
        model: Where training started.
        update: A vector in the order of `get_update`.
        trained: Gives the arrays that an update does not cover.

    Example:
        state.model = apply_update(state.model, 0.5 * get_update(state.model, trained.value), trained.value)
    """
    differences, update = Differences.around(widen(plain(model))), np.asarray(update)
    if update.shape != (differences.size,):
        raise UsageError(f"an update of this model has shape ({differences.size},), not {update.shape}")
    return differences.applied(update, flatten(widen(plain(trained))))


def _range(dtype: str) -> tuple[float, float]:
    if dtype == "bool":
        return 0, 1
    bits = int(dtype.rpartition("int")[2]) - (dtype[0] == "i")
    return -(2.0**bits) if dtype[0] == "i" else 0, 2.0**bits - 1
