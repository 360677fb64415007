"""Running sums of values that share a layout, each in one buffer that processes can share.

Only elementwise operations are used, never BLAS, so the bits are the same on every processor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from covey.core.values.arrays import Array, dtype_named, is_integral
from covey.core.values.memory import ALIGNMENT, private_memory
from covey.core.values.nested import Value, Where
from covey.federated.aggregate.layout import Layout

Allocate: TypeAlias = Callable[[int], memoryview]

# Large arrays are worked through a block at a time, so that temporaries stay small and in the cache.
BLOCK = 1 << 18
_DOUBLE_BLOCK = 1 << 15  # where each value takes 20 bytes: the addend, its product and the sum


class Accumulator(ABC):
    """A running sum, which is `arrays` times `scale`. With `begun`, it goes on from what is in the memory already."""

    def __init__(self, layout: Layout, allocate: Allocate = private_memory, *, begun: bool = False) -> None:
        self.layout = layout
        spans, self.nbytes = _place(layout, self.working_dtype)
        buffer = allocate(self.nbytes)
        self.arrays: dict[Where, Array] = {
            where: np.ndarray(shape, dtype, buffer, offset) for where, dtype, shape, offset in spans
        }
        self._scale: Any = buffer[:8].cast("d")
        self._begun = begun
        if not begun:
            self._scale[0] = 1

    @staticmethod
    @abstractmethod
    def working_dtype(name: str) -> type:
        """The dtype in which leaves of the named dtype are added up."""

    @abstractmethod
    def add(self, flat: Mapping[Where, Value], weight: float) -> None:
        """Add one value, given as its leaves."""

    @property
    def scale(self) -> float:
        """The factor by which `arrays` must be multiplied to give the sum."""
        return float(self._scale[0])

    def _blocks(self, flat: Mapping[Where, Value], size: int = BLOCK) -> Iterator[tuple[Array, Value]]:
        """Pair each block of ours with the same block of an addend."""
        for where, ours in self.arrays.items():
            if ours.size <= size:
                yield ours, flat[where]
            else:
                ours, theirs = ours.ravel(), flat[where].ravel()
                yield from ((ours[at : at + size], theirs[at : at + size]) for at in range(0, len(ours), size))


class PlainSum(Accumulator):
    """A sum that ignores weights, and is exact for integers."""

    @staticmethod
    def working_dtype(name: str) -> type:
        return np.int64 if is_integral(name) else _double(name)

    def add(self, flat: Mapping[Where, Value], weight: float) -> None:
        for ours, theirs in self._blocks(flat):
            if self._begun:
                ours += np.asarray(theirs).astype(ours.dtype, copy=False)
            else:
                ours[...] = theirs
        self._begun = True


class WeightedSum(Accumulator):
    """A weighted sum in double precision."""

    @staticmethod
    def working_dtype(name: str) -> type:
        return _double(name)

    @np.errstate(under="ignore")  # whatever the app has set
    def add(self, flat: Mapping[Where, Value], weight: float) -> None:
        for ours, theirs in self._blocks(flat, _DOUBLE_BLOCK):
            scaled = np.empty_like(ours) if self._begun else ours
            scaled[...] = theirs
            scaled *= weight
            if self._begun:
                ours += scaled
        self._begun = True


class QuickWeightedSum(Accumulator):
    """A weighted sum at a third of the cost of `WeightedSum`, for a short run of addends that `suits` admits.

    It stays in float32 where that is all the addends have, and keeps the sum in units of the latest
    weight, as in Horner's rule: rescale, then add, both in place. Each step rounds to float32.
    """

    @staticmethod
    def working_dtype(name: str) -> type:
        return np.float32 if "float" in name and dtype_named(name).itemsize <= 4 else _double(name)

    @staticmethod
    def suits(largest: float, weight: float) -> bool:
        """Whether an addend is within the bounds that keep a group's sum far inside the range of float32."""
        return largest < 2.0**64 and 2.0**-16 <= weight <= 2.0**32

    @np.errstate(under="ignore")
    def add(self, flat: Mapping[Where, Value], weight: float) -> None:
        ratio = self.scale / weight
        for ours, theirs in self._blocks(flat):
            if not self._begun:
                ours[...] = theirs
                continue
            if ratio != 1:
                ours *= ratio
            ours += theirs
        self._scale[0] = weight
        self._begun = True


def _double(name: str) -> type:
    return np.complex128 if name.startswith("complex") else np.float64


@lru_cache(maxsize=32)
def _place(layout: Layout, working_dtype: Callable[[str], type]) -> tuple[list[tuple[Any, ...]], int]:
    """Give each leaf its dtype, shape and offset, after the scale and in an order that equal layouts share."""
    spans, offset = [], ALIGNMENT
    for where in sorted(layout.leaves, key=repr):
        name, shape = layout.leaves[where]
        dtype: np.dtype[Any] = np.dtype(working_dtype(name))
        spans.append((where, dtype, shape, offset))
        offset += math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT
    return spans, offset
