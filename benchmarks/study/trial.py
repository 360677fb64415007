"""One training run: the task that all the studies share, and the test accuracy of each round."""

import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from covey.federated import App, Arrays, Client, QFedAvg, Result, RoundFailed, Run, Strategy, partition
from examples.fashion_mnist import fashion, network


@dataclass(frozen=True)
class Size:
    """How much work the studies do. Those that need more `rounds` take a multiple."""

    rounds: int = 40
    hidden: int = 64
    seeds: int = 3
    epsilons: Sequence[float] = (0.25, 0.5, 1, 2, 8)
    workers: int | None = None


@dataclass(frozen=True)
class Trial:
    strategy: Strategy
    clients: int
    rounds: int
    options: Mapping[str, Any] = field(default_factory=dict)  # for `Strategy.fit`
    alpha: float | None = None  # of the Dirichlet split; None for an IID one
    hidden: int = Size.hidden
    lr: float = 0.05
    decay: bool = False  # lower `lr` to 0 along half a cosine
    batch: int = 32
    examples: int | None = None  # that a client draws from its share in a round; None for all
    hostile: int = 0  # the first so many clients send their update times `attack`
    attack: float = 1
    clock: Mapping[str, float] | None = None
    seed: int = 0
    workers: int | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return (network.WIDTHS[0], self.hidden, self.hidden, network.WIDTHS[-1])

    @property
    def shape(self) -> str:
        return "-".join(map(str, self.widths))

    def arguments(self, round: int) -> dict[str, Any]:
        lr = self.lr * (1 + math.cos(math.pi * (round - 1) / self.rounds)) / 2 if self.decay else self.lr
        same = {name: getattr(self, name) for name in ("alpha", "batch", "examples", "hostile", "attack", "seed")}
        return same | {"lr": lr, "with_loss": isinstance(self.strategy, QFedAvg)}


@dataclass(frozen=True)
class History:
    """The metrics of a run's finished rounds. It has `diverged` if results that were not finite ended it."""

    lines: Sequence[Mapping[str, Any]]
    diverged: bool

    def column(self, name: str) -> list[float]:
        return [line[name] for line in self.lines]

    @property
    def accuracy(self) -> float:
        """The mean over the last tenth of the rounds, since that of one round is noisy."""
        return fmean(self.column("accuracy")[-math.ceil(len(self.lines) / 10) :])


def play(trial: Trial) -> History:
    app = App()
    task = app.task(train)
    pixels, labels = fashion.load("t10k")
    images, diverged = fashion.scale(pixels), False

    @app.server
    def main(run: Run) -> None:
        nonlocal diverged

        @np.errstate(all="ignore")  # A model that is under attack overflows.
        def score(round: int, model: Arrays, metrics: Mapping[str, Any]) -> None:
            run.log(accuracy=network.accuracy(model, images, labels))

        model = network.initial(run.rng, trial.widths)
        try:
            trial.strategy.fit(
                run, task, model, rounds=trial.rounds, args=trial.arguments, on_round=score, **trial.options
            )
        except RoundFailed as error:
            if not (trial.hostile and re.search("NaN|infinit", str(error))):
                raise
            diverged = True

    started = time.monotonic()
    lines = app.run(clients=trial.clients, seed=trial.seed, clock=trial.clock, workers=trial.workers).metrics
    history = History([line for line in lines if "accuracy" in line], diverged)
    print(f"  {trial.strategy}: {history.accuracy:.1%} in {time.monotonic() - started:.0f} s", file=sys.stderr)
    return history


@np.errstate(all="ignore")
def train(
    client: Client,
    model: Arrays,
    alpha: float | None,
    seed: int,
    lr: float,
    batch: int,
    examples: int | None,
    with_loss: bool,
    hostile: int,
    attack: float,
) -> Result:
    pixels, labels = fashion.load("train")
    rows = client.rng.permutation(_shares(client.count, alpha, seed)[client.index])[:examples]
    x, y = fashion.scale(pixels[rows]), labels[rows]
    metrics = {"loss": network.gradients(model, x, y)[1] / len(y)} if with_loss else {}
    start = {name: array.copy() for name, array in model.items()} if client.index < hostile else None
    for at in range(0, len(y), batch):
        gradients, _ = network.gradients(model, x[at : at + batch], y[at : at + batch])
        for name, gradient in client.correct(gradients, model).items():
            model[name] -= lr * gradient
    if start:
        model = {name: start[name] + attack * (model[name] - start[name]) for name in start}
    return Result(model, weight=len(y), metrics=metrics)


@cache
def _shares(count: int, alpha: float | None, seed: int) -> Sequence[np.ndarray]:
    _, labels = fashion.load("train")
    if alpha is None:
        return partition.iid(len(labels), count, seed=seed)
    return partition.dirichlet(labels, count, alpha=alpha, min_size=10, seed=seed)
