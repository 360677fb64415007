# /// script
# dependencies = ["keras>=3", "scikit-learn", "tensorflow"]
# ///
"""Learn to read handwritten digits with Keras on TensorFlow.

    covey run . --clients 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import os
from functools import cache

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # or every worker would print all TensorFlow's start-up notes
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from covey.federated import App, Arrays, Client, FedAvg, Result, Run, get_weights, partition, set_weights

tf.get_logger().setLevel("ERROR")  # It warns of tracing each task's new model, which is meant.

app = App()

Examples = tuple[np.ndarray, np.ndarray]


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


def network() -> keras.Model:
    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)])


@app.task
def train(client: Client, model: Arrays, lr: float) -> Result:
    """Make one pass over this client's images, in an order that is the same in a simulation and on a node."""
    x, y = load(client)
    if not len(y):
        return Result(model, weight=0)
    net = set_weights(network(), model)  # a new one, so that no client inherits another's optimiser
    net.compile(keras.optimizers.SGD(lr, momentum=0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    order = client.rng.permutation(len(y))
    history = net.fit(x[order], y[order], batch_size=16, shuffle=False, verbose=0).history
    return Result(get_weights(net), weight=len(y), metrics={"loss": history["loss"][-1]})


@app.server
def main(run: Run, rounds: int = 10, lr: float = 0.05) -> Arrays:
    keras.utils.set_random_seed(int(run.rng.integers(2**32)))
    net = network()
    _, (x, y) = digits()

    def test(round: int, model: Arrays, metrics: dict) -> None:
        guesses = set_weights(net, model).predict_on_batch(x).argmax(axis=1)
        run.log(accuracy=float(np.mean(guesses == y)))

    return FedAvg().fit(run, train, get_weights(net), rounds=rounds, args={"lr": lr}, on_round=test)
