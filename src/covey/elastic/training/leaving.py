"""Noticing that a script has left a loop before its end, and whether an exception made it leave."""

import dis
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import TypeAlias

from covey.core.tracebacks import is_ours
from covey.elastic.training.batches import Batch
from covey.elastic.training.capture import Capture
from covey.elastic.training.order import Position
from covey.elastic.training.stopping import Stopping

# Where exceptions passed through the loop's frame. Their tracebacks would keep the step's tensors alive.
Sites: TypeAlias = set[tuple[CodeType, int]]


class BatchIterator(Iterator[Batch]):
    """What `State.batches` returns.

    Each `for` statement gets a generator of its own, which Python closes as the statement is left. So `on_leave` is
    called then, even if a variable or a progress bar still holds this object.
    """

    def __init__(self, steps: Generator[Batch, None, None], on_leave: Callable[[], None]) -> None:
        self._steps, self._on_leave = steps, on_leave
        self._was_left = False

    def __next__(self) -> Batch:
        return next(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        # A script that comes back takes its steps a few at a time, and each leave would cost it a copy of the state.
        return self if self._was_left else self._watched()

    def close(self) -> None:
        """Leave the loop, as for a generator."""
        self._steps.close()

    def _watched(self) -> Iterator[Batch]:
        for batch in self._steps:
            try:
                yield batch
            except GeneratorExit:
                self._was_left = True
                self._on_leave()
                raise


@dataclass
class Departure:
    """A loop that was left in one of its steps, and that has not been saved since."""

    step: int
    position: Position
    stopping: Stopping
    raised_at: Sites  # empty after `break` or `return`
    capture: Capture | None = None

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
    """Where the exception is that is closing the calling generator. Nowhere, if `break` or `return` is closing it.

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
