"""A 784-200-200-10 network with ReLUs, in float32.

It is the "2NN" of McMahan et al. (2017), "Communication-Efficient Learning of Deep Networks from
Decentralized Data".
"""

from itertools import pairwise

import numpy as np

Model = dict[str, np.ndarray]

WIDTHS = (784, 200, 200, 10)
LAYERS = ("fc1", "fc2", "fc3")


def initial(rng: np.random.Generator, widths: tuple[int, ...] = WIDTHS) -> Model:
    model: Model = {}
    for layer, (inputs, outputs) in zip(LAYERS, pairwise(widths), strict=True):
        model[f"{layer}.weight"] = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(np.float32)
        model[f"{layer}.bias"] = np.zeros(outputs, np.float32)
    return model


def forward(model: Model, x: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each layer's input, and the logits."""
    inputs = []
    for layer in LAYERS:
        inputs.append(x)
        x = x @ model[f"{layer}.weight"]
        x += model[f"{layer}.bias"]
        if layer != LAYERS[-1]:
            np.maximum(x, 0, out=x)
    return inputs, x


def gradients(model: Model, x: np.ndarray, y: np.ndarray, scale: float = 1) -> tuple[Model, float]:
    """Return `scale` times the gradients of the batch's mean cross-entropy, and its summed cross-entropy."""
    inputs, logits = forward(model, x)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    truth = np.arange(len(y)), y
    delta = np.exp(logits)
    delta[truth] -= 1
    delta *= scale / len(y)  # Scaling here spares a pass over every weight's gradient.
    found: Model = {}
    for layer in reversed(LAYERS):
        x = inputs.pop()
        found[f"{layer}.weight"], found[f"{layer}.bias"] = x.T @ delta, delta.sum(axis=0)
        if inputs:
            delta = (delta @ model[f"{layer}.weight"].T) * (x > 0)
    return found, float(-logits[truth].sum())


def step(model: Model, x: np.ndarray, y: np.ndarray, lr: float) -> float:
    """Take one step of SGD, in place. Return the batch's summed cross-entropy from before the step."""
    changes, loss = gradients(model, x, y, lr)
    for name, change in changes.items():
        model[name] -= change
    return loss


def epoch(model: Model, x: np.ndarray, y: np.ndarray, lr: float, batch: int, rng: np.random.Generator) -> float:
    """Train in place on every example once, in random order. Return the mean loss."""
    batches = np.split(rng.permutation(len(y)), range(batch, len(y), batch))
    return sum(step(model, x[rows], y[rows], lr) for rows in batches) / len(y)


def accuracy(model: Model, x: np.ndarray, y: np.ndarray) -> float:
    _, logits = forward(model, x)
    return float(np.mean(logits.argmax(axis=1) == y))
