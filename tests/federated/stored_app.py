"""The app behind tests/stored/run-2 and run-3. Its second round has flights, a note of each kind, charges and seals."""

import os

import numpy as np

from covey import federated as fed

app = fed.App()


@app.task
def train(client, model):
    return fed.Result({"w": model["w"] + np.arange(3) * (client.index + 1)})


@app.server
def main(run):
    privacy = fed.CentralDP(clip=1, noise_multiplier=1, clip_quantile=0.5, max_participations=2, key=bytes(32))
    state = run.state(model={"w": np.zeros(3)})
    for round in run.rounds(9):
        call = train.bind(state.model)
        state.model = run.stream(call, concurrency=3, clients=1, like=state.model, compress=fed.TopK(0.5)).value
        state.model = run.gather(
            train.bind(state.model), clients=2, like=state.model, privacy=privacy, secure=True
        ).value
        if round == 2 and "CRASH_IN_ROUND_2" in os.environ:
            os._exit(1)
    return state.model
