"""Averages of each column of a block, in the block's dtype. Any finite values give a finite one."""

import numpy as np

from covey.core.values.arrays import Array, dtype_name, is_integral
from covey.federated.aggregate.sums import narrow

# NumPy adds along memory, and pays for each run. With no more rows than this, turning the block is cheaper.
_FEW_ROWS = 8


def mean(values: Array) -> Array:
    """The mean of each column."""
    return _mean(values, dtype_name(values.dtype) or "")


def trimmed_mean(values: Array, cut: int) -> Array:
    """The mean of what is left without the `cut` lowest and the `cut` highest."""
    return _mean(_sorted(values)[cut : len(values) - cut], dtype_name(values.dtype) or "")


def mean_around_median(values: Array, count: int) -> Array:
    """The mean of the `count` that are closest to the median. Of two as close, the earlier row counts."""
    wide = np.longdouble if values.dtype.kind in "iu" and values.itemsize == 8 else np.float64
    ordered = _sorted(values)
    low, high = ordered[(len(values) - 1) // 2].astype(wide), ordered[len(values) // 2].astype(wide)
    # Measured from the nearer of the two middle values, which ranks alike and needs no rounded midpoint.
    gaps = values.T.astype(wide, order="C")
    above = gaps - high[:, None]
    np.maximum(np.subtract(low[:, None], gaps, out=gaps), above, out=gaps)
    del above
    closest = np.argsort(gaps, kind="stable")[:, :count]
    return mean(np.take_along_axis(values, closest.T, axis=0))


def _sorted(values: Array) -> Array:
    """NumPy sorts with vector instructions only along memory, and only 32 bits or more on most processors."""
    short = np.int32 if is_integral(dtype_name(values.dtype) or "") else np.float32
    columns = values.T.astype(short if values.itemsize < 4 else values.dtype, order="C")
    columns.sort()
    return columns.T


def _mean(values: Array, name: str) -> Array:
    count = len(values)
    if count <= _FEW_ROWS:
        values = np.ascontiguousarray(values)
    if values.itemsize < 8:
        # From +0, because a sort may give the two zeros in either order.
        return narrow(values.sum(axis=0, dtype=np.float64, initial=0) / count, name)
    low, high = values.min(axis=0), values.max(axis=0)
    if is_integral(name):
        # Float64 cannot hold such integers, but it can hold how they differ. An even base keeps halves going to even.
        base = (low >> 1 << 1).view(np.uint64)
        rise = narrow((values.view(np.uint64) - base).sum(axis=0, dtype=np.float64) / count, "uint64")
        means = (base + np.minimum(rise, high.view(np.uint64) - base)).view(values.dtype)
    else:
        means = values.sum(axis=0) / count
        overflowed = ~np.isfinite(means)
        if overflowed.any():
            means[overflowed] = (values[:, overflowed] / count).sum(axis=0)
    # Rounding must not carry a mean outside its values, or change a value on which all agree.
    return np.asarray(np.clip(means, low, high) + 0)
