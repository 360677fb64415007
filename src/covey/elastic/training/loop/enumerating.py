"""Making `enumerate(state.loader(...))` count on after a restart, as scripts decide by its count when to update."""

import ast
import collections
import gc
import itertools
from collections.abc import Iterator
from typing import Any

from covey.core.errors import UsageError
from covey.elastic.training.loop import call_sites


class CountedItems(Iterator[Any]):
    """Passes on a loop's items. Before the first, it winds an `enumerate` around it on by those that were `done`."""

    def __init__(self, items: Iterator[Any], done: int) -> None:
        self._items, self._done = items, done
        self._has_begun = self._is_winding = False

    def __next__(self) -> Any:
        if self._is_winding:
            return None
        if not self._has_begun:
            self._has_begun = True
            self._wind()
        return next(self._items)

    def _wind(self) -> None:
        """An `enumerate` reads its count only once it has its item, so it can be advanced from inside."""
        _, statement = call_sites.running_for()
        if statement and not _mentions_enumerate(statement):
            return
        counters = [one for one in gc.get_referrers(self) if isinstance(one, enumerate)]
        if statement and not counters and _updates_by_count(statement):
            raise UsageError(
                "this loop steps its optimiser by the count of an `enumerate` that would begin at 0 again after a "
                "restart; put `enumerate` right around state.loader, as in tqdm(enumerate(state.loader(loader)))"
            )
        self._is_winding = True
        for counter in counters:
            collections.deque(itertools.islice(counter, self._done), maxlen=0)
        self._is_winding = False


def _mentions_enumerate(statement: ast.For) -> bool:
    """A header that is just a variable may hold one too."""
    return isinstance(statement.iter, ast.Name) or "enumerate" in call_sites.names_in(statement.iter, ast.Load)


def _updates_by_count(statement: ast.For) -> bool:
    """Whether the loop is `for count, ... in enumerate(...)`, and calls `step` under a condition on `count`."""
    match statement:
        case ast.For(target=ast.Tuple([ast.Name(count), _]), iter=ast.Call(func=ast.Name("enumerate"))):
            conditions = (node for node in ast.walk(statement) if isinstance(node, ast.If))
            return any(count in call_sites.names_in(node.test, ast.Load) and _calls_step(node) for node in conditions)
    return False


def _calls_step(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".step") for node in ast.walk(tree))
