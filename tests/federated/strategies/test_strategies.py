"""Each strategy against its paper's arithmetic, written out plainly in float64."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import UsageError
from covey.federated import Client, Result, RoundFailed
from tests.federated.apps import run_server
from tests.frameworks import tensorflow_or_jax

SIZE, LR, STEPS = 3, 0.1, 3
few = settings(max_examples=12)


def problem(seed, index):
    """A client's loss is sum(curve * (w - centre)^2) / 2. Its weight comes last."""
    rng = np.random.default_rng([seed, index])
    return rng.uniform(0.2, 3, SIZE), rng.normal(0, 2, SIZE), int(rng.integers(1, 50))


def descend(client, model, seed):
    curve, centre, weight = problem(seed, client.index)
    loss = np.sum(curve * (model["w"] - centre) ** 2) / 2
    for _ in range(STEPS):
        model["w"] -= LR * client.correct({"w": curve * (model["w"] - centre)}, model)["w"]
    return Result(model, weight, {"loss": loss})


def fit(strategy, task=descend, *, seed=0, count=4, rounds=4, model=None, run=None, **options):
    def server(run, task, *others):
        evaluate = {"evaluate": others[0]} if others else {}
        start = model or {"w": np.zeros(SIZE)}
        return strategy.fit(run, task, start, rounds=rounds, args={"seed": seed}, **{**options, **evaluate})

    return run_server(server, task, *filter(None, [options.get("evaluate")]), clients=count, **run or {})


def local(seed, index, x, term=lambda y: 0):
    curve, centre, _ = problem(seed, index)
    y = x
    for _ in range(STEPS):
        y = y - LR * (curve * (y - centre) + term(y))
    return y


def mean_update(seed, x, term=lambda y: 0, cap=np.inf):
    weights = [min(problem(seed, index)[2], cap) for index in range(4)]
    return np.average([local(seed, index, x, term) for index in range(4)], 0, weights) - x


seeds, rates, betas = st.integers(0, 99), st.floats(0.01, 1), st.floats(0, 0.99)


@few
@given(seeds, st.floats(1, 60))
def test_fedavg_with_a_cap_on_weights(seed, cap):
    x = np.zeros(SIZE)
    for _ in range(4):
        x = x + mean_update(seed, x, cap=cap)
    np.testing.assert_allclose(fit(fed.FedAvg(), seed=seed, max_weight=cap).model["w"], x, atol=1e-12)


@few
@given(seeds, rates, betas)
def test_fedavgm(seed, lr, momentum):
    x = v = np.zeros(SIZE)
    for _ in range(4):
        v = momentum * v + mean_update(seed, x)
        x = x + lr * v
    np.testing.assert_allclose(fit(fed.FedAvgM(lr, momentum), seed=seed).model["w"], x, atol=1e-12)


@pytest.mark.parametrize("name", ["FedAdagrad", "FedAdam", "FedYogi"])
@few
@given(seeds, rates, betas, betas, st.floats(1e-4, 0.5))
def test_adaptive_optimisers(name, seed, lr, beta1, beta2, tau):
    x, m, v = np.zeros(SIZE), 0, tau**2
    for _ in range(4):
        d = mean_update(seed, x)
        m = beta1 * m + (1 - beta1) * d
        v = {
            "FedAdagrad": v + d**2,
            "FedAdam": beta2 * v + (1 - beta2) * d**2,
            "FedYogi": v - (1 - beta2) * d**2 * np.sign(v - d**2),
        }[name]
        x = x + lr * m / (np.sqrt(v) + tau)
    strategy = getattr(fed, name)(lr=lr, beta1=beta1, tau=tau, **{} if name == "FedAdagrad" else {"beta2": beta2})
    np.testing.assert_allclose(fit(strategy, seed=seed).model["w"], x, atol=1e-9)


@few
@given(seeds, st.floats(0, 3))
def test_fedprox(seed, mu):
    x = np.zeros(SIZE)
    for _ in range(4):
        x = x + mean_update(seed, x, lambda y, x=x: mu * (y - x))
    np.testing.assert_allclose(fit(fed.FedProx(mu), seed=seed).model["w"], x, atol=1e-12)


