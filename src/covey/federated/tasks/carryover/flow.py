"""Following a task into the app's functions that it calls, to see what can reach its result.

A library's function is taken to use all that it is given, unless its name is one of those listed here.
"""

import ast
import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from covey.federated.client import Result
from covey.federated.journal.hidden_state.syntax import Definition, definition
from covey.federated.tasks.carryover import code
from covey.federated.tasks.carryover.expressions import FORMS, is_given, is_gradient
from covey.federated.tasks.carryover.origins import FRESH, Stores, Taint, at, either, made_by
from covey.federated.tasks.carryover.places import ARGUMENT, CLIENT, OPTIMIZER, Root, TaskFlow, Wildcard, outlives_call
from covey.federated.tasks.carryover.scopes import Callee, Scope
from covey.federated.tasks.carryover.statements import StatementFollower

_MOST_DEPTH = 12
_MOST_GIVEN = 3  # arguments of a hook

_RESULT_FIELDS = ("value", "weight", "metrics")
_GLANCES = {"len", "hasattr", "isinstance", "bool"}
_SHOWING = {"set_description", "set_postfix"}
_NO_INPUTS = {"out", "logger", "desc", "postfix"}  # among keyword arguments
_VIEWS = {"to", "cpu", "cuda", "detach", "train", "eval", "view", "reshape", "ravel", "numpy"}
_LOOKUPS = {"get", "setdefault", "pop"}
_ADDITIONS = {"append", "appendleft", "extend", "insert", "add_", "sub_", "mul_"}
_CHANGING_ARGUMENT = {"shuffle", "at"}  # their first
_TRAINING = {"step", "backward", "fit", "partial_fit", "train_on_batch", "apply_gradients"}
# Each replaces the contents of the object that it is called on, or else of its first argument.
_RESETS = {
    *("clear", "fill", "copyto", "update", "assign", "load_state_dict", "reset_parameters", "apply"),
    *("__init__", "__setstate__", "sort"),
    *("copy_", "fill_", "zero_", "zeros_", "ones_", "constant_", "normal_", "uniform_", "trunc_normal_", "orthogonal_"),
    *("xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"),
}


def flow_of(task: object) -> TaskFlow:
    """Read a task's source for what it does with the things that outlive its call.

    Nothing is found in a task that is not the app's own, that has no source, or that cannot be followed.
    """
    with suppress(Exception):  # whatever is not understood has to run
        callee = _callee(task)
        if callee:
            function: Any = callee.function
            follower = _CallFollower(function)
            signature = inspect.getfullargspec(inspect.unwrap(function))
            given = [at((Root((ARGUMENT, name), name),)) for name in signature.args[1:] or ["args"]]
            named = {name: at((Root((ARGUMENT, name), name),)) for name in signature.kwonlyargs}
            follower.enter(callee, [at((CLIENT,)), *given], named)
            return follower.flow
    return TaskFlow()


def flow_of_method(kind: type, name: str, client_at: int | None = None) -> TaskFlow:
    """As `flow_of`, for a hook of a transform, whose result is what it returns.

    `client_at` is the position of the client among the arguments that come after `self`.
    """
    with suppress(Exception):
        method = code.attribute(kind, name)
        callee = _callee(method)
        if callee:
            function: Any = callee.function
            follower = _CallFollower(function)
            given = [
                at((CLIENT if index == client_at else Root((ARGUMENT, index), name),)) for index in range(_MOST_GIVEN)
            ]
            instance = at((code.object_root(kind, kind.__name__),), code.NewObject(kind))
            follower.enter_for_result(callee, given if type(method) is staticmethod else [instance, *given])
            return follower.flow
    return TaskFlow()


