"""An empirical audit: what an attacker learns of canary clients gives a lower bound on epsilon.

Half of the canaries send a huge update, each along an axis of its own, and the others send zero. The attacker reads
each axis of the released sums and guesses which it was, so one run makes thousands of independent trials. The bounds
hold with 99% confidence. Run with -s to see the figures.
"""

import math

import numpy as np
import pytest

from covey.federated import CentralDP, LocalDP, Result, Sum
from covey.federated.exchange import keystream
from covey.federated.privacy import exchange, transforms
from tests.federated.apps import run_server

pytestmark = pytest.mark.services

CANARIES, ROUNDS, DELTA, CONFIDENCE = 1200, 2, 1e-5, 0.99
KEY = bytes(range(32))
IS_IN = np.arange(CANARIES) % 2 == 1


def canary(client):
    update = np.zeros(CANARIES)
    update[client.index] = 50 * IS_IN[client.index]
    return Result(update)


def local_canary(client):
    """Local privacy compares any two updates, and each client's is seen alone."""
    return Result(np.array([50.0 if IS_IN[client.index] else -50.0]))


def in_a_row(results):
    return np.concatenate([result.value for result in results.values()])


def attack(privacy, **options):
    """Each canary's score, with 1 as the aim of those that are in and 0 of the others, and the reported epsilon."""
    scores = np.zeros(CANARIES)

    def server(run, canary, local_canary):
        for _ in run.rounds(ROUNDS):
            if isinstance(privacy, LocalDP):
                sent = run.gather(local_canary.bind(), like=np.zeros(1), privacy=privacy, aggregate=in_a_row).value
                scores[:] += (sent + 1) / 2 / ROUNDS
            else:
                total = run.gather(canary.bind(), like=scores, privacy=privacy, aggregate=Sum(), **options)
                scores[:] += total.value / total.metrics.get("clip", 1) / ROUNDS

    clients = {f"canary-{index:04}": {"privacy_key": "k"} for index in range(CANARIES)}
    lines = run_server(server, canary, local_canary, clients=clients).metrics
    return scores, lines[-1]["epsilon"]


def error_rates(scores):
    """Upper bounds on the attacker's false positives and false negatives, by Clopper and Pearson."""
    from scipy import stats  # not at the top, where every collection of the tests would wait for it

    wrong = ((scores[~IS_IN] > 0.5).sum(), (scores[IS_IN] <= 0.5).sum())
    return [stats.beta.ppf(1 - (1 - CONFIDENCE) / 2, count + 1, CANARIES // 2 - count) for count in wrong]


def lower_bound(scores):
    """From the definition of (epsilon, delta)-privacy alone."""
    false_positives, false_negatives = error_rates(scores)
    return math.log(max((1 - false_negatives - DELTA) / false_positives, 1))


def gaussian_lower_bound(scores):
    """A tighter one for a mechanism that is Gaussian, as those without sampling are."""
    from scipy import optimize, stats

    distance = -sum(stats.norm.ppf(error_rates(scores)))

    def excess(epsilon):
        tails = stats.norm.sf([epsilon / distance - distance / 2, epsilon / distance + distance / 2])
        return tails[0] - math.exp(epsilon) * tails[1] - DELTA

    return optimize.brentq(excess, 0, 200)


def weaken_noise(monkeypatch, factor):
    for module in (exchange, transforms):
        monkeypatch.setattr(
            module, "add_noise", lambda vector, key, size: keystream.add_noise(vector, key, size * factor)
        )


def skip_clipping(monkeypatch):
    monkeypatch.setattr(transforms, "clip", lambda vector, bound: True)


def skip_sampling(monkeypatch):
    monkeypatch.setattr(exchange.PrivateExchange, "_draw", lambda *_: list(range(CANARIES)))


@pytest.mark.parametrize(
    ("privacy", "fraction", "break_it"),
    [
        (CentralDP(clip=1, noise_multiplier=1, key=KEY), None, lambda patch: weaken_noise(patch, 2 / 3)),
        (CentralDP(clip=1, noise_multiplier=1, key=KEY, clip_quantile=0.5), None, skip_clipping),
        (CentralDP(clip=1, noise_multiplier=1, key=KEY), 0.02, skip_sampling),
        (LocalDP(clip=1, noise_multiplier=2), None, lambda patch: weaken_noise(patch, 2 / 3)),
    ],
    ids=["central", "adaptive", "sampled", "local"],
)
def test_canaries_show_no_more_than_is_reported_unless_the_mechanism_is_broken(
    monkeypatch, privacy, fraction, break_it
):
    bound = lower_bound if fraction else gaussian_lower_bound
    scores, reported = attack(privacy, fraction=fraction)
    break_it(monkeypatch)
    broken_scores, still_reported = attack(privacy, fraction=fraction)
    if fraction:  # the bound from the definition is best at few false positives
        scores, broken_scores = scores / 3, broken_scores / 3
    sound, broken = bound(scores), bound(broken_scores)
    print(f"reported {reported:.2f}, audited {sound:.2f}, and {broken:.2f} when broken")
    assert sound <= reported == still_reported < broken
    assert fraction or sound > reported / 2  # the attack has teeth
