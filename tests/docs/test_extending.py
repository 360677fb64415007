"""The manual's own strategy and compression, run as they stand, from what is a notebook to Covey."""

import numpy as np
import pytest

from covey.federated import CentralDP, Client, LocalDP
from tests.docs.pages import covers, executed

START = """
import numpy as np
from covey.federated import App, Result

app = App()
CENTRES = np.array([[1.0, 0, 2], [0, 1, 2], [-1, -1, 2]])
STEPS, WEIGHTS = [1, 4, 20], [2, 1, 1]

def initial_model(rng):
    return {"w": np.zeros(3)}

@app.task
def train(client, model, lr=0.01):
    for _ in range(STEPS[client.index]):
        model["w"] -= lr * (model["w"] - CENTRES[client.index])
    return Result(model, WEIGHTS[client.index], {"steps": STEPS[client.index]})

@app.task
def evaluate(client, model):
    return Result(None, WEIGHTS[client.index], {"loss": np.sum((model["w"] - CENTRES[client.index]) ** 2)})
"""
BEST = [0.25, 0, 2]  # the weighted mean of the centres
fednova = covers("extending.md", code="class FedNova")
signs = covers("extending.md", code="class Signs")


def by_hand(rounds, weights=(2, 1, 1), steps=None):
    """The paper's rule: the mean of update over steps, times the mean of the steps."""
    names, x = executed(START), np.zeros(3)
    for _ in range(rounds):
        trained = [names["train"](Client(index=index), {"w": x.copy()}).value["w"] for index in range(3)]
        per_step = (np.array(trained) - x) / np.array(names["STEPS"])[:, None]
        x = x + (steps or np.average(names["STEPS"], weights=weights)) * np.average(per_step, 0, weights)
    return x


def fit(code, **options):
    names = executed(START + code)
    strategy = names["FedNova"](most_steps=20, usual_steps=5)
    names["app"].server(lambda run: strategy.fit(run, names["train"], {"w": np.zeros(3)}, rounds=3, **options))
    return names["app"].run(clients=3, workers=0).model["w"]


@fednova
def test_fednova_follows_the_paper(code):
    np.testing.assert_allclose(fit(code), by_hand(3), atol=1e-12)


@fednova
def test_fednova_learns_what_fedavg_misses_and_stops_at_its_best(code):
    def run(code):
        return executed(START + code)["app"].run(clients=3, workers=0, settings={"rounds": 300})

    outcome = run(code)
    assert outcome.model["w"] == pytest.approx(BEST, abs=0.05)
    plain = run(code.replace("FedNova(most_steps=20)", "Strategy()"))
    assert plain.model["w"] != pytest.approx(BEST, abs=0.5)

    diverging = run(code.replace("patience=5", "patience=5, args=lambda round: {'lr': 0.01 if round < 4 else -0.01}"))
    assert (len(diverging.metrics), diverging.metrics[-1]["kept_round"]) == (8, 3)
    np.testing.assert_allclose(diverging.model["w"], by_hand(3), atol=1e-12)


@fednova
@pytest.mark.parametrize(("lie", "steps"), [(1e40, 20), (-1e6, 1)])
def test_fednova_bounds_the_steps_that_a_client_reports(code, lie, steps):
    lying = code.replace("replace(result, ", f"replace(result, metrics={{'steps': 1 if client.index else {lie}}}, ")
    np.testing.assert_allclose(fit(lying), by_hand(3, steps=steps), atol=1e-12)


@pytest.mark.services
@fednova
def test_fednova_goes_with_masks_and_with_noise(code):
    np.testing.assert_allclose(fit(code, secure=True), by_hand(3), atol=1e-5)
    for privacy in (CentralDP(clip=0.1, noise_multiplier=0.01), LocalDP(clip=0.1, noise_multiplier=0.01)):
        np.testing.assert_allclose(fit(code, privacy=privacy), by_hand(3, (1, 1, 1), steps=5), atol=0.04)


@signs
def test_signs_learn_with_the_same_bytes_in_a_worker(code):
    app = executed(START.replace("[1, 4, 20]", "[5, 5, 5]") + code)["app"]
    here, there = (app.run(clients=3, workers=workers, settings={"rounds": 100}).model["w"] for workers in (0, 1))
    assert here == pytest.approx(BEST, abs=0.1)
    assert here.tobytes() == there.tobytes()
