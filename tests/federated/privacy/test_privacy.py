import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import UsageError
from covey.federated import CentralDP, Collect, LocalDP, Result, RoundFailed, Sum
from covey.federated.privacy import accounting, exchange
from covey.federated.privacy.accounting import Cost
from tests.federated.apps import gather_once, run_server
from tests.federated.strategies.test_strategies import fit

KEY = bytes(range(32))
ZEROS = {"w": np.zeros(20_000)}


def still(client, model):
    return Result(model, 1 + client.index, {"secret": client.index})


def train(privacy, *, rounds, count=100, asked=None, run=None, **options):
    def task(client, model, seed):
        if asked is not None:
            asked.append((client.round, client.index))
        return Result(model)

    return fit(fed.FedAvg(), task, count=count, rounds=rounds, privacy=privacy, run=run, **options)


def test_poisson_sampling_at_a_tenth_gives_7_05():
    asked = []
    metrics = train(CentralDP(clip=1, noise_multiplier=1, key=KEY), rounds=100, fraction=0.1, asked=asked).metrics
    spent = [line["epsilon"] for line in metrics]
    assert (round(spent[-1], 2), spent) == (7.05, sorted(set(spent)))
    # The sampling that is claimed is the one that took place.
    sizes = list(Counter(round for round, _ in asked).values())
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((10, 9), rel=0.3)


def test_a_cap_of_ten_participations_gives_17_86_and_is_enforced():
    asked = []
    privacy = CentralDP(clip=1, noise_multiplier=1, max_participations=10)
    metrics = train(privacy, rounds=105, fraction=0.1, asked=asked).metrics
    assert (len(metrics), round(metrics[-1]["epsilon"], 2)) == (100, 17.86)
    assert set(Counter(client for _, client in asked).values()) == {10}


@pytest.mark.parametrize("cohort", [{"clients": 10}, {"clients": [3, 4]}, {}])
def test_no_amplification_is_claimed_for_other_cohorts(cohort):
    assert round(train(CentralDP(clip=1, noise_multiplier=1), rounds=10, **cohort).metrics[-1]["epsilon"], 2) == 17.86


def test_a_hundred_rounds_without_amplification_give_91_82():
    assert round(accounting.epsilon([Cost(1, 1, None)] * 100, 1e-5), 2) == 91.82


def test_named_clients_stop_at_their_cap():
    assert len(train(CentralDP(clip=1, epsilon=5, max_participations=3), rounds=9, clients=[1, 2]).metrics) == 3


def test_costs_of_different_kinds_compose_as_the_library_says():
    import dp_accounting as dp

    costs = [Cost(2, 1, None), *[Cost(1.5, 0.2, None)] * 5, Cost(9, 1, 2), Cost(3, 1, 2), Cost(4, 1, 2)]
    accountant = dp.pld.PLDAccountant(value_discretization_interval=5e-4)
    accountant.compose(dp.PoissonSampledDpEvent(0.2, dp.GaussianDpEvent(1.5)), 5)
    accountant.compose(dp.ComposedDpEvent([dp.GaussianDpEvent(noise) for noise in (2, 3, 4)]))
    assert accounting.epsilon(costs, 1e-6) == pytest.approx(accountant.get_epsilon(1e-6), abs=1e-3)


@pytest.mark.parametrize("cohort", [{"fraction": 0.2}, {"clients": 5}])
def test_a_target_epsilon_is_met_in_the_last_round_and_a_longer_run_stops_there(tmp_path, cohort):
    privacy = CentralDP(clip=1, epsilon=3)
    for rounds in (8, 12):
        metrics = train(privacy, rounds=rounds, run={"out": tmp_path, "resume": True, "force": False}, **cohort).metrics
        assert len(metrics) == 8
        assert 2.99 < metrics[-1]["epsilon"] <= 3


def test_a_loop_of_ones_own_ends_at_the_budget():
    def server(run, still):
        for _ in run.rounds(50):
            for _ in range(2):
                run.gather(still.bind(0.0), like=0.0, privacy=CentralDP(clip=1, noise_multiplier=4, epsilon=3))

    spent = [line["epsilon"] for line in run_server(server, still).metrics]
    assert spent[-1] <= 3 < accounting.epsilon([Cost(4, 1, None)] * (2 * len(spent) + 2), 1e-5)


def test_a_budget_that_covers_nothing_is_refused():
    asked = []
    with pytest.raises(UsageError, match=r"does not cover round 1: it would take epsilon to 4\.377"):
        train(CentralDP(clip=1, noise_multiplier=1, epsilon=1), rounds=3, asked=asked)
    assert not asked


