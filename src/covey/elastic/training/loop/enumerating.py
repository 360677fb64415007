"""Making `enumerate` around a loop count on after a restart, as scripts decide by its count when to update."""

import ast
import ctypes
import gc
import inspect
from collections.abc import Iterator
from typing import Any

from covey.core.errors import UsageError
from covey.elastic.training.loop import call_sites

_PROGRESS_BARS = ("tqdm", "rich")  # whose generators pass each item on


class CountedItems(Iterator[Any]):
    """Passes on a loop's items. Before the first, it moves an `enumerate` around it on by those that were `done`."""

    def __init__(self, items: Iterator[Any], done: int) -> None:
        self._items, self._done = items, done
        self._has_begun = False

    def __next__(self) -> Any:
        if not self._has_begun:
            self._has_begun = True
            self._move_counters()
        return next(self._items)

    def _move_counters(self) -> None:
        _, statement = call_sites.running_for()
        if statement and (not _mentions_enumerate(statement) or _has_own_start(statement)):
            return
        needs_counter = statement is not None and _updates_by_count(statement)
        if not (self._done or needs_counter):
            return
        counters = [one for one in gc.get_objects() if type(one) is enumerate and self._is_counted_by(one)]
        if needs_counter and not counters:
            raise UsageError(
                "this loop steps its optimiser by the count of an `enumerate` that would begin at 0 again after a "
                "restart; put `enumerate` right around the State's loop, as in enumerate(state.loader(loader))"
            )
        for counter in counters:
            _move_on(counter, self._done)

    def _is_counted_by(self, counter: Any) -> bool:
        inner, _ = counter.__reduce__()[1]
        if inspect.isgenerator(inner) and inner.gi_running and inner.gi_frame:
            return inner.gi_frame.f_globals["__name__"].partition(".")[0] in _PROGRESS_BARS
        return inner is self


def _move_on(counter: Any, steps: int) -> None:
    """Add to the count of an `enumerate`, which reads it only once it has its item. Python has no setter for it."""
    _, count = counter.__reduce__()[1]
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != count:
        raise UsageError("`enumerate` cannot count on after a restart in this Python; count with state.step")
    field.value += steps


def _mentions_enumerate(statement: ast.For) -> bool:
    """A header that is just a variable may hold one too."""
    return isinstance(statement.iter, ast.Name) or "enumerate" in call_sites.names_in(statement.iter, ast.Load)


def _has_own_start(statement: ast.For) -> bool:
    """Whether the script sees to the count itself, as in `enumerate(items, state.step)`."""
    for node in ast.walk(statement.iter):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "enumerate":
            starts = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            return any(not isinstance(start, ast.Constant) for start in starts)
    return False


def _updates_by_count(statement: ast.For) -> bool:
    """Whether the loop is `for count, ... in enumerate(...)`, and calls `step` under a condition on `count`."""
    match statement:
        case ast.For(target=ast.Tuple([ast.Name(count), _]), iter=ast.Call(func=ast.Name("enumerate"))):
            conditions = (node for node in ast.walk(statement) if isinstance(node, ast.If))
            return any(count in call_sites.names_in(node.test, ast.Load) and _calls_step(node) for node in conditions)
    return False


def _calls_step(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".step") for node in ast.walk(tree))
