"""Finding the files that a program plainly opens, without running it.

Plainly means that the path is spelt out in the code, that the line is reached whatever the program's settings, and
that the program neither writes that file nor asks whether it exists. In doubt, a file does not count. One that is read
if it exists does, as the program would compute something else without it, and say nothing.
Nor does an absolute path: it is the file of whichever machine runs the program, and no bundle could put one there.
"""

import ast
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_READS = re.compile(
    r"open|read_\w+|load|load_(file|model|weights|workbook|svmlight_file|from_disk|from_checkpoint)|loadtxt|loadmat"
    r"|genfromtxt|fromfile|imread|dcmread|safe_open|scan_(csv|parquet)|File|ZipFile|ImageFolder|listdir|iterdir"
    r"|[ir]?glob|walk|scandir"
)
_PATH_KEYWORDS = ("file", "filename", "fname", "path", "filepath", "filepath_or_buffer", "root")
_CHECKS = re.compile(r"exists|is_?file|is_?dir")
_WRITES = re.compile(
    r"to_\w+|(im)?write\w*|save\w*|dump|touch|mkdir|makedirs|copy\w*|move|rename|replace"
    r"|urlretrieve|\w*download\w*|extract\w*"
)
_KEEPS_THE_PATH = ("str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute", "as_posix", "expanduser")
_JOINS = ("Path", "PurePath", "join", "joinpath")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MOST_STEPS = 20  # from a path back to the text that it is made of


class OpenedFile(NamedTuple):
    """A file, a folder or a pattern that the code reads, and the line that does."""

    path: Path
    source: Path
    line: int


def opened_files(sources: Collection[Path], script: Path | None, directory: Path | None) -> list[OpenedFile]:
    """What these Python files plainly open.

    Args:
        sources: The program's own modules.
        script: The one that is run as `__main__`, if any is.
        directory: Where relative paths start. None if that is not among the program's files.
    """
    modules = []
    for source in sorted(sources):
        with suppress(SyntaxError, ValueError, OSError, RecursionError):
            modules.append(_Module(source, is_script=source == script))
    if any(_called(call) == "chdir" for module in modules for call in module.calls):
        directory = None

    def located(text: str) -> Path | None:
        return Path(os.path.normpath((directory or "") / Path(text))) if directory or text.startswith("/") else None

    written = {located(text) for module in modules for text in module.written()}
    checked = {located(text) for module in modules for text in module.checked()}
    found = []
    for module, call in _calls_always_made(modules):
        is_check = call in module.reads_after_check
        text = module.read_by(module.reads_after_check.get(call, call))
        path = located(text) if text and text.isprintable() and not text.startswith(module.absolute_paths) else None
        if path and path not in written and (is_check or path not in checked):
            found.append(OpenedFile(path, module.path, call.lineno))
    return found


class _Module:
    def __init__(self, path: Path, *, is_script: bool) -> None:
        self.path, self.is_script = path, is_script
        self.tree = ast.parse(path.read_bytes())
        nodes = list(ast.walk(self.tree))
        self.calls = [node for node in nodes if isinstance(node, ast.Call)]
        texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
        self.absolute_paths = tuple(text for text in texts if text.startswith("/") and text != "/")
        stores = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        stores.update(node.arg for node in nodes if isinstance(node, ast.arg))
        self._constants: dict[str, ast.expr] = {}  # the names that are given a value in one place only
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if isinstance(target, ast.Name) and stores[target.id] == 1:
                    self._constants[target.id] = node.value
        self.reads_after_check = {
            node.test: read for node in nodes if isinstance(node, ast.If) for read in self._reads_if_there(node)
        }

    def read_by(self, call: ast.Call) -> str | None:
        """The path that a call reads, if it reads one and that is spelt out."""
        if not _READS.fullmatch(_called(call)) or _has_writing_mode(call):
            return None
        receiver = self._receiver(call, 0)
        given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg in _PATH_KEYWORDS)]
        argument = self._value(given[0]) if given else None
        if receiver and _called(call) in ("glob", "rglob"):
            return argument and f"{receiver}/{'**/' * (_called(call) == 'rglob')}{argument}"
        return receiver or argument

    def written(self) -> Iterator[str]:
        """The paths that the module may make itself."""
        for call in self.calls:
            if _WRITES.fullmatch(_called(call)) or _has_writing_mode(call):
                yield from self._paths_in(call)

    def checked(self) -> Iterator[str]:
        """The paths whose existence the module asks about."""
        for call in self.calls:
            if _CHECKS.fullmatch(_called(call)):
                yield from self._paths_in(call)

    def _reads_if_there(self, branch: ast.If) -> Iterator[ast.Call]:
        """The calls that read a file under `if exists(file):`."""
        if isinstance(branch.test, ast.Call) and _CHECKS.fullmatch(_called(branch.test)):
            paths = self._paths_in(branch.test)
            for node in _unconditional(branch.body, self.is_script):
                if isinstance(node, ast.Call) and self.read_by(node) in paths:
                    yield node

    def _paths_in(self, call: ast.Call) -> list[str]:
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        return list(filter(None, [self._receiver(call, 0), *map(self._value, arguments)]))

    def _receiver(self, call: ast.Call, steps: int) -> str | None:
        return self._value(call.func.value, steps) if isinstance(call.func, ast.Attribute) else None

    def _value(self, node: ast.expr, steps: int = 0) -> str | None:
        """The text or the path that an expression stands for, if it is made of text and `__file__` alone."""
        steps += 1
        if steps > _MOST_STEPS:
            return None
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id="__file__"):
                return str(self.path)
            case ast.Name(id=name) if name in self._constants:
                return self._value(self._constants[name], steps)
            case ast.FormattedValue(value=inner):
                return self._value(inner, steps)
            case ast.JoinedStr(values=parts):
                return self._joined("", parts, steps)
            case ast.BinOp(left=left, op=ast.Add() | ast.Div() as operator, right=right):
                return self._joined("/" if isinstance(operator, ast.Div) else "", [left, right], steps)
            case ast.Attribute(value=inner, attr="parent"):
                return _above(self._value(inner, steps), 1)
            case ast.Subscript(value=ast.Attribute(value=inner, attr="parents"), slice=ast.Constant(value=int(level))):
                return _above(self._value(inner, steps), level + 1)
            case ast.Call():
                return self._result(node, steps)
        return None

    def _result(self, call: ast.Call, steps: int) -> str | None:
        name = _called(call)
        if name not in (*_KEEPS_THE_PATH, *_JOINS, "dirname", "with_name"):
            return None
        arguments = self._joined("/", call.args, steps) if call.args else None
        if name == "dirname":
            return _above(arguments, 1)
        if name in ("with_name", "joinpath"):
            folder = _above(self._receiver(call, steps), name == "with_name")
            return folder and arguments and f"{folder}/{arguments}"
        return arguments if call.args else self._receiver(call, steps)

    def _joined(self, separator: str, nodes: list[ast.expr], steps: int) -> str | None:
        parts = []
        for node in nodes:
            part = self._value(node, steps)
            if part is None:
                return None
            parts.append(part)
        return os.path.join(*parts) if separator else "".join(parts)  # noqa: PTH118