@few
@given(seeds, rates, st.integers(1, 4))
def test_scaffold_with_a_part_of_the_clients_in_each_round(seed, lr, size):
    cohorts = [[] for _ in range(5)]

    def noting(client, model, seed):
        assert client.state == {}
        cohorts[client.round - 1].append(client.index)
        return descend(client, model, seed)

    found = fit(fed.Scaffold(lr), noting, seed=seed, rounds=5, clients=size).model
    x, c, own = np.zeros(SIZE), np.zeros(SIZE), np.zeros((4, SIZE))
    for cohort in cohorts:
        ys = np.array([local(seed, i, x, lambda y, shift=c - own[i]: shift) for i in cohort])
        changes = (x - ys) / (STEPS * LR) - c
        own[cohort] += changes
        x, c = x + lr * (ys.mean(0) - x), c + changes.sum(0) / 4
    np.testing.assert_allclose(found["w"], x, atol=1e-11)
    assert list(found) == ["w"]


def test_scaffold_reaches_the_optimum_that_fedavg_drifts_from():
    def unweighted(client, model, seed):
        return Result(descend(client, model, seed).value)

    curves, centres = (np.array([problem(0, i)[part] for i in range(4)]) for part in (0, 1))
    best = (curves * centres).sum(0) / curves.sum(0)
    off = [np.abs(fit(kind(), unweighted, rounds=60).model["w"] - best).max() for kind in (fed.Scaffold, fed.FedAvg)]
    assert off[0] < 1e-6 < 1e-2 < off[1]


@pytest.mark.parametrize("sharpness", [22, 30])
def test_a_client_whose_steps_overshoot_does_not_wreck_scaffold(sharpness):
    """By the paper's option II alone, client 0's variate would grow by a tenth, or by half, each time."""
    curves, centres = np.array([sharpness, *[1] * 19]), np.linspace(-1, 1, 20)

    def task(client, model, seed):
        for _ in range(10 if client.index else 2):
            gradient = curves[client.index] * (model["w"] - centres[client.index])
            model["w"] -= LR * client.correct({"w": gradient}, model)["w"]
        return Result(model)

    best = np.average(centres, weights=curves)
    scaffold, fedavg = (
        np.abs(fit(kind(), task, count=20, rounds=60, clients=10).model["w"] - best).max()
        for kind in (fed.Scaffold, fed.FedAvg)
    )
    assert scaffold < 1.2 * fedavg < 2


@few
@given(seeds, st.floats(0, 4))
def test_qfedavg(seed, q):
    x = np.zeros(SIZE)
    for _ in range(4):
        deltas, hs = [], []
        for index in range(4):
            curve, centre, _ = problem(seed, index)
            loss, step = np.sum(curve * (x - centre) ** 2) / 2, (x - local(seed, index, x)) / LR
            deltas.append(loss**q * step)
            hs.append(q * loss ** (q - 1) * step @ step + loss**q / LR)
        x = x - sum(deltas) / sum(hs)
    outcome = fit(fed.QFedAvg(q=q, client_lr=LR), seed=seed)
    np.testing.assert_allclose(outcome.model["w"], x, atol=1e-10)
    assert set(outcome.metrics[0]) == {"round", "loss"}


@pytest.mark.parametrize(
    "strategy",
    [fed.FedMedian(), fed.FedTrimmedAvg(0.25), fed.Krum(2), fed.MultiKrum(2), fed.Bulyan(2), fed.FedAvg()],
    ids=repr,
)
def test_two_liars_among_eleven_wreck_only_fedavg(strategy):
    def lying(client, model, seed):
        step = 0.5 * (1 - model["w"]) + client.rng.normal(0, 0.01, SIZE)
        return Result({"w": model["w"] + step * (-20 if client.index < 2 else 1)})

    error = np.abs(fit(strategy, lying, count=11, rounds=10).model["w"] - 1).max()
    assert error > 10 if isinstance(strategy, fed.FedAvg) else error < 0.1


