"""Saving a loop that the script has left early. That has to wait until all ranks are known to have done the same."""

from collections.abc import Callable

from covey.core.console.terminal import say
from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.progress import ProgressField
from covey.elastic.training.loop.leaving import EarlyExit
from covey.elastic.training.loop.position import ScriptPosition
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.saving.restoring import LoopPosition
from covey.elastic.training.saving.saver import Saver
from covey.elastic.training.world import Collectives


class EarlyExitSaver:
    """Saves an `EarlyExit` where the ranks next meet: as another loop begins, or as the script exits."""

    def __init__(
        self,
        saver: Saver,
        position: ScriptPosition,
        capture: Callable[[EarlyExit], CapturedState],
        world: Collectives,
        launcher: LauncherConnection,
    ) -> None:
        self._saver, self._at, self._capture = saver, position, capture
        self._world, self._launcher = world, launcher

    def save_between_loops(self, early_exit: EarlyExit, left_at: LoopPosition, *, is_accumulating: bool) -> None:
        """Save a loop that was left early, as the next begins.

        A restart loads this at the start of the new loop, and so undoes what the code before that does again.
        While any rank `is_accumulating` gradients, the save waits for the update.
        """
        stopping = early_exit.stopping
        step = early_exit.step
        has_failed, must_wait, must_stop, was_warned, last, minus_first = self._world.greatest(
            [early_exit.is_failure(), is_accumulating, stopping.asked, stopping.was_warned, step, -step]
        )
        if must_wait:
            self._saver.is_due = True
        elif not has_failed and last == -minus_first:
            if must_stop and was_warned:  # the script has broken off because of the signal, and is not done
                self._saver.save(early_exit.capture or self._capture(early_exit), left_at, is_last=True)
            else:
                self._saver.save(is_last=True)
        if must_stop:
            stopping.leave()

    def save_at_exit(self, early_exit: EarlyExit, exit: SystemExit | None, *, is_abrupt: bool) -> None:
        """Save as the script exits with 0, if all ranks do. It `is_abrupt` if `os._exit` has cut a step short."""
        if early_exit.is_failure(exit):
            return
        if early_exit.capture and early_exit.capture.has_changed():
            say("covey: the last steps are not saved: the state has changed since, and a copy did not fit in memory")
        elif self._launcher.may_save_at_exit((self._at.loop, early_exit.step)):
            world, place = self._world.over_store(), self._at.stored(early_exit)
            is_pause = is_abrupt or early_exit.is_by(exit) or early_exit.stopping.was_warned
            any_pauses, would_lose_gradients = world.greatest([is_pause, early_exit.would_lose_gradients])
            place["is_over"] = not (any_pauses or early_exit.is_at_end)
            if any_pauses and would_lose_gradients:
                say("covey: the last steps are not saved, since gradients are pending that a save cannot hold")
            else:
                capture = early_exit.capture or self._capture(early_exit)
                self._saver.save(capture, place, is_last=True, world=world)
            world.close()
            self._launcher.progress.values[ProgressField.STEP] = early_exit.step
