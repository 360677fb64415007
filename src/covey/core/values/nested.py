"""Values: arrays, bytes and JSON values, nested in dicts, lists and tuples.

They are all that a run sends or stores, which is why nothing ever has to be unpickled.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import as_array, dtype_name

Value: TypeAlias = Any
Where: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 32
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class UnsupportedValue(UsageError):
    """Something is not a value that can travel. The message is a noun phrase, for the caller's own sentence."""


def plain(value: Any, where: Where = ()) -> Value:
    """Check a value and turn its tensors into arrays. A value that is plain already is returned itself."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and dtype_name(value.dtype) and value.dtype.isnative:
        # The codec keeps these two layouts only, and the order of a sum over an array follows its layout.
        return value if value.flags.forc else value.copy()
    if len(where) >= MAX_DEPTH:
        raise UnsupportedValue(f"a value nested more than {MAX_DEPTH} deep, or that contains itself")
    if isinstance(value, Mapping):
        items = {_key(key, where): plain(item, (*where, key)) for key, item in value.items()}
        same = kind is dict and all(type(key) in _ATOMS and items[key] is value[key] for key in value)
        return value if same else items
    if isinstance(value, list | tuple):
        members = [plain(item, (*where, at)) for at, item in enumerate(value)]
        if kind in (list, tuple) and all(new is old for new, old in zip(members, value, strict=True)):
            return value
        return members if isinstance(value, list) else tuple(members)
    return _converted(value, where)


def _converted(value: object, where: Where) -> Value:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    found = f"a {type(value).__name__}"
    # A table's `__array__` would drop its column names without a word.
    array = None if hasattr(value, "columns") else as_array(value)
    if array is not None:
        if dtype_name(array.dtype):
            return plain(array, where)
        found = f"an array of dtype {array.dtype}"
    elif isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    place = f" at {locate(where)}" if where else ""
    raise UnsupportedValue(f"{found}{place}; use numeric arrays, bytes and JSON values, in dicts and lists")


def _key(key: object, where: Where) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise UnsupportedValue(f"the key {key!r} in {locate(where)}; keys are strings or integers")


def locate(where: Where) -> str:
    """Name a place in a value, as in `'model'['fc1.weight']`."""
    return repr(where[0]) + "".join(f"[{step!r}]" for step in where[1:]) if where else "the value"


def leaves(value: Value, where: Where = ()) -> Iterator[tuple[Where, Value]]:
    """Everything in a plain value that is not a dict, list or tuple, with its place."""
    if type(value) is dict:
        for key, item in value.items():
            yield from leaves(item, (*where, key))
    elif type(value) in (list, tuple):
        for at, item in enumerate(value):
            yield from leaves(item, (*where, at))
    else:
        yield where, value


def map_leaves(change: Callable[[Value], Value], value: Value) -> Value:
    """A value of the same structure, with `change` applied to each leaf."""
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_leaves(change, item) for item in value])
    return change(value)


def copy(value: Value) -> Value:
    """A deep copy of a plain value. It does not use `map_leaves`, which is slower, since it runs for every task."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy("K")
    if kind is dict:
        return {key: copy(item) for key, item in value.items()}
    return kind(map(copy, value)) if kind in (list, tuple) else value


def jsonable(value: Value) -> Value:
    """A plain value with Python's numbers and lists in place of NumPy's."""

    def change(leaf: Value) -> Value:
        if isinstance(leaf, bytes) or np.iscomplexobj(leaf):
            raise UnsupportedValue("bytes or a complex number, which JSON cannot hold")
        if isinstance(leaf, np.ndarray | np.generic):
            return (leaf if leaf.dtype.kind in "biu" else leaf.astype(np.float64)).tolist()
        return leaf

    return map_leaves(change, value)
