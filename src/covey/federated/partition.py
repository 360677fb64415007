"""Split one data set among simulated clients.

Each function returns a read-only sequence that holds one array of row numbers for each client::

    rows = partition.iid(len(y), client.count)[client.index]

Every row lands in exactly one share. A split depends on its arguments alone, so clients that pass
the same ones agree on it without talking. The seed is one of them: never pass `client.seed`.
"""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covey.core.errors import UsageError
from covey.core.text.checks import whole_number

__all__ = ["by_id", "dirichlet", "iid", "shards", "skewed"]

_Indices = NDArray[np.intp]


def iid(size: int, count: int, *, seed: int = 0) -> Sequence[_Indices]:
    """Shuffle `size` rows into `count` shares whose sizes differ by one at most.

    The IID split of McMahan et al. (2017), "Communication-Efficient Learning of Deep Networks from
    Decentralized Data".
    """
    size, count = _size(size), whole_number("count", count, least=1)
    _require_rows(size, count)
    return _Shares(_generator(seed).permutation(size), _even_sizes(size, count))


def dirichlet(
    labels: ArrayLike, count: int, *, alpha: float = 0.5, min_size: int = 1, seed: int = 0
) -> Sequence[_Indices]:
    """Spread each label over `count` clients in proportions drawn from Dirichlet(`alpha`).

    A small `alpha` gives each label to a few clients; a large one approaches an IID split. Clients
    that draw fewer than `min_size` rows are topped up from those with rows to spare.

    The split of Yurochkin et al. (2019), "Bayesian Nonparametric Federated Learning of Neural Networks".
    """
    count, min_size = whole_number("count", count, least=1), whole_number("min_size", min_size, least=0)
    if not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise UsageError(
            f"alpha must be a finite number above 0, not {alpha!r}; try 0.1 for strong skew, 100 for little"
        )
    classes = _ranks("labels", labels)
    _require_rows(len(classes), count, min_size, "min_size")
    rng = _generator(seed)
    owners = _draw_owners(classes, count, float(alpha), rng)
    _top_up(owners, classes, count, min_size, rng)
    return _Shares(_shuffled_by(owners, rng), np.bincount(owners, minlength=count))


def shards(labels: ArrayLike, count: int, *, per_client: int = 2, seed: int = 0) -> Sequence[_Indices]:
    """Sort the rows by label, cut them into equal shards, and deal `per_client` shards to each client.

    A shard that straddles the end of a label holds some of the next one too.

    The "pathological non-IID" split of McMahan et al. (2017), "Communication-Efficient Learning of
    Deep Networks from Decentralized Data".
    """
    count, per_client = whole_number("count", count, least=1), whole_number("per_client", per_client, least=1)
    classes = _ranks("labels", labels)
    _require_rows(len(classes), count, per_client, "per_client")
    rng = _generator(seed)
    total = count * per_client
    shard_owners = rng.permutation(total) // per_client
    owners = np.empty_like(classes)
    owners[_shuffled_by(classes, rng)] = np.repeat(shard_owners, _even_sizes(len(classes), total))
    return _Shares(_shuffled_by(owners, rng), np.bincount(owners))


def by_id(ids: ArrayLike, count: int | None = None) -> Sequence[_Indices]:
    """Give each distinct id (a user, a writer, a hospital) one share, in the ids' sorted order.

    With a smaller `count`, whole ids are dealt out in turn, so the number of ids in a share differs
    by one at most. Rows keep their original order, which matters for data that is ordered in time.

    The natural split of Caldas et al. (2018), "LEAF: A Benchmark for Federated Settings".
    """
    owners = _ranks("ids", ids)
    if count is not None:
        count, distinct = whole_number("count", count, least=1), int(owners.max()) + 1
        if count > distinct:
            raise UsageError(
                f"cannot give {count:,} clients an id each: the number of distinct ids is {distinct:,}; "
                "use that many clients or fewer"
            )
        owners %= count
    return _Shares(np.argsort(owners, kind="stable"), np.bincount(owners))


