"""The syntax tree of one of the app's functions, for what its bytecode does not show."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple, TypeAlias, TypeGuard

Definition: TypeAlias = ast.FunctionDef | ast.Lambda


class Mention(NamedTuple):
    """A function that uses a variable, and what it calls that variable."""

    code: CodeType
    name: str
    since: int = 0  # of a function that is running, the line that it has reached at the head of the loop


class FunctionTree:
    """A function's syntax tree, with each node's parent."""

    def __init__(self, node: Definition) -> None:
        self.body = node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
        self.nodes = [part for statement in self.body for part in ast.walk(statement)]
        self.parents = {child: part for part in self.nodes for child in ast.iter_child_nodes(part)}

    def reads(self, name: str) -> Iterator[ast.Name]:
        """Each place where the function reads this variable."""
        return (part for part in self.nodes if is_name(part, name) and isinstance(part.ctx, ast.Load))

    def statement_of(self, part: ast.AST) -> ast.stmt:
        """The innermost statement around this part."""
        while not isinstance(part, ast.stmt):
            part = self.parents[part]
        return part


def definition(code: CodeType) -> Definition | None:
    """Find a function's definition in its source. None if it has no source, as with `python -c`."""
    linecache.checkcache(code.co_filename)
    return _definition_in("".join(linecache.getlines(code.co_filename)), code.co_name, code.co_firstlineno)


@lru_cache(maxsize=1024)
def _definition_in(text: str, name: str, line: int) -> Definition | None:
    """None also for one of several lambdas on a line."""
    found: list[Definition] = []
    pending: list[ast.AST] = [_parsed(text)]
    for node in pending:
        first = min(getattr(part, "lineno", 0) for part in (node, *getattr(node, "decorator_list", ())))
        if first <= line <= getattr(node, "end_lineno", line):
            pending += ast.iter_child_nodes(node)
            if isinstance(node, Definition) and (getattr(node, "name", "<lambda>"), first) == (name, line):
                found.append(node)
    return found[0] if len(found) == 1 else None


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # the file is being edited
        return ast.parse("")


def tree_of(code: CodeType) -> FunctionTree | None:
    """Return a function's syntax tree, or None if it has no `definition`."""
    node = definition(code)
    return _tree(node) if node else None


_tree = lru_cache(maxsize=256)(FunctionTree)


def is_name(part: ast.AST, name: str) -> TypeGuard[ast.Name]:
    """Whether this part is that variable."""
    return isinstance(part, ast.Name) and part.id == name


def has_name(part: ast.AST, name: str) -> bool:
    """Whether that variable is anywhere in this part."""
    return any(is_name(inner, name) for inner in ast.walk(part))


def called(part: ast.AST) -> str:
    """The name of the function or method that this part calls. Empty if it is no call."""
    return getattr(part.func, "attr", getattr(part.func, "id", "")) if isinstance(part, ast.Call) else ""
