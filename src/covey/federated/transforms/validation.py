"""Checking a whole result before any of it can reach the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.core.values.arrays import dtype_name, is_integral
from covey.core.values.nested import UnsupportedValue, Value, Where, jsonable, locate, plain
from covey.federated.aggregate.accumulator import QuickWeightedSum
from covey.federated.aggregate.layout import Layout, flatten, widen
from covey.federated.aggregate.reply import Reply
from covey.federated.client import Result
from covey.federated.fleet import ExchangeTerms

# Within these limits no sum can overflow, whatever the cohort.
MAX_WEIGHT = 1e15
MAX_SUMMED = 1e280
MAX_METRICS = 10_000
MAX_REASON = 500  # characters of an exception's message, in the reason for a failure


class Refused(Exception):
    """Raised to leave one client's result out of a round, which goes on without it.

    The message is the reason. It goes to the server as it is, and is shown after the client's name, so it starts with
    a verb and holds nothing private.

    Example:
        raise Refused("sent no metric 'steps'")  # client 7 sent no metric 'steps'; its update was left out of round 12
    """


class StopRun(Refused):
    """A refusal that ends the run, because a result without this client would be a wrong one."""


class ValidResult(NamedTuple):
    """A result that has passed `vet`, in plain form, with its leaves and its layout."""

    value: Value
    flat: dict[Where, Value]
    layout: Layout | None
    weight: float
    metrics: dict[str, Any]
    outlier: bool

    def reply(self, client: int, terms: ExchangeTerms, version: bytes | None) -> Reply:
        """The reply that reports this result, without its value."""
        layout = None if terms.like else self.layout
        return Reply(client, None, None, self.weight, self.metrics, layout, None, version, self.outlier)


def vet(result: object, terms: ExchangeTerms, likely: Layout | None = None) -> ValidResult:
    """Check a result, and return it in plain form or raise `Refused`. `likely` spares building a layout again."""
    if not isinstance(result, Result):
        kind = "None" if result is None else f"a {type(result).__name__}"
        raise Refused(f"returned {kind}; a task returns Result(value, weight, metrics)")
    weight = _weight(result.weight)
    metrics = _metrics(result.metrics)
    value, layout = result.value, terms.like or likely
    flat = layout.fits_as_model(value) if layout else None
    if flat is None:
        try:
            value = plain(value)
        except UnsupportedValue as error:
            raise Refused(f"sent {error}") from None
        flat = flatten(value)
        if terms.like and terms.like.narrow and terms.like.narrow.fits(flat):
            value = widen(value)
            flat = flatten(value)
        if terms.wants_layout and not (layout and layout.fits(flat)):
            counter = terms.like or terms.summation
            layout = Layout(value, counter.python_int if counter else "int64")
            if terms.like:
                raise Refused((terms.like.narrow or terms.like).objection_to(layout))
    largest = 0.0
    for where, thing in flat.items():
        # The quickest pass over an array that NaN, infinity and huge numbers would all show in.
        if type(thing) is np.ndarray and thing.dtype.char in "fd" and np.vdot(thing, thing) < 1e38:
            continue
        try:
            largest = max(largest, _largest(thing, terms))
        except Refused as problem:
            raise Refused(f"sent {problem} in {locate(where)}") from None
    outlier = bool(terms.summation and terms.summation.weighted and not QuickWeightedSum.suits(largest, weight))
    return ValidResult(value, flat, layout, weight, metrics, outlier)


def _weight(given: object) -> float:
    try:
        weight = given if type(given) in (int, float) else jsonable(plain(given))
    except UnsupportedValue:
        weight = None
    if not isinstance(weight, int | float):
        raise Refused(f"sent a {type(given).__name__} as its weight, which must be one number")
    if not 0 <= weight <= MAX_WEIGHT:
        raise Refused(f"sent the weight {weight}; a weight is a finite number from 0 to {MAX_WEIGHT:g}")
    return weight


def _metrics(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise Refused("sent metrics that are not a dict with strings as keys")
    if len(given) > MAX_METRICS:
        raise Refused(f"sent over {MAX_METRICS:,} metrics")
    try:
        return dict(jsonable(plain(given)))
    except UnsupportedValue as error:
        raise Refused(f"sent, among its metrics, {error}") from None


def _largest(thing: Value, terms: ExchangeTerms) -> float:
    """The largest magnitude in a leaf, which has to be finite and, for a sum, small enough to add."""
    if isinstance(thing, str | bytes):
        if terms.summation:
            raise Refused(f"{type(thing).__name__}, which only Collect() can gather,")
        return 0
    array = np.asarray(thing)
    integral = isinstance(thing, int) or is_integral(dtype_name(array.dtype) or "")
    if not (integral or np.isfinite(array).all()):
        raise Refused("NaN" if np.isnan(array).any() else "infinity")
    if not (terms.summation and array.size) or terms.summation.wraps:
        return 0
    number, parts = int if integral else float, (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    largest: float = max(max(number(part.max()), -number(part.min())) for part in parts)
    limit = (2**63 - 1) // terms.cohort_size if integral and not terms.summation.weighted else MAX_SUMMED
    if largest > limit:
        raise Refused(f"a number too large to add up (over {limit:.3g})")
    return largest