@pytest.mark.parametrize(
    "strategy",
    [fed.FedAdam(1, averaged=["ema.*"]), fed.FedAvgM(3, averaged=["ema.*"]), fed.Scaffold(3, averaged=["e*"])],
)
def test_statistics_and_counters_are_only_averaged(strategy):
    def shrink(client, model, seed):
        client.correct({"w": np.zeros(2)}, model)
        return Result({name: array + 2 if "num" in name else array / 2 for name, array in model.items()})

    names = ("w", "bn.running_var", "bn/moving_variance", "ema.w")
    model = dict.fromkeys(names, np.ones(2, np.float32)) | {"bn.num_batches_tracked": np.array(0)}
    found = fit(strategy, shrink, model=model, rounds=3).model
    assert [found[name][0] == 1 / 8 for name in names] == [False, True, True, True]
    assert (found["bn.num_batches_tracked"], found["w"].dtype) == (6, np.float32)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (fed.FedProx(), "never called client.correct.*FedProx"),
        (fed.Scaffold(), "never called client.correct.*SCAFFOLD"),
        (fed.QFedAvg(client_lr=1), "sent no metric 'loss'"),
    ],
)
def test_a_strategy_says_what_the_task_lacks(strategy, words):
    def idle(client, model, seed):
        return Result(model)

    with pytest.raises(RoundFailed, match=words):
        fit(strategy, idle)


def test_correct_changes_nothing_outside_a_strategy_and_names_what_does_not_fit():
    gradients = {"w": np.ones(2)}
    assert Client().correct(gradients, {"w": np.ones(2)}) is gradients
    assert gradients["w"].tolist() == [1, 1]

    def misnamed(client, model, seed):
        client.correct({"weight": np.ones(SIZE)}, model)

    with pytest.raises(RoundFailed, match=r"'weight' does not fit. The model has: w"):
        fit(fed.FedProx(), misnamed)


@pytest.mark.services
@pytest.mark.parametrize("strategy", [fed.FedProx(0.5), fed.Scaffold()], ids=repr)
@tensorflow_or_jax
def test_torch_and_jax_gradients_are_corrected_as_numpys_are(strategy):
    import jax
    import torch

    def with_torch(client, model, seed):
        curve, centre, weight = problem(seed, client.index)
        w = torch.nn.Parameter(torch.tensor(model["w"]))
        optimizer = torch.optim.SGD([w], LR)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (torch.tensor(curve) * (w - torch.tensor(centre)) ** 2 / 2).sum().backward()
            client.correct({"w": w.grad}, {"w": w})
            optimizer.step()
        return Result({"w": w}, weight)

    def with_jax(client, model, seed):
        curve, centre, weight = problem(seed, client.index)
        for _ in range(STEPS):
            gradients = jax.grad(lambda p: (curve * (p["w"] - centre) ** 2).sum() / 2)(model)
            model = {"w": model["w"] - LR * client.correct(gradients, model)["w"]}
        return Result(model, weight)

    start = {"w": np.zeros(SIZE, np.float32)}
    for task in (with_torch, with_jax):
        np.testing.assert_allclose(fit(strategy, task, model=start).model["w"], fit(strategy).model["w"], atol=1e-5)


def test_a_round_below_the_completion_rates_changes_nothing_and_the_run_goes_on():
    def train(client, model, seed):
        assert not (client.round == 2 and client.index < 2)
        return Result({"w": model["w"] + 1})

    def score(client, model):
        assert not (client.round == 3 and client.index < 1)
        return Result(metrics={"w": model["w"][0]})

    outcome = fit(fed.FaultTolerantFedAvg(0.75, 1), train, evaluate=score)
    assert outcome.metrics == [
        {"round": 1, "eval_w": 1},
        {"round": 2, "skipped": True, "eval_w": 1},
        {"round": 3},
        {"round": 4, "eval_w": 3},
    ]


