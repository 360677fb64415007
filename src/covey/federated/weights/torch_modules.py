"""PyTorch modules, under the names that they have without their wrappers."""

import sys
from collections import OrderedDict
from typing import Any

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import Array, Arrays
from covey.federated.weights import frozen_norms
from covey.federated.weights.view import ModelView, Weight

# Each wrapper's package and class, and the attribute that holds what it wraps.
_WRAPPERS = {
    ("fastai", "Learner"): "model",
    ("lightning", "_FabricModule"): "_forward_module",
    ("opacus", "AbstractGradSampleModule"): "_module",
    ("opacus", "DifferentiallyPrivateDistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
}


def view(model: Any) -> ModelView | None:
    """The view of a torch module, inside any wrappers, or None for anything else."""
    torch = sys.modules.get("torch")
    if not torch:
        return None
    module = model
    attribute = _wrapped(module)
    while attribute:
        module = getattr(module, attribute)
        attribute = _wrapped(module)
    if not isinstance(module, torch.nn.Module):
        return None

    state = module.state_dict(keep_vars=True)
    first_keys: dict[int, str] = {}  # a tied weight goes by its first name, as in named_parameters()
    for key, tensor in state.items():
        if "_packed_params" in key or getattr(tensor, "is_quantized", False):
            raise UsageError(f"{key!r} is quantised, and cannot be averaged; quantise the model after training")
        if isinstance(tensor, torch.Tensor):
            if tensor.layout != torch.strided:
                raise UsageError(f"{key!r} is sparse; make it dense, or register it with persistent=False")
            if torch.nn.parameter.is_lazy(tensor):
                raise UsageError(f"{key!r} is lazy and has no shape yet; pass one batch through the model first")
            if tensor.is_meta:
                raise UsageError(f"{key!r} is on the meta device, which holds no values; move the model with to_empty")
            first_keys.setdefault(id(tensor), key)
    keys = {_bare_name(module, key): key for key in first_keys.values()}

    def write(arrays: Arrays) -> object:
        chosen: Any = OrderedDict((keys[name], _tensor(torch, array)) for name, array in arrays.items())
        chosen._metadata = getattr(state, "_metadata", None)  # or layers take it for a checkpoint of an old torch
        # This copies in place, so ties, devices, dtypes and an optimiser's references all stay.
        module.load_state_dict(chosen, strict=False)
        frozen_norms.hold(module, keys)
        return model

    weights = {
        name: Weight(state[key], state[key].requires_grad, isinstance(state[key], torch.nn.Parameter))
        for name, key in keys.items()
    }
    return ModelView(type(module).__name__, weights, write, "keep its layers in attributes or an nn.ModuleList")


def _wrapped(thing: object) -> str | None:
    kinds = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(thing).__mro__)
    return next((_WRAPPERS[kind] for kind in kinds if kind in _WRAPPERS), None)


def _bare_name(module: Any, key: str) -> str:
    """Drop the steps that wrappers inside the model add. A user's own attribute named `module` stays."""
    steps = []
    for step in key.split("."):
        if step != _wrapped(module):
            steps.append(step)
        module = dict(module._modules.items()).get(step) if module is not None else None
    return ".".join(steps)


def _tensor(torch: Any, array: Array) -> Any:
    if array.dtype.type.__module__.startswith("ml_dtypes"):  # torch cannot read these, and float32 holds them exactly
        array = array.astype(np.float32)
    return torch.from_numpy(np.require(array, requirements=("C", "W")))
