"""An app with client state and blobs, whose tasks can be held up and whose server can die at its commits."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np

from covey.federated import App, Result
from covey.federated.journal import Journal

app = App()


@app.task
def train(client, model, gates):
    client.state["calls"] = client.state.get("calls", 0) + 1
    if gates:
        with Path(gates, f"noise-{client.round}-{client.index}").open("a") as file:
            print(random.random(), np.random.normal(), file=file)
        with Path(gates, f"began-{client.round}-{client.index}").open("a") as file:
            file.write(".")
        while Path(gates, f"hold-{client.round}-{client.index}").exists():
            time.sleep(0.01)
    step = client.rng.normal(size=model["w"].shape).astype(np.float32)
    return Result(
        {"w": 0.9 * model["w"] + step * client.state["calls"]}, 1 + client.index, {"calls": client.state["calls"]}
    )


@app.server
def main(run, rounds=3, size=20_000, gates="", minimum: int | None = None, deadline: float | None = None, start=""):
    for method in ("stage", "commit") if gates else ():
        setattr(Journal, method, _mortal(getattr(Journal, method), Path(gates)))
    state = run.state(model={"w": np.zeros(size, np.float32)})
    for _ in run.rounds(rounds):
        mean = run.gather(train.bind(state.model, gates), min_clients=minimum, deadline=deadline)
        state.model = mean.value
        run.log(**mean.metrics, failures=mean.failures)
    return state.model


def _mortal(method, gates):
    def die_if_told(when):
        order = gates / f"die-{when}-{method.__name__}"
        if order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def wrapped(*args):
        die_if_told("before")
        result = method(*args)
        die_if_told("after")
        return result

    return wrapped
