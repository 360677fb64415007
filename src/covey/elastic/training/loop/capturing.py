"""Capturing all that a save holds of one rank: its objects, its place, its pending gradients and its variables."""

from typing import Any

from covey.elastic.training.loop.leaving import EarlyExit
from covey.elastic.training.loop.position import ScriptPosition
from covey.elastic.training.loop.updates import UpdateTracker
from covey.elastic.training.loop.variables import LoopVariables
from covey.elastic.training.saving.capture import CapturedState, StateContents, copied


class ScriptCapturer:
    """Captures a running script, and keeps in its `position` what a loop's variables were as it ended."""

    def __init__(
        self, contents: StateContents, position: ScriptPosition, updates: UpdateTracker, variables: LoopVariables
    ) -> None:
        self._contents, self._at, self._updates, self._variables = contents, position, updates, variables
        self.is_scripts_loop = True  # and not an attached trainer's, whose variables are its own business

    def capture(self, stop: EarlyExit | None, *, has_left: bool) -> CapturedState:
        """Capture the state as it is now, or as it would be at `stop`. The script may have left its loop early."""
        at = self._at
        own: dict[str, Any] = {"cursor": (stop or at).bookmark.cursor, "numbers": at.numbers}
        own["gradients"] = self._updates.pending_gradients() if not stop or stop.keeps_gradients else {}
        in_loop = at.variables if at.saves or has_left else self._carried()
        at_save = self._carried() if at.saves else {}
        # Each has an entry of its own, so that one which all ranks have in common is stored once.
        own |= {f"in_loop:{name}": value for name, value in in_loop.items()}
        own |= {f"at_save:{name}": value for name, value in at_save.items()}
        return self._contents.capture(own, at.at_loop_end if at.saves else None)

    def note_left(self) -> None:
        """Copy the variables that the loop leaves to the code after it, and those that it carries."""
        self._at.numbers = self._at.numbers | {self._at.calls[-1][0]: self._variables.left()}
        self.note_carried()

    def note_carried(self) -> None:
        """Copy the variables that the loop carries."""
        self._at.variables = copied(self._carried())

    def _carried(self) -> dict[str, Any]:
        return self._variables.carried() if self.is_scripts_loop else {}
