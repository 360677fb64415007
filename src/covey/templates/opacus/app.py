# /// script
# dependencies = ["opacus", "scikit-learn", "torch"]
# ///
"""Learn to read handwritten digits with Opacus, whose DP-SGD protects each single image.

    covey run . --clients 4

`epsilon` is the most that any client has spent in all passes that were asked for, whether or not their results were
used. How many images a client has is not hidden. The noise is secret on nodes, and follows from the seed in a
simulation.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import json
import math
import os
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from covey.federated import App, Arrays, Client, Result, Run, get_weights, partition, set_weights

# torch's generator is not a cryptographic one. For one that is, see secure_mode in Opacus's PrivacyEngine.
warnings.filterwarnings("ignore", "Secure RNG turned off")
warnings.filterwarnings("ignore", "Full backward hook is firing")  # which is how Opacus gets each image's gradient

app = App()

BATCH_SIZE = 64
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
    """The model. It is small, since noise is added to every weight."""
    return nn.Sequential(nn.Linear(64, 10))


@app.task
def count_batches(client: Client) -> Result:
    """Count this client's batches, so that the server knows what a pass costs it even if no result comes."""
    _, y = load(client)
    return Result(metrics={"batches": math.ceil(len(y) / BATCH_SIZE)})


@app.task
def train(
    client: Client, model: Arrays, lr: float, noise: float, clip: float, batches: list[int], number: int
) -> Result:
    """Make one pass of DP-SGD. The loss is not reported, since it has had no noise.

    Opacus draws its batches and its noise from torch's global generator. A node fills that from its own secret and the
    task's arguments, so do not seed it. With the pass's `number` among those, no two passes share their noise.
    """
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    loader = DataLoader(TensorDataset(x, y), batch_size=BATCH_SIZE)
    if len(loader) not in batches:
        raise ValueError("the server has not counted this client's batches in this round")
    net = set_weights(network(), model)
    net, optimizer, sampled = PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=lr),
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=clip,
    )
    for images, labels in sampled:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return Result(get_weights(net), weight=len(y))


def record_pass(path: Path, noise: float, batches: list[int]) -> list[dict]:
    """Add a pass to the file before it is asked for, and return all so far. A resume would roll `run.state` back."""
    *lines, last = (path.read_text() if path.exists() else "").split("\n")
    passes = [json.loads(line) for line in lines]
    if last:  # It lacks its line end, so it was cut short. Its pass may have been made, and so it counts.
        try:
            passes.append(json.loads(last))
        except ValueError:
            passes.append({"noise": min([noise, *(one["noise"] for one in passes)]), "batches": batches})
    passes.append({"noise": noise, "batches": batches})
    replace_file(path, "".join(f"{json.dumps(one)}\n" for one in passes))
    return passes


def replace_file(path: Path, text: str) -> None:
    """Write a file so that a crash leaves either all of the old text or all of the new."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w") as file:
        print(text, end="", file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def epsilon(passes: list[dict], delta: float) -> float:
    """The most that a client can have spent. It takes one step for each batch, and samples at one over their number."""
    noises = Counter(one["noise"] for one in passes)
    spent = [0.0]
    for batches in {count for one in passes for count in one["batches"] if count}:
        accountant = RDPAccountant()
        accountant.history = [(noise, 1 / batches, times * batches) for noise, times in noises.items()]
        spent.append(accountant.get_epsilon(delta))
    return max(spent)


def train_once(run: Run, model: Arrays, lr: float, noise: float, clip: float, delta: float) -> Arrays:
    """Count a pass, ask the clients for it, and log what has been spent."""
    sizes = run.gather(count_batches.bind()).metrics_by_client
    batches = sorted({size["batches"] for size in sizes.values()})
    passes = record_pass(run.out / "passes.jsonl", noise, batches)
    run.log(epsilon=epsilon(passes, delta))
    return run.gather(train.bind(model, lr, noise, clip, batches, len(passes)), like=model).value


def accuracy(model: Arrays) -> float:
    _, (x, y) = digits()
    guesses = set_weights(network().eval(), model)(x).argmax(dim=1)
    return (guesses == y).float().mean().item()


@app.server
def main(
    run: Run, rounds: int = 10, lr: float = 1.0, noise: float = 2.0, clip: float = 1.0, delta: float = 1e-5
) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    state = run.state(model=get_weights(network()))
    for _ in run.rounds(rounds):
        state.model = train_once(run, state.model, lr, noise, clip, delta)
        run.log(accuracy=accuracy(state.model))
    return state.model
