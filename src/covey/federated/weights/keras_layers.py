"""Keras 3 layers and models, on any backend."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.core.arrays import Arrays, dtype_named
from covey.federated.weights.view import View, Weight


def view(model: Any) -> View | None:
    if not is_layer(model):
        return None
    weights = weights_of(model)
    return View(
        type(model).__name__,
        weights,
        lambda arrays: assign(model, weights, arrays),
        "build it first: start it with keras.Input, or call it on one batch",
    )


def is_layer(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("keras"), "Layer", ()))


def weights_of(layer: Any) -> dict[str, Weight]:
    """In the order of `layer.weights`, which holds no state of seed generators, metrics or the optimiser."""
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
    """For the variables of Keras and of TensorFlow. Both may keep the memory that they are given, so it is a copy."""
    for name, array in arrays.items():
        variable = weights[name].tensor
        variable.assign(np.array(array, dtype_named(getattr(variable.dtype, "name", variable.dtype))))
    return model


def _named(layer: Any) -> Iterator[tuple[str, Any]]:
    """Keras's own names count every layer that the process has made, so these count within the parent alone."""
    counts: Counter[str] = Counter()
    taken: set[str] = set()

    def numbered(stem: str) -> str:
        while (name := f"{stem}_{counts[stem]}" if counts[stem] else stem) in taken:
            counts[stem] += 1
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
