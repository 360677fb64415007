"""Which of a model's arrays are trained, as the server's calls of `get_weights` have shown.

A model is a plain dict that is copied, cast and restored, so it cannot carry this itself. The process remembers the
models that it has seen, and knows one again by its very arrays, or else by their names and shapes. Calls inside tasks
are ignored, since their data could decide them.
"""

import weakref
from collections import defaultdict
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from covey.core.values.arrays import Arrays
from covey.core.values.nested import Value, Where, leaves


class ArrayRole(Enum):
    """What training does with an array."""

    TRAINED = auto()
    FROZEN = auto()  # a parameter that is not trained
    BUFFER = auto()  # no parameter at all: a constant, a counter or a statistic


_Signature: TypeAlias = frozenset[tuple[Where, tuple[int, ...]]]

_MOST_MODELS = 100

in_task = ContextVar("in_task", default=False)
in_round = ContextVar("in_round", default=False)

_by_id: dict[int, ArrayRole] = {}  # of the arrays that `get_weights` has returned, while they live
_models: list[tuple[_Signature, dict[Where, ArrayRole]]] = []  # the one that counts most comes first


def record(arrays: Arrays, roles: dict[str, ArrayRole]) -> None:
    """Remember what `get_weights` is about to return."""
    if in_task.get():
        return
    for name, array in arrays.items():
        _by_id[id(array)] = roles[name]
        weakref.finalize(array, _by_id.pop, id(array), None)
    recognise(arrays)


def recognise(value: Value) -> None:
    """If a plain value holds arrays from `get_weights`, take it for the model, under the names that they have in it.

    A resume skips rounds, so a model that is seen in one never takes the place of another.
    """
    known = {where: array for where, array in leaves(value) if id(array) in _by_id}
    if not known:
        return
    signature = frozenset((where, array.shape) for where, array in known.items())
    model = signature, {where: _by_id[id(array)] for where, array in known.items()}
    others = [other for other in _models if other[0] != signature]
    if not in_round.get():
        _models[:] = [model, *others][:_MOST_MODELS]
    elif len(others) == len(_models):
        _models[:] = [*others[: _MOST_MODELS - 1], model]


def roles_of(value: Value) -> dict[Where, ArrayRole]:
    """The roles that are known in a plain value. It may be a part of a model, or hold one among other things."""
    arrays = {where: thing for where, thing in leaves(value) if isinstance(thing, np.ndarray | np.generic)}
    found = {where: _by_id[id(array)] for where, array in arrays.items() if id(array) in _by_id}
    parts = defaultdict[Where, set[tuple[Where, tuple[int, ...]]]](set)
    for where, array in arrays.items():
        for depth in range(len(where)):
            parts[where[:depth]].add((where[depth:], array.shape))
    # A model that fits exactly says more than a later one that only shares some arrays.
    for exactly in (True, False):
        for signature, roles in _models:
            for prefix, part in parts.items():
                fits = signature == part if exactly else signature <= part or signature >= part
                if fits:
                    found = {prefix + where: roles[where] for where, _ in signature & part} | found
    return found
