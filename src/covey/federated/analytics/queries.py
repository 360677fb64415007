"""The server's half of the queries. Each is a sum, so each can be secure.

They take a call of a task that returns `Result(table)`, and `gather`'s options for the cohort. Missing
values are left out. Unless `min_clients` says otherwise, every client that is asked has to answer, and 3 at least.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from covey.core import checks
from covey.core.arrays import Array
from covey.core.errors import CoveyError, UsageError
from covey.core.values import Value
from covey.federated import limbs
from covey.federated.aggregate.sums import Sum
from covey.federated.analytics.summaries import Counts, Moments
from covey.federated.privacy.options import CentralDP
from covey.federated.run import Run
from covey.federated.strategies.strategy import cohort_size
from covey.federated.tally import Gathered
from covey.federated.task import Call
from covey.federated.wrapping import Step

_FEWEST_CLIENTS = 3
_OPTIONS = ("clients", "fraction", "min_clients", "deadline", "secure", "privacy")
_BINS, _PASSES = 256, 2


def describe(run: Run, call: Call, columns: Iterable[str], **options: Any) -> dict[str, dict[str, float]]:
    """Each column's `count`, `missing`, `mean`, `variance` and `std`, over all rows. The variance divides by n - 1."""
    return _describe(run, call, _names(columns), options)[0]


def histogram(run: Run, call: Call, edges: Mapping[str, ArrayLike], **options: Any) -> dict[str, Array]:
    """Each column's counts between its rising edges, as `numpy.histogram` gives them. It takes `privacy=` too."""
    closed = {}
    for name in _names(edges if isinstance(edges, Mapping) else ""):
        try:
            closed[name] = own = np.array(edges[name], np.float64)
        except (TypeError, ValueError):
            own = np.empty(0)
        if own.ndim != 1 or len(own) < 2 or not (own[1:] > own[:-1]).all():
            raise UsageError(f"the edges for {name!r} must be two or more rising numbers, such as [0, 18, 65, 120]")
        own[-1] = np.nextafter(own[-1], math.inf)  # the last bin holds its upper edge
    return {name: counts[1:-1] for name, counts in _count(run, call, closed, options).items()}


def quantiles(
    run: Run, call: Call, columns: Iterable[str], q: Iterable[float] = (0.25, 0.5, 0.75), **options: Any
) -> dict[str, list[float]]:
    """Each column's quantiles, in the order of `q`, from three exchanges with the same clients.

    The mean and deviation bound each quantile, and two histograms narrow that to 1/65,536 of the range.
    The roundest number in there is given.
    """
    shares = [checks.number("a quantile", share, above=0, below=1) for share in (q if isinstance(q, Iterable) else [q])]
    stats, clients = _describe(run, call, _names(columns), options)
    options = {**options, "clients": clients, "fraction": None, "min_clients": len(clients)}
    bounds = {name: [_bounds(own, share) for share in shares] for name, own in stats.items() if own["count"]}
    for _ in range(_PASSES if bounds and shares else 0):
        edges = {name: np.unique([np.linspace(*pair, _BINS + 1) for pair in own]) for name, own in bounds.items()}
        for name, counts in _count(run, call, edges, options).items():
            below = counts.cumsum()
            bins = np.searchsorted(below, np.multiply(shares, below[-1]))
            lows, highs = np.transpose(bounds[name])
            inside = (edges[name].searchsorted(lows) < bins) & (bins <= edges[name].searchsorted(highs))
            if below[-1] != stats[name]["count"] or not inside.all():
                raise CoveyError(f"the column {name!r} has changed; quantiles() asks three times, for the same table")
            bounds[name] = [(edges[name][at - 1], edges[name][at]) for at in bins]
    unknown = [(math.nan, math.nan)] * len(shares)
    return {name: [_roundest(float(low), float(high)) for low, high in bounds.get(name, unknown)] for name in stats}


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`. If rows hold round numbers, that is the row's own."""
    if low <= 0 <= high:
        return 0.0
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number <= high), middle)


def _bounds(stats: Mapping[str, float], share: float) -> tuple[float, float]:
    """By Cantelli's inequality, with a little to spare."""
    mean, deviation, odds = stats["mean"], stats["std"] if stats["count"] > 1 else 0, math.sqrt(share / (1 - share))
    spare = 4 * math.ulp(mean)
    return mean - 1.001 * deviation / odds - spare, mean + 1.001 * deviation * odds + spare


def _describe(
    run: Run, call: Call, names: list[str], options: Mapping[str, Any]
) -> tuple[dict[str, dict[str, float]], list[int]]:
    if options.get("privacy"):
        raise UsageError("only histogram() takes privacy=: a sum of values has no bound for the noise to cover")
    like = [np.empty((4, limbs.COUNT), np.int64)] * len(names)
    gathered, stats = _add_up(run, call, Moments(names), like, options), {}
    for name, sums in zip(names, gathered.value, strict=True):
        missing, count, total, squares = limbs.join(sums)
        mean = float(total / count) if count > 0 else math.nan
        variance = max(float((squares - total**2 / count) / (count - 1)), 0) if count > 1 else math.nan
        own = {"count": int(count), "missing": int(missing), "mean": mean}
        stats[name] = own | {"variance": variance, "std": math.sqrt(variance)}
    return stats, gathered.clients


def _count(run: Run, call: Call, edges: dict[str, Array], options: Mapping[str, Any]) -> dict[str, Array]:
    like = {name: np.empty(len(own) + 1, np.int64) for name, own in edges.items()}
    return dict(_add_up(run, call, Counts(edges), like, options).value)


def _add_up(run: Run, call: Call, summary: Step, like: Value, options: Mapping[str, Any]) -> Gathered:
    if not isinstance(call, Call):
        raise UsageError(f"a query takes task.bind(...) of an @app.task function, not {call!r}")
    if unknown := sorted(options.keys() - _OPTIONS):
        raise UsageError(f"a query has no option {unknown[0]!r}; it takes: {', '.join(_OPTIONS)}")
    if isinstance(options.get("clients"), Iterator):  # it is read twice
        options = {**options, "clients": list(options["clients"])}
    if options.get("min_clients") is None:
        options = {**options, "min_clients": _needed(run, options)}
    return run.gather(replace(call, steps=(summary,)), like=like, aggregate=Sum(), **options)


def _needed(run: Run, options: Mapping[str, Any]) -> int | None:
    """All who are asked: a total that lacks a client looks just like a whole one."""
    if not isinstance(options.get("privacy"), CentralDP):
        return max(cohort_size(run, options), _FEWEST_CLIENTS)
    # Here the noise protects a small cohort. One that is drawn by coins has a size that nobody may know.
    return cohort_size(run, options) if options.get("fraction") in (None, 1) else None


def _names(columns: Iterable[str]) -> list[str]:
    names: Sequence[object] = [] if isinstance(columns, str) else list(dict.fromkeys(columns))
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("name the columns in a list, or for a histogram in a dict of edges: ['age', 'income']")
    return list(map(str, names))
