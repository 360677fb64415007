"""The app behind tests/stored/run-2-finished, which has the digest of this file. It keeps its model in a variable."""

import numpy as np

from covey.federated import App, Result

app = App()


@app.task
def train(client, model):
    return Result({"w": model["w"] + 1})


@app.server
def main(run):
    model = {"w": np.zeros(2)}
    for _ in run.rounds(5):
        model = run.gather(train.bind(model)).value
    return model
