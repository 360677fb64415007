"""Finding the way back to a snapshot's place in a script that has begun again from its first line.

On the way, loops that were done yield nothing, and calls of `state.save()` do nothing. The code between them runs
again, so on arrival the snapshot is loaded once more, and the files that it has written over are put back.
"""

from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic.training.data.source import LoopSource
from covey.elastic.training.loop import call_sites
from covey.elastic.training.loop.call_sites import CallSite
from covey.elastic.training.loop.kept_files import KeptFiles
from covey.elastic.training.loop.position import ScriptPosition
from covey.elastic.training.loop.set_up import SetUpGuard
from covey.elastic.training.loop.variables import LoopVariables
from covey.elastic.training.saving.restoring import LoopPosition, Restorer
from covey.elastic.training.world import Collectives

_LOST = -1


class CatchUp:
    """Follows a restarted script's loops and saves, and moves `position` along, until it `has_arrived`."""

    def __init__(
        self, restorer: Restorer, position: ScriptPosition, world: Collectives, variables: LoopVariables, began: float
    ) -> None:
        self._restorer, self._place, self._position, self._world = restorer, restorer.place, position, world
        self._saves = self._place.get("saves")  # if `state.save()` took the snapshot, outside loops
        self._saves_passed = 0
        self._is_repeating = False  # the script is doing again what lay between its last loop and that save
        self._has_skipped = self._has_jumped = False
        self._variables = variables
        self._set_up = SetUpGuard(restorer.load_gradients) if restorer.has_gradients else None
        self._began = began
        self._kept_files: KeptFiles | None = None
        self.carried: dict[str, Any] = {}  # the variables for the loop that has just been entered
        self.has_arrived = False

    def loop_number(self, call: CallSite) -> int:
        """Return which of the job's loops a call begins. Rank 0 decides, since counters may differ among ranks."""
        expected = self._position.loop + 1
        (number,) = self._world.greatest([_LOST if self._world.rank else _loop_number(self._place, call, expected)])
        if number == _LOST and not self._restorer.is_forced:
            self._put_files_back()
            raise self._lost()
        number = expected if number == _LOST else int(number)
        self._position.calls += self._place.get("calls", [])[len(self._position.calls) : number]
        return number

    def enter_loop(self, source: LoopSource) -> bool:
        """Begin the loop that `position` has just entered, and return whether it may have steps left."""
        restorer, position = self._restorer, self._position
        self._end_set_up()
        if position.loop < self._place["loop"]:
            if not (self._has_skipped or self._world.rank):
                say("covey: loops that were done yield nothing, and the script's code between them runs again")
            self._has_skipped = True
            if not self._kept_files:
                restart = f"{position.job} {self._place['loop']} {self._place['step']}"
                self._kept_files = KeptFiles(restart, self._world.rank, self._began)
            restorer.load_plain_values()  # or what the script counts between loops would add up
            return False
        self._put_files_back()
        if position.loop > self._place["loop"]:
            restorer.restore_generators(once=True)
            if self._saves and not (self._has_jumped or self._has_skipped):  # it has jumped by a variable of its own
                self.carried = self._variables.untouched(restorer.variables("at_save"))
            if len(position.calls) > 1 and position.calls[-2][0] == position.calls[-1][0]:  # from the same lines
                source.follow(restorer.bookmark())
                position.bookmark = source.start
            self.has_arrived = True
            return True
        bookmark, goes_on = restorer.enter_loop(source.kind, source.shape)
        source.resume(bookmark)
        self.carried = position.variables = restorer.variables("in_loop")
        position.move(bookmark, is_finished=self._place.get("is_finished", False))
        position.is_over, position.first_step = not goes_on, self._place.get("first_step", position.step)
        if self._saves:
            self._is_repeating = True
            restorer.load_loop_end()
        else:
            self.has_arrived = True
        return goes_on

    def is_past_save(self, call: CallSite) -> bool:
        """Note a call of `state.save()` outside loops. Return whether it lies beyond the snapshot, and so counts."""
        self._end_set_up()
        if not self._saves or (self._has_skipped and self._position.loop < self._place["loop"]):
            return False
        here, first, last = [call.lines, call.counters], self._saves["first"], self._saves["last"]
        self._is_repeating |= not self._saves_passed and here == first
        self._saves_passed += 1
        self._is_repeating &= self._saves_passed <= self._saves["count"]
        is_the_one = (
            self._is_repeating and here == last and (here != first or self._saves_passed == self._saves["count"])
        )
        has_come_back, is_repeating = self._world.greatest([is_the_one, self._is_repeating])
        if is_repeating and not has_come_back:
            return False
        if has_come_back:
            self._restorer.load()
            self._restorer.restore_generators()
            self._variables.restore_carried(self._restorer.variables("at_save"))
        self._position.move_to_save(self._restorer)
        self.has_arrived = True
        return not has_come_back

    def load_again(self) -> None:
        """Load the snapshot once more."""
        self._restorer.load()

    def note_read(self) -> None:
        """Note that the script has read a saved value. In a loop's header, that is a jump to a save outside loops."""
        if self._saves and not (self._is_repeating or self._has_jumped) and call_sites.is_in_loop_header():
            self._has_jumped = True
            self._restorer.restore_generators(once=True)
            self._restorer.load_gradients()
            self._variables.restore_carried(self._restorer.variables("at_save"))

    def check_at_exit(self) -> None:
        """Refuse a script that has passed loops that were done, and has ended before the snapshot's."""
        is_lost = self._has_skipped and self._position.loop < self._place["loop"] and not self._restorer.is_forced
        if self._kept_files and is_lost:
            self._kept_files.put_back()
        elif self._kept_files:  # it has been told to end sooner, and has written its results
            self._kept_files.let_go()
        if is_lost:
            raise self._lost()

    def _end_set_up(self) -> None:
        if self._set_up:
            self._set_up.close()

    def _put_files_back(self) -> None:
        if self._kept_files:
            self._world.greatest([0])  # another rank may still be writing
            self._kept_files.put_back()
            self._kept_files = None
            self._world.greatest([0])

    def _lost(self) -> UsageError:
        return UsageError(
            f"the restarted script has not come back to the loop that it was in at step {self._place['step']:,}; count "
            "epochs with `for state.epoch in range(state.epoch, epochs)`, and keep what decides to stop in the State"
        )


def _loop_number(place: LoopPosition, call: CallSite, expected: int) -> int:
    """`expected` follows from counting the calls. Lines tell loops apart only while the script is as it was."""
    calls = place.get("calls")
    if not calls:
        return expected
    is_edited = place["source"] != call.source
    for number, (lines, counters) in enumerate(calls[expected:], expected):
        if counters == call.counters and (is_edited or lines == call.lines):
            return number
    if place["is_finished"] or place["is_over"]:
        return max(len(calls), expected)
    if call.is_in_while:  # whose counter has moved since the loop began
        return place["loop"]
    return expected if is_edited else _LOST
