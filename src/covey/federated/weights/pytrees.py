"""JAX pytrees, whose arrays are named by their paths."""

import sys
from typing import Any

import numpy as np

from covey.core.errors import UsageError
from covey.core.values.arrays import Array, Arrays
from covey.federated.aggregate.differences import is_learned
from covey.federated.weights.view import ModelView, Weight


def view(tree: Any) -> ModelView | None:
    """The view of a pytree, or None if JAX is not imported or takes this for one leaf."""
    jax = sys.modules.get("jax")
    if not jax:
        return None
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    if pairs and not pairs[0][0]:  # a lone leaf, as is any object that JAX does not know
        return None

    places: dict[str, int] = {}
    weights = {}
    for place, (path, leaf) in enumerate(pairs):
        # Other leaves, such as an activation function or a random key, stay as they are.
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) and not _is_key(jax, leaf):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if places.setdefault(name, place) != place:
                raise UsageError(f"two arrays of the pytree would both be named {name!r}; rename a key of one")
            weights[name] = Weight(leaf, is_learned((name,), leaf.dtype.name))

    def write(arrays: Arrays) -> object:
        leaves = [leaf for _, leaf in pairs]
        for name, array in arrays.items():
            leaves[places[name]] = _like(jax, leaves[places[name]], array)
        return structure.unflatten(leaves)

    return ModelView(type(tree).__name__, weights, write, "give a pytree that holds arrays")


def _is_key(jax: Any, leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _like(jax: Any, leaf: Any, array: Array) -> Any:
    copy = np.array(array, leaf.dtype)
    if not isinstance(leaf, jax.Array):
        return copy
    return jax.device_put(copy, leaf.sharding if leaf.committed else None)
