"""The app behind tests/stored/run-2-adaptive: a loop with a fixed clip, and one with adaptive clipping."""

import numpy as np

from covey import federated as fed

app = fed.App()


@app.task
def train(client, model):
    return fed.Result({"w": model["w"] + client.index})


@app.server
def main(run):
    model = {"w": np.zeros(3)}
    for rounds, quantile in ((2, None), (10, 0.5)):
        privacy = fed.CentralDP(clip=1, noise_multiplier=1, clip_quantile=quantile)
        model = fed.FedAvg().fit(run, train, model, rounds=rounds, privacy=privacy)
    return model
