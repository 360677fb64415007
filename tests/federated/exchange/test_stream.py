import logging
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.errors import UsageError
from covey.federated import Result, RoundFailed
from tests.federated.apps import run_server
from tests.federated.strategies.test_strategies import SIZE, fit, local, problem


def at_speeds(*speeds):
    return {f"site-{at}": {"speed": speed} for at, speed in enumerate(speeds)}


def step(client, model):
    return Result({"w": model["w"] + 1, "bn.running_var": model["bn.running_var"] / 2})


def streamed(rounds, sites, task=step, clock=None, out=None, **options):
    found = []

    def server(run, task):
        state = run.state(model={"w": np.zeros(1), "bn.running_var": np.ones(1)})
        for _ in run.rounds(rounds):
            found.append(run.stream(task.bind(state.model), like=state.model, **options))
            state.model = found[-1].value
        return state.model

    return found, run_server(server, task, clients=sites, clock={} if clock is None else clock, out=out).metrics


@settings(max_examples=20)
@given(st.lists(st.floats(0.2, 5), min_size=4, max_size=4), st.integers(1, 3), st.floats(0.1, 1), st.floats(0, 1))
def test_fedbuff_against_an_event_by_event_reference(speeds, buffer, lr, discount):
    models, now, flights = [np.zeros(SIZE)], 0, {}
    for round in range(8):
        flights |= {i: flights.get(i) or (now + 1 / speeds[i], round) for i in range(4)}
        dues = sorted(due for due, _ in flights.values())
        if dues[buffer] - dues[buffer - 1] < 1e-9:  # a tie, which the order of launch would decide
            break
        back = sorted(flights, key=flights.get)[:buffer]
        now = max(now, flights[back[-1]][0])
        changes = []
        for i in back:
            start = flights.pop(i)[1]
            changes.append((local(0, i, models[start]) - models[start]) / (1 + round - start) ** discount)
        models.append(models[-1] + lr * np.average(changes, 0, [problem(0, i)[2] for i in back]))

    strategy = fed.FedBuff(lr, concurrency=4, discount=discount)
    options = {"clients": buffer, "min_clients": 1}  # a slow site may never be heard
    outcome = fit(strategy, count=at_speeds(*speeds), rounds=len(models) - 1, run={"clock": {}}, **options)
    np.testing.assert_allclose(outcome.model["w"], models[-1], atol=1e-12)
    assert [line["virtual_seconds"] for line in outcome.metrics[-1:]] in ([], [pytest.approx(now)])


def test_staleness_is_reported_capped_and_journaled(tmp_path):
    options = {"concurrency": 3, "clients": 1, "min_clients": 1, "max_staleness": 3}
    found, metrics = streamed(8, at_speeds(1, 0.4, 0.01), out=tmp_path, **options)
    order = [(0, 0), (0, 0), (1, 2), (0, 1), (0, 0), (1, 2), (0, 1), (0, 0)]
    assert [next(iter(gathered.staleness.items())) for gathered in found] == order
    assert [line["staleness"] for line in metrics] == [age for _, age in order]
    assert found[4].failures == {2: "fell over 3 rounds behind"}
    assert "fell over 3 rounds behind" in (tmp_path / "timeline.jsonl").read_text()
    # The change is discounted, and a statistic is taken as it came.
    assert (found[2].value["w"], found[2].value["bn.running_var"]) == (pytest.approx(2 + 3**-0.5), 0.5)
    with closing(sqlite3.connect(tmp_path / "journal/journal.db")) as db:
        assert db.execute("SELECT client, staleness FROM arrivals ORDER BY id").fetchall() == order
    assert len(list(tmp_path.glob("journal/spools/*/call"))) <= 3


def test_no_more_than_the_concurrency_work_at_once_and_failures_free_their_place(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)
    found, metrics = streamed(30, 1000, concurrency=5, clients=10, clock={"dropout": 0.3})
    assert all(len(gathered.clients) == 10 for gathered in found)
    tasks = sum(len(gathered.clients) + len(gathered.failures) for gathered in found)
    assert tasks == pytest.approx(300 / 0.7, rel=0.1)
    assert metrics[-1]["virtual_seconds"] == pytest.approx(tasks / 5, abs=2)
    assert not caplog.text


def test_only_the_named_take_part():
    found, _ = streamed(3, 9, concurrency=2, clients=["client-1", 4, 7])
    assert {client for gathered in found for client in gathered.clients} == {1, 4, 7}


def test_a_broken_task_fails_the_round_without_trying_every_client():
    with pytest.raises(RoundFailed, match=r"succeeded on 0 of 42 clients.*ZeroDivisionError"):
        streamed(1, 10**6, lambda client, model: 1 / 0, concurrency=2)


def test_a_stream_belongs_in_a_loop():
    with pytest.raises(UsageError, match=r"inside a run\.rounds"):
        run_server(lambda run, step: run.stream(step.bind(0), concurrency=2, like=0), step)


def test_a_synchronous_round_waits_for_its_slowest_client_or_the_deadline():
    def server(run, task):
        for round in run.rounds(2):
            run.log(failures=run.gather(task.bind(), deadline=None if round == 1 else 7200).failures)

    metrics = run_server(
        server, lambda client: Result(1), clients=at_speeds(1, 2, 0.25), clock={"seconds": 3600}
    ).metrics
    assert [line["virtual_seconds"] for line in metrics] == [4 * 3600, 6 * 3600]
    assert [line["failures"] for line in metrics] == [{}, {"2": "passed the deadline of 7200 s"}]


def test_fedbuff_learns_sooner_than_fedavg_when_speeds_differ():
    def toward_one(client, model, seed):
        return Result({"w": model["w"] + 0.2 * (1 - model["w"])}, metrics={"error": abs(1 - model["w"][0])})

    def seconds(strategy, clients):
        clock = {"clock": {"spread": 1, "dropout": 0.05}}
        metrics = fit(strategy, toward_one, count=200, rounds=40, clients=clients, run=clock).metrics
        return next(line["virtual_seconds"] for line in metrics if line["error"] < 0.02)

    assert seconds(fed.FedBuff(concurrency=20), 10) < seconds(fed.FedAvg(), 20) / 3


def test_the_clock_is_a_flag_and_part_of_the_runs_identity(covey):
    from tests.federated import composed_app

    flags = ("run", composed_app.__file__, "--clients", 5, "--workers", 0, "--out", "out", "--resume")
    assert "virtual_seconds=" in covey(*flags, "--clock", "spread=1", "--clock", "seconds=60").stdout
    assert "--clock was" in covey(*flags, status=2).stderr
    assert "the clock takes seconds, spread, dropout" in covey(*flags, "--clock", "speed=2", status=2).stderr
    assert "dropout must be" in covey(*flags, "--clock", "dropout=10%", status=2).stderr


@pytest.mark.parametrize("writes", [False, True])
def test_a_state_that_two_tasks_change_at_once_is_never_lost_silently(writes):
    failures = []

    def train(client, model):
        client.state["big"] = client.state.get("big", np.zeros(1000)) + 1
        return Result(model)

    def look(client):
        if "big" in client.state and not writes:
            return Result(metrics={"sum": client.state["big"].sum()})
        if writes:
            client.state["looks"] = client.round
        return Result()

    def server(run, train, look):
        for _ in run.rounds(6):
            failures.extend(run.stream(train.bind(0.0), concurrency=3, clients=1, like=0.0).failures.values())
            run.gather(look.bind())

    run_server(server, train, look, clients=20 if writes else 3)
    assert any("another of its tasks did so too" in failure for failure in failures) == writes
