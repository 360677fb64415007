"""Following the statements of a function, through its branches and its loops."""

import ast
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType

from covey.federated.tasks.carryover import code
from covey.federated.tasks.carryover.expressions import ExpressionFollower
from covey.federated.tasks.carryover.origins import FRESH, Stores, Taint, either, made_by
from covey.federated.tasks.carryover.places import (
    CLIENT,
    Read,
    Wildcard,
    is_argument,
)
from covey.federated.tasks.carryover.scopes import Callee

_LOOPS_FOLLOWED_TWICE = 2  # of those that lie in one another
_LOOKUP_ERRORS = {"KeyError", "IndexError", "LookupError", "AttributeError", "NameError"}
_TYPE_TESTS = ("isinstance", "hasattr", "is_tensor")


class StatementFollower(ExpressionFollower):
    """Goes through statements in their order, and through both branches of an `if`. Calls are a subclass's job."""

    def __init__(self, task: FunctionType) -> None:
        super().__init__(task)
        self._loops: list[ast.For | ast.While] = []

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
                reads = self._test(test)
                with self._under(reads):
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


def _is_part_of_a_sequence(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and ast.unparse(node.slice) != ":"


def _is_lookups(handler: ast.ExceptHandler) -> bool:
    """Whether a handler may be for an entry that is not there yet. Other failures are not followed."""
    return handler.type is None or not _names(handler.type).isdisjoint(_LOOKUP_ERRORS)


def _names(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
