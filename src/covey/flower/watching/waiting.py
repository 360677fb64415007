"""Noticing that a ServerApp waits for more nodes. A run has all of its nodes from the start, so none will come.

Flower has no call with which to wait for nodes: its strategies, and apps, ask for the nodes' ids in a loop. Some
give up after a while and go on, so the conditions that end the loop are read to tell which kind it is.
"""

import ast
import linecache
import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from numbers import Real
from types import FrameType
from typing import NamedTuple

from covey.core.errors import CoveyError, counted

logger = logging.getLogger("covey")

_LOOK_SECONDS = 0.5
_SURE_SECONDS = 1.9  # for a loop that nothing but more nodes can end
LONGEST_WAIT_SECONDS = 600.0  # for one that may give up
_COUNTING = {"len", "list", "set", "tuple", "sorted", "sum", "int", "min", "max", "get"}


def too_few(has: int, demand: str) -> CoveyError:
    """The error for an app that wants more nodes than the run has. `demand` is a phrase such as "waits for 3 nodes"."""
    return CoveyError(
        f"the Flower app {demand}, but the run has {counted(has, 'client')} and no more can come. "
        "Raise --clients, or lower the app's minimum"
    )


class _Loop(NamedTuple):
    place: str
    values: dict[str, str]  # of the variables in the conditions that end it
    may_end: bool  # though those stay as they are, as when it reads a clock


class WaitWatch:
    """Notices a ServerApp that keeps asking for the nodes' ids, and does nothing else."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self.reset()

    def reset(self) -> None:
        """Start afresh: the app has sent or fetched messages, so it is not waiting for nodes."""
        self._first_asked: float | None = None
        self._look_at = 0.0
        self._loop: _Loop | None = None
        self._same_since = 0.0
        self._has_warned = False

    def asked(self, frame: FrameType) -> CoveyError | None:
        """Note a request for the nodes' ids, and return the error to end the run with if the app waits in vain.

        `frame` is the grid's own.
        """
        now = time.monotonic()
        if self._first_asked is None:
            self._first_asked, self._look_at = now, now + _LOOK_SECONDS
        if now < self._look_at:
            return None
        self._look_at = now + _LOOK_SECONDS
        loop, earlier = _loop_around(frame), self._loop
        if loop is None:
            return None
        if loop != earlier:
            self._loop, self._same_since = loop, now
        if earlier is None or loop.place != earlier.place:
            self._first_asked = now
            return None
        values = ", ".join(f"{name} = {value}" for name, value in loop.values.items())
        demand = f"waits for more nodes in {loop.place}" + (f" ({values})" if values else "")
        is_endless = not loop.may_end and now - self._same_since >= _SURE_SECONDS
        if is_endless or now - self._first_asked >= LONGEST_WAIT_SECONDS:
            return too_few(self._nodes, demand)
        if not self._has_warned and now - self._first_asked > 2 * _SURE_SECONDS:
            self._has_warned = True
            logger.warning("%s", too_few(self._nodes, demand))
        return None


def _loop_around(innermost: FrameType) -> _Loop | None:
    """The innermost loop that is under way, in this function or in one that has called it."""
    counting = set(_COUNTING)
    for frame, line in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        first = frame.f_code.co_firstlineno
        loops = [loop for loop in _loops_in(file) if first <= loop.lineno <= line <= (loop.end_lineno or 0)]
        if not loops:
            counting.add(frame.f_code.co_name)  # it is on the way from the loop to the nodes' ids
            continue
        loop = max(loops, key=lambda loop: loop.lineno)
        parts = [part for condition in _conditions(loop) for part in ast.walk(condition)]
        called = {ast.unparse(part.func).rpartition(".")[2] for part in parts if isinstance(part, ast.Call)}
        values = _values(parts, frame)
        has_flag = bool({"True", "False"} & set(values.values()))  # which anything may set
        may_end = isinstance(loop, ast.For) or has_flag or not called <= counting
        return _Loop(f"{file}, line {loop.lineno}", values, may_end)
    return None


@cache
def _loops_in(file: str) -> list[ast.While | ast.For]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it is being edited
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.While | ast.For)]


def _conditions(loop: ast.While | ast.For) -> Iterator[ast.expr]:
    if isinstance(loop, ast.While):
        yield loop.test
    yield from (node.test for node in ast.walk(loop) if isinstance(node, ast.If | ast.Assert))


def _values(parts: list[ast.AST], frame: FrameType) -> dict[str, str]:
    """What the variables, attributes and items among these parts hold now, as text. A list is told by its length."""
    found = {}
    for part in parts:
        has_call = any(isinstance(inner, ast.Call) for inner in ast.walk(part))
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and not has_call:
            with suppress(Exception):  # it may have no value yet
                value = eval(ast.unparse(part), frame.f_globals, frame.f_locals)
                if isinstance(value, Real | datetime | timedelta):
                    found[ast.unparse(part)] = str(value)
                elif isinstance(value, list | set):
                    found[f"len({ast.unparse(part)})"] = str(len(value))
    return found
