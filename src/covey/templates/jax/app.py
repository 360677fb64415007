# /// script
# dependencies = ["jax>=0.6", "scikit-learn"]
# ///
"""Learn to read handwritten digits with JAX.

    covey run . --clients 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, get_weights, partition, set_weights

app = App()

Examples = tuple[np.ndarray, np.ndarray]
Params = dict[str, dict[str, jax.Array]]


@cache
def digits() -> tuple[Examples, Examples]:
    """The training set, and a fifth of the images held out to test on."""
    x, y = load_digits(return_X_y=True)
    x, y = (x / 8 - 1).astype(np.float32), y  # Pixels run from 0 to 16.
    test, training = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    return (x[training], y[training]), (x[test], y[test])


def load(client: Client) -> Examples:
    # YOUR DATA GOES HERE. A site started with `--config data=FILE` finds that path in client.config["data"].
    (x, y), _ = digits()
    rows = partition.iid(len(y), client.count)[client.index]
    return x[rows], y[rows]


def initial(seed: int) -> Params:
    hidden, output = jax.random.split(jax.random.key(seed))
    draw = jax.nn.initializers.he_uniform()
    return {
        "hidden": {"kernel": draw(hidden, (64, 64)), "bias": jnp.zeros(64)},
        "output": {"kernel": draw(output, (64, 10)), "bias": jnp.zeros(10)},
    }


def logits(params: Params, x: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["output"]["kernel"] + params["output"]["bias"]


def cross_entropy(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(logits(params, x))[jnp.arange(len(y)), y].mean()


@jax.jit
def step(params: Params, x: jax.Array, y: jax.Array, lr: float) -> tuple[Params, jax.Array]:
    loss, gradients = jax.value_and_grad(cross_entropy)(params, x, y)
    return jax.tree.map(lambda weight, gradient: weight - lr * gradient, params, gradients), loss


@app.task
def train(client: Client, model: Arrays, lr: float, steps: int) -> Result:
    """Take some steps on this client's images. For dropout, start from jax.random.key(client.seed)."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    params, total = set_weights(initial(0), model), 0.0
    for rows in client.rng.integers(len(y), size=(steps, 32)):  # batches of one shape, so `step` compiles once
        params, loss = step(params, x[rows], y[rows], lr)
        total += loss
    return Result(get_weights(params), weight=len(y), metrics={"loss": float(total) / steps})


@app.server
def main(run: Run, rounds: int = 10, lr: float = 0.2, steps: int = 30) -> Arrays:
    params = initial(int(run.rng.integers(2**31)))
    _, (x, y) = digits()

    def test(round: int, model: Arrays, metrics: dict) -> None:
        guesses = logits(set_weights(params, model), x).argmax(axis=1)
        run.log(accuracy=float(np.mean(guesses == y)))

    return FedAvg().fit(run, train, get_weights(params), rounds=rounds, args={"lr": lr, "steps": steps}, on_round=test)
