"""A `tf.Module`, whose variables are named by the attributes that lead to them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from covey.federated.weights import keras_layers
from covey.federated.weights.view import ModelView, Weight


def view(model: Any) -> ModelView | None:
    """The view of a `tf.Module`, or None for anything else."""
    tf = sys.modules.get("tensorflow")
    if not (tf and isinstance(model, tf.Module)):
        return None
    weights = dict(_walk(tf, model, (), {}))
    return ModelView(
        type(model).__name__,
        weights,
        lambda arrays: keras_layers.assign(model, weights, arrays),
        "call it on one batch first, so that it makes its variables",
    )


def _walk(tf: Any, thing: Any, path: tuple[str, ...], seen: dict[int, object]) -> Iterator[tuple[str, Weight]]:
    if id(thing) in seen:  # a tied variable, or a reference to a parent
        return
    seen[id(thing)] = thing
    variables: Any = (tf.Variable, getattr(sys.modules.get("keras"), "Variable", ()))
    if keras_layers.is_layer(thing):
        for name, weight in keras_layers.weights_of(thing).items():
            if id(weight.tensor) not in seen:
                seen[id(weight.tensor)] = weight.tensor
                yield ".".join((*path, name)), weight._replace(trainable=weight.tensor.trainable)
        return
    if isinstance(thing, variables):
        yield ".".join(path), Weight(thing, thing.trainable)
    for step, child in _children(tf, thing):
        yield from _walk(tf, child, (*path, str(step)), seen)


def _children(tf: Any, thing: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(thing, tf.Module):  # TensorFlow's own records of what it tracks start with _self_
        return [(name, child) for name, child in sorted(vars(thing).items()) if not name.startswith("_self_")]
    if isinstance(thing, Mapping):
        return [(key, thing[key]) for key in sorted(thing, key=str)]
    return enumerate(thing) if isinstance(thing, list | tuple) else ()
