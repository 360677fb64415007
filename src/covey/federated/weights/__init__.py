"""Copying weights out of a framework's model, and into it: `get_weights` and `set_weights`, which are in this file.

Each framework has a module that shows its models as a `ModelView`; start with `view.py` to add one. `roles.py`
remembers which arrays are frozen or buffers. No framework is imported here: whoever holds its model has imported it
already.
"""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.values.arrays import Arrays, as_array, dtype_name
from covey.federated.weights import estimators, keras_layers, pytrees, roles, tf_modules, torch_modules
from covey.federated.weights.view import ModelView

Model = TypeVar("Model")

# Keras comes first, since on torch's backend its layers are torch modules too. Pytrees come last: anything is one.
_FRAMEWORKS = (keras_layers.view, torch_modules.view, tf_modules.view, estimators.view, pytrees.view)


def get_weights(model: object, *, trainable: bool = False) -> Arrays:
    """Copy a model's weights into a flat dict of NumPy arrays.

    On the server, this also tells Covey which of them are frozen or buffers, so that noise leaves those alone.

    Args:
        model: A torch module or fastai `Learner`, a Keras layer, a `tf.Module`, a JAX pytree, or a linear model or
            MLP of scikit-learn.
        trainable: Leave out buffers and frozen parameters. Of a LoRA model, that leaves the adapter.
    """
    view = _view(model)
    view.require_weights()
    chosen = {name: weight for name, weight in view.weights.items() if weight.trainable or not trainable}
    if not chosen:
        raise UsageError(f"every weight of this {view.kind} is frozen; unfreeze some, or leave out trainable=True")
    arrays = {name: np.array(as_array(weight.tensor), order="C") for name, weight in chosen.items()}
    roles.record(arrays, {name: weight.role for name, weight in chosen.items()})
    return arrays


def set_weights(model: Model, arrays: Mapping[str, Any]) -> Model:
    """Copy `arrays` into a model, and return it. A JAX pytree is left as it was, and a new one is returned.

    `arrays` holds all the model's weights, or exactly the trainable ones. Each takes the dtype and device of the
    weight that it replaces. If any does not fit, nothing is changed.
    """
    view, given = _view(model), _numeric(arrays)
    if view.start and not view.weights:
        return cast(Model, view.start(given))
    view.require_weights()
    view.require_fit(given)
    return cast(Model, view.write(given))


def _view(model: object) -> ModelView:
    for framework in _FRAMEWORKS:
        view = framework(model)
        if view:
            return view
    raise UsageError(
        f"cannot find the weights of a {type(model).__name__}; give a torch module, a fastai Learner, a Keras layer, "
        "a tf.Module, a scikit-learn estimator or, with jax imported, a pytree of arrays"
    )


def _numeric(arrays: object) -> Arrays:
    if not isinstance(arrays, Mapping):
        raise UsageError(f"set_weights takes a dict of arrays, as get_weights gives, not a {type(arrays).__name__}")
    given: Arrays = {}
    for name, thing in arrays.items():
        array = np.asarray(thing) if isinstance(thing, int | float) else as_array(thing)
        if array is not None and dtype_name(array.dtype):
            given[str(name)] = array
    others = [repr(name) for name in arrays if str(name) not in given]
    if others:
        raise UsageError(f"set_weights takes a flat dict of numeric arrays, and these are not: {sample(others)}")
    return given
