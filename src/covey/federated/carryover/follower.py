"""Following the expressions, assignments and statements of a function, with origins in place of values."""

import ast
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from covey.federated.carryover import code
from covey.federated.carryover.origins import FRESH, Stores, Taint, at, either, made_by
from covey.federated.carryover.places import (
    CLIENT,
    Place,
    Read,
    Root,
    Wildcard,
    Write,
    inside,
    is_argument,
    is_made,
    outlives_call,
)
from covey.federated.hidden_state.syntax import Definition

_MOST_STEPS = 20_000
_LOOPS_FOLLOWED_TWICE = 2  # of those that lie in one another
_MIXED_IN = object()  # a step that no real place has
_LOOKUP_ERRORS = {"KeyError", "IndexError", "LookupError", "AttributeError", "NameError"}
_TYPE_TESTS = ("isinstance", "hasattr", "is_tensor")
# What these give does not depend on an array's contents.
FORMS = {"shape", "dtype", "ndim", "size", "device", "numel", "zeros_like", "ones_like", "empty_like", "randn_like"}


@dataclass
class TaskFlow:
    """What a task does with the things that outlive its call."""

    result: set[Read] = field(default_factory=set)  # what its value and weight may depend on
    metrics: set[Read] = field(default_factory=set)
    writes: set[Write] = field(default_factory=set)
    loaded: set[Place] = field(default_factory=set)  # what the arguments may have been loaded into, wholly or not


class TooLong(Exception):
    """The source has more steps than are worth following."""


class Callee(NamedTuple):
    """One of the app's functions, with its source."""

    function: FunctionType  # or the one that it is defined in
    node: Definition
    outer: "Scope | None" = None


@dataclass
class Scope:
    """One call of one of the app's functions."""

    function: FunctionType
    outer: "Scope | None" = None
    names: dict[str, Taint] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # declared global or nonlocal
    returns: list[Taint] = field(default_factory=list)
    exits: list[Stores] = field(default_factory=list)
    has_left: bool = False  # the branch that is being followed goes no further


