"""Reading from a script's source which variables its loops carry from one pass to the next."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_FILLS = {"append", "extend", "insert", "add", "update", "setdefault"}


class CarriedNames(NamedTuple):
    """The variables whose values from one pass of a loop may be read in a later pass, or after the loop."""

    rebound: frozenset[str]  # as by `x = ...`
    changed: frozenset[str]  # only in place, as by `x += ...`, `x[i] = ...` or `x.append(...)`


def carried_by(statements: Sequence[ast.AST]) -> CarriedNames:
    """Return what the loops carry among `statements`, each of which holds the next."""
    rebound: set[str] = set()
    changed: set[str] = set()
    for depth, loop in enumerate(statements):
        if isinstance(loop, ast.For | ast.While):
            later = [one for outer in reversed(statements[:depth]) for one in _statements_after(loop, outer)]
            header: list[ast.AST] = [loop.target if isinstance(loop, ast.For) else loop.test]
            read = set(_read_before_set([*header, *loop.body, *later], set()))
            rebound |= read & _rebound_in(loop.body)
            changed |= read & {name for node in ast.walk(loop) for name in _changed_by(node)}
    targets = _rebound_in(loop.target for loop in statements if isinstance(loop, ast.For))
    return CarriedNames(frozenset(rebound - targets), frozenset(changed - rebound - targets))


def always_carried_by(loop: ast.For) -> set[str]:
    """Return the variables that a loop sets anew, and that each pass reads first under no condition."""
    return set(_read_before_set([loop.target, *loop.body], set(), in_branches=False)) & _rebound_in(loop.body)


def set_by(code: ast.AST) -> set[str]:
    """Return the variables that some code sets anew, or changes in place."""
    return _rebound_in([code]) | {name for node in ast.walk(code) for name in _changed_by(node)}


def yielded_by(function: ast.AST) -> set[str]:
    """Return the variables that a generator yields from, at once or by way of one other variable."""
    nodes = list(ast.walk(function))
    names = {name for node in nodes if isinstance(node, ast.Yield) for name in _read_before_set([node], set())}
    sources = [node for node in nodes if isinstance(node, ast.Assign) and names & _rebound_in(node.targets)]
    return names | set(_read_before_set([node.value for node in sources], set()))


def _statements_after(loop: ast.stmt, outer: ast.AST) -> list[ast.AST]:
    return [one for one in ast.iter_child_nodes(outer) if isinstance(one, ast.stmt) and one.lineno > loop.lineno]


def _read_before_set(nodes: Iterable[ast.AST], known: set[str], *, in_branches: bool = True) -> Iterator[str]:
    """Yield the names that this code may read while they are not `known`, and add to those what it is sure to set."""
    for node in nodes:
        first, branches = _in_order(node)
        yield from _read_before_set(first, known, in_branches=in_branches)
        known_after = [set(known) for _ in branches]
        for branch, known_there in zip(branches, known_after, strict=True):
            read = list(_read_before_set(branch, known_there))
            yield from read if in_branches else ()
        known.update(set.intersection(*known_after) if branches else ())
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            known.add(node.id)
        elif isinstance(node, ast.Name) and node.id not in known:
            yield node.id


def _in_order(node: ast.AST) -> tuple[Sequence[ast.AST], Sequence[Sequence[ast.AST]]]:
    """The parts of a node that always run, in their order, and the branches of which one runs then."""
    match node:
        case ast.Assign():
            return [node.value, *node.targets], []
        case ast.AnnAssign(value=ast.expr() as value) | ast.NamedExpr(value=value):
            return [value, node.target], []
        case ast.AugAssign(target=ast.Name(name)):
            return [ast.Name(name, ast.Load()), node.value], []
        case ast.If() | ast.While():
            return [node.test], [node.body, node.orelse]
        case ast.For():
            return [node.iter], [[node.target, *node.body], node.orelse]
        case ast.Try():
            return node.body, [[*node.orelse, *node.finalbody], *([one] for one in node.handlers)]
        case ast.Match():
            return [node.subject], [*([one] for one in node.cases), []]
        case ast.comprehension():
            return [node.iter, node.target, *node.ifs], []
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
            return [], [[*node.generators, node.elt], []]
        case ast.DictComp():
            return [], [[*node.generators, node.key, node.value], []]
        case ast.FunctionDef() | ast.Lambda():
            return [], [list(ast.iter_child_nodes(node)), []]
    return list(ast.iter_child_nodes(node)), []


def _rebound_in(code: Iterable[ast.AST]) -> set[str]:
    nodes = [node for one in code for node in ast.walk(one)]
    augmented = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in augmented)
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def _changed_by(node: ast.AST) -> list[str]:
    match node:
        case ast.AugAssign(target=changed) | ast.Subscript(value=changed, ctx=ast.Store()):
            pass
        case ast.Call(func=ast.Attribute(value=changed, attr=method)) if method in _FILLS or method.endswith("_"):
            pass
        case _:
            return []
    while isinstance(changed, ast.Subscript):
        changed = changed.value
    return [changed.id] if isinstance(changed, ast.Name) else []
