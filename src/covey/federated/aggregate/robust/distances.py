"""The squared distance between every two rows of a table, each accurate relative to its own size.

|a - b|² = |a|² + |b|² - 2ab lets matrix products do the work, but it cancels where a and b lie much closer to each
other than to the origin. So the origin is moved to one of the rows, and any pair that still cancels is measured
again in float64 from one of the two. A client that gets itself chosen as the origin costs time, not accuracy.
"""

import math

import numpy as np

from covey.core.values.arrays import Array, dtype_name, is_integral
from covey.federated.aggregate.robust.columns import NARROWEST_BLOCK, UpdateTable

# How BLAS rounds a product depends on how it divides it among threads, and it divides none that is this small.
_TILE_ROWS = 64
_TILE_VOLUME = 400_000
# For each precision: the share of |a|² + |b|² that must survive the subtraction, and the range of a sound |a|².
_LEAST_SHARE = {np.float32: 2.0**-4, np.float64: 2.0**-16}
_SOUND = {np.float32: (1e-25, 1e36), np.float64: (1e-250, 1e250)}
_SAMPLED_COLUMNS = 32
_PAIRS_IN_MEMORY = 1 << 21


@np.errstate(all="ignore")
def squared_distances(table: UpdateTable) -> Array:
    """The matrix of squared distances between rows: in float64, or in extended precision beyond its range."""
    count = len(table)
    total: Array = np.zeros((count, count))
    for part in table.map(lambda _, values: _of_block(values), range(count), _PAIRS_IN_MEMORY // count**2):
        total = total.astype(np.result_type(total, part), copy=False)
        total += part
    # Two that are each other's nearest must tie, even where they were measured from different origins.
    return np.asarray(np.maximum(total, total.T))


def _of_block(values: Array) -> Array:
    quick = values.itemsize <= 4 and not is_integral(dtype_name(values.dtype) or "")
    precision = np.float32 if quick and values.shape[1] >= NARROWEST_BLOCK else np.float64
    distances, doubtful = _measure(values, _central_row(values), precision)
    for origin in np.flatnonzero(doubtful.any(axis=1)):
        partners = np.flatnonzero(doubtful[origin])
        if not len(partners):
            continue
        rows = np.append(origin, partners)
        pairs = np.ix_(rows, rows)
        again, still = _measure(values[rows], 0, np.float64)
        distances = distances.astype(np.result_type(distances, again), copy=False)
        distances[pairs] = np.where(still, distances[pairs], again)
        doubtful[pairs] &= still
    return distances


def _central_row(values: Array) -> int:
    """A row near the middle of the others, guessed from a few columns. Only the speed depends on the guess."""
    sample = values[:, :: math.ceil(values.shape[1] / _SAMPLED_COLUMNS)].astype(np.float64)
    return int(np.abs(sample - np.sort(sample, axis=0)[len(sample) // 2]).sum(axis=1).argmin())


def _measure(values: Array, origin: int, precision: type[np.float32 | np.float64]) -> tuple[Array, Array]:
    """The distances as seen from one row, and which of them cannot be trusted."""
    # Only extended precision holds the difference of any two 64-bit integers.
    exact = np.longdouble if values.dtype.kind in "iu" and values.itemsize == 8 else precision
    centred = np.subtract(values, values[origin], dtype=exact, casting="unsafe").astype(precision, copy=False)
    products = _gram(centred)
    least, most = _SOUND[precision]
    unsound = ~(products.diagonal() < most)
    faint = np.flatnonzero(products.diagonal() < least)
    unsound[faint] = centred[faint].any(axis=1)
    if precision is np.float64 and unsound.any():
        products, unsound[:] = _rescaled_gram(values, origin, centred), False
    scale = np.add.outer(products.diagonal(), products.diagonal())
    products *= -2
    products += scale
    scale *= _LEAST_SHARE[precision]
    doubtful = ~(products >= scale)
    doubtful[unsound] = doubtful[:, unsound] = True
    np.fill_diagonal(products, 0)
    np.fill_diagonal(doubtful, False)
    return products, doubtful


def _rescaled_gram(values: Array, origin: int, centred: Array) -> Array:
    """For float64 whose squares leave its range: bring each row near 1, and undo that in extended precision."""
    halved = ~np.isfinite(centred).all(axis=1)
    centred[halved] = values[halved] / 2 - values[origin] / 2
    _, exponents = np.frexp(np.abs(centred).max(axis=1))
    products = _gram(np.ldexp(centred, -exponents[:, None])).astype(np.longdouble)
    return np.asarray(np.ldexp(products, np.add.outer(exponents + halved, exponents + halved)))


def _gram(rows: Array) -> Array:
    """`rows @ rows.T`, from products that are too small for BLAS to use threads on."""
    count, width = rows.shape
    height = min(count, _TILE_ROWS)
    depth = min(_TILE_VOLUME // (height * (height + 1)), 256) // 8 * 8
    whole = width - width % depth
    slabs, rest = rows[:, :whole].reshape(count, -1, depth).transpose(1, 0, 2), rows[:, whole:]
    products = np.empty((count, count), rows.dtype)
    bands = [slice(at, at + height) for at in range(0, count, height)]
    for number, one in enumerate(bands):
        for other in bands[number:]:
            tile = (slabs[:, one] @ slabs[:, other].mT).sum(axis=0) + rest[one] @ rest[other].T
            products[one, other], products[other, one] = tile, tile.T
    return products