def skewed(size: int, count: int, *, sigma: float = 1.0, min_size: int = 1, seed: int = 0) -> Sequence[_Indices]:
    """Shuffle `size` rows into `count` shares of log-normal sizes.

    Each client gets `min_size` rows, and the rest go out in proportion to weights whose logarithms
    have standard deviation `sigma`. At 0 the shares are even.

    The unbalanced split of Acar et al. (2021), "Federated Learning Based on Dynamic Regularization".
    """
    size, count = _size(size), whole_number("count", count, least=1)
    min_size = whole_number("min_size", min_size, least=0)
    if not (isinstance(sigma, numbers.Real) and 0 <= sigma < math.inf):
        raise UsageError(f"sigma must be a finite number, 0 or more, not {sigma!r}; 0 gives even shares")
    _require_rows(size, count, min_size, "min_size")
    rng = _generator(seed)
    normal = rng.standard_normal(count)
    # Weights relative to the largest cannot overflow, whatever sigma is.
    running = np.cumsum(np.exp(normal - normal.max()) ** float(sigma))
    # Rounding the cuts, not the sizes, keeps the total exact.
    cuts = np.rint(running / running[-1] * (size - count * min_size)).astype(np.intp)
    return _Shares(rng.permutation(size), min_size + np.diff(cuts, prepend=0))


class _Shares(Sequence[_Indices]):
    """Consecutive stretches of one array, so that a million clients cost no million objects."""

    def __init__(self, order: _Indices, sizes: _Indices) -> None:
        self._order = order
        self._offsets = np.concatenate(([0], np.cumsum(sizes)))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> _Indices: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Indices]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> _Indices | Sequence[_Indices]:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"no share {index} in a split of {len(self)}; pass client.count as the count")
        index %= len(self)
        # A copy, so that a task which shuffles its rows in place cannot change a cached split.
        return self._order[self._offsets[index] : self._offsets[index + 1]].copy()

    def __repr__(self) -> str:
        return f"<{len(self):,} shares of {len(self._order):,} rows>"


