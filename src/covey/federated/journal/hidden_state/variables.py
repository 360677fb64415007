"""The variables in which the code of a `run.rounds` loop can carry something from one round to the next."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from covey.core.console.tracebacks import is_ours
from covey.federated.journal.hidden_state import bytecode, loading, scalars
from covey.federated.journal.hidden_state.fingerprints import is_model, is_optimizer, is_users
from covey.federated.journal.hidden_state.syntax import Mention


class Variable(NamedTuple):
    """A variable's value at the head of the loop, and what the app's code does with it."""

    value: object  # None while it has none
    is_read_in_round: bool  # before the round gives it a new value
    mentions: tuple[Mention, ...] = ()
    is_of_a_module: bool = False  # as in `helpers.count`, which any code may assign

    @property
    def is_assigned(self) -> bool:
        """Whether the code may give it another value, and not only change the one that it has."""
        return self.is_of_a_module or any(name in bytecode.assigned(code) for code, name, _ in self.mentions)

    @property
    def is_number(self) -> bool:
        """Whether its value is a Python number or a NumPy scalar."""
        return issubclass(type(self.value), int | float | np.generic)

    @property
    def decides(self) -> bool:
        """Whether the code depends on it: compares it, branches on it, or computes with a count built up in it."""
        if any(name in bytecode.deciding(code) for code, name, _ in self.mentions):
            return True
        if self.is_number or self.value is None:
            return scalars.is_built_up(self.mentions) and scalars.is_more_than_logged(self.mentions)
        is_compared = any(name in bytecode.compared(code) for code, name, _ in self.mentions)
        return is_compared or scalars.sets_a_period(self.mentions) or self._decides_itself()

    @property
    def is_filled_on_demand(self) -> bool:
        """Whether the code fills it, or an attribute of it, whenever it finds that empty."""
        mentions = (*self.mentions, *self._methods())
        has_cached_property = any(type(member) is cached_property for member in vars(type(self.value)).values())
        return has_cached_property or any(name in bytecode.filled_on_demand(code) for code, name, _ in mentions)

    @property
    def is_only_shown(self) -> bool:
        """Whether it is a time of day; or a flag, a count or a first value that affects nothing but messages."""
        if scalars.is_time_of_day(self.mentions):
            return True
        is_scalar = self.is_number or type(self.value) is str
        lasts = is_scalar and (
            type(self.value) is bool or self.is_filled_on_demand or scalars.is_built_up(self.mentions)
        )
        return lasts and scalars.is_only_printed(self.mentions)

    @property
    def guards_a_file(self) -> bool:
        """Whether a branch on it writes a file."""
        return scalars.guards_a_file((*self.mentions, *self._methods()))

    def is_read_before_loading(self, reached: Iterable["Variable"]) -> bool:
        """For a model: whether its weights may be read as an earlier round has left them."""
        functions = (function for variable in (*reached, self) for function in _users_functions(variable.value))
        by_name = {function.__name__: function.__code__ for function in functions}
        attributes = {} if is_model(self.value) else getattr(_owner(self.value), "__dict__", {})
        others = {name for name, value in attributes.items() if not is_model(value)}
        entry = self.value.__name__ if inspect.ismethod(self.value) else "__call__"
        callbacks = [] if is_model(self.value) else [one for one in self._methods() if one.code.co_name == entry]
        mentions = (*self.mentions, *callbacks)
        return loading.reads_old_weights(mentions, by_name, others if len(others) < len(attributes) else ())

    def with_callers(self, frame: FrameType) -> "Variable":
        """Return a copy that adds its mentions in the callers of the loop's function, which go on after it returns."""
        mentions, names = list(self.mentions), {mention.name for mention in self.mentions}
        caller = frame.f_back
        while caller:
            code = caller.f_code
            if code.co_flags & inspect.CO_OPTIMIZED and is_users(code.co_filename):
                found = names & {*code.co_cellvars, *(bytecode.names_in(code) & caller.f_globals.keys())}
                if not (self.is_number or self.value is None):
                    found |= {name for name, value in _locals(caller).items() if value is self.value}
                mentions += [Mention(code, name, caller.f_lineno) for name in sorted(found)]
            caller = caller.f_back
        return self._replace(mentions=tuple(mentions))

    def _methods(self) -> list[Mention]:
        codes = [function.__code__ for function in _users_functions(self.value)]
        return [Mention(code, "self") for code in codes if code.co_varnames[:1] == ("self",)]

    def _decides_itself(self) -> bool:
        """Whether an object goes by its own past, as a schedule and a rule for early stopping do."""
        codes = tuple(function.__code__ for function in _users_functions(self.value))
        kind: type = type(self.value)
        return (
            is_optimizer(kind)
            or bytecode.compares_own_attribute(codes)
            or scalars.sets_a_period(self._methods(), bytecode.updated_attributes(codes))
        )


