"""`describe`, `histogram` and `quantiles`, on the server. Each is a sum, secure if two clients or more are asked.

They take a call of a task that returns `Result(table)`, and `gather`'s options for the cohort. Missing
values are left out. Unless `min_clients` says otherwise, every client that is asked has to answer, and 3 at least.
What rests on fewer than `min_cell` rows, or would give that away, comes as NaN, with a warning.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from covey.core.errors import CoveyError, UsageError, sample
from covey.core.text import checks
from covey.core.values.arrays import Array
from covey.core.values.nested import Value
from covey.federated.aggregate import limbs
from covey.federated.aggregate.gathered import Gathered
from covey.federated.aggregate.sums import Sum
from covey.federated.exchange.privacy_options import CentralDP
from covey.federated.exchange.secure_options import FEWEST, SecureAggregation
from covey.federated.run import Run
from covey.federated.strategies.round import cohort_size
from covey.federated.studies.analytics import repeats, suppression
from covey.federated.studies.analytics.differencing import published_columns
from covey.federated.studies.analytics.summaries import Counts, CountsAndMoments, Moments
from covey.federated.studies.analytics.suppression import MIN_CELL
from covey.federated.studies.analytics.totals import ColumnTotals, of_one_client, with_an_outlier, withheld_statistics
from covey.federated.task import Call
from covey.federated.transforms.chain import Transform

logger = logging.getLogger("covey")

_FEWEST_CLIENTS = 3
_OPTIONS = ("clients", "fraction", "min_clients", "deadline", "secure", "privacy", "min_cell")
_BINS, _PASSES = 256, 2
_MOMENTS = (np.empty((8, limbs.COUNT), np.int64), np.empty(repeats.SHAPE, np.int64))  # their layout


def describe(
    run: Run, call: Call, columns: Iterable[str], *, min_cell: int = MIN_CELL, **options: Any
) -> dict[str, dict[str, float]]:
    """Each column's `count`, `missing`, `mean`, `variance` and `std`, over all rows. The variance divides by n - 1."""
    min_cell, options = checked_min_cell(min_cell), _completed(run, options)
    totals, _ = column_totals(run, call, columns, options)
    in_full = published_columns(run).admit(totals, min_cell) | of_one_client(totals, options["secure"], min_cell)
    withheld = withheld_statistics(totals, min_cell) | {name: set(totals[name].statistics) for name in in_full}
    for name in with_an_outlier(totals, min_cell):
        withheld[name] |= {"mean", "variance", "std"}
    warn_of_withheld({name: sorted(own) for name, own in withheld.items()}, min_cell)
    rounded = {name: own.rounded(min_cell) for name, own in totals.items()}
    return {name: own.statistics | dict.fromkeys(withheld[name], math.nan) for name, own in rounded.items()}


def histogram(
    run: Run, call: Call, edges: Mapping[str, ArrayLike], *, min_cell: int = MIN_CELL, **options: Any
) -> dict[str, Array]:
    """Each column's counts between its rising edges, as `numpy.histogram` gives them, or floats if some are withheld.

    It takes `privacy=` too, whose noise stands in for `min_cell`.
    """
    min_cell, closed = checked_min_cell(min_cell), {}
    for name in _names(edges if isinstance(edges, Mapping) else ""):
        try:
            closed[name] = own = np.array(edges[name], np.float64)
        except (TypeError, ValueError):
            own = np.empty(0)
        if own.ndim != 1 or len(own) < 2 or not (own[1:] > own[:-1]).all():
            raise UsageError(
                f"the edges for {name!r} must be two or more rising numbers, such as [0, 18, 65, 120]"
                + (". They hold NaN, as a mean that was withheld does" if np.isnan(own).any() else "")
            )
        own[-1] = np.nextafter(own[-1], math.inf)  # the last bin holds its upper edge
    options = _completed(run, options)
    if options.get("privacy"):
        return {name: counts[1:-1] for name, counts in _count(run, call, closed, options).items()}

    like = {name: (np.empty(len(own) + 1, np.int64), *_MOMENTS) for name, own in closed.items()}
    summed = _add_up(run, call, CountsAndMoments(closed), like, options).value
    # A run that an earlier release began has journaled only the counts.
    counts = {name: own[0] if isinstance(own, tuple) else own for name, own in summed.items()}
    totals = {name: ColumnTotals.of(*own[1:]) for name, own in summed.items() if isinstance(own, tuple)}
    # The bins of a category's level say what its mean does.
    in_full = {name for name, own in withheld_statistics(totals, min_cell).items() if "=" in name and "mean" in own}
    in_full |= published_columns(run).admit(totals, min_cell) | of_one_client(totals, options["secure"], min_cell)
    published = {}
    for name, own in counts.items():
        withheld = _withheld_bins(own, totals.get(name), min_cell) | (name in in_full)
        sketch = totals[name].sketch if name in totals else None
        if sketch is not None:
            withheld = published_columns(run).admit_bins(name, sketch, own, withheld, min_cell)
        published[name] = np.where(withheld, math.nan, own[1:-1]) if withheld.any() else own[1:-1]
    gaps = {name: np.count_nonzero(np.isnan(own)) for name, own in published.items()}
    warn_of_withheld({name: [f"{gaps[name]} of its bins"] for name in gaps if gaps[name]}, min_cell)
    return published


