"""Following a script that asks for a loop's next item before it has trained on the one in hand.

Asking marks a step complete, so a restart would skip whatever had been fetched and not yet used. A wrapper that groups
or drops items catches up, and saves wait for that. One that is seen to stay ahead, as a prefetcher does, is refused.
Either shows from the start, and so only the first steps of a loop are watched.
"""

import ast
import inspect
import itertools
import threading
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any

from covey.core.errors import UsageError
from covey.elastic.training.loop import call_sites, dataflow, variables
from covey.elastic.training.loop.leaving import StepIterator

_MOST_HELD = 1024  # items in the first group of a `for` statement
_MOST_HELD_BY_HAND = 16  # of a script that calls `next` itself, and may never train


class LookAheadCheck:
    """Is made just before a loop yields its first item. `thread` is the one that has begun the loop."""

    def __init__(self, thread: int) -> None:
        frame, self._statement = call_sites.running_for()
        header = self._statement.iter if self._statement else None
        stays_ahead = frame and header and any(_calls(header, frame, itertools.groupby, itertools.pairwise))
        if thread != threading.get_ident() or stays_ahead:
            raise _refusal()
        self._first_lines = {frame.f_code: line for frame, line in _generators()}
        self._targets = self._read_targets()
        self._held = 0

    def is_holding(self, *, has_trained: bool) -> bool:
        """Check a step that has just ended. Return whether the loop's items so far may all be waiting to be used."""
        if has_trained:
            if self._held and any(self._keeps_items(frame, line) for frame, line in _generators()):
                raise _refusal()
            return False
        if not self._held and _is_stored_away():
            raise _refusal()
        self._held += 1
        if not self._statement:
            return self._held <= _MOST_HELD_BY_HAND
        has_had_item = any(value is not self._targets.get(name) for name, value in self._read_targets().items())
        return not has_had_item and self._held <= _MOST_HELD

    def _read_targets(self) -> dict[str, Any]:
        frame, statement = call_sites.running_for()
        return variables.read(frame, call_sites.names_in(statement.target, ast.Store)) if frame and statement else {}

    def _keeps_items(self, frame: FrameType, line: int) -> bool:
        """Whether a generator has something in store to yield, which a restart would not give back to it."""
        statements = call_sites.statements_around(frame.f_code.co_filename, line)
        carried = dataflow.carried_by(statements)
        is_primed = self._first_lines.get(frame.f_code) != line  # which sets its variable anew after a restart
        yielded = dataflow.yielded_by(statements[0]) if statements else set()
        for name, value in variables.read(frame, (carried.rebound | carried.changed) & yielded).items():
            is_empty = value is None or (isinstance(value, Sized) and not hasattr(value, "shape") and not value)
            is_counter = name in carried.changed and isinstance(value, int)
            if not (is_empty or is_counter) and (is_primed or not variables.is_data(value)):
                return True
        return False


def _generators() -> Iterator[tuple[FrameType, int]]:
    """The script's generators through which the loop's items pass."""
    return itertools.takewhile(lambda at: at[0].f_code.co_flags & inspect.CO_GENERATOR, call_sites.script_frames())


def _is_stored_away() -> bool:
    """Whether the statement that asks for items makes a list of them all, or puts them in a prefetcher's attribute."""
    for frame, line in itertools.islice(call_sites.script_frames(), 1):
        for statement in call_sites.statements_around(frame.f_code.co_filename, line)[-1:]:
            if isinstance(statement, ast.Assign) and any(_calls(statement, frame, next)):
                return any(name.startswith("self.") for name in call_sites.names_in(statement, ast.Store))
            code = statement.iter if isinstance(statement, ast.For) else statement
            lists = _calls(code, frame, list, tuple, sorted)
            return any(_is_loop(argument, frame) for call in lists for argument in call.args)
    return False


def _calls(code: ast.AST, frame: FrameType, *functions: object) -> Iterator[ast.Call]:
    for node in ast.walk(code):
        if isinstance(node, ast.Call):
            called = call_sites.value_of(ast.unparse(node.func), frame)
            if any(called is function for function in functions):
                yield node


def _is_loop(code: ast.expr, frame: FrameType) -> bool:
    if isinstance(code, ast.Call):
        return isinstance(code.func, ast.Attribute) and code.func.attr in ("steps", "batches", "loader")
    return isinstance(call_sites.value_of(ast.unparse(code), frame), StepIterator)


def _refusal() -> UsageError:
    return UsageError(
        "the script takes items from the State's loop ahead of its training, as list(), groupby, pairwise or a "
        "prefetcher does, so a restart would skip samples; loop over it directly, group or skip items in the loop's "
        "body, and leave prefetching to the DataLoader's num_workers"
    )