def is_standard_normal(sample):
    from scipy import stats  # not at the top, where every collection of the tests would wait for it

    return stats.kstest(sample, "norm").pvalue > 0.01


def test_the_noise_is_gaussian_with_the_stated_deviation_and_an_all_zero_update_clips():
    gathered = gather_once(still, ZEROS, count=5, like=ZEROS, privacy=CentralDP(clip=3, noise_multiplier=2, key=KEY))
    noise = gathered.value["w"] / (3 * 2 / 5)
    assert is_standard_normal(noise)
    assert np.abs(np.corrcoef(noise[:3000], noise[8192:11192])[0, 1]) < 0.06
    assert (gathered.metrics_by_client, gathered.clients, gathered.failures) == ({}, [], {})
    assert set(gathered.metrics) == {"epsilon", "noise_multiplier"}


@settings(max_examples=25)
@given(
    st.lists(
        st.none() | st.lists(st.floats(-1e200, 1e200) | st.floats(-2, 2), min_size=3, max_size=3),
        min_size=1,
        max_size=4,
    ),
    st.floats(0.1, 10),
    st.booleans(),
)
def test_updates_are_clipped_and_divided_by_a_number_that_no_client_can_change(updates, clip, summed):
    updates = [[0, 0, 0], *updates]

    def task(client, model):
        update = np.array(updates[client.index], float)  # None fails
        return Result({"a": model["a"] + update[:2], "b": model["b"] + update[2], "n": model["n"]}, 7**client.index)

    model = {"a": np.zeros(2), "b": np.array(0.0), "n": np.array(0)}
    options = {"count": len(updates), "min_clients": 1, "like": model, "aggregate": Sum() if summed else fed.Mean()}
    moved = gather_once(task, model, privacy=CentralDP(clip=clip, noise_multiplier=0.001, key=KEY), **options).value
    clipped = [np.multiply(u, clip / max(np.hypot.reduce(u), clip)) for u in updates if u is not None]
    found = [*moved["a"], moved["b"]]
    np.testing.assert_allclose(found, sum(clipped) / (1 if summed else len(updates)), atol=0.005 * clip)


def test_a_models_counters_neither_leak_nor_use_up_the_norm():
    def task(client, model):
        return Result({"w": model["w"] + 0.5, "steps": model["steps"] + 1000})

    model = {"w": np.ones(1, np.float32), "steps": np.array(7)}
    value = gather_once(task, model, like=model, privacy=CentralDP(clip=1, noise_multiplier=0.001)).value
    assert (value["steps"], value["w"].dtype, value["w"][0]) == (7, np.float32, pytest.approx(1.5, abs=0.01))


def test_noise_and_cohorts_come_from_the_key_and_not_from_the_seed(tmp_path):
    def once(key=None, **run):
        asked = []
        outcome = train(CentralDP(clip=1, noise_multiplier=1, key=key), rounds=2, fraction=0.2, asked=asked, run=run)
        return outcome.model["w"].tobytes(), tuple(asked)

    assert once(KEY) == once(KEY, seed=5)
    runs = [once(out=tmp_path), once(), once(KEY)]
    assert [len(set(parts)) for parts in zip(*runs, strict=True)] == [3, 3]
    assert (tmp_path / "journal/secret.key").stat().st_mode & 0o077 == 0


def test_an_empty_cohort_gets_noise_and_a_broken_task_is_still_told_of():
    privacy = CentralDP(clip=1, noise_multiplier=1, key=KEY)
    assert gather_once(still, ZEROS, like=ZEROS, fraction=1e-3, privacy=privacy).value["w"].std() == pytest.approx(
        250, rel=0.05
    )
    with pytest.raises(RoundFailed, match="ZeroDivisionError"):
        gather_once(lambda client: 1 / 0, count=40, like=0.0, fraction=0.5, privacy=privacy)


@pytest.mark.parametrize(("start", "quantile"), [(0.5, 0.5), (30, 0.5), (1, 0.8)])
def test_the_clip_finds_its_quantile(start, quantile):
    def task(client, model, seed):
        return Result({"w": model["w"] + [(client.index + 1) / 10, 0, 0]})

    privacy = CentralDP(clip=start, noise_multiplier=0.5, clip_quantile=quantile, key=KEY)
    clips = [line["clip"] for line in fit(fed.FedAvg(), task, count=40, rounds=60, privacy=privacy).metrics]
    assert (clips[0], clips[-1]) == (start, pytest.approx(4 * quantile, rel=0.15))


