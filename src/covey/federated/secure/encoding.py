"""A result as integers that a whole cohort can add modulo 2^64 without wrapping.

    the value in fixed point, times its weight | a one | the weight | each metric times the weight

The ones count the clients, which shows whether the masks have cancelled. All that follows them is in limbs.

A value takes one word of 64 bits or several. Each further word adds as much range as precision, and has room for
its own carries. Every client says how many words its result needs, and all then use the most that any has asked for.
A result's small arrays have several words anyway: they cost little, and for them nobody need say anything.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from covey.core.values.arrays import Array, is_integral
from covey.core.values.memory import private_memory
from covey.core.values.nested import Value, Where, locate
from covey.federated.aggregate import limbs
from covey.federated.aggregate.layout import Layout, flatten
from covey.federated.aggregate.sums import narrow
from covey.federated.client import Result
from covey.federated.exchange.secure_options import SecureAggregation
from covey.federated.transforms.validation import MAX_SUMMED, Refused, StopRun

# The steps are coarse, so that a client's wish says little about its values. The last spans all of float64.
WIDTHS = (1, 2, 4, 8, 16, 64)

_ROOM_BITS = 62
_INTEGER_BITS = 16  # behind the point, in a mean: a counter needs range rather than precision
_MAX_METRIC = 1e60  # times the largest weight, it still fits the limbs
_SMALL_WORDS = 4
# The smallest arrays count as small until they add up to this many values, or to this share of all.
_SMALL_VALUES, _SMALL_SHARE = 4096, 0.005


class Widths(NamedTuple):
    """How many words each value takes, in a result's small arrays and in its large ones."""

    small: int
    large: int


class Scale(NamedTuple):
    """What the server fixes before it asks: where the point lies in a value of one word, and the error allowed."""

    clients: int
    weighted: bool
    expected: float  # the largest value, times its weight, that one word is meant for
    tolerance: float
    small_words: int

    @classmethod
    def of(cls, options: SecureAggregation, clients: int, weighted: bool, clip: float | None) -> "Scale":
        """Clipped values have a known range, so one word does for all of them."""
        expected = float(clip or options.max_value) * (float(options.max_weight) if weighted else 1)
        return cls(clients, weighted, expected, float(options.tolerance), 1 if clip else _SMALL_WORDS)

    def is_exact(self, dtype: str) -> bool:
        """Whether values are added as they are, as in a sum of integers."""
        return is_integral(dtype) and not self.weighted

    def points(self, dtype: str, words: int) -> range:
        """For each word, from the most significant on, the power of two by which it multiplies a value."""
        word_bits = _ROOM_BITS - (self.clients - 1).bit_length()
        usual = math.floor(math.log2(2**_ROOM_BITS / (self.clients * self.expected)))
        first = (_INTEGER_BITS if is_integral(dtype) else usual) - (words - 1) * word_bits // 2
        return range(first, first + words * word_bits, word_bits)

    def widths_for(self, result: Result, layout: Layout) -> Widths:
        """The fewest words that hold a result. The reasons for a refusal go to the server, so they name no value."""
        small, widths = _small_arrays(layout, self), {"small": self.small_words, "large": 1}
        for where, thing in flatten(result.value).items():
            dtype, array = layout.leaves[where].dtype, np.asarray(thing)
            if dtype in ("str", "bytes") or dtype.startswith("complex"):
                raise Refused(f"has {dtype} in {locate(where)}, and secure aggregation adds only real numbers")
            largest = max(float(array.max()), -float(array.min())) if array.size else 0
            if self.is_exact(dtype):
                if largest >= 2**63 / self.clients:
                    raise StopRun(f"has an integer in {locate(where)} too large for a sum in 64 bits; send a float")
            elif largest > MAX_SUMMED:
                raise StopRun(f"has a number in {locate(where)} too large to add up (over {MAX_SUMMED:g})")
            elif largest and self.weight_of(result):
                size = "small" if where in small else "large"
                widths[size] = max(widths[size], self._words_for(dtype, largest, self.weight_of(result)))
        return Widths(**widths)

    def weight_of(self, result: Result) -> float:
        """What a result's values are multiplied by: its weight in a mean, and 1 in a sum."""
        return result.weight if self.weighted else 1

    def _words_for(self, dtype: str, largest: float, weight: float) -> int:
        """If each client's rounding is within the tolerance times its own weight, the mean is within the tolerance."""
        allowed = 0.25 if is_integral(dtype) else self.tolerance
        error_bits = math.log2(weight) + math.log2(allowed) + min(math.log2(largest), 0)
        size_bits = math.log2(weight) + math.log2(largest) + math.log2(self.clients)
        for words in WIDTHS:
            points = self.points(dtype, words)
            if size_bits + points[0] <= _ROOM_BITS + 0.5 and -points[-1] <= error_bits:
                return words
        return WIDTHS[-1]


