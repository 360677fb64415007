import json

import numpy as np
import pytest

from covey.core.errors import CoveyError, UsageError
from covey.federated import App, Client, Collect, FedAvg, Mean, Result
from tests.federated.apps import gather_once, model, run_server


def one(client):
    return Result(1)


def test_a_task_is_still_a_plain_function(tmp_path):
    @App().task
    def draw(client, scale):
        """Its own words."""
        client.state["out"] = client.out
        return Result(scale * client.rng.random(), weight=client.index)

    client = Client(index=2, count=3, seed=7, out=tmp_path / "new")
    assert draw(client, 2) == Result(2 * np.random.default_rng(7).random(), weight=2)
    assert client.state["out"].is_dir()
    assert draw.__doc__ == "Its own words."


@pytest.mark.parametrize("workers", [0, 2])
def test_a_client_knows_who_and_where_it_is(workers, tmp_path):
    def introduce(client):
        (client.out / "note").write_text(client.name)
        client.config["seen"] = client.config.get("seen", 0) + 1
        return Result([client.name, client.index, client.count, client.round, client.config])

    def server(run, task):
        assert run.clients == ["../north", "south"]
        for _ in run.rounds(2):
            run.log(all=[result.value for result in run.gather(task.bind(), aggregate=Collect()).value.values()])

    sites = {"south": {"data": "s.csv"}, "../north": {}}
    outcome = run_server(server, introduce, clients=sites, workers=workers, out=tmp_path)
    assert outcome.metrics[1]["all"] == [
        ["../north", 0, 2, 2, {"seen": 1}],
        ["south", 1, 2, 2, {"data": "s.csv", "seen": 1}],
    ]
    assert sorted(path.read_text() for path in tmp_path.glob("clients/*/note")) == ["../north", "south"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_task_owns_its_arguments(workers):
    def spoil(client, given):
        given["w"] += 1
        given["list"].append(1)
        return Result([given["w"], len(given["list"])])

    given = {"w": np.zeros(2), "list": []}
    w, length = gather_once(spoil, given, workers=workers).value
    assert (w.tolist(), length, given["w"].tolist()) == ([1, 1], 1, [0, 0])


def test_randomness_differs_by_seed_round_call_and_client_and_repeats():
    def draw(client):
        return Result([client.seed, client.rng.random()])

    def server(run, task):
        for _ in range(2):
            for _ in run.rounds(2):
                calls = [run.gather(task.bind(), clients=3, aggregate=Collect()) for _ in range(2)]
                run.log(
                    cohorts=[call.clients for call in calls],
                    draws=[run.rng.random(), *(x for call in calls for r in call.value.values() for x in r.value)],
                )

    first, again, other = (run_server(server, draw, clients=1000, seed=seed).metrics for seed in (1, 1, 2))
    assert first == again
    assert len({x for line in first + other for x in line["draws"]}) == 8 * 13
    assert len({tuple(cohort) for line in first + other for cohort in line["cohorts"]}) == 16


def test_a_billion_clients_cost_nothing_until_they_are_drawn():
    gathered = gather_once(lambda client: Result(client.count), count=10**9, clients=5)
    assert (len(gathered.clients), gathered.value) == (5, 10**9)


@pytest.mark.parametrize(
    ("options", "size"), [({"fraction": 0.3}, 3), ({"fraction": 0.01}, 1), ({"clients": ["client-7", 2]}, 2)]
)
def test_the_size_of_a_cohort(options, size):
    assert len(gather_once(one, count=10, **options).clients) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": 5}, "a cohort of 5 was asked for, but the run has only 4"),
        ({"clients": 0.5}, "clients must be a whole number"),
        ({"clients": "client-1"}, "a list of names"),
        ({"clients": ["north"]}, "no client 'north'; this run has: client-0"),
        ({"clients": []}, "empty list"),
        ({"clients": 1, "fraction": 0.5}, "not both"),
        ({"fraction": 50}, "at most 1"),
        ({"min_clients": 5}, "can never be met"),
        ({"deadline": -1}, "seconds above 0"),
        ({"aggregate": Mean}, r"write Mean\(\)"),
        ({"like": {1.5}}, "like= was given a set"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        gather_once(one, **options)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (lambda run, task: run.gather(task), r"takes one.bind\(...\)"),
        (lambda run, task: task.bind(lr=1), "unexpected keyword argument 'lr'"),
        (lambda run, task: run.gather(App().task(lambda client: 1).bind()), "the app has no task '<lambda>'"),
        (lambda run, task: run.state(net=object()), "cannot hold a object at 'net'"),
        (lambda run, task: [run.state(x=1) for _ in run.rounds(1)], r"run.state\(\) was called inside round 1"),
        (lambda run, task: [1 for _ in run.rounds(1) for _ in run.rounds(1)], "inside round 1"),
        (lambda run, task: run.rounds(2.5), "whole number"),
        (lambda run, task: run.log(round=9), "Covey writes the metrics 'round'"),
        (lambda run, task: [np.ones(1)], "returned a list"),
        (lambda run, task: {"layer": {"w": np.ones(1)}}, "returned a dict as 'layer'"),
    ],
)
def test_misuse_is_explained(server, message):
    with pytest.raises(CoveyError, match=message):
        run_server(server, one)