def _calls_always_made(modules: list[_Module]) -> Iterator[tuple[_Module, ast.Call]]:
    """Those at the top of a module, in a decorated function such as a task, and in what these name in turn."""
    definitions = defaultdict(list)
    for module in modules:
        for node in module.tree.body:
            if isinstance(node, _Definition):
                definitions[node.name].append((module, node))
    queue = [(module, module.tree.body) for module in modules]
    for name, found in list(definitions.items()):
        if any(map(_is_registered, (node for _, node in found))):
            queue += ((module, node.body) for module, node in definitions.pop(name))
    while queue:
        module, body = queue.pop()
        for reached in _unconditional(body, module.is_script):
            if isinstance(reached, ast.Call):
                yield module, reached
            elif isinstance(reached, ast.Name | ast.Attribute):
                name = reached.id if isinstance(reached, ast.Name) else reached.attr
                queue += ((owner, _body_run_by(node)) for owner, node in definitions.pop(name, ()))


def _is_registered(node: _Definition) -> bool:
    """As by `@app.task` or `@hydra.main(...)`, and unlike by `@cache`."""
    return any(re.match(r"\w+\.(task|server|main|train|evaluate|query)\b", ast.unparse(d)) for d in node.decorator_list)


def _body_run_by(node: _Definition) -> list[ast.stmt]:
    if not isinstance(node, ast.ClassDef):
        return node.body
    return next((one.body for one in node.body if isinstance(one, ast.FunctionDef) and one.name == "__init__"), [])


def _unconditional(body: list[ast.stmt], is_script: bool) -> Iterator[ast.AST]:
    """The expressions of a block that no condition, `try` or early return stands before."""
    for statement in body:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                yield from _unconditional(statement.body, is_script) if is_script else ()
            case ast.If(test=test):
                yield from _evaluated(test)
            case ast.With(items=items) if not any("suppress" in ast.unparse(item) for item in items):
                for item in items:
                    yield from _evaluated(item)
                yield from _unconditional(statement.body, is_script)
            case ast.For(iter=values):
                yield from _evaluated(values)
                yield from _unconditional(statement.body, is_script)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.Expr() | ast.Return():
                yield from _evaluated(statement)
        leaves = (isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(statement))
        if not isinstance(statement, _Definition) and any(leaves):
            return


def _evaluated(top: ast.AST) -> Iterator[ast.AST]:
    queue = [top]
    while queue:
        node = queue.pop()
        if not isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda):
            yield node
            queue += ast.iter_child_nodes(node)


def _called(call: ast.Call) -> str:
    function = call.func
    return function.id if isinstance(function, ast.Name) else getattr(function, "attr", "")


def _has_writing_mode(call: ast.Call) -> bool:
    arguments = [*call.args[:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    texts = (str(node.value) for node in arguments if isinstance(node, ast.Constant))
    return any(re.fullmatch(r"[wax][bt+]{0,2}(:\w+)?", text) for text in texts)


def _above(path: str | None, levels: int) -> str | None:
    return path and os.path.normpath(Path(path, *[".."] * min(levels, _MOST_STEPS)))