def quantiles(
    run: Run,
    call: Call,
    columns: Iterable[str],
    q: Iterable[float] = (0.25, 0.5, 0.75),
    *,
    min_cell: int = MIN_CELL,
    **options: Any,
) -> dict[str, list[float]]:
    """Each column's quantiles, in the order of `q`, from three exchanges with the same clients.

    The mean and deviation bound each quantile, and two histograms narrow that to 1/65,536 of the range.
    The roundest number in there is given.
    """
    shares = [checks.number("a quantile", share, above=0, below=1) for share in (q if isinstance(q, Iterable) else [q])]
    min_cell, options = checked_min_cell(min_cell), _completed(run, options)
    totals, clients = column_totals(run, call, columns, options)
    options = {**options, "clients": clients, "fraction": None, "min_clients": len(clients)}
    bounds = {name: [_bounds(own, share) for share in shares] for name, own in totals.items() if own.known}
    for _ in range(_PASSES if bounds and shares else 0):
        edges = {name: np.unique([np.linspace(*pair, _BINS + 1) for pair in own]) for name, own in bounds.items()}
        for name, counts in _count(run, call, edges, options).items():
            below = counts.cumsum()
            bins = np.searchsorted(below, np.multiply(shares, below[-1]))
            lows, highs = np.transpose(bounds[name])
            inside = (edges[name].searchsorted(lows) < bins) & (bins <= edges[name].searchsorted(highs))
            if below[-1] != totals[name].known or not inside.all():
                raise CoveyError(f"the column {name!r} has changed; quantiles() asks three times, for the same table")
            bounds[name] = [(edges[name][at - 1], edges[name][at]) for at in bins]
    published, withheld = {name: [math.nan] * len(shares) for name in totals}, dict[str, list[str]]()
    in_full = of_one_client(totals, options["secure"], min_cell)
    for name, pairs in bounds.items():
        ranks = [math.ceil(share * totals[name].known) for share in shares]
        for at, is_withheld in enumerate(suppression.withheld_ranks(ranks, totals[name].known, min_cell)):
            if is_withheld or name in in_full:
                withheld.setdefault(name, []).append(f"quantile {shares[at]:g}")
            else:
                published[name][at] = _roundest(*map(float, pairs[at]))
    warn_of_withheld(withheld, min_cell)
    return published


def column_totals(
    run: Run, call: Call, columns: Iterable[str], options: Mapping[str, Any]
) -> tuple[dict[str, ColumnTotals], list[int]]:
    """Gather each column's exact statistics, and the clients that gave them. Use them, but never publish them."""
    names = _names(columns)
    if options.get("privacy"):
        raise UsageError("only histogram() takes privacy=: a sum of values has no bound for the noise to cover")
    gathered = _add_up(run, call, Moments(names), [_MOMENTS] * len(names), _completed(run, options))
    totals = [ColumnTotals.of(*own) if isinstance(own, tuple) else ColumnTotals.of(own) for own in gathered.value]
    return dict(zip(names, totals, strict=True)), gathered.clients


