"""Giving back what a float32 model loses when a task casts it to 16 bits, trains it, and casts it back.

The cast drops the server's small steps, in every round anew. Its sign is a result that has only 16-bit values, many of
which are exactly the rounding of the weight that was sent. Such a result gets back what that rounding took.
"""

import inspect
import linecache
import logging
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from covey.core.values.arrays import Array, dtype_named
from covey.core.values.nested import UnsupportedValue, Value, Where, plain
from covey.federated.aggregate.layout import flatten, replace_leaves
from covey.federated.client import Result

logger = logging.getLogger("covey")

_LEAST_SHARE = 0.05  # of the weights that the cast has changed. With fewer left so, updates are far above a step
_SURE_VALUES = 32  # so many different values are no round numbers that a task has come upon by chance
_NAMES_16_BITS = re.compile(r"float16|bf16|fp16|\.half\b|\bf2\b")
_DIGITS = {"bfloat16": 8, "float16": 11}  # binary
_SPLITTER = 2.0 ** (53 - _DIGITS["float16"]) + 1  # Veltkamp's, which rounds a float to so many digits
_CASTING_MODULES = ("torch", "tensorflow", "ml_dtypes")  # JAX imports the last
_SAMPLED = 64
_WIDE = (np.dtype(np.float32), np.dtype(np.float64))


def undo_cast(result: Any, sent: Callable[[], Value], function: Callable[..., Any]) -> Any:
    """Add back what a cast to 16 bits has taken from a trained model. Any other result is returned as it is.

    Args:
        result: What the task has returned.
        sent: Gives its arguments as they were before it had them. It is seldom called.
        function: The task.
    """
    if sys.modules.keys().isdisjoint(_CASTING_MODULES) and not _app_names_16_bits(function):
        return result  # nothing here can have cast it, and the task may be so quick that a look would show
    if not (isinstance(result, Result) and _may_be_cast(result.value)):
        return result
    try:
        value = plain(result.value)
    except UnsupportedValue:  # vetting says so
        return result
    arrays = {where: leaf for where, leaf in flatten(value).items() if _is_wide(leaf)}
    for dtype in _DIGITS:
        cast = {where: array for where, array in arrays.items() if _fits_in(_sample(array), dtype)}
        if _may_be_trained(cast.values(), arrays.values()):
            args, kwargs, *_ = sent()
            for argument in (*args, *kwargs.values()):
                restored = _restored(cast, flatten(argument), dtype, function)
                if restored:
                    _tell(dtype)
                    return replace(result, value=replace_leaves(value, restored))
    return result


@cache
def _tell(dtype: str) -> None:
    logger.warning(
        "a task has cast the model to %s and back; what the cast took is added to its result, or small updates would "
        "be lost. If the rounding is meant, as in a study of compression, pass relative=False",
        dtype,
    )


def _may_be_cast(value: Any) -> bool:
    """Whether a value may have been through 16 bits. It runs for every result, so it reads one number an array."""
    members: Any = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
    for member in members:
        if type(member) is np.ndarray:
            first = member.item(0) if member.size else None
            if type(first) is float and first * _SPLITTER - (first * _SPLITTER - first) == first:
                return True
        elif type(member) in (dict, list, tuple):
            if _may_be_cast(member):
                return True
        elif isinstance(member, Mapping | tuple) or getattr(member, "shape", False):  # a state dict, or a tensor
            return True
    return False


def _may_be_trained(cast: Collection[Array], arrays: Collection[Array]) -> bool:
    """Whether the arrays that fit in 16 bits are more than the few of all zeros or ones that many a model has."""
    if any((_sample(array) != array.item(0)).any() for array in cast):
        return True
    return sum(array.size for array in cast if array.item(0)) > _LEAST_SHARE * sum(array.size for array in arrays)


def _is_wide(leaf: Value) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype in _WIDE and leaf.size > 0


@np.errstate(all="ignore")
def _through(array: Array, dtype: str) -> Array:
    return array.astype(dtype_named(dtype)).astype(array.dtype)


def _sample(array: Array) -> Array:
    return array.flat[:: max(array.size // _SAMPLED, 1) | 1]  # odd, so as not to keep to one column


def _fits_in(array: Array, dtype: str) -> bool:
    """Whether a dtype holds these values, going by their digits: a cast to bfloat16 would import ml_dtypes."""
    whole = np.ldexp(np.frexp(array)[0], _DIGITS[dtype])
    return np.array_equal(whole, np.rint(whole))


def _restored(
    cast: dict[Where, Array], model: dict[Where, Value], dtype: str, function: Callable[..., Any]
) -> dict[Where, Array]:
    """The arrays with what the cast took added back. Empty unless they come from the model's by way of `dtype`."""
    restored, unmoved, inexact = {}, [], 0
    for where, array in cast.items():
        before = model.get(where)
        if not (isinstance(before, np.ndarray) and (before.dtype, before.shape) == (array.dtype, array.shape)):
            continue
        if _fits_in(_sample(before), dtype) or not _fits_in(array, dtype):
            continue
        rounded = _through(before, dtype)
        is_changed = (rounded != before) & np.isfinite(rounded)
        count = int(np.count_nonzero(is_changed))
        if count:
            inexact += count
            unmoved.append(array[is_changed & (array == rounded)])
            restored[where] = array + np.subtract(before, rounded, out=np.zeros_like(array), where=is_changed)
    if not restored or sum(map(len, unmoved)) < _LEAST_SHARE * inexact:
        return {}
    different = len(np.unique(np.concatenate([values[:4096] for values in unmoved])))
    return restored if different >= _SURE_VALUES or _names_16_bits(_file_of(function)) else {}


@lru_cache
def _app_names_16_bits(function: Callable[..., Any]) -> bool:
    """Whether the task's file names a 16-bit type, or any file that has been imported from its folder does."""
    own = _file_of(function)
    folder = f"{Path(own).absolute().parent}/"
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]  # so none that is lazy
    imported = (str(vars(module).get("__file__")) for module in modules)
    return any(map(_names_16_bits, {own, *(file for file in imported if file.startswith(folder))}))


@lru_cache
def _names_16_bits(file: str) -> bool:
    return any(map(_NAMES_16_BITS.search, linecache.getlines(file)))


def _file_of(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_filename if code else ""