def test_metrics_are_strict_json_with_a_line_a_round(tmp_path):
    def server(run):
        run.log(before=np.int64(1))
        for round in run.rounds(2):
            if round == 1:
                run.log(loss=np.float32("nan"), name="a\nb")
                run.log(curve=np.array([1, np.inf]))
        for _ in run.rounds(1):
            pass
        run.log(after=True)

    outcome = run_server(server, out=tmp_path)
    lines = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "metrics.jsonl").open()]
    assert lines == outcome.metrics
    assert lines == [
        {"round": 0, "before": 1},
        {"round": 1, "loss": None, "name": "a\nb", "curve": [1, None]},
        {"round": 2},
        {"round": 1, "loop": 2},
        {"round": None, "after": True},
    ]
    assert outcome.model is None


def test_fedavg_learns_evaluates_on_both_sides_and_stops_when_told():
    truth = np.array([2.0, -3.0])

    def data(client):
        x = np.random.default_rng(client.index).normal(size=(10 + client.index, 2))
        return x, x @ truth

    def train(client, model, lr):
        x, y = data(client)
        return Result({"w": model["w"] - lr * x.T @ (x @ model["w"] - y) / len(x)}, len(x), {"lr": lr})

    def evaluate(client, model):
        x, y = data(client)
        return Result(weight=len(x), metrics={"mse": np.mean((x @ model["w"] - y) ** 2), "index": client.index})

    def server(run, train, evaluate):
        def on_round(round, model, metrics):
            run.log(distance=np.linalg.norm(model["w"] - truth))
            return metrics["eval_mse"] < 1e-8

        return FedAvg().fit(
            run,
            train,
            {"w": np.zeros(2)},
            rounds=500,
            args=lambda round: {"lr": 0.5 if round < 3 else 0.25},
            evaluate=evaluate,
            evaluate_clients=["client-5"],
            on_round=on_round,
            clients=3,
        )

    outcome = run_server(server, train, evaluate, clients=6)
    np.testing.assert_allclose(outcome.model["w"], truth, atol=1e-3)
    assert [line["lr"] for line in outcome.metrics[:3]] == [0.5, 0.5, 0.25]
    assert len(outcome.metrics) < 100
    assert (outcome.metrics[-1]["eval_index"], outcome.metrics[-1]["distance"] < 1e-3) == (5, True)


def test_fedavg_holds_results_to_the_models_layout_even_against_a_majority():
    def train(client, given):
        return Result(given if client.index == 0 else {"w": np.ones(1)})

    outcome = run_server(lambda run, task: FedAvg().fit(run, task, model(), rounds=1, min_clients=1), train)
    assert outcome.model["w"].shape == (2, 3)


@pytest.mark.parametrize("saves", [False, True])
def test_a_forgotten_return_is_named(tmp_path, caplog, saves):
    def server(run):
        for _ in run.rounds(2):
            if saves:
                (run.out / "weights.txt").write_text("1")

    run_server(server, out=tmp_path)
    assert ("end it with `return model`" in caplog.text) != saves
