"""Linear regression on devices. A device's `fault` setting says how its task or its eligibility task goes wrong."""

import json
import time
from pathlib import Path

import numpy as np

from covey import federated as fed
from covey.federated.transforms.validation import StopRun

app = fed.App()
TRUTH = np.array([1.0, -2.0, 3.0])
PRIVATE_WORDS = "the-owners-secret"


def misbehave(client, where):
    match client.config.get(where):
        case "framework":
            raise RuntimeError(PRIVATE_WORDS)
        case "io":
            Path(f"/no/{PRIVATE_WORDS}").read_text()
        case "argument":
            float(PRIVATE_WORDS)
        case "selector":
            client.examples(PRIVATE_WORDS)
        case "stop":
            raise StopRun(PRIVATE_WORDS)
        case "pause":
            Path(client.name, "paused").touch()
            time.sleep(600)
        case "hang":
            Path(f"{client.name}.began").touch()
            time.sleep(600)


@app.task
def suits(client):
    misbehave(client, "screening")
    return client.config.get("screening") != "no"


@app.task
def train(client, model):
    misbehave(client, "fault")
    client.state["calls"] = client.state.get("calls", 0) + 1
    x = np.random.default_rng(client.index).normal(size=(50, 3))
    error = x @ model["w"] - x @ TRUTH
    model["w"] -= 0.5 * x.T @ error / len(x)
    if client.config.get("fault") == "key":
        return fed.Result({PRIVATE_WORDS: float("nan")})
    examples = len(client.examples("notes")) if client.config.get("reads") else 0
    return fed.Result(model, len(x), {"loss": np.mean(error**2), "calls": client.state["calls"], "examples": examples})


def initial(padding):
    return {"w": np.zeros(3), "padding": np.zeros(padding, np.float32)}


@app.server
def main(
    run,
    rounds=1,
    options="{}",
    eligible="",
    screened=False,
    stream=0,
    private=False,
    local="",
    padding=20_000,
    start="",
):
    options = json.loads(options)
    if eligible or screened:
        options["eligible"] = fed.Eligibility(**json.loads(eligible or "{}"), task=suits if screened else None)
    if private:
        options["privacy"] = fed.CentralDP(clip=1.0, noise_multiplier=1.0)
    if local:
        options["privacy"] = fed.LocalDP(clip=1.0, noise_multiplier=1.0, **json.loads(local))
    state = run.state(model=initial(padding))
    for _ in run.rounds(rounds):
        if stream:
            mean = run.stream(train.bind(state.model), concurrency=stream, like=state.model, **options)
        else:
            mean = run.gather(train.bind(state.model), like=state.model, **options)
        state.model = mean.value
        run.log(**mean.metrics, clients=[run.clients[index] for index in mean.clients])
        run.log(failures={run.clients[index]: why for index, why in mean.failures.items()})
        run.log(calls={run.clients[index]: told.get("calls") for index, told in mean.metrics_by_client.items()})
    return state.model