class Follower(ABC):
    """Goes through statements in their order, and through both branches of an `if`. Calls are a subclass's job."""

    def __init__(self, task: FunctionType) -> None:
        self.flow = TaskFlow()
        self._scope, self._stores = Scope(task), Stores()
        self._conditions = frozenset[Read]()
        self._is_on_demand = False
        self._has_trained = False
        self._steps = 0
        self._loops: list[ast.For | ast.While] = []

    @abstractmethod
    def _call(self, node: ast.Call, is_statement: bool = False) -> Taint: ...

    @abstractmethod
    def _attribute(self, holder: Taint, name: str) -> Taint: ...

    @abstractmethod
    def _follow_method(self, method: object, *given: Taint) -> Taint | None: ...

    # Expressions

    def _value(self, node: ast.expr) -> Taint:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooLong
        match node:
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(holder, name):
                return FRESH if name in FORMS else self._attribute(self._value(holder), name)
            case ast.Subscript(holder, ast.Slice() as key):
                return self._value(holder).using(self._test(key))
            case ast.Subscript(holder, key):
                container, index = self._value(holder), self._value(key)
                return self._stores.member(container, self._step(key, index)).using(self._stores.glance(index))
            case ast.Call():
                return self._call(node)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return Taint(items=tuple(map(self._value, items)))
            case ast.Dict(keys, values) if keys and all(isinstance(key, ast.Constant) for key in keys):
                fields = zip(keys, map(self._value, values), strict=True)
                return self._record(node, {getattr(key, "value", None): value for key, value in fields})
            case ast.List([_, _, *_] as items) if not any(isinstance(item, ast.Starred) for item in items):
                return self._record(node, dict(enumerate(map(self._value, items))))
            case ast.List(items) if items:
                return self._list(node, [self._value(item) for item in items])
            case ast.NamedExpr(target, expression):
                self._assign(target, value := self._value(expression))
                return value
            case ast.JoinedStr():  # a label, or the name of a file
                return FRESH
            case ast.Lambda():
                return Taint(known=Callee(self._scope.function, node, self._scope))
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                return Taint(reads=self._stores.reads(self._value(left)) | self._test(right))
            case ast.Compare(tested, [ast.Is() | ast.IsNot()]) | ast.UnaryOp(ast.Not(), tested):
                return Taint(reads=self._test(tested))
            case ast.IfExp(test, body, otherwise):
                with self._under(reads := self._test(test)):
                    return either([self._value(body), self._value(otherwise)]).using(reads)
            case ast.BoolOp(_, [head, *tail]):
                first = self._value(head)
                with self._under(self._stores.glance(first)):
                    return either([first, *map(self._value, tail)])
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Yield(ast.expr() as expression):
                self._scope.returns.append(Taint(items=(self._value(expression),)))
                return FRESH
        parts = [self._value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return made_by(node, self._stores.reads(*parts))

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Taint:
        names, reads = dict(self._scope.names), frozenset[Read]()
        for generator in node.generators:
            sequence = self._value(generator.iter)
            self._assign(generator.target, self._each(sequence))
            reads = reads.union(self._stores.glance(sequence), *map(self._test, generator.ifs))
        member = self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
        self._scope.names = names
        return self._list(node, [member]).using(reads)

    def _list(self, node: ast.expr, members: list[Taint]) -> Taint:
        """A new list or dict. A change to one of its members is a change to the place that it came from."""
        member = either(members)
        if any(map(outlives_call, member.places)):
            return Taint(items=(member,))
        return made_by(node, self._stores.reads(member))

    def _record(self, node: ast.expr, fields: dict[Any, Taint]) -> Taint:
        """A new object whose keys or fields are spelled out, so that its entries are told apart."""
        record = made_by(node, frozenset())
        for key, value in fields.items():
            self._store(node, record, key, value)
        return record

    def _each(self, sequence: Taint) -> Taint:
        if issubclass(type(sequence.known), dict):
            return Taint(reads=self._stores.glance(sequence))
        return self._stores.member(sequence, Wildcard.ANY)

    def _variable(self, name: str) -> Taint:
        scope: Scope | None = self._scope
        while scope:
            if name in scope.names:
                return scope.names[name]
            scope = scope.outer
        return self._outer_variable(code.outer_root(self._scope.function, name))

    def _outer_variable(self, root: Root) -> Taint:
        value = root.value()
        if issubclass(type(value), ModuleType):
            return Taint(known=value)
        if issubclass(type(value), type):
            return at((code.object_root(value, root.name),), value)
        return self._stores.load((root,), value)

    def _step(self, key: ast.expr, value: Taint) -> object:
        if isinstance(key, ast.Constant) and isinstance(key.value, str | int):
            return key.value
        if isinstance(key, ast.UnaryOp) and ast.unparse(key) == "-1":
            return Wildcard.LAST
        is_clients = not value.places.isdisjoint({(CLIENT, "index"), (CLIENT, "name")})
        return Wildcard.CLIENTS_OWN if is_clients else Wildcard.ANY

    def _test(self, node: ast.expr) -> frozenset[Read]:
        return self._stores.glance(self._value(node))

    # Assignments

    def _assign(self, target: ast.expr, value: Taint) -> None:
        match target:
            case ast.Attribute(_, "requires_grad"):
                pass
            case _ if is_gradient(target):  # an optimiser will apply it
                self.flow.result |= self._stores.reads(value) | self._conditions
            case ast.Name(name) if name not in self._scope.shared:
                self._scope.names[name] = value.using(self._conditions)
            case ast.Name(name) if self._scope.outer and name in self._scope.outer.names:
                self._scope.outer.names[name] = value.using(self._conditions)
            case ast.Name(name):
                self._put((code.outer_root(self._scope.function, name),), value)
            case ast.Tuple(targets) | ast.List(targets):
                for index, one in enumerate(targets):
                    self._assign(one, self._stores.member(value, index))
            case ast.Starred(inner):
                self._assign(inner, value)
            case ast.Attribute(holder, name):
                owner = self._value(holder)
                if code.is_users_module(owner.known):
                    self._put((code.global_root(vars(owner.known), name),), value)
                elif type(found := code.attribute(owner.known, name)) is property:
                    self._follow_method(found.fset, owner, value)
                else:
                    self._store(holder, owner, name, value)
            case ast.Subscript(holder, key):
                container = self._value(holder)
                if ast.unparse(key) in (":", "..."):
                    self._overwrite(holder, container, value)
                else:
                    self._store(holder, container, self._step(key, self._value(key)), value)

    def _overwrite(self, expression: ast.expr, holder: Taint, value: Taint) -> None:
        """Replace an object's contents. If it is out of a collection that was not followed, it may be any source's."""
        self._store(expression, holder, Wildcard.ANY, value)
        if holder.places and all(is_made(place[0]) and len(place) > 1 for place in holder.places):
            sources = (read.place for read in holder.reads if not read.is_shallow)
            self._store(expression, Taint(frozenset(filter(outlives_call, sources))), Wildcard.ANY, value)

    def _store(self, expression: ast.expr, holder: Taint, step: object, value: Taint) -> None:
        self._note_load(set(holder.places) or {read.place for read in holder.reads}, self._stores.reads(value))
        for place in holder.places:
            self._put(inside(place, step), value)
        if not holder.places:
            self._mix_into(expression, holder, self._stores.reads(value) | self._conditions)

    def _put(self, place: Place, value: Taint) -> None:
        if place not in value.places:  # or else it is only put back
            self._note_write(frozenset({place}), self._stores.reads(value))
        earlier = self._stores.get(place)
        if earlier and place[-1] is Wildcard.ANY:  # this may be another entry than the last time
            value = value.using(frozenset(read for read in earlier.reads if not read.sees(place)))
        # When a global is filled, as in `if calls == 1: data = load()`, does not decide what it is filled with.
        self._stores.put(place, value if outlives_call(place) else value.using(self._conditions))

    def _mix_into(self, expression: ast.expr, holder: Taint, reads: frozenset[Read]) -> None:
        """From now on, an object also depends on `reads`."""
        for place in holder.places if reads else ():
            part = (*place, _MIXED_IN)
            self._stores.put(part, (self._stores.get(part) or at(part)).using(reads))
        if not holder.places and isinstance(expression, ast.Name) and expression.id in self._scope.names:
            self._scope.names[expression.id] = self._scope.names[expression.id].using(reads)

    def _note_load(self, places: set[Place], reads: frozenset[Read]) -> None:
        """After training, what is made from a place's own old contents is no load, but is kept for the next call."""
        if is_given(reads):
            old = [read for read in reads if not read.is_shallow] if self._has_trained else []
            self.flow.loaded |= {place for place in places if not any(read.sees(place) for read in old)}

    def _note_write(self, places: frozenset[Place], reads: frozenset[Read]) -> None:
        self.flow.writes |= {Write(place, reads, self._conditions, self._is_on_demand) for place in places}

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if not self._scope.has_left:
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        scope = self._scope
        match node:
            case ast.Assign(targets, expression):
                value = self._value(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assign(target, self._value(expression))
            case ast.AugAssign(target, ast.Mult(), ast.Constant(0)):
                self._store(target, self._value(target), Wildcard.ANY, FRESH)
            case ast.AugAssign(target, _, expression):
                self._change_in_place(target, self._value(expression))
            case ast.Delete(targets):
                for target in targets:
                    if not _is_part_of_a_sequence(target):
                        self._assign(target, FRESH)
            case ast.Expr(ast.Call() as call):
                self._call(call, is_statement=True)
            case ast.Expr(expression):
                self._value(expression)
            case ast.Return(expression):
                scope.returns.append((self._value(expression) if expression else FRESH).using(self._conditions))
                scope.exits.append(self._stores.copy())
                scope.has_left = True
            case ast.Raise():
                scope.has_left = True
            case ast.Global(names) | ast.Nonlocal(names):
                scope.shared.update(names)
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope.names[alias.asname or name] = Taint(known=sys.modules.get(name))
            case ast.ImportFrom(str() as module, aliases, 0):
                for alias in aliases:
                    imported = self._attribute(Taint(known=sys.modules.get(module)), alias.name)
                    scope.names[alias.asname or alias.name] = imported
            case ast.FunctionDef(name):
                scope.names[name] = Taint(known=Callee(scope.function, node, scope))
            case ast.If(ast.Call(function), body, []) if self._loops and ast.unparse(function).endswith(_TYPE_TESTS):
                self._block(body)  # such a loop picks out the members that need resetting
                scope.has_left = False
            case ast.If(ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(0)])) if self._is_counter(name):
                for block in (node.body, node.orelse):  # for the first pass, and for the later ones
                    self._block(block)
                    scope.has_left = False
            case ast.If(test, body, otherwise):
                returns = len(scope.returns)
                with self._under(reads := self._test(test)):
                    branches = partial(self._block, body), partial(self._block, otherwise)
                    self._branches(*branches, may_keep=partial(self._may_keep, test, reads))
                if len(scope.returns) > returns:  # the rest of the function depends on it too
                    self._conditions |= reads
            case ast.For() | ast.While():
                self._loop(node)
            case ast.With(items, body):
                for item in items:
                    manager = self._value(item.context_expr)
                    value = self._follow_method(code.attribute(manager.known, "__enter__"), manager) or manager
                    if item.optional_vars:
                        self._assign(item.optional_vars, value)
                self._block(body)
            case ast.Try(body, handlers, otherwise, final):
                recoveries = (partial(self._recover, handler.body) for handler in handlers if _is_lookups(handler))
                self._branches(partial(self._block, [*body, *otherwise]), *recoveries)
                self._block(final)
            case ast.Match(subject, cases):
                with self._under(self._stores.reads(self._value(subject))):
                    self._branches(*(partial(self._block, case.body) for case in cases))

    def _change_in_place(self, target: ast.expr, operand: Taint) -> None:
        old = self._value(target)
        reads = self._stores.reads(old, operand)
        self._note_write(old.places, reads)
        if isinstance(target, ast.Name) and target.id not in self._scope.shared:
            self._mix_into(target, old, self._stores.reads(operand) | self._conditions)
        else:
            self._assign(target, made_by(target, reads))

    def _loop(self, node: ast.For | ast.While) -> None:
        self._loops.append(node)
        for _ in range(2 if len(self._loops) <= _LOOPS_FOLLOWED_TWICE else 1):
            sequence = self._value(node.iter if isinstance(node, ast.For) else node.test)
            with self._under(self._stores.glance(sequence)):
                if isinstance(node, ast.For):
                    self._assign(node.target, self._each(sequence))
                self._block(node.body)
            self._scope.has_left = False
        self._loops.pop()
        self._block(node.orelse)

    def _is_counter(self, name: str) -> bool:
        return any(isinstance(loop, ast.For) and name in _names(loop.target) for loop in self._loops)

    def _recover(self, body: Sequence[ast.stmt]) -> None:
        was_on_demand, self._is_on_demand = self._is_on_demand, True
        self._block(body)
        self._is_on_demand = was_on_demand

    def _may_keep(self, test: ast.expr, reads: frozenset[Read]) -> bool:
        """Whether an `if` may set a place in one call and leave it to the next, as `if client.round == 1` does.

        A setting goes the same way in each call. `if key in memory` passes over only what is not there.
        """
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.In | ast.IsNot):
            return False
        if isinstance(test, ast.Name | ast.Attribute) and issubclass(type(self._value(test).known), dict | list):
            return False
        has_number = any(isinstance(part, ast.Constant) and type(part.value) is int for part in ast.walk(test))
        varying = {CLIENT, *(write.place[0] for write in self.flow.writes)}
        return any(read.place[0] in varying or (has_number and is_argument(read.place[0])) for read in reads)

    def _branches(self, *branches: Callable[[], None], may_keep: Callable[[], bool] = lambda: True) -> None:
        """Follow each from here, and go on with what any of them may leave."""
        scope, names, stores = self._scope, self._scope.names, self._stores
        ends = []
        for branch in branches:
            scope.names, self._stores, scope.has_left = dict(names), stores.copy(), False
            branch()
            if not scope.has_left:
                ends.append((scope.names, self._stores))
        scope.has_left = not ends
        if ends:
            every = {name for one, _ in ends for name in one}
            scope.names = {name: either(one[name] for one, _ in ends if name in one) for name in every}
            self._stores = Stores.joined([one for _, one in ends], None if may_keep() else stores)

    @contextmanager
    def _under(self, reads: frozenset[Read]) -> Iterator[None]:
        before, self._conditions = self._conditions, self._conditions | reads
        yield
        self._conditions = before


def is_given(reads: frozenset[Read]) -> bool:
    """Whether any of these is of the task's arguments or of `client.state`."""
    return any(is_argument(read.place[0]) or read.place[:2] == (CLIENT, "state") for read in reads)


def is_gradient(node: ast.expr) -> bool:
    """Whether this is `x.grad` or `x.grad.data`."""
    match node:
        case ast.Attribute(_, "grad") | ast.Attribute(ast.Attribute(_, "grad"), "data"):
            return True
    return False


def _is_part_of_a_sequence(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and ast.unparse(node.slice) != ":"


def _is_lookups(handler: ast.ExceptHandler) -> bool:
    """Whether a handler may be for an entry that is not there yet. Other failures are not followed."""
    return handler.type is None or not _names(handler.type).isdisjoint(_LOOKUP_ERRORS)


def _names(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
