# /// script
# dependencies = ["scikit-learn", "torch"]
# ///
"""Learn to read handwritten digits with PyTorch.

    covey run . --clients 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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
    """Make one pass over this client's images, in an order that is the same in a simulation and on a node."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = set_weights(network(), model).to(device)
    weights = dict(net.named_parameters())
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    total = 0.0
    order = torch.Generator().manual_seed(client.seed)
    for images, labels in DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True, generator=order):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images.to(device)), labels.to(device))
        loss.backward()
        # For FedProx and Scaffold; under FedAvg it changes nothing.
        client.correct({name: weight.grad for name, weight in weights.items()}, weights)
        optimizer.step()
        total += loss.item() * len(labels)
    return Result(get_weights(net), weight=len(y), metrics={"loss": total / len(y)})


@app.server
def main(run: Run, rounds: int = 10, lr: float = 0.05) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    net = network().eval()
    _, (x, y) = digits()

    @torch.no_grad()
    def test(round: int, model: Arrays, metrics: dict) -> None:
        guesses = set_weights(net, model)(x).argmax(dim=1)
        run.log(accuracy=(guesses == y).float().mean().item())

    return FedAvg().fit(run, train, get_weights(net), rounds=rounds, args={"lr": lr}, on_round=test)