def loop_frame() -> FrameType:
    """Return the frame with the `for` statement that is iterating over the rounds. Progress bars are passed over."""
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def variables_of(frame: FrameType, head: int, line: int) -> dict[str, Variable]:
    """Find the frame's variables that are live at offset `head`, and those of the app's functions that it reaches.

    `line` is the line of that offset.
    """
    code, live, values = frame.f_code, bytecode.liveness(frame.f_code, head), _locals(frame)
    names = sorted(live.anywhere)
    if is_ours(code.co_filename):  # a strategy's loop, in which only what the app has given it can keep anything
        found = {name: Variable(values[name], True) for name in names if _users_functions(values.get(name))}
    else:
        found = dict(_globals(code, frame.f_globals, line))
        for name in names:
            found[name] = Variable(values.get(name), name in live.in_round, (Mention(code, name, line),))
    pending, seen = [variable.value for variable in found.values()], set[int]()
    while pending:
        for function in _users_functions(pending.pop()):
            if id(function) not in seen:
                seen.add(id(function))
                for name, variable in _outer_variables(function):
                    pending.append(variable.value)
                    if name not in found:
                        found[name] = variable
                    elif found[name].value is variable.value:
                        found[name] = variable._replace(mentions=found[name].mentions + variable.mentions)
                    else:
                        found[f"{name} of {function.__name__}()"] = variable
    return found


def may_write_files(code: CodeType, line: int, variables: Iterable[Variable]) -> bool:
    """Whether the rounds of the loop at this line may write a file, going by the names of the functions they call."""
    functions: dict[str, set[CodeType]] = defaultdict(set)
    for variable in variables:
        for function in _users_functions(variable.value):
            functions[function.__name__].add(function.__code__)
            if callable(variable.value) or type(variable.value) is dict:  # under whatever name it is called
                functions["__call__"].add(function.__code__)
    return scalars.writes_files(Mention(code, "", line), functions)


def _locals(frame: FrameType) -> dict[str, Any]:
    shown = frame.f_locals
    values = dict(shown)
    if isinstance(shown, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_trace:
        shown.clear()  # up to Python 3.12 the frame keeps this copy, and with it the models of earlier rounds
    return values


def _users_functions(thing: object) -> list[FunctionType]:
    """The app's function that this is, those among a dict's values, or an object's methods."""
    if type(thing) is dict:
        return _users_among(list(thing.values())[:100])
    if type(thing) is FunctionType:
        return _users_among([thing])
    if type(thing) is partial:
        return _users_among([thing.func])
    kind: type = type(_owner(thing))
    return _methods_of(kind)


def _users_among(things: Iterable[object]) -> list[FunctionType]:
    """A function under a library's decorator, such as `torch.no_grad()`, counts too."""
    functions = [one for one in things if type(one) is FunctionType]
    wrapped = [inspect.unwrap(one) for one in functions if "__wrapped__" in vars(one)]
    return [one for one in (*functions, *wrapped) if type(one) is FunctionType and is_users(one.__code__.co_filename)]


def _owner(thing: object) -> object:
    return thing.__self__ if inspect.ismethod(thing) else thing


@lru_cache(maxsize=256)
def _methods_of(kind: type) -> list[FunctionType]:
    """Those of its bases come first, so that an override wins wherever they are looked up by name."""
    return _users_among(member for base in reversed(kind.__mro__) for member in vars(base).values())


def _outer_variables(function: FunctionType) -> Iterator[tuple[str, Variable]]:
    code = function.__code__
    yield from _globals(code, function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = None
        with suppress(ValueError):  # it is empty
            value = cell.cell_contents
        yield name, Variable(value, True, (Mention(code, name),))
    if function.__defaults__:
        yield f"the defaults of {function.__name__}()", Variable(function.__defaults__, True)


def _globals(code: CodeType, namespace: dict[str, Any], line: int = 0) -> Iterator[tuple[str, Variable]]:
    names = bytecode.names_in(code)
    for name in sorted(names & namespace.keys()):
        value = namespace[name]
        if type(value) is not ModuleType:
            yield name, Variable(value, True, (Mention(code, name, line),))
        elif is_users(vars(value).get("__file__") or __file__):
            for inner in sorted(names & vars(value).keys()):
                yield f"{name}.{inner}", Variable(vars(value)[inner], True, is_of_a_module=True)
