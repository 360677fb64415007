"""Keeping the script's own variables that its loops depend on, by reading and setting them as a debugger would.

A loop carries some from one pass to the next, such as a batch that was fetched ahead or the best loss so far. It also
leaves some to the code after it, which would find them unset after a restart, when a finished loop yields nothing.
"""

import ast
import collections
import ctypes
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from covey.core.errors import UsageError
from covey.elastic.training.loop import call_sites, dataflow
from covey.elastic.training.saving.capture import copied
from covey.elastic.training.values import PlainValue

_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MOST_DEPTH = 8


class LoopVariables:
    """Reads and restores the variables of the loops that the script is in, but for those that the State has itself."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._plain = [one for one in objects if isinstance(one, PlainValue)]
        self._of_earlier_loops: dict[CodeType, dataflow.CarriedNames] = {}  # of the State's, by their functions

    def carried(self) -> dict[str, Any]:
        """Return the data that the running loops carry, in every frame, by "FUNCTION:VARIABLE". It is not copied."""
        found = {}
        for frame, line in call_sites.script_frames():
            names = self._names(frame, line)
            for name, value in self._data(frame, names.rebound | names.changed).items():
                found[f"{frame.f_code.co_qualname}:{name}"] = value
        return found

    def restore_carried(self, saved: Mapping[str, Any]) -> None:
        """Give the running loops what `carried` has returned. Each of the State's loops begins with this."""
        for frame, line in call_sites.script_frames():
            names = self._of_earlier_loops[frame.f_code] = self._names(frame, line)
            keys = {name: f"{frame.f_code.co_qualname}:{name}" for name in names.rebound | names.changed}
            _restore(frame, {name: saved[key] for name, key in keys.items() if key in saved}, in_place=names.changed)

    def untouched(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return what `carried` has returned, without what the outermost loop's pass in hand has set since."""
        touched = {
            f"{frame.f_code.co_qualname}:{name}"
            for frame, statement in call_sites.passed_in_loops()
            for name in dataflow.set_by(statement)
        }
        return {key: value for key, value in saved.items() if key not in touched}

    def left(self) -> dict[str, Any]:
        """Copy the numbers that the `for` statement which is ending has set, and the lists that it has filled."""
        frame, statement = call_sites.running_for()
        if not (frame and statement):
            return {}
        values = read(frame, call_sites.names_in(statement, ast.Store))
        numbers = {name: value for name, value in values.items() if _is_number(value)}
        return dict(copied(numbers | self._data(frame, _filled_by(statement))))

    def restore_left(self, saved: Mapping[str, Any], *, only_unset: bool) -> None:
        """Give the `for` statement that the script is beginning what it had `left`."""
        frame, statement = call_sites.running_for()
        if not (frame and statement):
            return
        filled = _filled_by(statement)
        names = (call_sites.names_in(statement, ast.Store) | filled) & saved.keys()
        now = read(frame, names)
        names -= {name for name in now if only_unset or not (name in filled or _is_number(now[name]))}
        _restore(frame, {name: saved[name] for name in names}, in_place=filled)

    def check_carried(self) -> None:
        """Refuse a `for` statement whose steps hand each other something that cannot be saved."""
        frame, statement = call_sites.running_for()
        if not (frame and statement):
            return
        for name, value in read(frame, dataflow.always_carried_by(statement)).items():
            if not is_data(value) and (isinstance(value, Iterator) or _has_tensors(value)):
                raise UsageError(
                    f"the loop carries `{name}` from one step to the next, and a restart could not bring back a "
                    f"{type(value).__name__}; take batches from state.loader, keep tensors in plain tuples, lists "
                    "or dicts, or give the State an object with state_dict() and load_state_dict() that holds it"
                )

    def _names(self, frame: FrameType, line: int) -> dataflow.CarriedNames:
        here = _carried_at(frame.f_code.co_filename, line)
        earlier = self._of_earlier_loops.get(frame.f_code, here)
        rebound = here.rebound | earlier.rebound
        return dataflow.CarriedNames(rebound, (here.changed | earlier.changed) - rebound)

    def _data(self, frame: FrameType, names: Collection[str]) -> dict[str, Any]:
        kept = [one.value for one in self._plain if not isinstance(one.value, int | float | str | None)]
        values = read(frame, names).items()
        return {name: value for name, value in values if not any(value is one for one in kept) and is_data(value)}


def read(frame: FrameType, names: Collection[str]) -> dict[str, Any]:
    """Return those of a frame's variables that are set."""
    if not names:
        return {}
    own = frame.f_locals
    scopes = {name: own if _is_local(frame, name) else frame.f_globals for name in sorted(names)}
    found = {name: scope[name] for name, scope in scopes.items() if name in scope}
    if _has_copied_locals(frame):
        own.clear()  # or it would keep the step's tensors alive
    return found


def _write(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Set a frame's variables."""
    if not values:
        return
    own = frame.f_locals
    for name, value in values.items():
        (own if _is_local(frame, name) else frame.f_globals)[name] = value
    if _has_copied_locals(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        own.clear()


def _restore(frame: FrameType, saved: Mapping[str, Any], in_place: Collection[str]) -> None:
    now, values = read(frame, saved), copied(dict(saved))
    for name in now:
        if name in in_place:
            holder = PlainValue(now[name])
            holder.load_state_dict(values[name])
            values[name] = holder.value
        elif torch.is_tensor(now[name]) and now[name].requires_grad and torch.is_tensor(values[name]):
            values[name].requires_grad_()
    _write(frame, values)


def _is_local(frame: FrameType, name: str) -> bool:
    code = frame.f_code
    return not code.co_flags & inspect.CO_OPTIMIZED or name in code.co_varnames + code.co_cellvars + code.co_freevars


def _has_copied_locals(frame: FrameType) -> bool:
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


@cache
def _carried_at(file: str, line: int) -> dataflow.CarriedNames:
    return dataflow.carried_by(call_sites.statements_around(file, line))


@cache
def _filled_by(statement: ast.For) -> frozenset[str]:
    return dataflow.carried_by([statement]).changed


def _is_number(value: Any) -> bool:
    is_scalar_tensor = type(value) is torch.Tensor and value.layout == torch.strided and value.numel() == 1
    return is_scalar_tensor or type(value) in (int, float, bool, np.float32, np.float64, np.int64)


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether a snapshot would give it back as it is."""
    kind = type(value)
    if kind is torch.Tensor:
        return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
    if kind is np.ndarray or isinstance(value, np.number | np.bool_):
        return value.dtype.kind in "biuf" and value.dtype.itemsize <= 8 and value.dtype.isnative
    if kind in (list, tuple, set, *_MAPPINGS):
        members = [*value, *value.values()] if kind in _MAPPINGS else value
        return depth < _MOST_DEPTH and all(is_data(member, depth + 1) for member in members)
    return value is None or kind in (int, float, bool, str, bytes)


def _has_tensors(value: Any, depth: int = 0) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return depth < 3 and any(_has_tensors(member, depth + 1) for member in value)
