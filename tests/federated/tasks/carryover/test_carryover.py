"""A task's result must not depend on what earlier calls have left in its process."""

import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from covey.core.errors import CoveyError
from covey.federated import Client, Result
from covey.federated.lifecycle.source import AppFile
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.federated.transforms.validation import StopRun
from tests.federated.apps import attempts, run_server
from tests.federated.tasks.carryover import programs

TOP = """
import collections, dataclasses, functools, itertools, os, time
import numpy as np
from covey.federated import *
def gradient(client, model):
    return model["w"] - (client.index + 1)
def step(model, direction):
    return Result({"w": model["w"] - 0.1 * direction})
"""
BOTTOM = """
app = App()
train = app.task(train)
@app.server
def main(run):
    return FedAvg().fit(run, train, {"w": np.zeros(3)}, rounds=4)
"""
DESCENDED = 2.5 * (1 - 0.9**4)


def load(path, program):
    path.write_text(TOP + program + BOTTOM)
    return AppFile.find(path).load()


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def simulate(program):
        return load(tmp_path / "app.py", program).run(clients=4, workers=0).model["w"]

    return simulate


@pytest.mark.parametrize("name", programs.HARMFUL)
def test_state_in_the_process_is_refused_by_name(simulate, name):
    variable, program = programs.HARMFUL[name]
    with pytest.raises(CoveyError, match=r"client\.state") as refusal:
        simulate(program)
    assert f"`{variable}`" in str(refusal.value)


@pytest.mark.parametrize("name", programs.HARMLESS)
def test_what_does_not_reach_the_result_may_stay_in_the_process(simulate, name):
    np.testing.assert_allclose(simulate(programs.HARMLESS[name]), DESCENDED)


@pytest.mark.services
@pytest.mark.parametrize("name", programs.HARMFUL_WITH_TORCH)
def test_state_in_torch_is_refused_by_name(simulate, name):
    variable, program = programs.HARMFUL_WITH_TORCH[name]
    with pytest.raises(CoveyError, match=r"client\.state") as refusal:
        simulate(programs.TORCH + program)
    assert f"`{variable}`" in str(refusal.value)


@pytest.mark.services
@pytest.mark.parametrize("name", programs.HARMLESS_WITH_TORCH)
def test_a_network_and_its_optimiser_may_be_reused(simulate, name):
    np.testing.assert_allclose(simulate(programs.TORCH + programs.HARMLESS_WITH_TORCH[name]), DESCENDED)


def test_workers_refuse_in_the_first_round_and_no_task_runs_twice(tmp_path):
    velocity = {}

    def train(client):
        attempts(client)
        velocity[client.index] = 0.9 * velocity.get(client.index, 0) + client.rng.normal()
        return Result(velocity[client.index])

    def server(run, task):
        run.gather(task.bind())

    with pytest.raises(CoveyError, match=r'`velocity`.*client.state\["velocity"\] = '):
        run_server(server, train, clients=2, workers=2, out=tmp_path)
    assert {path.read_text() for path in tmp_path.glob("clients/*/attempts")} == {"."}


@pytest.mark.services
def test_a_node_refuses_too_although_it_plays_one_client(covey, cluster):
    variable, program = programs.HARMFUL["a library that changes it"]  # which takes two calls to see
    (covey.folder / "app.py").write_text(TOP + program + BOTTOM)
    cluster.start_server().start_nodes(1)
    assert f"keeps `{variable}` from call to call" in cluster("run", "app.py", "--clients", 1, status=1).stderr


def test_one_task_may_not_score_what_another_has_left():
    heads = {}

    def train(client, model):
        heads[client.index] = model + client.index
        return Result(model)

    def evaluate(client, model):
        return Result(metrics={"score": heads.get(client.index, model).sum()})

    def server(run, train, evaluate):
        run.gather(train.bind(np.ones(3)))
        run.gather(evaluate.bind(np.ones(3)))

    with pytest.raises(CoveyError, match=r"`heads` from call to call, and the result of evaluate\(\)"):
        run_server(server, train, evaluate)


STATEMENTS = [
    "kept.fill(0)",
    "kept[:] = model['w'] + 1",
    "np.add(kept, gradient(client, model), out=kept)",
    "direction = direction + kept",
    "box['v'] = model['w'] + 2",
    "box['v'] = box['v'] / 2 + gradient(client, model)",
    "direction = direction + box['v']",
    "box['calls'] += 1",
    "str(box)",
]


def test_random_tasks_are_refused_exactly_if_an_earlier_call_changes_their_result(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    rng, outcomes = random.Random(0), set()
    for number in range(60):
        body = ["direction = gradient(client, model)", *rng.sample(STATEMENTS, 5), "return step(model, direction)"]
        program = "kept, box = np.zeros(3), {'v': np.ones(3), 'calls': 0}\ndef train(client, model):\n    "
        program += "\n    ".join(body)
        used, fresh, watched = (load(tmp_path / f"{number}.py", program)._tasks["train"] for _ in range(3))
        used(Client(index=1), {"w": np.full(3, 7.0)})
        depends = not np.array_equal(*(task(Client(), {"w": np.zeros(3)}).value["w"] for task in (used, fresh)))
        outcomes.add(depends)
        guarded = CarryoverGuard().around(watched, {"train": watched})
        with pytest.raises(StopRun) if depends else nullcontext():
            for index in range(3):
                guarded(Client(index=index), {"w": np.full(3, 7.0 * index)})
    assert outcomes == {True, False}
