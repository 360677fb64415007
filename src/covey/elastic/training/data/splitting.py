"""Cutting a collated batch between its samples, and never inside one.

A batch's own shape does not say where its samples are: four sentences of four words each can be read either way. The
layout of torch's `default_collate` is known. Any other is found by collating two copies of a sample, and then four,
and seeing what grows.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from covey.core.errors import UsageError

_FEW, _MORE = 2, 4
_CONTAINERS = (Mapping, list, tuple, torch.Tensor, np.ndarray)


class _NoRows(Exception):
    """A part of a batch has no row for each sample. The argument is that part."""


class Splitter:
    """Cuts the batches of one loop into micro-batches.

    `collated` makes a batch of the given indices, and is None for `default_collate`.
    """

    def __init__(self, collated: Callable[[list[int]], Any] | None) -> None:
        self._collated = collated
        self._probes: tuple[Any, Any] | None = None

    def rows(self, data: Any, indices: list[int], part: slice) -> Any:
        """The given part of the samples in `data`, which has those with these indices."""
        length = len(indices)
        if data is None or part.stop - part.start == length:
            return data
        try:
            if not self._collated:
                return _default_rows(data, part, length)
            if self._probes:
                try:
                    return _probed_rows(data, *self._probes, part, length)
                except _NoRows:  # the layout may depend on the samples
                    pass
            self._probes = (self._collated(indices[:1] * _FEW), self._collated(indices[:1] * _MORE))
            return _probed_rows(data, *self._probes, part, length)
        except _NoRows as error:
            raise UsageError(
                f"batch.split cannot cut a {type(error.args[0]).__name__} that has no row for each of the {length} "
                "samples; give `batches` a length, and load each micro-batch's `indices` yourself"
            ) from None


def _default_rows(data: Any, part: slice, length: int) -> Any:
    """Samples lie along the first axis of tensors, and along lists of what is not collated, such as text."""
    if _is_shared(data):
        return data
    if isinstance(data, Mapping):
        return {key: _default_rows(value, part, length) for key, value in data.items()}
    if isinstance(data, list | tuple) and all(isinstance(one, _CONTAINERS) for one in data):
        return _like(data, [_default_rows(one, part, length) for one in data])
    if isinstance(data, list | tuple) and len(data) == length:
        return data[part]
    if isinstance(data, torch.Tensor | np.ndarray) and data.shape[:1] == (length,):
        return data[part]
    raise _NoRows(data)


def _probed_rows(data: Any, few: Any, more: Any, part: slice, length: int) -> Any:
    """`few` and `more` are what stands in the place of `data` in the two probes."""
    if _is_shared(data):
        return data
    if isinstance(data, Mapping) and _are(Mapping, few, more):
        return {
            key: _probed_rows(value, few[key], more[key], part, length)
            if key in few and key in more
            else _default_rows(value, part, length)  # the script has added it
            for key, value in data.items()
        }
    if isinstance(data, list | tuple) and _are(list | tuple, few, more):
        if (len(data), len(few), len(more)) == (length, _FEW, _MORE):
            return data[part]
        if len(data) == len(few) == len(more):
            return _like(data, [_probed_rows(*three, part, length) for three in zip(data, few, more, strict=True)])
    if _are(torch.Tensor | np.ndarray, data, few, more) and data.ndim == few.ndim == more.ndim:
        sizes = list(zip(data.shape, few.shape, more.shape, strict=True))
        if sizes.count((length, _FEW, _MORE)) == 1:
            return data[(*[slice(None)] * sizes.index((length, _FEW, _MORE)), part)]
    raise _NoRows(data)


def _is_shared(data: Any) -> bool:
    return data is None or isinstance(data, str | int | float)


def _are(kind: Any, *things: Any) -> bool:
    return all(isinstance(thing, kind) for thing in things)


def _like(sequence: Any, members: list[Any]) -> Any:
    return type(sequence)(*members) if hasattr(sequence, "_fields") else type(sequence)(members)
