"""The app behind tests/stored/run-2-half: a bfloat16 model with moments, which crashed while tasks were out."""

import os

import numpy as np
from ml_dtypes import bfloat16

from covey import federated as fed

app = fed.App()


@app.task
def train(client, model):
    return fed.Result({name: (array + 2**-3).astype(bfloat16) for name, array in model.items()})


@app.server
def main(run):
    def crash(round, model, metrics):
        if round == 3 and "CRASH_IN_ROUND_3" in os.environ:
            os._exit(1)

    model = dict.fromkeys(("w", "norm.mean", "norm.var"), np.ones(3, bfloat16))
    model = fed.FedAvgM(momentum=0).fit(run, train, model, rounds=2)
    return fed.FedBuff(concurrency=4, discount=0).fit(run, train, model, rounds=6, clients=2, on_round=crash)