def _even_sizes(size: int, count: int) -> _Indices:
    sizes = np.full(count, size // count, dtype=np.intp)
    sizes[: size % count] += 1
    return sizes


def _shuffled_by(keys: _Indices, rng: np.random.Generator) -> _Indices:
    """The row numbers sorted by key, with ties in random order."""
    order = rng.permutation(len(keys))
    return order[np.argsort(keys[order], kind="stable")]


def _places(sizes: _Indices) -> _Indices:
    """Each item's place within its group, for consecutive groups: sizes 2, 3 give 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _draw_owners(classes: _Indices, count: int, alpha: float, rng: np.random.Generator) -> _Indices:
    """Draw each row's client from its label's Dirichlet proportions, by way of a Pólya urn.

    A row with `n` rows of its label before it joins one of them with probability n / (n + count * alpha),
    and otherwise picks any client. That is the same distribution, but it needs no table of labels by
    clients, and there are no proportions to underflow when alpha is tiny.
    """
    size = len(classes)
    before = _places(np.bincount(classes))
    joins = rng.random(size) < before / (before + count * alpha)
    leaders = np.arange(size)
    leaders[joins] -= 1 + rng.integers(before[joins])
    # Rows only point backwards, and each pass halves every chain, so this ends in log2(size) passes.
    further = leaders[leaders]
    while not np.array_equal(further, leaders):
        leaders, further = further, further[further]
    owners = np.empty_like(classes)
    owners[_shuffled_by(classes, rng)] = rng.integers(count, size=size)[leaders]
    return owners


def _top_up(owners: _Indices, classes: _Indices, count: int, min_size: int, rng: np.random.Generator) -> None:
    """Move just enough rows to bring every client to `min_size`. Drawing again instead might never end."""
    sizes = np.bincount(owners, minlength=count)
    lacking = np.maximum(min_size - sizes, 0)
    if not lacking.any():
        return
    spare = _shuffled_by(owners, rng)[_places(sizes) >= min_size]
    moved = rng.choice(spare, lacking.sum(), replace=False)
    # Handing them out in label order gives each taker few labels, which keeps the skew.
    takers = rng.permutation(count)
    owners[moved[np.argsort(classes[moved], kind="stable")]] = np.repeat(takers, lacking[takers])


def _ranks(name: str, values: ArrayLike) -> _Indices:
    """Replace each value by its place among the sorted distinct values."""
    column = _column(name, values)
    if column.dtype.kind not in "OT":
        _refuse_missing(name, column != column)
        return np.unique(column, return_inverse=True)[1]
    items = column.tolist()
    try:
        distinct = set(items)
        if any(map(_is_missing, distinct)):
            _refuse_missing(name, np.array([_is_missing(item) for item in items]))
        ranks = {item: rank for rank, item in enumerate(sorted(distinct))}
    except TypeError:
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
        raise UsageError(f"{name} hold {kinds} values; make them all numbers or all strings") from None
    return np.array([ranks[item] for item in items], dtype=np.intp)


def _column(name: str, values: ArrayLike) -> NDArray[Any]:
    wanted = f"{name} must hold one value for each row"
    try:
        column = np.asarray(values)
    except ValueError:
        raise UsageError(f"{wanted}, but some rows hold several; pick one for each") from None
    kind = column.dtype.kind
    if isinstance(values, list | tuple) and (kind in "US" or (kind == "f" and _may_be_rounded(column))):
        # To give a list one dtype, NumPy turns NaN into "nan", 1 into "1" and 64-bit ids into floats.
        column = np.asarray(values, dtype=object)
    if column.ndim == 0:
        raise UsageError(f"{wanted}; pass a list, an array or a column, not {type(values).__name__}")
    if column.size == 0:
        raise UsageError(f"{name} is empty, so there are no rows to split; check how the data was loaded")
    if column.size != len(column):
        advice = "for one-hot labels pass labels.argmax(axis=1)" if name == "labels" else "pass one column"
        raise UsageError(f"{wanted}, but the shape is {column.shape}; {advice}")
    if isinstance(values, np.ma.MaskedArray):
        _refuse_missing(name, np.ma.getmaskarray(values))
    return column.reshape(-1)


def _may_be_rounded(column: NDArray[Any]) -> bool:
    return column.dtype == np.float64 and bool((np.abs(column) >= 2**53).any())


def _is_missing(item: object) -> bool:
    try:
        return item is None or bool(item != item)
    except TypeError:  # pandas.NA is neither equal nor unequal to itself.
        return True


def _refuse_missing(name: str, missing: NDArray[np.bool_]) -> None:
    if missing.any():
        raise UsageError(
            f"{name} are missing (NaN or None) in {missing.sum():,} of {missing.size:,} rows, "
            f"first in row {missing.argmax()}; drop those rows or fill them in"
        )


def _require_rows(size: int, count: int, each: int = 1, option: str = "") -> None:
    if count * each <= size:
        return
    if each == 1:
        raise UsageError(f"more clients ({count:,}) than rows ({size:,}); use fewer clients or more data")
    raise UsageError(
        f"{count:,} clients with {option}={each} need {count * each:,} rows, but the data has {size:,}; "
        f"use fewer clients or a lower {option}"
    )


def _size(size: int) -> int:
    if hasattr(size, "__len__"):
        raise UsageError("size is the number of rows; pass len(data), not the data")
    return whole_number("size", size, least=0)


def _generator(seed: int) -> np.random.Generator:
    # None or a generator would give each client a different split, with rows shared or lost.
    return np.random.default_rng(whole_number("seed", seed, least=0))
