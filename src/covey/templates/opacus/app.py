# /// script
# dependencies = ["opacus", "scikit-learn", "torch"]
# ///
"""Learn to read handwritten digits with Opacus, whose DP-SGD protects each single image.

    covey run . --clients 4

`epsilon` is the most that any client has spent in all rounds so far. How many images a client has is not hidden.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import warnings
from functools import cache

import numpy as np
import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from covey.federated import App, Arrays, Client, Result, Run, get_weights, partition, set_weights

# torch's generator is not a cryptographic one. For one that is, see secure_mode in Opacus's PrivacyEngine.
warnings.filterwarnings("ignore", "Secure RNG turned off")
warnings.filterwarnings("ignore", "Full backward hook is firing")  # which is how Opacus gets each image's gradient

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
    """Small, since noise is added to every weight."""
    return nn.Sequential(nn.Linear(64, 10))


@app.task
def train(client: Client, model: Arrays, lr: float, noise: float, clip: float, delta: float) -> Result:
    """Make one pass of DP-SGD. The loss is not reported, since it has had no noise."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    torch.seed()  # The server knows client.seed, and could subtract noise that was drawn from it.
    net = set_weights(network(), model)
    engine = PrivacyEngine(accountant="rdp")
    engine.accountant.history = client.state.get("history", [])
    net, optimizer, batches = engine.make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=lr),
        data_loader=DataLoader(TensorDataset(x, y), batch_size=64),
        noise_multiplier=noise,
        max_grad_norm=clip,
    )
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    client.state["history"] = engine.accountant.history
    return Result(get_weights(net), weight=len(y), metrics={"epsilon": engine.get_epsilon(delta)})


@app.server
def main(
    run: Run, rounds: int = 10, lr: float = 1.0, noise: float = 2.0, clip: float = 1.0, delta: float = 1e-5
) -> Arrays:
    torch.manual_seed(int(run.rng.integers(2**32)))
    net = network().eval()
    _, (x, y) = digits()
    state = run.state(model=get_weights(net), epsilon=0.0)
    for _ in run.rounds(rounds):
        mean = run.gather(train.bind(state.model, lr, noise, clip, delta), like=state.model)
        state.model = mean.value
        state.epsilon = max(state.epsilon, *(spent.get("epsilon", 0.0) for spent in mean.metrics_by_client.values()))
        guesses = set_weights(net, state.model)(x).argmax(dim=1)
        run.log(accuracy=(guesses == y).float().mean().item(), epsilon=state.epsilon)
    return state.model
