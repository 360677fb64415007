"""A secure run whose stages can be held up once they have done their work, and a stream whose tasks can."""

import time
from pathlib import Path

import numpy as np

from covey import federated as fed
from covey.core.values import codec
from covey.federated.secure import client as stages

app = fed.App()


def update(index):
    return np.random.default_rng(index).uniform(-1, 1, 20_000).astype(np.float32)


def pass_gate(client, name):
    gates = client.config.get("gates")
    if gates:
        with Path(gates, f"began-{name}-{client.index}").open("a") as file:
            file.write(".")
        while Path(gates, f"hold-{name}-{client.index}").exists():
            time.sleep(0.01)


def gate(stage):
    perform = stage.perform

    def gated(self, inner, client, basis):
        if stage is stages.Reveal and Path(client.config.get("gates", ""), f"lie-{client.index}").exists():
            client.member = client.member._replace(parcel=b"".join(codec.encode([0, 1, 2])))
        result = perform(self, inner, client, basis)
        pass_gate(client, stage.__name__)
        return result

    stage.perform = gated


if __name__ == "gated_app":  # as Covey loads it, and not as a test imports it
    for stage in (stages.Advertise, stages.Share, stages.Mask, stages.Reveal):
        gate(stage)


@app.task
def train(client, model):
    client.state["calls"] = client.state.get("calls", 0) + 1
    pass_gate(client, client.round)
    return fed.Result({"w": model["w"] + update(client.index)}, metrics={"calls": client.state["calls"]})


@app.task
def calls(client):
    return fed.Result(client.state.get("calls", 0))


@app.server
def main(run, how="secure", rounds=1, pause="", min_clients: int | None = None):
    state = run.state(model={"w": np.zeros(20_000, np.float32)})
    for round in run.rounds(rounds):
        if how == "stream":
            mean = run.stream(train.bind(state.model), concurrency=3, clients=1, max_staleness=99, like=state.model)
            run.log(arrivals=list(mean.staleness.items()), calls=mean.metrics["calls"])
        else:
            mean = run.gather(train.bind(state.model), secure=how == "secure", min_clients=min_clients)
        run.log(clients=mean.clients, failures=mean.failures)
        state.model = mean.value
        if pause:
            Path(pause, f"began-server-{round}").write_text(".")
            while Path(pause, f"hold-server-{round}").exists():
                time.sleep(0.01)
    if how == "stream":
        run.log(calls=[result.value for result in run.gather(calls.bind(), aggregate=fed.Collect()).value.values()])
    return state.model
