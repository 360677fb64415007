"""Keeping a model in float32 on the server while its clients train it in 16 bits.

A round's mean update is often smaller than one step of a 16-bit float, and rounding would lose it. So the state holds
the model as clients get it, and beside it the remainder that rounding has left. Their sum is the float32 model.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from covey.core.errors import CoveyError
from covey.core.values.arrays import Arrays
from covey.core.values.nested import Value, Where, locate
from covey.federated.aggregate.differences import find_variances
from covey.federated.aggregate.layout import flatten, is_half, replace_leaves, widen
from covey.federated.journal.state import RunState


@contextmanager
def in_float32(state: RunState) -> Iterator[None]:
    """Let a strategy move `state.model` in float32, from where the clients start. Then add the remainder, and round."""
    sent = state.model
    halves = {where: leaf for where, leaf in flatten(sent).items() if is_half(leaf)}
    if not halves:
        yield
        return
    state.model = widen(sent)
    try:
        yield
        moved = state.model
    finally:
        state.model = sent
    state.model, state.remainder = _rounded(moved, state.remainder, halves)


@np.errstate(over="ignore", under="ignore")
def _rounded(model: Value, old: Arrays, halves: dict[Where, Value]) -> tuple[Value, Arrays]:
    """The model plus the old remainder, in the dtypes of `halves`; and the new remainder."""
    flat = flatten(model)
    variances = find_variances(flat)
    rounded, remainder = {}, {}
    for where in [where for where in halves if where in flat]:
        name, dtype = locate(where), halves[where].dtype
        moved = np.asarray(flat[where], np.float32)
        exact = np.asarray(moved + old.get(name, 0))
        if where in variances:  # one that has collapsed is smaller than what was left of its old value
            exact = np.where(exact > 0, exact, moved)
        rounded[where] = exact.astype(dtype)
        is_finite = np.isfinite(rounded[where])
        if not (is_finite.all() or (is_finite | (rounded[where] == halves[where])).all()):  # it may have been so
            raise CoveyError(
                f"{name} has grown too large for the model's dtype, {dtype}; lower the learning rate or the noise"
            )
        remainder[name] = np.subtract(
            exact, rounded[where].astype(np.float32), out=np.zeros_like(exact), where=is_finite
        )
    return replace_leaves(model, rounded), remainder
