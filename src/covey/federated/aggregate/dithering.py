"""Rounding the mean of 16-bit models so that small updates add up, in a loop of the app's own.

Such a loop keeps only what `gather` returns, and a mean that is rounded to nearest never moves by less than half a
step. So each weight is rounded up in that share of the rounds which its fraction of a step says. The thresholds follow
the golden ratio, which spreads them evenly over any stretch of rounds, and there is nothing to keep for a resume.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import Array, dtype_named
from covey.core.values.nested import Value, locate
from covey.federated.aggregate.accumulator import Accumulator
from covey.federated.aggregate.layout import Layout, flatten, replace_leaves, widen
from covey.federated.aggregate.robust.rules import Robust
from covey.federated.aggregate.sums import Mean
from covey.federated.client import Result
from covey.federated.position import RunPosition

_GOLDEN = (math.sqrt(5) - 1) / 2
_SUM_ERROR = 2.0**-19  # relative, of a mean in float32. It must not move a weight on which all clients agree


def dither(wide: Value, narrow: Layout, position: RunPosition) -> Value:
    """Round a value that has been widened to float32 back to the dtypes of `narrow`."""
    rounded, wide_leaves = {}, narrow.widened().leaves
    for where, array in flatten(wide).items():
        if narrow.leaves[where] != wide_leaves[where]:
            rng = np.random.default_rng([position.seed, position.call, zlib.crc32(locate(where).encode())])
            thresholds = (rng.random(np.shape(array), np.float32) + position.round * _GOLDEN % 1) % 1
            rounded[where] = _rounded(np.asarray(array), narrow.leaves[where].dtype, thresholds)
            if not np.isfinite(rounded[where]).all():  # which no mean of finite values does to it
                raise UsageError("the noise is too large for the model's dtype; lower clip, or allow a larger epsilon")
    return replace_leaves(wide, rounded)


@np.errstate(all="ignore")
def _rounded(exact: Array, dtype: str, thresholds: Array | float) -> Array:
    nearest = exact.astype(dtype_named(dtype))
    rest = exact - nearest.astype(np.float32)
    other = np.nextafter(nearest, np.copysign(np.inf, rest).astype(nearest.dtype))
    share = rest / (other.astype(np.float32) - nearest.astype(np.float32))
    moves = np.isfinite(nearest) & (share > np.where(rest > 0, thresholds, 1 - thresholds))
    return np.where(moves & (np.abs(rest) > _SUM_ERROR * np.abs(exact)), other, nearest)


@dataclass(frozen=True)
class DitheredMean(Mean):
    """`Mean`, for results whose layout is known only when they are in."""

    position: RunPosition

    def finish(self, total: Accumulator, weight: float, layout: Layout) -> Value:
        return dither(super().finish(total, weight, layout.widened()), layout, self.position)


@dataclass(frozen=True)
class DitheredRobust:
    """A robust aggregate, for results whose layout is known only when they are in."""

    aggregate: Robust
    position: RunPosition

    def __call__(self, results: Mapping[int, Result]) -> Value:
        layout = Layout(next(iter(results.values())).value)
        if layout.widened() is layout:
            return self.aggregate(results)
        return dither(self.aggregate(_WidenedResults(results)), layout, self.position)


class _WidenedResults(Mapping[int, Result]):
    def __init__(self, results: Mapping[int, Result]) -> None:
        self._results = results

    def __getitem__(self, index: int) -> Result:
        result = self._results[index]
        return replace(result, value=widen(result.value))

    def __iter__(self) -> Iterator[int]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)