def checked_min_cell(min_cell: int) -> int:
    """Return `min_cell`, or raise `UsageError` unless it is a whole number of at least 1."""
    return checks.whole_number("min_cell", min_cell, least=1)


def secure_sum(secure: Any, min_clients: int | None) -> Any:
    """Return the `secure=` option for a statistic. All clients have to answer one, but not all need to have rows."""
    secure = SecureAggregation() if secure is True else secure
    if isinstance(secure, SecureAggregation) and secure.min_contributors is None:
        needed = FEWEST if min_clients is None else checks.whole_number("min_clients", min_clients, least=1)
        return replace(secure, min_contributors=needed)
    return secure


def warn_of_withheld(withheld: Mapping[str, Collection[str]], min_cell: int) -> None:
    """Say which statistics of which columns are withheld, but not which of them are the small ones."""
    told = [f"{name} ({sample(list(own))})" for name, own in withheld.items() if own]
    if told:
        logger.warning(
            "withheld, so that nothing tells of one client or of fewer than %d rows: %s", min_cell, sample(told, 20)
        )


def _withheld_bins(counts: Array, totals: ColumnTotals | None, min_cell: int) -> Array:
    """`counts` begins and ends with the rows beyond the edges. What `describe` gives is taken to be known."""
    unlisted = [counts[0] + counts[-1], totals.missing if totals else 0]
    # Where each bin stands for one value, the mean and the variance are sums over the bins too.
    is_discrete = totals and len(totals.value_counts) <= np.count_nonzero(counts)
    return suppression.withheld_cells(counts[1:-1], min_cell, unlisted=unlisted, margins=3 if is_discrete else 1)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`. If rows hold round numbers, that is the row's own."""
    if low <= 0 <= high:
        return 0.0
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number <= high), middle)


def _bounds(totals: ColumnTotals, share: float) -> tuple[float, float]:
    """Bound a quantile by Cantelli's inequality, with a little to spare."""
    mean, deviation, odds = totals.mean, totals.std if totals.known > 1 else 0, math.sqrt(share / (1 - share))
    spare = 4 * math.ulp(mean)
    return mean - 1.001 * deviation / odds - spare, mean + 1.001 * deviation * odds + spare


def _count(run: Run, call: Call, edges: dict[str, Array], options: Mapping[str, Any]) -> dict[str, Array]:
    like = {name: np.empty(len(own) + 1, np.int64) for name, own in edges.items()}
    return dict(_add_up(run, call, Counts(edges), like, options).value)


def _add_up(run: Run, call: Call, summary: Transform, like: Value, options: Mapping[str, Any]) -> Gathered:
    if not isinstance(call, Call):
        raise UsageError(f"a query takes task.bind(...) of an @app.task function, not {call!r}")
    return run.gather(replace(call, steps=(summary,)), like=like, aggregate=Sum(), **options)


def _completed(run: Run, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with a query's defaults. Whether it is secure goes by who is asked, and never by who answers."""
    unknown = sorted(given.keys() - _OPTIONS)
    if unknown:
        raise UsageError(f"a query has no option {unknown[0]!r}; it takes: {', '.join(_OPTIONS)}")
    options = dict(given)
    if isinstance(options.get("clients"), Iterator):  # it is read more than once
        options["clients"] = list(options["clients"])
    if options.get("secure") is None:
        options["secure"] = cohort_size(run, options) >= FEWEST
    options["secure"] = secure_sum(options["secure"], options.get("min_clients"))
    if options.get("min_clients") is None:
        options["min_clients"] = _needed(run, options)
    return options


def _needed(run: Run, options: Mapping[str, Any]) -> int | None:
    """The default `min_clients`: all who are asked, since a total that lacks a client looks just like a whole one."""
    if not isinstance(options.get("privacy"), CentralDP):
        return max(cohort_size(run, options), _FEWEST_CLIENTS)
    # Here the noise protects a small cohort. One that is drawn by coins has a size that nobody may know.
    return cohort_size(run, options) if options.get("fraction") in (None, 1) else None


def _names(columns: Iterable[str]) -> list[str]:
    names: Sequence[object] = [] if isinstance(columns, str) else list(dict.fromkeys(columns))
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("name the columns in a list, or for a histogram in a dict of edges: ['age', 'income']")
    return list(map(str, names))
