"""Reading from a script's source what can be imported ahead of it, without changing what it does.

That is the other people's packages that it and its own modules import at their top level, in the script's order. A
variable that it sets to a constant is set on the way. Any other change to the environment or the path ends the list,
since a library may read a variable only as it is loaded.
"""

import ast
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from covey.core.sources import files_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ENVIRONMENT = ("os.environ", "environ")
_CHANGERS = (
    *(f"environ.{method}" for method in ("setdefault", "update", "pop", "clear")),
    *(f"sys.path.{method}" for method in ("insert", "append", "extend")),
    *("putenv", "load_dotenv", "addsitedir"),
)


class Import(NamedTuple):
    """One import: `import module`, or `from module import names`."""

    module: str
    names: tuple[str, ...] = ()


class VariableAssignment(NamedTuple):
    """An environment variable that the script sets to a constant. `is_default` means by `setdefault`."""

    name: str
    value: str
    is_default: bool


@dataclass
class Prelude:
    """The steps at the start of a script that the warm parent can take for it."""

    steps: list[Import | VariableAssignment] = field(default_factory=list)
    ended_at: str | None = None  # the line that cut it short
    volatile: set[str] = field(default_factory=set)  # variables that the script sets in ways that cannot be copied
    uses_torch: bool = False


def prelude_of(entry: Path, root: Path) -> Prelude:
    """Read the prelude of the script `entry`, whose own modules are under `root`."""
    reader = _PreludeReader(root)
    reader.read(entry)
    if reader.prelude.uses_torch and not (reader.prelude.ended_at or reader.has_changing_function):
        reader.prelude.steps.append(Import("torch"))  # which a function may import
    return reader.prelude


class _PreludeReader:
    def __init__(self, root: Path) -> None:
        self.prelude, self._root = Prelude(), root
        self.has_changing_function = False  # one that changes the environment is defined, and any call may reach it
        self._seen: set[Path] = set()

    def read(self, path: Path) -> None:
        if path not in self._seen:
            self._seen.add(path)
            with suppress(SyntaxError, ValueError, OSError, RecursionError):  # the worker will say so
                for statement in ast.parse(path.read_bytes()).body:
                    self._take(statement, path)

    def _take(self, statement: ast.stmt, path: Path) -> None:
        prelude, nodes = self.prelude, list(ast.walk(statement))
        imports = [one for node in nodes for one in self._imports(node, path)]
        prelude.uses_torch |= any(map(_needs_torch, imports))
        setting = _constant_setting(statement)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for one in imports:
                self._import(one)
        elif setting and not prelude.ended_at:
            prelude.steps.append(setting)
        else:
            changes = [node for node in nodes if _changes_environment(node)]
            texts = (part.value for node in changes for part in ast.walk(node) if isinstance(part, ast.Constant))
            prelude.volatile.update(text for text in texts if isinstance(text, str))
            if isinstance(statement, _DEFINITIONS):
                self.has_changing_function |= bool(changes)
            elif changes or (self.has_changing_function and any(isinstance(node, ast.Call) for node in nodes)):
                prelude.ended_at = prelude.ended_at or f"{path.name}, line {statement.lineno}"

    def _import(self, one: Import) -> None:
        modules = [one.module, *(f"{one.module}.{name}".lstrip(".") for name in one.names)]
        own = [path for module in modules if module for path in files_of(module, self._root)]
        if own:
            for path in own:
                self.read(path)
        elif not self.prelude.ended_at and one.module.partition(".")[0] not in ("", *sys.stdlib_module_names):
            self.prelude.steps.append(one)

    def _imports(self, node: ast.AST, path: Path) -> list[Import]:
        if isinstance(node, ast.Import):
            return [Import(alias.name) for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        package = path.relative_to(self._root).parts[: -node.level] if node.level else ()
        return [Import(".".join([*package, *filter(None, [node.module])]), tuple(alias.name for alias in node.names))]


def _needs_torch(one: Import) -> bool:
    return one.module.partition(".")[0] == "torch"


def _constant_setting(statement: ast.stmt) -> VariableAssignment | None:
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            return VariableAssignment(name, value, False) if ast.unparse(owner) in _ENVIRONMENT else None
        case ast.Expr(
            ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), ast.Constant(str(value))])
        ):
            return VariableAssignment(name, value, True) if ast.unparse(owner) in _ENVIRONMENT else None
    return None


def _changes_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(_CHANGERS)
    if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return ast.unparse(node).partition("[")[0].endswith(("environ", "sys.path"))
    return False