@pytest.mark.parametrize(("goal", "rounds", "best"), [({"patience": 2}, 5, 3), ({}, 9, 7)])
def test_the_best_model_is_kept_and_patience_ends_the_run(tmp_path, goal, rounds, best):
    def step(client, model, seed):
        return Result({"w": model["w"] + 1})

    def score(client, model):
        return Result(metrics={"loss": [5, np.nan, 3, 3, 4, 9, 1, 2, 2][client.round - 1]})

    for resume in (False, True):
        where = {"out": tmp_path, "resume": resume}
        outcome = fit(fed.FedAvg(), step, rounds=9, evaluate=score, minimize="eval_loss", run=where, **goal)
        assert (len(outcome.metrics), outcome.model["w"][0]) == (rounds, best)


def test_a_metric_that_is_never_logged_is_named(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)
    assert len(fit(fed.FedAvg(), maximize="accuracy", patience=1).metrics) == 4
    assert "no number as 'accuracy', only: loss" in caplog.text


DP = fed.CentralDP(clip=1, noise_multiplier=1)


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        (fed.FedMedian(), {"secure": True}, "Median needs each client's result, and secure aggregation"),
        (fed.Krum(0), {"privacy": DP}, "Krum needs each client's result, and CentralDP"),
        (fed.FedAvg(), {"secure": True, "aggregate": max}, "max needs each"),
        (fed.FedAdam(), {"aggregate": fed.Sum()}, "an aggregate that gives a model"),
        (fed.FedAvg(), {"secure": True, "evaluate": descend, "evaluate_clients": 1}, "evaluation is secure"),
        (fed.Krum(1), {}, r"Krum\(faulty=1\) needs at least 5 clients, and the cohort has 4"),
        (fed.Bulyan(0), {"aggregate": fed.Mean()}, "an aggregate of its own"),
        (fed.FedAvg(), {"secure": True, "compress": fed.Quantize()}, "masked update looks random"),
        (fed.FedAvg(), {"secure": True, "clients": 1}, "at least 2 clients"),
        (fed.FedAvg(), {"secure": True, "privacy": DP, "fraction": 0.5}, "too few for secure aggregation"),
        (fed.FedAvg(), {"privacy": DP, "fraction": 0.5, "min_clients": 1}, "random and secret"),
        (fed.FedAvg(), {"privacy": DP, "max_weight": 5}, "the same weight"),
        (fed.FedAvg(), {"privacy": DP, "evaluate": descend}, "released without noise"),
        (fed.FedAvg(), {"privacy": DP, "like": None}, "needs like="),
        (fed.Scaffold(), {"privacy": DP}, "control variates"),
        (fed.QFedAvg(client_lr=1), {"privacy": DP}, "depend on the clients' data"),
        (fed.FaultTolerantFedAvg(), {"privacy": DP}, "skipped round"),
        (fed.FedBuff(), {"secure": True}, "stream cannot be secure"),
        (fed.FedBuff(), {"privacy": DP}, "stream cannot go with CentralDP"),
        (fed.FedBuff(concurrency=0), {}, "concurrency must be"),
        (fed.FedAvg(), {"compress": fed.Quantize}, r"write Quantize\(\)"),
        (fed.FedAvg(), {"privacy": 1.0}, "takes CentralDP"),
        (fed.FedAvg(), {"secur": True}, "no option 'secur'"),
        (fed.FedAvg(), {"patience": 3}, "needs a metric"),
    ],
)
def test_what_cannot_work_is_refused_before_any_task_is_sent(strategy, options, words):
    sent = []

    def spy(client, model, seed):
        sent.append(client)

    with pytest.raises(UsageError, match=words):
        fit(strategy, spy, **options)
    assert not sent


@pytest.mark.parametrize(
    "make",
    [
        lambda: fed.FedAdam(lr=0),
        lambda: fed.FedYogi(beta2=1),
        lambda: fed.FedAvgM(averaged="ema"),
        lambda: fed.FedProx(mu=float("nan")),
        lambda: fed.FedTrimmedAvg(0.5),
        lambda: fed.TopK(0),
        lambda: fed.CentralDP(clip=1),
        lambda: fed.CentralDP(clip=1, epsilon=1, key=b"short"),
        lambda: fed.LocalDP(clip="1", epsilon=1),
        lambda: fed.SecureAggregation(neighbours=3),
    ],
)
def test_a_bad_option_is_refused_at_once(make):
    with pytest.raises(UsageError):
        make()
