"""The aggregates that are sums, which can be added up as results arrive and never hold them all."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from covey.core.values.arrays import Array, dtype_named, is_integral
from covey.core.values.nested import Value
from covey.federated.aggregate.accumulator import Accumulator, PlainSum, QuickWeightedSum, WeightedSum
from covey.federated.aggregate.layout import Layout


class Summation(ABC):
    """The base of the aggregates that are sums. Its attributes say which accumulators it adds with.

    A group's updates go into a `partial`, which then goes into the `total` as if it were one update. An outlier, which
    the partial might not hold, goes straight into the total after it.
    """

    partial: ClassVar[type[Accumulator]]
    total: ClassVar[type[Accumulator]]
    weighted: ClassVar[bool]
    python_int: ClassVar[str]
    wraps: ClassVar[bool] = False

    @abstractmethod
    def finish(self, total: Accumulator, weight: float, layout: Layout) -> Value:
        """Turn the total, which this may overwrite, into a value laid out as `layout`."""


@dataclass(frozen=True)
class Mean(Summation):
    """The weighted mean. Arrays keep their dtype and shape; integers are rounded to nearest."""

    partial = QuickWeightedSum
    total = WeightedSum
    weighted = True
    python_int = "float64"

    @np.errstate(under="ignore")
    def finish(self, total: Accumulator, weight: float, layout: Layout) -> Value:
        means = {}
        for where, wide in total.arrays.items():
            dtype = layout.leaves[where].dtype
            if dtype == "float32":  # the usual case, in one pass
                means[where] = np.divide(wide, weight, out=np.empty(wide.shape, dtype), casting="same_kind")
            else:
                wide /= weight
                means[where] = narrow(wide, dtype)
        return layout.fill(means)


@dataclass(frozen=True)
class Sum(Summation):
    """The plain sum, which ignores weights: int64 for integers and booleans, float64 for floats."""

    partial = total = PlainSum
    weighted = False
    python_int = "int64"

    def finish(self, total: Accumulator, weight: float, layout: Layout) -> Value:
        return layout.fill(total.arrays)


class WrappingSum(Sum):
    """Adds integers modulo 2^64, as masks need."""

    wraps = True


def narrow(wide: Array, name: str) -> Array:
    """Round a float64 array, which this may overwrite, to the nearest values of the named dtype."""
    if is_integral(name):
        np.rint(wide, out=wide)
    if name in ("int64", "uint64"):  # the largest values round up to a float64 beyond the range
        np.clip(wide, np.iinfo(name).min, np.nextafter(float(np.iinfo(name).max), 0), out=wide)
    return wide.astype(dtype_named(name))
