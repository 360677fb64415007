"""Telling one call of a State's method from another, by where the script is and what its loops have counted to.

A restart runs the script from its first line. With `for epoch in range(10)` it then passes the loops that were done,
and with `for epoch in range(state.epoch, 10)` it jumps over them. Counting calls cannot tell the two apart.
"""

import ast
import dis
import inspect
import itertools
import linecache
import re
import sys
import traceback
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from numbers import Real
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from covey.core.console.tracebacks import is_ours

_LEAVE = dis.opmap["POP_TOP"]  # with which `break` drops the iterator
_MOST_STAGES = 1000  # in a list that an outer loop goes over
_PICKS_A_RANK = re.compile(
    r"(?<!not )\b((get_|local_|global_|ddp_)?rank(\(\))? == 0|is_main\w*|is_master|master_process|is_global_zero)",
    re.IGNORECASE,
)


class CallSite(NamedTuple):
    """One call by the script. The first three fields are checksums."""

    lines: int  # of the lines that lead to it
    counters: int  # of the numbers and names that the enclosing `for` and `while` statements have got to
    source: int  # of the files that those lines are in
    is_in_while: bool


def call_site() -> CallSite:
    """Describe the script's call that is in progress."""
    lines, counters, sources, is_in_while = [], [], [], False
    for frame, line in script_frames():
        file = frame.f_code.co_filename
        lines.append((frame.f_code.co_qualname, line))
        sources.append(_parsed(file)[1])
        for node in statements_around(file, line):
            # While its header runs, the variable of a `for` holds whatever it held before.
            if isinstance(node, ast.For | ast.While) and line >= node.body[0].lineno:
                counters += _counts(node, frame) + _places(node, frame)
                is_in_while |= isinstance(node, ast.While)
    return CallSite(_checksum(lines), _checksum(counters), _checksum(sources), is_in_while)


def is_in_loop_header() -> bool:
    """Whether the script is working out what a `for` goes over, or whether a `while` goes on."""
    for frame, line in script_frames():
        loops = [
            node for node in statements_around(frame.f_code.co_filename, line) if isinstance(node, ast.For | ast.While)
        ]
        return bool(loops) and line < loops[-1].body[0].lineno
    return False


def running_for() -> tuple[FrameType | None, ast.For | None]:
    """Return the frame that is taking items from a loop of the State's, and its `for` statement if there is one."""
    for frame, line in script_frames():
        is_wrapper = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"
        if not is_wrapper:  # such as a progress bar
            loops = [node for node in statements_around(frame.f_code.co_filename, line) if isinstance(node, ast.For)]
            if not loops:
                return frame, None
            body = max(loops[-1].body[0].lineno, loops[-1].lineno + 1)  # it may share the header's line
            is_at_header = line < body or frame.f_code.co_code[frame.f_lasti] == _LEAVE
            return frame, loops[-1] if is_at_header else None
    return None, None


def passed_in_loops() -> Iterator[tuple[FrameType, ast.stmt]]:
    """Return the statements that lie between the top of the outermost loop's body and the call in progress."""
    is_inside = False
    for frame, line in reversed(list(script_frames())):
        for outer in statements_around(frame.f_code.co_filename, line):
            is_inside |= isinstance(outer, ast.For | ast.While)
            statements = (one for one in ast.iter_child_nodes(outer) if is_inside and isinstance(one, ast.stmt))
            yield from ((frame, one) for one in statements if (one.end_lineno or 0) < line)


def rebound_arguments(names: Collection[str]) -> list[str]:
    """Return the variables that the script passes under these keywords, and sets again in a later loop.

    Those that it also sets as attributes are left out.
    """
    for frame, line in script_frames():
        file = frame.f_code.co_filename
        statements, attributes = statements_around(file, line), names_in(_parsed(file)[0], ast.Store)
        keywords = [node for one in statements[-1:] for node in ast.walk(one) if isinstance(node, ast.keyword)]
        passed = {
            node.value.id: node.arg for node in keywords if node.arg in names and isinstance(node.value, ast.Name)
        }
        later = [
            node
            for one in statements[:1]
            for node in ast.iter_child_nodes(one)
            if isinstance(node, ast.For | ast.While)
        ]
        assignments = [
            node for loop in later if loop.lineno > line for node in ast.walk(loop) if isinstance(node, ast.Assign)
        ]
        rebound = {name for node in assignments for name in names_in(node, ast.Store)} & passed.keys()
        return sorted(name for name in rebound if not any(one.endswith(f".{passed[name]}") for one in attributes))
    return []


