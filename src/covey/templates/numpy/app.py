# /// script
# dependencies = ["numpy"]
# ///
"""Learn to read handwritten digits, when each client has seen mostly a few of them.

    covey run . --clients 4

digits.npz holds 1,797 images of 8 by 8 pixels: the test part of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository, in NumPy's format. Its licence is CC BY 4.0:
https://creativecommons.org/licenses/by/4.0/
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, partition

app = App(include=["digits.npz"])  # Data stays on this machine, unless it is included like this.

Examples = tuple[np.ndarray, np.ndarray]


@cache
def digits() -> tuple[Examples, Examples]:
    """The training set, and a fifth of the images held out to test on."""
    with np.load(Path(__file__).with_name("digits.npz")) as file:
        x, y = file["pixels"] / 8 - 1, file["labels"]  # Pixels run from 0 to 16.
    test, training = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    return (x[training], y[training]), (x[test], y[test])


@cache
def shares(count: int) -> Sequence[np.ndarray]:
    (_, y), _ = digits()
    return partition.dirichlet(y, count, alpha=0.5)


def load(client: Client) -> Examples:
    # YOUR DATA GOES HERE. A site started with `--config data=FILE` finds that path in client.config["data"].
    (x, y), _ = digits()
    rows = shares(client.count)[client.index]
    return x[rows], y[rows]


def predict(model: Arrays, x: np.ndarray) -> np.ndarray:
    """Softmax regression: the probability of each digit, for each image."""
    logits = x @ model["weight"] + model["bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def loss(model: Arrays, x: np.ndarray, y: np.ndarray) -> float:
    return float(-np.log(predict(model, x)[np.arange(len(y)), y] + 1e-12).mean())


def accuracy(model: Arrays, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(predict(model, x).argmax(axis=1) == y))


@app.task
def train(client: Client, model: Arrays, lr: float) -> Result:
    """Take ten steps of gradient descent on this client's images."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    for _ in range(10):
        error = predict(model, x) - np.eye(10)[y]
        gradients = {"weight": x.T @ error / len(y), "bias": error.mean(axis=0)}
        client.correct(gradients, model)  # for FedProx and Scaffold; under FedAvg it changes nothing
        for name, gradient in gradients.items():
            model[name] -= lr * gradient
    return Result(model, weight=len(y), metrics={"loss": loss(model, x, y)})


@app.task
def evaluate(client: Client, model: Arrays) -> Result:
    """Report how well the averaged model fits this client's training images."""
    x, y = load(client)
    return Result(weight=len(y), metrics={"accuracy": accuracy(model, x, y)} if len(y) else {})


@app.server
def main(run: Run, rounds: int = 30, lr: float = 0.5) -> Arrays:
    _, (x, y) = digits()

    def test(round: int, model: Arrays, metrics: Mapping[str, float]) -> None:
        run.log(accuracy=accuracy(model, x, y))

    model = {"weight": run.rng.normal(0, 0.01, (64, 10)), "bias": np.zeros(10)}
    return FedAvg().fit(run, train, model, rounds=rounds, args={"lr": lr}, evaluate=evaluate, on_round=test)
