# /// script
# dependencies = ["lightning", "scikit-learn", "torch"]
# ///
"""Learn to read handwritten digits with Lightning.

    covey run . --clients 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import logging
import warnings
from functools import cache

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities import disable_possible_user_warnings
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, get_weights, partition, set_weights

# Or every client would print the Trainer's greeting and advice in every round.
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
disable_possible_user_warnings()
warnings.filterwarnings("ignore", ".*LeafSpec")  # torch's note to Lightning's authors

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


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)

    def training_step(self, batch: Examples) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


@app.task
def train(client: Client, model: Arrays, lr: float) -> Result:
    """Make one pass over this client's images, in an order that is the same in a simulation and on a node."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    net = set_weights(Classifier(lr), model)
    trainer = lightning.Trainer(
        max_epochs=1,
        devices=1,
        logger=False,
        enable_checkpointing=False,  # Covey keeps each round's model
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    order = torch.Generator().manual_seed(client.seed)
    trainer.fit(net, DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True, generator=order))
    return Result(get_weights(net), weight=len(y), metrics={"loss": trainer.callback_metrics["loss"].item()})


@app.server
def main(run: Run, rounds: int = 10, lr: float = 0.05) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    net = Classifier(lr).eval()
    _, (x, y) = digits()

    @torch.no_grad()
    def test(round: int, model: Arrays, metrics: dict) -> None:
        guesses = set_weights(net, model)(x).argmax(dim=1)
        run.log(accuracy=(guesses == y).float().mean().item())

    return FedAvg().fit(run, train, get_weights(net), rounds=rounds, args={"lr": lr}, on_round=test)
