"""Refusing a script that asks for a loop's next item before it has trained on the one in hand.

Asking marks a step complete, so a restart would skip whatever had been fetched and not yet used. A wrapper that looks
ahead does so from the start, and so only the first step of a loop is watched.
"""

import ast
import threading

from covey.core.errors import UsageError
from covey.elastic.training.loop import call_sites, variables

_NOT_YET = object()


class LookAheadCheck:
    """Is made just before a loop yields its first item. `thread` is the one that has begun the loop."""

    def __init__(self, thread: int) -> None:
        frame, self._statement = call_sites.running_for()
        self._targets = call_sites.names_in(self._statement.target, ast.Store) if self._statement else set()
        called = call_sites.names_in(self._statement.iter, ast.Load) if self._statement else set()
        if thread != threading.get_ident() or any(name.endswith("groupby") for name in called):
            raise _refusal()
        self._targets = set(filter(str.isidentifier, self._targets))
        if frame:  # the statement is about to set these, unless the item is held back
            variables.write(frame, dict.fromkeys(self._targets, _NOT_YET))

    def check_untrained_step(self) -> None:
        """Check a first step that has trained nothing. That is fine if the body of the `for` has had the item."""
        frame, statement = call_sites.running_for()
        if not (frame and statement) or statement is not self._statement:
            raise _refusal()
        if any(value is _NOT_YET for value in variables.read(frame, self._targets).values()):
            raise _refusal()


def _refusal() -> UsageError:
    return UsageError(
        "the script takes items from the State's loop ahead of its training, as list(), groupby, pairwise or a "
        "prefetcher does, so a restart would skip samples; loop over it directly, group or skip items in the loop's "
        "body, and leave prefetching to the DataLoader's num_workers"
    )
