"""How an exchange ends: with its combined result, or with too few results."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from covey.core.errors import CoveyError
from covey.federated.aggregate.reply import Reply
from covey.protocol.states import EPSILON


class RoundFailed(CoveyError):
    """An exchange ended without enough to combine. `failures` maps each failed client's index to its reason."""

    def __init__(self, message: str, failures: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


@dataclass(frozen=True)
class Gathered:
    """What `run.gather` returns: the combined value and metrics, and who has answered or failed."""

    value: Any
    metrics: dict[str, float]  # weighted means of the numbers among the metrics
    metrics_by_client: dict[int, dict[str, Any]]
    clients: list[int]  # those accepted
    failures: dict[int, str]
    staleness: dict[int, int] = field(default_factory=dict)  # from `run.stream`, in order of arrival

    @classmethod
    def of(cls, value: Any, accepted: Mapping[int, Reply], failures: dict[int, str]) -> "Gathered":
        """From the combined value, and the replies that went into it."""
        by_client = {index: reply.metrics for index, reply in accepted.items()}
        return cls(value, mean_metrics(accepted.values()), by_client, list(accepted), failures)


def mean_metrics(replies: Iterable[Reply]) -> dict[str, float]:
    """Average each number over the clients that sent a finite one: one site's undefined AUC spoils nothing.

    Of `epsilon` it gives the largest, since a guarantee holds only as far as it does for every client.
    """
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    epsilons = []
    for reply in replies:
        for name, metric in reply.metrics.items():
            if isinstance(metric, int | float):
                total = sums[name]
                is_finite = abs(metric) < 1e290
                if is_finite:
                    total[0] += reply.weight * metric
                    total[1] += reply.weight
                if name == EPSILON:
                    epsilons.append(float(metric) if is_finite else math.inf)
    means = {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
    return means | {EPSILON: max(epsilons)} if epsilons else means
