"""Turning what a script gives to `state.log` into the values of JSON, without waiting for a GPU."""

import math
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from covey.core.console.terminal import clipped
from covey.core.errors import UsageError

_LONGEST_NAME, _LONGEST_TEXT, _LONGEST_LIST, _MOST_NAMES, _DEEPEST = 200, 10_000, 1000, 10_000, 8


class PendingTensor:
    """A tensor that is being copied from a GPU. The script goes on meanwhile."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied: Any = torch.cuda.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        """Whether `value` would return at once."""
        return bool(self._copied.query())

    def value(self) -> Any:
        """Wait for the copy, and return it as a number or a list."""
        self._copied.synchronize()
        return _value(self._copy, "", 0)


def as_metrics(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Copy the metrics of one call, with secrets masked, and NaN and infinity as None. Refuse what JSON cannot hold."""
    if "step" in given:
        raise UsageError("state.log adds the step itself; leave `step` out, or give yours another name")
    return _table(given, "", 0)


def are_ready(metrics: Any) -> bool:
    """Whether all the tensors among some metrics have arrived from the GPU."""
    if isinstance(metrics, dict | list):
        return all(map(are_ready, metrics.values() if isinstance(metrics, dict) else metrics))
    return not isinstance(metrics, PendingTensor) or metrics.is_ready()


def _table(given: Mapping[Any, Any], path: str, depth: int) -> dict[str, Any]:
    if len(given) > _MOST_NAMES:
        raise UsageError(f"state.log takes up to {_MOST_NAMES:,} names at once, not {len(given):,}")
    return {_name(str(name)): _value(value, f"{path}{name}", depth + 1) for name, value in given.items()}


@lru_cache(_MOST_NAMES)
def _name(name: str) -> str:
    return clipped(name, _LONGEST_NAME)


def _value(value: Any, path: str, depth: int) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, int):
        return value if abs(value) <= sys.float_info.max else None
    if value is None:
        return None
    if isinstance(value, str):
        return clipped(value, _LONGEST_TEXT)
    if depth > _DEEPEST:
        raise _refusal(path, f"is nested more than {_DEEPEST} deep")
    if isinstance(value, torch.Tensor):
        return _tensor(value, path, depth)
    if isinstance(value, np.floating):
        return _value(float(value), path, depth)
    if isinstance(value, np.ndarray | np.generic):
        _check_size(value.size, path)
        return _value(value.item() if value.size == 1 else value.tolist(), path, depth + 1)
    if isinstance(value, Mapping):
        return _table(value, f"{path}/", depth)
    if isinstance(value, list | tuple):
        _check_size(len(value), path)
        return [_value(item, path, depth + 1) for item in value]
    raise _refusal(
        path, f"is of the type {type(value).__name__}; log numbers, tensors or text, or lists and dicts of them"
    )


def _tensor(tensor: Any, path: str, depth: int) -> Any:
    _check_size(tensor.numel(), path)
    if tensor.is_complex() or tensor.is_meta or tensor.layout is not torch.strided:
        raise _refusal(path, "is a tensor that is complex, sparse or has no data")
    tensor = tensor.detach()
    if hasattr(tensor, "placements"):  # a DTensor
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise _refusal(path, "is a DTensor of which each rank has a part; log its full_tensor(), on every rank")
        tensor = tensor.to_local()
    if tensor.is_cuda:
        return PendingTensor(tensor)
    return _value(tensor.item() if tensor.numel() == 1 else tensor.tolist(), path, depth)


def _check_size(count: int, path: str) -> None:
    if count > _LONGEST_LIST:
        raise _refusal(path, f"has {count:,} values, and the most is {_LONGEST_LIST:,}; log their mean or their norm")


def _refusal(path: str, why: str) -> UsageError:
    return UsageError(f"state.log: {clipped(path, _LONGEST_NAME)} {why}")
