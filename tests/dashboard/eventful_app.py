"""A run in which client 1 is refused and client 2 is slow. It holds back after round 2 until `gate` exists."""

import time
from pathlib import Path

import numpy as np

from covey.federated import App, CentralDP, Result

app = App()


@app.task
def train(client, model, rate):
    time.sleep(0.5 * (client.index == 2))
    return Result({"w": model["w"] + rate * (1 - model["w"]) + (np.nan if client.index == 1 else 0)})


@app.server
def main(run, rounds=3, rate=0.5, gate=".", name="note", private=False):
    state = run.state(model={"w": np.zeros(2)})
    privacy = CentralDP(clip=1.0, noise_multiplier=1.0) if private else None
    for round in run.rounds(rounds):
        while round > 2 and not Path(gate).exists():
            time.sleep(0.05)
        call = train.bind(state.model, rate)
        state.model = run.gather(call, like=state.model, privacy=privacy, min_clients=1).value
        run.log(loss=1 - state.model["w"][0], **{name: round, f"{name}!": name})
        print(name, round, flush=True)
    return state.model
