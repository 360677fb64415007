"""What an app's code says about its files, read without running it: the machine that submits may lack its packages."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.errors import UsageError


def included_by(sources: Iterable[Path]) -> list[str]:
    """The patterns of `App(include=[...])` in these files."""
    patterns = []
    for source, tree in _trees(sources):
        constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _last_name(node.func) == "App")
        for given in (keyword.value for call in calls for keyword in call.keywords if keyword.arg == "include"):
            where = f"{source.name}, line {given.lineno}: include"
            try:
                value = ast.literal_eval(constants.get(ast.unparse(given), given))
            except (ValueError, TypeError):
                raise UsageError(f'{where} is read without running the app, so spell it out: ["labels.json"]') from None
            patterns += checked_patterns(value, where)
    return patterns


def checked_patterns(given: object, where: str) -> list[str]:
    """One pattern or a list of them, as a list."""
    patterns = [given] if isinstance(given, str) else given
    if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
        raise UsageError(f'{where} takes a list of files, folders and patterns as text, such as ["labels.json"]')
    return list(patterns)


def text_defaults(sources: Iterable[Path]) -> dict[str, str]:
    """The server function's settings whose default is spelt out as text, or as `Path("text")`."""
    defaults = {}
    for _, tree in _trees(sources):
        for function in tree.body:
            if isinstance(function, ast.FunctionDef) and "server" in map(_last_name, function.decorator_list):
                given = function.args
                pairs = [*zip(reversed(given.args), reversed(given.defaults), strict=False)]
                for parameter, default in (*pairs, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
                    match default:
                        case ast.Constant(value=str(text)) | ast.Call(args=[ast.Constant(value=str(text))]):
                            defaults[parameter.arg] = text
    return defaults


def _trees(sources: Iterable[Path]) -> Iterator[tuple[Path, ast.Module]]:
    for source in sorted(sources):
        with suppress(SyntaxError, OSError):
            yield source, ast.parse(source.read_bytes())


def _last_name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")
