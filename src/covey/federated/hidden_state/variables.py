"""The variables in which the code of a `run.rounds` loop can carry something from one round to the next."""

import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from covey.core.tracebacks import is_ours
from covey.federated.hidden_state import bytecode
from covey.federated.hidden_state.fingerprints import is_optimizer, is_users


class Variable(NamedTuple):
    """A variable's value at the head of the loop, and what the app's code does with it."""

    value: object  # None while it has none
    is_read_in_round: bool  # before the round gives it a new value
    is_assigned: bool
    decides: bool  # the code compares it, or branches on it
    is_filled_on_demand: bool = False


def loop_frame() -> FrameType:
    """Called while rounds are iterated, the frame that has the `for` statement. Progress bars are passed over."""
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def variables_of(frame: FrameType, head: int) -> dict[str, Variable]:
    """The frame's own that are still to be read at offset `head`, and those of the app's functions that it reaches."""
    code, live = frame.f_code, bytecode.liveness(frame.f_code, head)
    is_apps, values = not is_ours(code.co_filename), _locals(frame)
    found = {name: _variable(code, name, values.get(name), name in live.in_round) for name in sorted(live.anywhere)}
    if is_apps:
        found = dict(_globals(code, frame.f_globals)) | found
    else:  # a strategy's loop, in which only the functions and objects that the app has given it can keep anything
        found = {name: _held(value) for name, (value, *_) in found.items() if _is_given(value)}
    pending, seen = [variable.value for variable in found.values()], set[int]()
    while pending:
        for function in _functions(pending.pop()):
            if id(function) not in seen and is_users(function.__code__.co_filename):
                seen.add(id(function))
                for name, variable in _outer_variables(function):
                    pending.append(variable.value)
                    is_twin = name in found and found[name].value is not variable.value
                    found[f"{name} of {function.__name__}()" if is_twin else name] = variable
    return found


def _variable(code: CodeType, name: str, value: object, is_read_in_round: bool = True) -> Variable:
    has_contents = not (value is None or issubclass(type(value), int | float | np.generic))
    decides = name in bytecode.deciding(code) or (has_contents and name in bytecode.compared(code))
    is_assigned, is_filled_on_demand = name in bytecode.assigned(code), name in bytecode.filled_on_demand(code)
    return Variable(value, is_read_in_round, is_assigned, decides or _decides_itself(value), is_filled_on_demand)


def _held(value: object) -> Variable:
    """A variable that is not the app's own, though its value is."""
    return Variable(value, True, False, _decides_itself(value))


def _decides_itself(value: object) -> bool:
    """Whether an object goes by its own past, as a schedule and a rule for early stopping do."""
    methods = tuple(one.__code__ for one in _functions(value) if is_users(one.__code__.co_filename))
    kind: type = type(value)
    return is_optimizer(kind) or bytecode.compares_own_attribute(methods)


def _locals(frame: FrameType) -> dict[str, Any]:
    shown = frame.f_locals
    values = dict(shown)
    if isinstance(shown, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_trace:
        shown.clear()  # up to Python 3.12 the frame keeps this copy, and with it the models of earlier rounds
    return values


def _is_given(value: object) -> bool:
    return any(is_users(function.__code__.co_filename) for function in _functions(value))


def _functions(thing: object) -> list[FunctionType]:
    """The function that this is, those among a dict's values, or an object's methods."""
    if type(thing) is dict:
        return [value for value in list(thing.values())[:100] if type(value) is FunctionType]
    if type(thing) is FunctionType:
        return [thing]
    owner = getattr(thing, "__self__", thing) if inspect.ismethod(thing) else thing
    inner = [thing.func] if type(thing).__name__ == "partial" else []  # type: ignore[attr-defined]
    return [member for member in (*vars(type(owner)).values(), *inner) if type(member) is FunctionType]


def _outer_variables(function: FunctionType) -> Iterator[tuple[str, Variable]]:
    code = function.__code__
    yield from _globals(code, function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = None
        with suppress(ValueError):  # it is empty
            value = cell.cell_contents
        yield name, _variable(code, name, value)
    if function.__defaults__:
        yield f"the defaults of {function.__name__}()", Variable(function.__defaults__, True, False, False)


def _globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Variable]]:
    names = bytecode.names_in(code)
    for name in sorted(names & namespace.keys()):
        value = namespace[name]
        if value is random:
            yield "random's own generator", Variable(random.random.__self__, True, False, False)  # type: ignore[attr-defined]
        elif value is np.random or (value is np and "random" in names):
            yield "np.random's own generator", Variable(np.random.random.__self__, True, False, False)  # type: ignore[attr-defined]
        elif type(value) is not ModuleType:
            yield name, _variable(code, name, value)
        elif is_users(vars(value).get("__file__") or __file__):
            for inner in sorted(names & vars(value).keys()):
                yield f"{name}.{inner}", Variable(vars(value)[inner], True, True, False)
