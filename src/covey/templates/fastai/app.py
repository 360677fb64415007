# /// script
# dependencies = ["fastai", "scikit-learn", "torch"]
# ///
"""Learn to read handwritten digits with fastai.

    covey run . --clients 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import random
from functools import cache

import fastai.callback.schedule  # noqa: F401 (gives Learner its fit_one_cycle)
import numpy as np
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import default_device
from sklearn.datasets import load_digits
from torch import nn

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, get_weights, partition, set_weights

app = App()

Examples = tuple[torch.Tensor, torch.Tensor]


@cache
def digits() -> tuple[Examples, Examples]:
    """The training set, and a fifth of the images held out to test on."""
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x / 8 - 1, dtype=torch.float32), torch.tensor(y)  # Pixels run from 0 to 16.
    test, training = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    return (x[training], y[training]), (x[test], y[test])


def load(client: Client) -> Examples:
    # YOUR DATA GOES HERE. A site started with `--config data=FILE` finds that path in client.config["data"].
    (x, y), _ = digits()
    rows = partition.iid(len(y), client.count)[client.index]
    return x[rows], y[rows]


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@app.task
def train(client: Client, model: Arrays, lr: float) -> Result:
    """Train for one cycle on this client's images, in an order that is the same in a simulation and on a node."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    batches = DataLoader(list(zip(x, y, strict=True)), bs=16, shuffle=True)
    batches.rng = random.Random(client.seed)
    no_validation = DataLoader([], bs=16)  # the server tests the averaged model
    loaders = DataLoaders(batches, no_validation, device=default_device())
    learner = set_weights(Learner(loaders, network(), loss_func=CrossEntropyLossFlat()), model)
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(1, lr)
    return Result(get_weights(learner), weight=len(y), metrics={"loss": float(learner.recorder.losses[-1])})


@app.server
def main(run: Run, rounds: int = 10, lr: float = 0.02) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    net = network().eval()
    _, (x, y) = digits()

    @torch.no_grad()
    def test(round: int, model: Arrays, metrics: dict) -> None:
        guesses = set_weights(net, model)(x).argmax(dim=1)
        run.log(accuracy=(guesses == y).float().mean().item())

    return FedAvg().fit(run, train, get_weights(net), rounds=rounds, args={"lr": lr}, on_round=test)