def rank_condition() -> str | None:
    """Return the condition, such as `rank == 0`, if the call in progress is one that only some ranks make."""
    for frame, line in script_frames():
        for node in statements_around(frame.f_code.co_filename, line):
            if isinstance(node, ast.If) and not node.orelse and _PICKS_A_RANK.search(ast.unparse(node.test)):
                return ast.unparse(node.test)
    return None


def script_frames() -> Iterator[tuple[FrameType, int]]:
    """Return the frames that are not ours, from the innermost on."""
    frames = traceback.walk_stack(sys._getframe())
    return ((frame, line) for frame, line in frames if line and not is_ours(frame.f_code.co_filename))


@cache
def _parsed(file: str) -> tuple[ast.AST, int]:
    text = "".join(linecache.getlines(file))
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(text), _checksum(text)
    return ast.Module([], []), 0


@cache
def statements_around(file: str, line: int) -> list[ast.AST]:
    """Return the statements that hold a line, from its function or module inwards."""
    found: list[ast.AST] = []
    node: ast.AST | None = _parsed(file)[0]
    while node:
        found = [node] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else [*found, node]
        blocks = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt | ast.excepthandler))
        node = next((child for child in blocks if child.lineno <= line <= (child.end_lineno or 0)), None)
    return found


def _counts(loop: ast.For | ast.While, frame: FrameType) -> list[str]:
    """How far a loop has got. That is best told by what its header reads and its body sets, as with `state.epoch`."""
    for names in _counters_of(loop):
        values = (value_of(name, frame) for name in names)
        found = [str(value) for value in values if isinstance(value, Real | str | PurePath)]
        if found:
            return found
    return []


def _places(loop: ast.For | ast.While, frame: FrameType) -> list[str]:
    """Where the objects that a `for` has got to stand in the script's lists, since they have no number or name."""
    names = sorted(names_in(loop.target, ast.Store)) if isinstance(loop, ast.For) else []
    values = (value_of(name, frame) for name in names)
    objects = [value for value in values if not isinstance(value, Real | str | PurePath | None)]
    if not objects:
        return []
    assert isinstance(loop, ast.For)
    named = [value_of(name, frame) for name in sorted(names_in(loop.iter, ast.Load))]
    held = [*named, *frame.f_locals.values(), *frame.f_globals.values()]
    lists = [one for one in held if type(one) in (list, tuple) and len(one) <= _MOST_STAGES]
    lists.sort(key=len, reverse=True)  # a shorter one may be just the stages that are left
    places = (number for stages in lists for number, stage in enumerate(stages) if _consists_of(stage, objects))
    return [f"#{number}" for number in itertools.islice(places, 1)]


def _consists_of(stage: Any, objects: list[Any]) -> bool:
    parts = [stage, *stage] if type(stage) in (list, tuple) and len(stage) <= _MOST_STAGES else [stage]
    return all(any(one is part for part in parts) for one in objects)


@cache
def _counters_of(loop: ast.For | ast.While) -> list[list[str]]:
    header = loop.iter if isinstance(loop, ast.For) else loop.test
    carried = names_in(header, ast.Load) & names_in(loop, ast.Store)
    return [sorted(carried), sorted(names_in(loop.target, ast.Store)) if isinstance(loop, ast.For) else []]


def names_in(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    """Return the variables and attributes that some code reads (`ast.Load`) or sets (`ast.Store`)."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {ast.unparse(node) for node in nodes if isinstance(node.ctx, use)}


def value_of(name: str, frame: FrameType) -> Any:
    """Return what a name such as `state.epoch` stands for in a frame, or None."""
    first, *attributes = name.split(".")
    value = frame.f_locals.get(first, frame.f_globals.get(first, frame.f_builtins.get(first)))
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return value


def _checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
