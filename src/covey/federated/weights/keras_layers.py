"""Keras 3 layers and models, on any backend."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.core.values.arrays import Arrays, dtype_named
from covey.federated.weights.view import ModelView, Weight


def view(model: Any) -> ModelView | None:
    """The view of a Keras layer or model, or None for anything else."""
    if not is_layer(model):
        return None
    weights = weights_of(model)
    return ModelView(
        type(model).__name__,
        weights,
        lambda arrays: assign(model, weights, arrays),
        "build it first: start it with keras.Input, or call it on one batch",
    )


def is_layer(thing: object) -> bool:
    """Whether this is a Keras layer or model."""
    return isinstance(thing, getattr(sys.modules.get("keras"), "Layer", ()))


def weights_of(layer: Any) -> dict[str, Weight]:
    """A layer's weights by name, in the order of `layer.weights`: no state of seeds, metrics or the optimiser."""
    names: dict[int, str] = {}
    for name, variable in _named(layer):
        names.setdefault(id(variable), name)
    trainable = set(map(id, layer.trainable_weights))
    # Freezing a layer leaves its variables in the list of those that were made trainable.
    parameters = {id(variable) for inner in layer._flatten_layers() for variable in inner._trainable_variables}
    return {
        names[id(variable)]: Weight(variable, id(variable) in trainable, id(variable) in parameters)
        for variable in layer.weights
    }


def assign(model: object, weights: dict[str, Weight], arrays: Arrays) -> object:
    """Write arrays to variables of Keras or TensorFlow. Both may keep the memory that they get, so it is a copy."""
    for name, array in arrays.items():
        variable = weights[name].tensor
        variable.assign(np.array(array, dtype_named(getattr(variable.dtype, "name", variable.dtype))))
    return model


def _named(layer: Any) -> Iterator[tuple[str, Any]]:
    """Name each variable, numbering within its parent. Keras's own names count every layer in the process."""
    counts: Counter[str] = Counter()
    taken: set[str] = set()

    def numbered(stem: str) -> str:
        name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        return name

    children = layer._flatten_layers(include_self=False, recursive=False)
    inherited = {id(variable) for child in children for variable in child.weights}
    for variable in layer.weights:
        if id(variable) not in inherited:
            yield numbered(re.sub(r"^variable_\d+$", "variable", variable.name)), variable
    for child in children:
        if child.weights:
            prefix = numbered(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(child).__name__).lower())
            yield from ((f"{prefix}.{name}", variable) for name, variable in _named(child))
