"""Following the expressions and assignments of a function, with the origins of values in place of the values."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

from covey.federated.tasks.carryover import code
from covey.federated.tasks.carryover.origins import FRESH, Stores, Taint, at, either, made_by
from covey.federated.tasks.carryover.places import (
    CLIENT,
    Place,
    Read,
    Root,
    TaskFlow,
    Wildcard,
    Write,
    inside,
    is_argument,
    is_made,
    outlives_call,
)
from covey.federated.tasks.carryover.scopes import Callee, Scope

_MOST_STEPS = 20_000
_MIXED_IN = object()  # a step that no real place has
# What these give does not depend on an array's contents.
FORMS = {"shape", "dtype", "ndim", "size", "device", "numel", "zeros_like", "ones_like", "empty_like", "randn_like"}


class TooLong(Exception):
    """The source has more steps than are worth following."""


class ExpressionFollower(ABC):
    """Works out what each expression depends on, and notes what assignments write. Subclasses add the rest."""

    def __init__(self, task: FunctionType) -> None:
        self.flow = TaskFlow()
        self._scope, self._stores = Scope(task), Stores()
        self._conditions = frozenset[Read]()
        self._is_on_demand = False
        self._has_trained = False
        self._steps = 0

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
                value = self._value(expression)
                self._assign(target, value)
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
                reads = self._test(test)
                with self._under(reads):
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

    @contextmanager
    def _under(self, reads: frozenset[Read]) -> Iterator[None]:
        """Follow code that runs only if a condition with these reads holds."""
        before, self._conditions = self._conditions, self._conditions | reads
        yield
        self._conditions = before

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
                    return
                found = code.attribute(owner.known, name)
                if type(found) is property:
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


def is_given(reads: frozenset[Read]) -> bool:
    """Whether any of these is of the task's arguments or of `client.state`."""
    return any(is_argument(read.place[0]) or read.place[:2] == (CLIENT, "state") for read in reads)


def is_gradient(node: ast.expr) -> bool:
    """Whether this is `x.grad` or `x.grad.data`."""
    match node:
        case ast.Attribute(_, "grad") | ast.Attribute(ast.Attribute(_, "grad"), "data"):
            return True
    return False
