"""Noticing that a script has left a loop before its end, and whether an exception made it leave."""

import dis
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import Any, TypeAlias

from covey.core.console.tracebacks import is_ours
from covey.core.errors import UsageError
from covey.elastic.training.data.source import Bookmark
from covey.elastic.training.loop.enumerating import CountedItems
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.stopping import StopSignals

# Where exceptions passed through the loop's frame. Their tracebacks would keep the step's tensors alive.
Sites: TypeAlias = set[tuple[CodeType, int]]


class StepIterator(Iterator[Any]):
    """What the loops of a `State` return.

    Each `for` statement gets a generator of its own, which Python closes as the statement is left. So `on_leave` is
    called then, even if a variable or a progress bar still holds this object.
    """

    def __init__(
        self,
        steps: Generator[Any, None, None],
        on_leave: Callable[[], None],
        *,
        is_whole: bool = True,
        done: int | None = None,
    ) -> None:
        """Unless it `is_whole`, the loop may have been taken in pieces before a restart.

        An `enumerate` around it counts on from `done`, if that is given.
        """
        self._done = done
        self._steps, self._on_leave, self._is_whole = steps, on_leave, is_whole
        self._was_left = self._was_used_up = False

    def __next__(self) -> Any:
        return next(self._steps)

    def __iter__(self) -> Iterator[Any]:
        if self._was_used_up and self._is_whole:
            raise UsageError(
                "this loop has been run to its end, and would yield nothing more; "
                "call state.loader, state.batches or state.steps again for each epoch, or give it `epochs=`"
            )
        # A script that comes back takes its steps a few at a time, and each leave would cost it a copy of the state.
        if self._was_left:
            return self
        return self._watched() if self._done is None else CountedItems(self._watched(), self._done)

    def close(self) -> None:
        """Leave the loop, as for a generator."""
        self._steps.close()

    def _watched(self) -> Iterator[Any]:
        for item in self._steps:
            try:
                yield item
            except GeneratorExit:
                self._was_left = True
                self._on_leave()
                raise
        self._was_used_up = True


@dataclass
class EarlyExit:
    """A loop that was left in one of its steps or has ended with gradients pending, and has not been saved since."""

    step: int
    bookmark: Bookmark
    stopping: StopSignals
    raised_at: Sites = field(default_factory=set)  # empty after `break` or `return`
    capture: CapturedState | None = None
    is_at_end: bool = False  # it has had all its steps
    keeps_gradients: bool = True  # not if they are only those of a step that will be done again
    would_lose_gradients: bool = False  # some are pending that a snapshot cannot hold

    def is_by(self, exit: SystemExit | None) -> bool:
        """Whether this call of `sys.exit` was made inside the loop."""
        link = exit and exit.__traceback__
        while link and (link.tb_frame.f_code, link.tb_lasti) not in self.raised_at:
            link = link.tb_next
        return bool(link)

    def is_failure(self, exit: SystemExit | None = None) -> bool:
        """Whether the step may be half done, though the script has gone on or has exited with 0."""
        return self.stopping.has_interrupted or bool(self.raised_at and not self.is_by(exit))


def exception_in_flight() -> Sites:
    """Return the sites of the exception that is closing the calling generator, or none for `break` or `return`.

    A generator gets the same GeneratorExit either way, and `sys.exc_info` shows an exception only once it is caught.
    But by now it has a traceback, which points at the instruction that the loop's frame has stopped at.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(filter(_runs_the_loop, frames), None)
    if not frame:
        return set()
    offsets = {link.tb_lasti for link in gc.get_referrers(frame) if isinstance(link, TracebackType)}
    if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "RERAISE":  # as after a `finally` inside the loop
        offsets &= {frame.f_lasti}
    return {(frame.f_code, offset) for offset in offsets}


def _runs_the_loop(frame: FrameType) -> bool:
    """Generators between it and us, such as a progress bar's, are being closed too."""
    return not (is_ours(frame.f_code.co_filename) or frame.f_code.co_flags & inspect.CO_GENERATOR)
