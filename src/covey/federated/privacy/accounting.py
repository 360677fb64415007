"""From the noise that was added to the epsilon that was spent, by dp-accounting's privacy loss distributions."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from covey.core.errors import UsageError
from covey.federated.exchange.privacy_options import MAX_NOISE, MIN_NOISE


class Cost(NamedTuple):
    """What the accountant needs to know of one private exchange."""

    noise: float  # the deviation over the most that one client can change
    rate: float  # of Poisson sampling; 1 where there was none
    cap: int | None  # on any client's part in all the exchanges that have one


def epsilon(costs: Sequence[Cost], delta: float) -> float:
    """The epsilon that these exchanges have spent together, at this delta."""
    # The unluckiest client was in the capped exchanges that had the least noise.
    capped = sorted(cost.noise for cost in costs if cost.cap)[: max((cost.cap or 0 for cost in costs), default=0)]
    certain = [*capped, *(cost.noise for cost in costs if cost.rate == 1 and not cost.cap)]
    sampled = Counter((cost.noise, cost.rate) for cost in costs if cost.rate < 1)
    # Gaussians without sampling add up to one Gaussian.
    return _epsilon(math.fsum(noise**-2 for noise in certain), tuple(sorted(sampled.items())), delta)


def least_noise(spent: Sequence[Cost], coming: Cost, times: int, budget: float, delta: float) -> float | None:
    """The noise for `coming`, to four figures, that fits it into the budget so many times. None if none does."""

    def fits(noise: float) -> bool:
        return epsilon([*spent, *[coming._replace(noise=noise)] * times], delta) <= budget

    low, high = 2 * MIN_NOISE, MAX_NOISE
    if not fits(high):
        return None
    while True:
        middle = float(f"{math.sqrt(low * high):.4g}")
        if not low < middle < high:
            return high
        low, high = (low, middle) if fits(middle) else (middle, high)


@lru_cache(maxsize=8)
def _epsilon(precision: float, sampled: tuple[tuple[tuple[float, float], int], ...], delta: float) -> float:
    if not sampled:
        return float(_library().get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    parts = [*sampled, *([((precision**-0.5, 1.0), 1)] if precision else [])]
    # Losses are rounded up to a grid, so any grid gives a true bound. This one keeps a round's sum to a blink.
    interval = (1e-3 if min(rate for (_, rate), _ in parts) >= 0.01 else 1e-4) / min(1, *(n**2 for (n, _), _ in parts))
    losses = [_loss(noise, rate, min(interval, 100)).self_compose(times) for (noise, rate), times in parts]
    return float(reduce(lambda one, other: one.compose(other), losses).get_epsilon_for_delta(delta))


@lru_cache(maxsize=8)
def _loss(noise: float, rate: float, interval: float) -> Any:
    make = _library().pld.privacy_loss_distribution.from_gaussian_mechanism
    return make(noise, sampling_prob=rate, value_discretization_interval=interval)


def _library() -> Any:
    try:
        import dp_accounting
    except ImportError:
        raise UsageError(
            "privacy= needs dp-accounting. Run `pip install dp-accounting`, and if the app declares "
            "dependencies, add it to them"
        ) from None
    return dp_accounting
