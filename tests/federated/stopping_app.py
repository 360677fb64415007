"""A run that learns the mean of its clients' data, and can be held up or made to end badly in a chosen round."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from covey import federated as fed

app = fed.App()


@app.task
def train(client, model, bad):
    client.state["calls"] = client.state.get("calls", 0) + 1
    with (client.out / "calls").open("a") as file:
        file.write(".")
    if client.index == 2 and client.round in bad:
        return fed.Result({"w": model["w"] * np.nan})
    target = client.index + 0.001 * client.state["calls"]
    return fed.Result({"w": (model["w"] + target) / 2})


def meet_trouble(round):
    """The file is named by the environment, so that it is no setting. It says "ROUND WHAT"."""
    path = Path(os.environ["TROUBLE"])
    at, what = path.read_text().split() if path.exists() else (0, None)
    if int(at) == round:
        path.with_suffix(".met").touch()
        if what == "raise":
            raise ValueError("a slip")
        if what == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)


@app.server
def main(run, rounds=6, tuning=0, private=False, bad: tuple[int, ...] = (), scale=1.0, source: Path = Path(__file__)):
    state = run.state(model={"w": np.zeros(3)})
    privacy = fed.CentralDP(clip=1.0, noise_multiplier=2.0, key=bytes(32)) if private else None
    for count in (rounds, tuning) if tuning else (rounds,):
        for round in run.rounds(count):
            mean = run.gather(train.bind(state.model, bad), like=state.model, privacy=privacy)
            state.model = {"w": mean.value["w"] * scale}
            meet_trouble(round)
            run.log(w=state.model["w"][0])
    return state.model
