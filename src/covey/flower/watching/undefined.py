"""Keeping one client's undefined metric, such as a precision with no positives, from making the strategy's mean NaN.

The metric cannot be taken out of the reply, as Flower's strategies insist that all replies have the same ones. So it
is given the weighted mean of the other clients, which leaves that mean as it is.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from functools import cache
from typing import Any, NamedTuple

from flwr.app import Message

from covey.flower.messages.screening import WEIGHTS

logger = logging.getLogger("covey")


class WeightedMetrics(NamedTuple):
    """One client's metrics, and its number of examples."""

    metrics: MutableMapping[str, Any]
    weight: float
    kind: object = None  # only metrics of one kind are averaged together


def fill_in_replies(replies: Iterable[Message], weight_names: Iterable[str]) -> None:
    """Apply `fill_in` to replies of the Message API. The first of `weight_names` that a record has is its weight."""
    names, reports = (*weight_names, *WEIGHTS), []
    for reply in filter(Message.has_content, replies):
        for record_name, record in reply.content.metric_records.items():
            weight = next((record[name] for name in names if name in record), 1)
            if isinstance(weight, int | float):
                reports.append(WeightedMetrics(record, weight, (reply.metadata.message_type, record_name)))
    fill_in(reports)


def fill_in(reports: list[WeightedMetrics]) -> None:
    """Replace each NaN with the mean of the clients that have a number there. Where none has, the mean is NaN too."""
    gaps = [(report, name, at) for report in reports for name, at, x in _numbers(report) if x != x]
    if not gaps:
        return
    known = defaultdict(list)
    for report in reports:
        for name, at, number in _numbers(report):
            if math.isfinite(number):
                known[report.kind, name, at].append((number, report.weight))
    means = {key: _mean(pairs) for key, pairs in known.items()}
    for report, name, at in gaps:
        mean = means.get((report.kind, name, at))
        if mean is None:
            continue
        if at is None:
            report.metrics[name] = mean
        else:
            report.metrics[name][at] = mean
        _warn_once(name)


def _numbers(report: WeightedMetrics) -> Iterator[tuple[str, int | None, float]]:
    """Each with its metric's name, and with its place if that is a list."""
    for name, value in report.metrics.items():
        for at, number in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(number, int | float):
                yield name, at, number


def _mean(pairs: list[tuple[float, float]]) -> float | None:
    total = sum(weight for _, weight in pairs)
    return sum(number * weight for number, weight in pairs) / total if total > 0 else None


@cache
def _warn_once(name: str) -> None:
    logger.warning("a client's %r is NaN; the strategy gets the mean of the other clients in its place", name)
