"""The step that a script is working on: where it would stop, and saving in the middle of it."""

from collections.abc import Callable
from typing import NamedTuple

from covey.elastic.training.data.source import Bookmark, LoopStep
from covey.elastic.training.loop.leaving import EarlyExit
from covey.elastic.training.loop.position import ScriptPosition
from covey.elastic.training.loop.updates import UpdateTracker
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.saving.saver import Saver
from covey.elastic.training.stopping import StopSignals
from covey.elastic.training.world import Collectives


class CurrentStep(NamedTuple):
    """The step that the script is working on."""

    step: LoopStep
    number: int  # how many steps the job had completed before it
    stopping: StopSignals
    is_first: bool  # of its loop, since the workers started
    thread: int

    def stopped(self, updates: UpdateTracker) -> EarlyExit:
        """Return where the loop is if this step goes no further. It counts only once its optimiser has stepped."""
        is_done = updates.has_trained_in(self.number, is_first=self.is_first)
        bookmark = self.step.end if is_done else self.step.start
        keeps_gradients = is_done or updates.is_accumulating
        return EarlyExit(self.number + is_done, bookmark, self.stopping, keeps_gradients=keeps_gradients)


class InStepSaver:
    """Carries out a `state.save()` inside a step. Every rank has to make the same calls."""

    def __init__(
        self,
        saver: Saver,
        position: ScriptPosition,
        capture: Callable[[EarlyExit | None], CapturedState],
        world: Collectives,
        updates: UpdateTracker,
    ) -> None:
        self._saver, self._at, self._capture = saver, position, capture
        self._world, self._updates = world, updates
        self._saved: tuple[Bookmark, object] | None = None  # in this step, with the state's version then

    def save(self, current: CurrentStep) -> None:
        """Save now or, while any rank is accumulating gradients, after the update."""
        if self._world.greatest([self._updates.is_accumulating])[0]:
            self._saver.is_due = True
            return
        here = current.stopped(self._updates)
        capture = self._capture(here)
        place = self._at.stored(here)
        place["is_finished"] = current.step.is_last and here.bookmark is current.step.end
        self._saver.save(capture, place, is_urgent=True)
        self._saved = (here.bookmark, capture.version())

    def after_step(self, step: LoopStep) -> None:
        """Save again if the step has gone on since its save, as by stepping a scheduler."""
        saved, self._saved = self._saved, None
        if not saved:
            return
        has_changed = saved[0] is not step.end or saved[1] != self._capture(None).version()
        any_has_changed, must_wait = self._world.greatest([has_changed, self._updates.is_accumulating])
        if must_wait:
            self._saver.is_due = True
        elif any_has_changed:
            self._saver.save(is_urgent=True)

    def forget(self) -> None:
        """Forget the save of a step that the script has left."""
        self._saved = None
