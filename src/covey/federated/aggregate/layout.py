"""The names, shapes and dtypes in a value: what results must agree on before they can be combined."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from covey.core.errors import sample
from covey.core.values.arrays import dtype_name, dtype_named
from covey.core.values.nested import Value, Where, leaves, locate, map_leaves

_HALVES = ("float16", "bfloat16")
_WIDENED = "widened "  # in an outline, before a leaf of 16 bits that becomes float32


class Leaf(NamedTuple):
    """The dtype and the shape of one leaf of a value."""

    dtype: str  # or "str" or "bytes"
    shape: tuple[int, ...]


def leaf_of(thing: Value, python_int: str) -> Leaf:
    """Describe one leaf. Python's integers count as the dtype `python_int`."""
    if isinstance(thing, np.ndarray | np.generic):
        return Leaf(dtype_name(thing.dtype) or "", thing.shape)
    if isinstance(thing, int | float):
        return Leaf("float64" if isinstance(thing, float) else python_int, ())
    return Leaf(type(thing).__name__, ())


def flatten(value: Value) -> dict[Where, Value]:
    """The leaves of a plain value by their places, without those that are None."""
    return {where: thing for where, thing in leaves(value) if thing is not None}


def replace_leaves(value: Value, new: Mapping[Where, Value]) -> Value:
    """The value with other leaves in the given places."""
    places = (where for where, _ in leaves(value))
    return map_leaves(lambda thing: new.get(next(places), thing), value)


def is_half(thing: Value) -> bool:
    """Whether a leaf holds floats of 16 bits."""
    return isinstance(thing, np.ndarray | np.generic) and dtype_name(thing.dtype) in _HALVES


def widen(value: Value) -> Value:
    """The value with float32 in place of its 16-bit floats."""
    return map_leaves(lambda thing: thing.astype(np.float32) if is_half(thing) else thing, value)


class Layout:
    """The structure of a value, with the dtype and the shape of each leaf.

    Two layouts are equal whatever the order of their dicts, and a NumPy scalar counts as a 0-d array.

    `python_int` is the dtype that Python's integers count as: a mean of 1 and 2 should be 1.5.
    """

    def __init__(self, value: Value, python_int: str = "int64") -> None:
        self.python_int = python_int
        self.narrow: Layout | None = None  # the layout that this one is `widened` from
        self.leaves = {where: leaf_of(thing, python_int) for where, thing in flatten(value).items()}
        # True where the value had a Python number, so that one can be given back.
        self._skeleton = map_leaves(lambda thing: None if thing is None else type(thing) in (bool, int, float), value)
        # Most values are a model: a flat dict of arrays.
        flat = type(value) is dict and all(type(thing) is np.ndarray for thing in value.values())
        self._arrays = [(name, array.dtype, array.shape) for name, array in value.items()] if flat else None

    def widened(self) -> "Layout":
        """This layout with float32 for its 16-bit floats. Results that come in this one are widened to fit that."""
        if not any(leaf.dtype in _HALVES for leaf in self.leaves.values()):
            return self
        blanks = map_leaves(
            lambda thing: np.broadcast_to(np.float32(0), thing.shape) if is_half(thing) else thing, self.blank()
        )
        wide = Layout(blanks, self.python_int)
        wide.narrow = self
        return wide

    def outline(self) -> Value:
        """The layout as a value that can travel: each leaf is a string such as "float32 2 3"."""
        leaves = iter((self.narrow or self).leaves.values())

        def describe(is_number: bool | None) -> str | None:
            if is_number is None:
                return None
            dtype, shape = next(leaves)
            mark = _WIDENED if self.narrow and dtype in _HALVES else ""
            return mark + " ".join(["python"] * is_number + [dtype, *map(str, shape)])

        return map_leaves(describe, self._skeleton)

    @classmethod
    def outlined(cls, outline: Value, python_int: str) -> "Layout":
        """The layout that `outline` has described. Raises ValueError or TypeError for what is no outline."""
        bare = map_leaves(lambda leaf: leaf and str.removeprefix(leaf, _WIDENED), outline)
        layout = cls(map_leaves(_blank, bare), python_int)
        return layout if bare == outline else layout.widened()

    def blank(self) -> Value:
        """A value of this layout, all zeros, that takes no memory."""
        return map_leaves(_blank, self.outline())

    def fits_as_model(self, value: object) -> dict[Where, Value] | None:
        """The leaves of a flat dict of arrays that fits: a short cut past `plain`, `flatten` and `fits`.

        None says only that the long way must be taken.
        """
        if self._arrays is None or type(value) is not dict or len(value) != len(self._arrays):
            return None
        flat: dict[Where, Value] = {}
        for name, dtype, shape in self._arrays:
            array = flat[name,] = value.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
        return flat

    def fits(self, flat: Mapping[Where, Value]) -> bool:
        """Whether these leaves have exactly the places, dtypes and shapes of this layout."""
        return self.leaves == {where: leaf_of(thing, self.python_int) for where, thing in flat.items()}

    def spans(self, chosen: Callable[[Where, str], bool] = lambda *_: True) -> tuple[dict[Where, slice], int]:
        """Where the chosen leaves lie in one vector, in an order that equal layouts share; and its length."""
        spans, end = {}, 0
        for where in sorted(self.leaves, key=repr):
            if chosen(where, self.leaves[where].dtype):
                start, end = end, end + math.prod(self.leaves[where].shape)
                spans[where] = slice(start, end)
        return spans, end

    def fill(self, arrays: Mapping[Where, Value]) -> Value:
        """Build a value of this layout from an array for each leaf."""
        members = (arrays[where] for where in self.leaves)
        return map_leaves(
            lambda is_number: None if is_number is None else next(members).item() if is_number else next(members),
            self._skeleton,
        )

    def objection_to(self, other: "Layout") -> str:
        """Say how a client's layout departs from this one."""
        if not other.leaves:
            return "sent no value"
        missing = sample([locate(where) for where in self.leaves if where not in other.leaves], 3)
        extra = sample([locate(where) for where in other.leaves if where not in self.leaves], 3)
        if () in other.leaves and () not in self.leaves:
            extra = "a bare value"
        if missing and extra:
            return f"sent {extra}, expected {'a bare value' if () in self.leaves else missing}"
        if missing or extra:
            return f"did not send {missing}" if missing else f"sent {extra}, which was not expected"
        where, wanted = next(item for item in self.leaves.items() if item[1] != other.leaves[item[0]])
        found = other.leaves[where]
        if found.shape != wanted.shape:
            return f"sent {locate(where)} with shape {found.shape}, expected {wanted.shape}"
        return f"sent {locate(where)} with dtype {found.dtype}, expected {wanted.dtype}"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.leaves == other.leaves)

    def __hash__(self) -> int:
        return hash(frozenset(self.leaves.items()))


def _blank(leaf: str | None) -> Value:
    match None if leaf is None else str.split(leaf):
        case None:
            return None
        case ["str" | "bytes" as kind]:
            return "" if kind == "str" else b""
        case ["python", dtype]:
            return 0.0 if dtype == "float64" else 0
        case ["widened", _, *shape]:
            return _blank(" ".join(["float32", *shape]))
        case [dtype, *shape]:
            return np.broadcast_to(np.zeros((), dtype_named(dtype)), [int(length) for length in shape])
    raise ValueError(leaf)