class SumTotals(NamedTuple):
    """What a sum holds beside the value."""

    clients: int
    weight: float
    metrics: dict[str, float]


class Encoding:
    """Where each part of a result lies in the vector that is masked. The clients and the server build the same one."""

    def __init__(self, scale: Scale, layout: Layout, metrics: Sequence[str], widths: Widths) -> None:
        self.metrics = list(metrics)
        self.widths = widths
        self._scale = scale
        self._layout = layout
        self._places: dict[Where, tuple[slice, int]] = {}  # each array's span, and its words for a value
        self._end = 0
        small = _small_arrays(layout, scale)
        for where in layout.spans()[0]:
            dtype, shape = layout.leaves[where]
            words = 1 if scale.is_exact(dtype) else widths.small if where in small else widths.large
            start = self._end
            self._end += words * math.prod(shape)
            self._places[where] = slice(start, self._end), words
        self.length = self._end + 1 + limbs.COUNT * (1 + len(metrics))

    @np.errstate(under="ignore")
    def encode(self, result: Result) -> Array:
        """Turn a result into its vector. Values are rounded towards zero, so a clipped update never grows."""
        vector = np.frombuffer(private_memory(8 * self.length), np.int64)  # aligned, for the masks' sake
        flat = flatten(result.value)
        for where, (span, words) in self._places.items():
            dtype, part = self._layout.leaves[where].dtype, np.ravel(flat[where])
            points, weight = self._scale.points(dtype, words), self._scale.weight_of(result)
            if self._scale.is_exact(dtype):
                vector[span] = part
            elif words == 1:
                np.multiply(part, math.ldexp(weight, points[0]), out=vector[span], dtype=np.float64, casting="unsafe")
            else:
                rest = part.astype(np.float64) * weight
                for row, point in zip(vector[span].reshape(words, len(part)), points, strict=True):
                    row[:] = np.ldexp(rest, point)
                    rest -= np.ldexp(row, -point)
        exact, mine = Fraction(result.weight), numbers_among(result.metrics)
        tail = [exact, *(exact * Fraction(mine.get(name, 0)) for name in self.metrics)]
        vector[self._end] = 1
        vector[self._end + 1 :] = limbs.split(tail).ravel()
        return vector

    def total(self, vector: Array) -> SumTotals:
        """Read the number of clients, their total weight and the metrics' means from a sum."""
        weight, *sums = limbs.join(vector[self._end + 1 :])
        means = [float(total / weight) if weight else math.nan for total in sums]
        return SumTotals(int(vector[self._end]), float(weight), dict(zip(self.metrics, means, strict=True)))

    @np.errstate(under="ignore")
    def decode(self, vector: Array, weight: float, into: Layout | None = None) -> Value:
        """Read the value from a sum. A mean is divided by the total weight, and gets the dtypes of `into`, if given."""
        arrays, into = {}, into or self._layout
        for where, (span, words) in self._places.items():
            dtype, shape = self._layout.leaves[where]
            part = vector[span]
            if not self._scale.is_exact(dtype):
                rows, points = part.reshape(words, math.prod(shape)), self._scale.points(dtype, words)
                part = np.ldexp(rows[0], -points[0])
                for row, point in zip(rows[1:], points[1:], strict=True):
                    part += np.ldexp(row, -point)
            if self._scale.weighted:
                part = narrow(part / weight, into.leaves[where].dtype)
            arrays[where] = part.reshape(shape)
        return self._layout.fill(arrays)


def numbers_among(metrics: Any) -> dict[str, float]:
    """The metrics that can be added up. One that is too large counts as not finite."""
    return {name: x for name, x in metrics.items() if isinstance(x, int | float) and abs(x) < _MAX_METRIC}


def _small_arrays(layout: Layout, scale: Scale) -> set[Where]:
    """Chosen from the layout alone, so that everybody finds the same."""
    spans, _ = layout.spans(lambda _, dtype: not scale.is_exact(dtype))
    sizes = {where: span.stop - span.start for where, span in spans.items()}
    left, small = max(_SMALL_VALUES, _SMALL_SHARE * sum(sizes.values())), set()
    for where in sorted(sizes, key=sizes.__getitem__):
        left -= sizes[where]
        if left >= 0:
            small.add(where)
    return small