class _CallFollower(StatementFollower):
    """Adds calls: it enters the app's own functions, and judges a library's by their names."""

    def __init__(self, task: FunctionType) -> None:
        super().__init__(task)
        self._entered: list[Definition] = []
        self._modules: set[int] = set()  # that have been entered
        self._methods = defaultdict[str, dict[int, Any]](dict)  # of their classes, by name

    def enter(self, callee: Callee, given: Sequence[Taint], named: dict[str, Taint]) -> Taint:
        function, node, outer = callee
        if node in self._entered or len(self._entered) > _MOST_DEPTH:
            return Taint(reads=self._stores.reads(*given, *named.values()))
        if id(function.__globals__) not in self._modules:
            self._modules.add(id(function.__globals__))
            for name, method in code.methods_in(function.__globals__):
                self._methods[name][id(method)] = method
        scope = Scope(function, outer, self._parameters(callee, given, named))
        caller, conditions, self._scope = self._scope, self._conditions, scope
        self._entered.append(node)
        self._block([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body)
        self._entered.pop()
        self._stores = Stores.joined(scope.exits if scope.has_left and scope.exits else [*scope.exits, self._stores])
        self._scope, self._conditions = caller, conditions
        return either(scope.returns)

    def enter_for_result(self, callee: Callee, given: Sequence[Taint]) -> None:
        returned = self.enter(callee, given, {})
        self.flow.result |= self._stores.reads(returned)

    def _parameters(self, callee: Callee, given: Sequence[Taint], named: dict[str, Taint]) -> dict[str, Taint]:
        function: Any = callee.function
        signature = callee.node.args
        positional = [one.arg for one in (*signature.posonlyargs, *signature.args)]
        names = dict.fromkeys([*positional, *(one.arg for one in signature.kwonlyargs)], FRESH)
        if not callee.outer:
            defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
            for name, value in (defaults | (function.__kwdefaults__ or {})).items():
                names[name] = at((code.object_root(value, name),)) if isinstance(value, dict | list) else FRESH
        if signature.vararg:
            names[signature.vararg.arg] = Taint(items=tuple(given[len(positional) :]))
        if signature.kwarg:
            names[signature.kwarg.arg] = Taint(reads=self._stores.reads(*named.values()))
        return names | dict(zip(positional, given, strict=False)) | named

    def _call(self, node: ast.Call, is_statement: bool = False) -> Taint:
        target = node.func
        name = target.attr if isinstance(target, ast.Attribute) else getattr(target, "id", "")
        match target:
            case ast.Attribute(ast.Call(ast.Name("super"))):
                receiver, callee = self._inherited(name)
            case ast.Attribute(holder):
                receiver = self._value(holder)
                callee = self._attribute(receiver, name)
            case _:
                receiver, callee = FRESH, self._value(target)
        is_of_a_layer = name == "reset_parameters" and callee.known is None  # which is taken for its network
        is_method = isinstance(target, ast.Attribute) and (is_of_a_layer or not code.is_stored_in(receiver.known, name))
        given: list[Taint] = []
        for argument in node.args:
            value = self._value(argument.value if isinstance(argument, ast.Starred) else argument)
            given += value.items if isinstance(argument, ast.Starred) and value.items else [value]
        named = {keyword.arg or "**": self._value(keyword.value) for keyword in node.keywords}
        if name in _SHOWING and is_statement:
            return FRESH
        if name == "next" and given and not is_method:
            method = code.attribute(given[0].known, "__next__")
            callee = Taint(known=method) if code.users_function(method) else callee

        if callee.known is Result:
            spread = named.pop("**", FRESH)
            parts = {field: self._stores.member(spread, field) for field in _RESULT_FIELDS}
            parts |= dict(zip(_RESULT_FIELDS, given, strict=False)) | named
            self.flow.metrics |= self._stores.reads(parts.pop("metrics", FRESH))
            self.flow.result |= self._stores.reads(*parts.values()) | self._conditions
            return FRESH
        if callee.known is replace and "metrics" in named:  # of a result
            self.flow.metrics |= self._stores.reads(named.pop("metrics"))
        if type(callee.known) is code.CACHED_FUNCTION:
            cache = code.object_root(callee.known, f"{name}()")
            entry = self._stores.member(at((cache,), callee.known), Wildcard.ANY)
            return entry.using(self._stores.reads(*given, *named.values()))
        if callee.known is SimpleNamespace and "**" not in named:
            return self._record(node, named)
        if issubclass(type(callee.known), type) and code.is_users_class(callee.known):
            return self._construct(node, callee.known, given, named)
        choices = self._choices(callee, receiver, name if is_method else None)
        if choices:
            results: list[Taint] = []
            fitting = [(one, first) for one, first in choices if _takes(one.node, len(first) + len(given), named)]

            def follow(one: Callee, first: list[Taint]) -> None:
                results.append(self.enter(one, [*first, *given], named))

            if fitting:
                self._branches(*(partial(follow, *choice) for choice in fitting))
                return either(results)
        return self._library_call(node, name, receiver if is_method else None, callee, given, named, is_statement)

    def _construct(self, node: ast.Call, kind: type, given: list[Taint], named: dict[str, Taint]) -> Taint:
        """All the instances that a call makes are taken for their class, whose attributes they share."""
        instance = at((code.object_root(kind, kind.__name__),), code.NewObject(kind))
        found = _callee(code.attribute(kind, "__init__"))
        if found:
            self.enter(found, [instance, *given], named)
            return instance
        fields = code.attribute(kind, "__match_args__")
        if fields and "**" not in named:  # a dataclass or a named tuple
            values: dict[Any, Taint] = dict(zip(fields, given, strict=False)) | named
            if issubclass(kind, tuple):
                values |= {fields.index(field): value for field, value in values.items()}
            return Taint(self._record(node, values).places, known=instance.known)
        return instance.using(self._stores.reads(*given, *named.values()))

    def _follow_method(self, method: object, *given: Taint) -> Taint | None:
        found = _callee(method)
        return self.enter(found, given, {}) if found else None

    def _inherited(self, name: str) -> tuple[Taint, Taint]:
        """`self`, and the method that `super().name` is."""
        kind = code.outer_root(self._scope.function, "__class__").value()
        bases = kind.__mro__[1:] if isinstance(kind, type) else ()
        method = next((vars(base)[name] for base in bases if name in vars(base)), None)
        return next(iter(self._scope.names.values()), FRESH), Taint(known=method)

    def _choices(self, callee: Taint, receiver: Taint, method: str | None) -> list[tuple[Callee, list[Taint]]]:
        """The app's functions that a call may enter, each with the arguments that come before the given ones."""
        known = callee.known
        if type(known) is Callee:
            return [(known, [])]
        if type(known) is MethodType:
            owner = at((code.object_root(known.__self__, type(known.__self__).__name__),), known.__self__)
            options = [(known.__func__, [owner])]
        elif method is None:
            options = [(known, []), (code.attribute(code.class_of(known), "__call__"), [callee])]
        elif issubclass(type(receiver.known), type):
            options = [(known, [receiver] if type(known) is classmethod else [])]
        else:
            # If the object is not there before the call, its method is known only by name.
            is_known = known is not None or receiver.known is not None
            is_lasting = any(map(outlives_call, receiver.places))
            methods = [known] if is_known or not is_lasting else list(self._methods[method].values())
            options = [(one, [] if type(one) is staticmethod else [receiver]) for one in methods]
        callees = ((_callee(thing), first) for thing, first in options)
        return [(found, first) for found, first in callees if found]

    def _library_call(
        self,
        node: ast.Call,
        name: str,
        receiver: Taint | None,
        callee: Taint,
        given: list[Taint],
        named: dict[str, Taint],
        is_statement: bool,
    ) -> Taint:
        stores, operands, expressions = self._stores, list(given), list(node.args)
        if receiver and isinstance(node.func, ast.Attribute):
            operands, expressions = [receiver, *given], [node.func.value, *node.args]
        subject, *others = operands or [FRESH]
        found = self._access(node, name, receiver is not None, operands, expressions, named)
        if found:
            return found
        inputs = stores.reads(*others, *(value for key, value in named.items() if key not in _NO_INPUTS))
        if name not in _TRAINING:
            used = inputs | stores.reads(subject)
            passed = {place for one in operands for part in (one, *(one.items or ())) for place in part.places}
            self._note_load({read.place for read in used} if is_statement else passed, used)
        is_lenient = any(one.arg == "strict" and not getattr(one.value, "value", True) for one in node.keywords)
        is_partial = is_lenient and is_given(inputs)  # from anywhere else, it is not known what is left out
        is_reset = name in _RESETS and not is_partial and (is_statement or name not in ("apply", "assign", "update"))
        if expressions and not is_gradient(expressions[0]) and (is_reset or name in ("set_weights", "compile")):
            if name == "update" and subject.items and not is_given(inputs):  # a `state_dict()`, as from a file
                subject = either(subject.items)
            step = {"set_weights": Wildcard.WEIGHTS, "compile": OPTIMIZER}.get(name, Wildcard.ANY)
            for part in self._updated_keys(node) if name == "update" else [step]:
                self._store(expressions[0], subject, part, made_by(node, inputs))
            return subject.using(inputs)
        reads = inputs | stores.reads(subject, FRESH if receiver else callee)
        # These change a model that the call does not name.
        if name in _TRAINING or (is_statement and expressions and name.endswith("_") and is_gradient(expressions[0])):
            self._has_trained = True
            self.flow.result |= {read._replace(is_training=True) for read in reads} | self._conditions
        if name in _CHANGING_ARGUMENT and is_statement and given:
            self._note_write(given[0].places, reads)
        if receiver and (is_statement or name in _ADDITIONS):
            if name in _ADDITIONS:
                is_filling = any(read.place in subject.places for read in self._conditions)  # as under `if not shards`
                self._note_write(subject.places, inputs if is_filling else reads)
            self._mix_into(expressions[0], subject, inputs)
            for place in subject.places if name == "append" and given else ():
                stores.put((*place, Wildcard.LAST), given[0])
        for keyword in node.keywords:
            if keyword.arg == "out":
                self._store(keyword.value, named["out"], Wildcard.ANY, made_by(node, reads))
        return made_by(node, reads)

    def _access(
        self,
        node: ast.Call,
        name: str,
        is_method: bool,
        operands: list[Taint],
        expressions: list[ast.expr],
        named: dict[str, Taint],
    ) -> Taint | None:
        """The value of a call that only leads to an object's parts or puts them together. None for any other."""
        stores = self._stores
        subject, *others = operands or [FRESH]
        if name in FORMS:
            return FRESH
        if name in _GLANCES or (is_method and name == "keys"):
            return Taint(reads=stores.glance(subject))
        if is_method and name in _VIEWS:
            return subject
        if name == "dict" and named and not (operands or "**" in named):
            return self._record(node, named)
        if name == "setattr" and len(operands) == len(expressions) == 3:
            self._store(expressions[0], subject, self._step(expressions[1], others[0]), others[1])
            return FRESH
        if is_method and name == "values":
            return Taint(items=(stores.member(subject, Wildcard.ANY),))
        if name == "reversed":
            return subject
        if name in ("list", "tuple", "dict") and subject.items:
            return Taint(items=(stores.member(either(subject.items), 1),)) if name == "dict" else subject
        if name in ("zip", "enumerate") or (is_method and name == "items"):
            members = [stores.member(one, Wildcard.ANY) for one in (operands if name == "zip" else [subject])]
            return Taint(items=(Taint(items=tuple(members if name == "zip" else [FRESH, *members])),))
        if is_method and name in ("parameters", "named_parameters", "modules", "children", "state_dict"):
            each = stores.member(subject, Wildcard.WEIGHTS) if name not in ("modules", "children") else subject
            return Taint(items=(Taint(items=(FRESH, each)) if name.startswith("named") else each,))
        if (name == "getattr" or (is_method and name in _LOOKUPS)) and others and len(expressions) > 1:
            step = self._step(expressions[1], others[0])
            found = stores.member(subject, step)
            if name == "pop":
                found = Taint(reads=stores.reads(found))
                self._store(expressions[0], subject, step, FRESH)
            return either([found, *others[1:]]).using(stores.reads(others[0]))
        return None

    def _updated_keys(self, node: ast.Call) -> list[object]:
        keys: list[object] = [keyword.arg or Wildcard.ANY for keyword in node.keywords]
        for argument in node.args:
            written = argument.keys if isinstance(argument, ast.Dict) else [None]
            keys += [self._step(key, self._value(key)) if key else Wildcard.ANY for key in written]
        return keys

    def _attribute(self, holder: Taint, name: str) -> Taint:
        if code.is_users_module(holder.known):
            return self._outer_variable(code.global_root(vars(holder.known), name))
        known = code.attribute(holder.known, name)
        value = self._follow_method(known.fget, holder) if type(known) is property else None
        return value or self._stores.member(holder, name, known)


def _callee(thing: Any) -> Callee | None:
    function = code.users_function(thing)
    node = function and definition(function.__code__)
    return Callee(function, node) if function and node else None


def _takes(node: Definition, given: int, named: dict[str, Taint]) -> bool:
    signature = node.args
    most = len(signature.posonlyargs) + len(signature.args)
    has_enough = "**" in named or given + len(named) >= most - len(signature.defaults)
    return has_enough and (given <= most or signature.vararg is not None)
