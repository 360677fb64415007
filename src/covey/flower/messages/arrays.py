"""Faster reading and writing of Flower's arrays, which are .npy files in memory.

Parsing and formatting their headers is about half of what a simulated round costs. A model's headers are the same
every time, so Flower's own code handles the first of each, and this module caches it.

`install` patches Flower's `Array`. Apps and strategies call its methods directly, and Flower has no hook for another
serializer. The patch is here only because benchmarks/flower_app.py misses its target without it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import Array
from flwr.common.constant import SType

from covey.core.values import arrays

_MOST_HEADERS = 10_000
_slow_read: Callable[[Array], arrays.Array] = Array.numpy
_slow_write = Array.from_numpy_ndarray
_layouts: dict[bytes, tuple[np.dtype[Any], tuple[int, ...], int]] = {}
_headers: dict[tuple[str, tuple[int, ...]], tuple[bytes, str]] = {}


def install() -> None:
    """Replace `Array.numpy` and `Array.from_numpy_ndarray` with `read` and `write`, for the rest of this process."""
    Array.numpy = read  # type: ignore[method-assign, assignment]
    Array.from_numpy_ndarray = staticmethod(write)  # type: ignore[method-assign]


def read(array: Array) -> arrays.Array:
    """Decode an `Array` into a new NumPy array, as `Array.numpy` does."""
    data = array.data
    if type(data) is not bytes or array.stype != SType.NUMPY:
        return _slow_read(array)
    known = _known(data)
    return _read_and_remember(data) if known is None else known.copy()


def view(data: bytes) -> arrays.Array | None:
    """Return the array in these bytes, which must not be written to. None if they are not .npy, as trees are not."""
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    known = _known(data)
    try:
        return _read_and_remember(data) if known is None else known
    except Exception:  # NumPy evaluates the header, and lets many kinds of error through
        return None


def _header_of(data: bytes) -> bytes:
    return data[: 10 + int.from_bytes(data[8:10], "little")]


def _known(data: bytes) -> arrays.Array | None:
    header = _header_of(data)
    layout = _layouts.get(header)
    if layout is None or len(data) != layout[2]:
        return None
    return np.ndarray(layout[1], layout[0], data, len(header))


def _read_and_remember(data: bytes) -> arrays.Array:
    found, header = _slow_read(new_array("", (), SType.NUMPY, data)), _header_of(data)
    if _is_plain(found) and len(data) == len(header) + found.nbytes and len(_layouts) < _MOST_HEADERS:
        _layouts[header] = found.dtype, found.shape, len(data)
    return found


def write(ndarray: arrays.Array) -> Array:
    """Encode a NumPy array into the same bytes as `Array.from_numpy_ndarray` does."""
    if not _is_plain(ndarray):
        return _slow_write(ndarray)
    key = ndarray.dtype.str, ndarray.shape
    known = _headers.get(key)
    if known:
        return new_array(known[1], ndarray.shape, SType.NUMPY, b"".join((known[0], arrays.raw_bytes(ndarray))))
    made = _slow_write(ndarray)
    if len(_headers) < _MOST_HEADERS:
        _headers[key] = made.data[: -ndarray.nbytes], made.dtype
    return made


def new_array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    """Make an `Array` without calling its constructor, which is slow to work out which of its forms was meant."""
    array = Array.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def _is_plain(thing: object) -> bool:
    return type(thing) is np.ndarray and thing.dtype.kind in "biufc" and thing.flags.c_contiguous and thing.size > 0