def before_noise(monkeypatch, privacy, first, count, **options):
    """All that one exchange releases, without its noise and in units of its deviation. `first` is client 0's update."""
    released = []

    def task(client):
        return Result(np.array([first + 0.0, 0]) if client.index == 0 else np.array([0, client.index / 4]))

    def record(vector, key, deviation):
        released.extend(vector / deviation)

    monkeypatch.setattr(exchange, "add_noise", record)
    gather_once(task, count=count, like=np.zeros(2), privacy=privacy, **options)
    return np.array(released)


@pytest.mark.parametrize(("count", "secure"), [(4, False), (4, True), (100, False)])
def test_one_client_moves_the_sum_and_the_adaptive_clips_count_as_far_as_is_paid_for(monkeypatch, count, secure):
    privacy = CentralDP(clip=2, noise_multiplier=0.5, clip_quantile=0.3)
    zero, *others = (before_noise(monkeypatch, privacy, x, count, secure=secure) for x in (0, 1e9, 1.5, None))
    large, small, failed = (np.linalg.norm(other - zero) * 0.5 for other in others)
    assert (large, small < 1, failed < 1) == (pytest.approx(1), True, True)
    assert ((others[0] - zero)[-1] * 0.5) ** 2 <= 0.1  # the count's share of the budget


def test_a_client_that_sends_zero_cannot_be_told_from_one_that_is_not_drawn(monkeypatch):
    """Amplification by sampling rests on that."""
    privacy, found = CentralDP(clip=2, noise_multiplier=1, clip_quantile=0.5), []
    for drawn in ([0, 1, 9], [1, 9]):
        monkeypatch.setattr(exchange.PrivateExchange, "_draw", lambda *_, drawn=drawn: drawn)
        found.append(before_noise(monkeypatch, privacy, 0, 10, fraction=0.3).tolist())
    assert found[0] == found[1]


def test_clients_that_fail_do_not_pull_the_clip_down():
    def task(client, model, seed):
        assert client.index % 3
        return Result({"w": model["w"] + [(client.index + 1) / 10, 0, 0]})

    privacy = CentralDP(clip=1, noise_multiplier=0.1, clip_quantile=0.3, key=KEY)
    assert fit(fed.FedAvg(), task, count=30, rounds=15, privacy=privacy).metrics[-1]["clip"] == pytest.approx(
        1, abs=0.2
    )


class Crash(Exception):
    pass


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("in_round", [True, False])
def test_a_crash_replays_the_released_result_though_the_data_has_changed(tmp_path, secure, in_round):
    released, data = [], [0.1]

    def task(client):
        return Result(np.full(3, data[0]))

    def server(run, task):
        for _ in run.rounds(1) if in_round else [0]:
            privacy = CentralDP(clip=1, noise_multiplier=1)
            gathered = run.gather(task.bind(), like=np.zeros(3), privacy=privacy, secure=secure)
            released.append((gathered.value.tolist(), gathered.metrics))
            if len(released) < 3:
                raise Crash

    for _ in range(2):
        with pytest.raises(Crash):
            run_server(server, task, out=tmp_path, resume=True)
        data[0] += 0.1
    run_server(server, task, out=tmp_path, resume=True)
    assert released[0] == released[1] == released[2]


def test_a_call_that_differs_after_a_crash_is_charged_too(tmp_path):
    noises = []

    def server(run, still):
        for _ in run.rounds(1):
            model = {"w": np.full(3, float(len(noises)))}
            gathered = run.gather(still.bind(model), like=model, privacy=CentralDP(clip=1, noise_multiplier=1))
            noises.append(gathered.value["w"] - model["w"])
            if len(noises) == 1:
                raise Crash

    with pytest.raises(Crash):
        run_server(server, still, out=tmp_path)
    (line,) = run_server(server, still, out=tmp_path, resume=True).metrics
    assert line["epsilon"] == accounting.epsilon([Cost(1, 1, None)] * 2, 1e-5)
    assert not np.allclose(*noises)


def test_what_later_loops_spent_stays_spent_when_they_are_run_again(tmp_path):
    length = [1]

    def server(run, still):
        for _ in run.rounds(length[0]):
            pass
        for _ in run.rounds(2):
            run.gather(still.bind(0.0), like=0.0, privacy=CentralDP(clip=1, noise_multiplier=1))

    run_server(server, still, out=tmp_path)
    length[0] = 2
    spent = run_server(server, still, out=tmp_path, resume=True).metrics[-1]["epsilon"]
    assert spent == accounting.epsilon([Cost(1, 1, None)] * 4, 1e-5)


