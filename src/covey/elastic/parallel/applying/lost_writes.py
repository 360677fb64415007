"""Finding, in a script's source, code that has set the weights of a model on the meta device and cannot be run again.

The tensors do not tell: `trunc_normal_` and `orthogonal_` return at once there, and writes through `.data` are not
counted.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from covey.elastic.training.loop import call_sites

_LIBRARIES = ("torch", "transformers", "covey")
_UNCOUNTED = (
    r"\b(trunc_normal|orthogonal)\w*_\("
    r"|\.data(\[.*\])?(\.\w+_\(| [-+*/]?= )"
    r"|[\w\]]\.[\w\[\]]+\.(weight|bias) = [\w.]*Parameter\("
    r"|Embedding(Bag)?\.from_pretrained\(|[( ]_weight="
)
# A module that has been cloned has lost its counts too, so in a constructor any write is looked for.
_ANY_WRITE = _UNCOUNTED + r"|\binit\.(?!calculate_gain)[a-z]\w*\(|\.(weight|bias)\.(?!requires_grad_)\w+_\("


def lost_writes(modules: Iterable[Any], replayed: Collection[Any]) -> Iterator[str]:
    """Yield the statements that set weights in these modules' constructors, or in the script up to here.

    The functions that they name are read too, but for those that are `replayed`.
    """
    seen = set(replayed)
    for kind in dict.fromkeys(map(type, modules)):
        methods = {name: inspect.getattr_static(kind, name, None) for name in dir(kind)}
        for base in kind.__mro__:
            yield from _in_function(vars(base).get("__init__"), methods, seen)
    for frame, line in call_sites.script_frames():
        if not _is_library(frame.f_globals):
            for outer in call_sites.statements_around(frame.f_code.co_filename, line):
                blocks = (one for one in ast.iter_child_nodes(outer) if isinstance(one, ast.stmt))
                before = [one for one in blocks if (one.end_lineno or line) < line]
                yield from _in_statements(before, frame.f_globals, seen)


def _in_function(function: Any, methods: Mapping[str, Any], seen: set[Any]) -> Iterator[str]:
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function in seen or _is_library(function.__globals__):
        return
    seen.add(function)
    with suppress(OSError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(definition, ast.FunctionDef):
            yield from _in_statements(definition.body, function.__globals__, seen, methods)


def _in_statements(
    statements: Iterable[ast.stmt], names: Mapping[str, Any], seen: set[Any], methods: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """`methods` are those of the module whose constructor is being read. A script's definitions have not run."""
    pattern = _ANY_WRITE if methods else _UNCOUNTED
    for statement in statements:
        if isinstance(statement, ast.ClassDef) or (methods is None and isinstance(statement, ast.FunctionDef)):
            continue
        yield from (line.strip() for line in ast.unparse(statement).splitlines() if re.search(pattern, line))
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                yield from _in_function(names.get(node.id), methods or {}, seen)
            elif isinstance(node, ast.Attribute) and methods and node.attr != "forward":
                yield from _in_function(methods.get(node.attr), methods, seen)


def _is_library(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] in _LIBRARIES
