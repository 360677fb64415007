"""NumPy arrays as the one currency: which dtypes count, and how other frameworks' tensors become arrays."""

import sys
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]

_NUMPY_DTYPES = {dtype.name: dtype for dtype in map(np.dtype, "?bhilBHILefdgFDG")}


@cache
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """Name a numeric or boolean dtype; return None for any other."""
    numeric = dtype.kind in "biufc" or dtype.type.__module__.startswith("ml_dtypes")
    return dtype.name if numeric else None


def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype that `dtype_name` gives this name to, bfloat16 and its like included."""
    if name in _NUMPY_DTYPES:
        return _NUMPY_DTYPES[name]
    import ml_dtypes  # slow to import, and most runs never need it

    kind = getattr(ml_dtypes, name, None)
    if not (isinstance(kind, type) and issubclass(kind, np.generic)):
        raise ValueError(f"unknown dtype {name!r}")
    return np.dtype(kind)


def is_integral(name: str) -> bool:
    """Whether the dtype of this name holds integers or booleans."""
    return name.startswith(("int", "uint", "bool"))


def as_array(thing: object) -> Array | None:
    """Turn a tensor of torch, JAX or TensorFlow, or an array's subclass, into a plain array, else None.

    No framework is imported here: whoever holds its tensor has imported it already.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(thing, torch.Tensor):
        tensor = thing.detach().cpu()
        name = str(tensor.dtype).removeprefix("torch.")
        if name in _NUMPY_DTYPES:
            return np.asarray(tensor.numpy(force=True))
        same_width = {1: torch.uint8, 2: torch.int16}[tensor.element_size()]
        return np.asarray(tensor.view(same_width).numpy()).view(dtype_named(name))
    if not hasattr(thing, "__array__"):
        return None
    array = np.asarray(thing)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def raw_bytes(array: Array) -> memoryview:
    """The array's bytes in C order, without a copy if it is laid out that way."""
    return array.ravel().view(np.uint8).data