def test_a_loop_that_ended_at_its_budget_is_not_taken_for_an_extended_one(tmp_path):
    asked = []

    def task(client):
        asked.append(client.round)
        return Result(0.5)

    def server(run, task):
        for epsilon in (2, 9):
            for _ in run.rounds(6):
                run.gather(task.bind(), like=0.0, privacy=CentralDP(clip=1, noise_multiplier=4, epsilon=epsilon))

    first = run_server(server, task, out=tmp_path).metrics
    assert 6 < len(first) < 12
    asked.clear()
    assert run_server(server, task, out=tmp_path, resume=True).metrics == first
    assert run_server(server, task, out=tmp_path, resume=True, force=True, seed=1).metrics == first
    assert not asked


def test_two_sums_never_share_their_noise_even_under_one_key():
    privacy = CentralDP(clip=1, noise_multiplier=1, key=KEY)
    one, other = (
        gather_once(lambda client, x: Result(x), x, like=0.0, relative=False, privacy=privacy) for x in (0.0, 0.5)
    )
    assert other.value - one.value != pytest.approx(0.5)


def test_a_run_that_has_released_a_locally_private_result_keeps_its_ledger(tmp_path):
    released = []

    def server(run, still):
        released.append(run.gather(still.bind(0.0), like=0.0, privacy=LocalDP(clip=1, epsilon=1)).value)
        raise Crash

    for _ in range(2):
        with pytest.raises(Crash):
            run_server(server, still, out=tmp_path, resume=True)
    assert released[0] == released[1]


def test_noise_that_the_dtype_cannot_hold_is_an_error():
    model = {"w": np.zeros(9, np.float16)}
    with pytest.raises(UsageError, match="too large for the model's dtype"):
        gather_once(still, model, like=model, privacy=CentralDP(clip=1e4, noise_multiplier=1e4))


def test_locally_each_client_sends_only_its_clipped_update_under_noise():
    def task(client, model):
        return Result({"w": model["w"] + 100}, 55, {"secret": 1})

    def once(**config):
        privacy, found = LocalDP(clip=2, noise_multiplier=0.01), []

        def server(run, task):
            found.append(run.gather(task.bind(ZEROS), like=ZEROS, privacy=privacy, aggregate=Collect()))
            found.append(dict(found[0].value))

        run_server(server, task, clients={"a": config, "b": config})
        return found

    gathered, results = once(privacy_key="k")
    for result in results.values():
        assert (result.weight, result.metrics) == (1, {})
        assert is_standard_normal((result.value["w"] - 2 / np.sqrt(20_000)) / 0.02)
    assert abs(np.corrcoef(results[0].value["w"], results[1].value["w"])[0, 1]) < 0.03
    # Any two clipped updates may be twice the clip apart.
    assert gathered.metrics["epsilon"] == accounting.epsilon([Cost(0.005, 1, None)], 1e-5)
    firsts = [found[1][0].value["w"][0] for found in (once(privacy_key="k"), once(), once())]
    assert [first == results[0].value["w"][0] for first in firsts] == [True, False, False]
    assert firsts[1] != firsts[2]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (fed.FedAvg(), {"privacy": CentralDP(clip=1, epsilon=8, key=KEY), "fraction": 0.5}),
        (fed.FedAvgM(0.3, 0.5), {"privacy": CentralDP(clip=1, epsilon=8, key=KEY), "compress": fed.Quantize()}),
        (fed.FedMedian(), {"privacy": LocalDP(clip=1, noise_multiplier=0.3)}),
        (fed.FedBuff(concurrency=40), {"privacy": LocalDP(clip=1, noise_multiplier=0.3), "clients": 30}),
    ],
    ids=["poisson", "compressed", "local", "streamed"],
)
def test_a_private_model_learns(strategy, options):
    def task(client, model, seed):
        return Result({"w": model["w"] + 0.5 * (np.array([2, -2, 1]) + client.rng.normal(0, 0.2, 3) - model["w"])})

    outcome = fit(strategy, task, count=60, rounds=15, **options)
    np.testing.assert_allclose(outcome.model["w"], [2, -2, 1], atol=0.45)
    assert outcome.metrics[-1]["epsilon"] > 0


def test_without_the_library_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(UsageError, match="pip install dp-accounting"):
        train(CentralDP(clip=1, epsilon=1.2345), rounds=1)
