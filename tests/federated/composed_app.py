"""One loop for each way of wrapping an exchange, on a model that is too large to travel inline."""

import numpy as np

from covey import federated as fed

app = fed.App()
KEY = b"a key for the tests only"


def target(index):
    return np.random.default_rng(index).normal(size=10_000).astype(np.float32)


@app.task
def train(client, model):
    client.state["seen"] = client.state.get("seen", np.zeros(2000)) + 1
    loss = np.mean((model["w"] - target(client.index)) ** 2)
    for _ in range(2):
        model["w"] -= 0.2 * client.correct({"w": model["w"] - target(client.index)}, model)["w"]
    model["steps"] += 2
    model["half"] += 2**-10 * (client.index == 0)
    model["running_var"] *= 0.5
    return fed.Result(model, 1 + client.index, {"loss": loss, "seen": client.state["seen"][0]})


@app.task
def score(client, model):
    return fed.Result(metrics={"seen": client.state.get("seen", [0])[0]})


@app.task
def table(client):
    return fed.Result({"x": target(client.index)})


@app.server
def main(run, rounds: int = 2, concurrency: int = 3, size: int = 2):
    run.log(median=fed.quantiles(run, table.bind(), ["x"], [0.5], secure=True)["x"][0])
    central = fed.CentralDP(clip=30, noise_multiplier=0.1, clip_quantile=0.5, key=KEY, frozen=["fixed"])
    model = {"w": np.zeros(10_000, np.float32), "steps": np.array(0), "half": np.ones(9, np.float16)}
    model |= {"fixed": np.ones(9), "running_var": np.ones(9)}
    for strategy, options in [
        (fed.Scaffold(), {"secure": True, "clients": 3, "evaluate": score}),
        (fed.FedAdam(), {"privacy": central, "secure": True}),
        (fed.FedAvgM(), {"privacy": central, "fraction": 0.7, "compress": fed.Quantize()}),
        (fed.FedProx(), {"compress": fed.TopK(0.5), "max_weight": 2}),
        (fed.FedMedian(), {"privacy": fed.LocalDP(clip=30, noise_multiplier=0.01, frozen=["fixed"])}),
        (fed.QFedAvg(client_lr=0.2), {"minimize": "loss"}),
        (fed.FedBuff(concurrency=concurrency), {"clients": size, "compress": fed.TopK(0.5)}),
    ]:
        model = strategy.fit(run, train, model, rounds=rounds, **options)
    return model
