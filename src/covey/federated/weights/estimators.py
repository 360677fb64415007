"""The estimators of scikit-learn whose mean is a model too: linear ones and MLPs."""

import sys
from typing import Any

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.values.arrays import Arrays
from covey.federated.weights.view import ModelView, Weight

_LINEAR = ("coef_", "intercept_")
_LAYERED = ("coefs_", "intercepts_")


def view(model: Any) -> ModelView | None:
    """The view of a scikit-learn estimator, or None for anything else. One that cannot be averaged is refused."""
    base = sys.modules.get("sklearn.base")
    if not (base and isinstance(model, base.BaseEstimator)):
        return None
    kind = type(model).__name__
    if _descends(model, "sklearn.neural_network._multilayer_perceptron"):
        return _layered(model)
    if hasattr(getattr(model, "coef_", None), "toarray"):
        raise UsageError(f"this {kind} has sparse weights; call its densify() first")
    is_linear = _descends(model, "sklearn.linear_model") and kind != "RANSACRegressor"  # which only wraps one
    has_coefficients = all(hasattr(model, name) for name in _LINEAR)
    if is_linear and (has_coefficients or not hasattr(model, "n_features_in_")):
        if getattr(model, "average", False):
            raise UsageError(f"with average=, {kind} trains other weights than its coef_; use average=False")
        return _linear(model, has_coefficients)
    if _descends(model, "sklearn.pipeline"):
        raise UsageError(f"the steps of a {kind} are fitted apart at each client; give its last step, pipeline[-1]")
    raise UsageError(
        f"a {kind} has no weights that can be averaged, as trees, neighbours and support vectors differ by client. "
        "Use a linear model or an MLP; for trees, see `covey new DIR --template xgboost`"
    )


def _descends(model: object, module: str) -> bool:
    return any(kind.__module__.startswith(module) for kind in type(model).__mro__)


def _linear(model: Any, is_fitted: bool) -> ModelView:
    def write(arrays: Arrays) -> object:
        for name, array in arrays.items():
            setattr(model, name, np.array(array, np.asarray(getattr(model, name)).dtype, order="C")[()])
        return model

    weights = {name: Weight(np.asarray(getattr(model, name)), True) for name in _LINEAR if is_fitted}
    remedy = "fit it first, or give it some with set_weights"
    return ModelView(type(model).__name__, weights, write, remedy, lambda arrays: _start(model, arrays))


def _start(model: Any, arrays: Arrays) -> object:
    """Make a linear model that was never fitted ready to predict, or to train on from these weights."""
    kind = type(model).__name__
    if arrays.keys() != set(_LINEAR):
        raise UsageError(f"a {kind} takes 'coef_' and 'intercept_', and was given: {sample(list(map(repr, arrays)))}")
    coef, intercept = arrays["coef_"], arrays["intercept_"]
    rows = len(coef) if coef.ndim == 2 else 1
    if coef.ndim not in (1, 2) or intercept.shape not in ((), (rows,)):
        raise UsageError(
            f"'coef_' is {coef.shape} and 'intercept_' is {intercept.shape}; "
            f"a {kind} takes (outputs, features) and (outputs,)"
        )
    if sys.modules["sklearn.base"].is_classifier(model):
        classes = getattr(model, "classes_", np.arange(max(rows, 2)))
        if len(classes) != max(rows, 2):
            raise UsageError(
                f"'coef_' is {coef.shape} for {len(classes)} classes; give a row for each class, or one row for two"
            )
        model.classes_ = classes
    dtype = np.float32 if coef.dtype == np.float32 else np.float64  # all that its solvers take
    model.coef_, model.intercept_ = (
        np.array(coef, dtype, order="C"),
        np.array(intercept, dtype, ndmin=int(hasattr(model, "partial_fit")))[()],
    )
    model.n_features_in_ = coef.shape[-1]
    return model


def _layered(model: Any) -> ModelView:
    def write(arrays: Arrays) -> object:
        for name, array in arrays.items():
            weights[name].tensor[...] = array
        return model

    weights = {
        f"{name}.{layer}": Weight(array, True)
        for name in _LAYERED
        for layer, array in enumerate(getattr(model, name, ()))
    }
    remedy = "it makes its layers when first fitted, so call partial_fit on one row, with classes= for a classifier"
    return ModelView(type(model).__name__, weights, write, remedy)
