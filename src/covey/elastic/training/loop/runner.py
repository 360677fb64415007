"""Running the loops of one State, one after another, and saving between their steps."""

import atexit
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from covey.core.console.terminal import StepLines
from covey.core.errors import UsageError
from covey.elastic.launcher_connection import ExitKind, LauncherConnection
from covey.elastic.progress import ProgressField
from covey.elastic.training import ddp
from covey.elastic.training.coverage import CoverageCheck
from covey.elastic.training.data.source import LoopSource, LoopStep
from covey.elastic.training.loop import call_sites
from covey.elastic.training.loop.call_sites import CallSite
from covey.elastic.training.loop.capturing import ScriptCapturer
from covey.elastic.training.loop.catching_up import CatchUp
from covey.elastic.training.loop.current_step import CurrentStep, InStepSaver
from covey.elastic.training.loop.exit_saves import EarlyExitSaver
from covey.elastic.training.loop.leaving import EarlyExit, StepIterator, exception_in_flight
from covey.elastic.training.loop.left_out import LeftOutCheck
from covey.elastic.training.loop.looking_ahead import LookAheadCheck
from covey.elastic.training.loop.position import ScriptPosition
from covey.elastic.training.loop.updates import UpdateTracker
from covey.elastic.training.loop.variables import LoopVariables
from covey.elastic.training.saving import hyperparameters
from covey.elastic.training.saving.capture import CapturedState, StateContents
from covey.elastic.training.saving.restoring import Restorer
from covey.elastic.training.saving.saver import SaveInterval, Saver
from covey.elastic.training.sharding.optimizers import parameter_names
from covey.elastic.training.snapshot import Snapshot
from covey.elastic.training.stopping import StopSignals
from covey.elastic.training.world import Collectives


class LoopRunner:
    """Runs a script's loops under a launcher. It restores the objects as it is made, and saves them from then on."""

    def __init__(
        self, contents: StateContents, world: Collectives, launcher: LauncherConnection, every: SaveInterval
    ) -> None:
        self._contents, self._world, self._launcher = contents, world, launcher
        self._counters = launcher.progress.values
        self._coverage = CoverageCheck(contents.objects, contents.rows)
        self._updates = UpdateTracker(contents.objects, contents.rows, self._coverage.check_update)
        objects = contents.objects
        self._at = ScriptPosition(launcher.invocation.job, hyperparameters.of(objects), parameter_names(objects))
        self._saver = Saver(launcher, world, every, self._capture, self._at.stored)
        self._exits = EarlyExitSaver(self._saver, self._at, self._capture, world, launcher)
        self._counted_to: float | None = None
        self._current: CurrentStep | None = None
        self._early_exit: EarlyExit | None = None
        self._in_step = InStepSaver(self._saver, self._at, self._capture, world, self._updates)
        self._is_new_rank = self._has_had_loop = False
        self._variables = LoopVariables(objects.values())
        self._capturer = ScriptCapturer(contents, self._at, self._updates, self._variables)
        self._has_optimizer = any(isinstance(one, torch.optim.Optimizer) for one in objects.values())
        self._has_optimizer |= bool(contents.rows)  # a table is its own
        self._catch_up: CatchUp | None = None  # until the script is back at its snapshot's place

    def start(self) -> None:
        """Restore the objects if the job has a snapshot, and tell the launcher that this script is saved."""
        if self._launcher.snapshot is not None:
            snapshot = Snapshot(self._launcher.snapshot)
            restorer = Restorer(snapshot, self._contents, self._world, self._launcher)
            restorer.load()
            self._at.step, self._at.numbers = restorer.place["step"], restorer.numbers()
            self._is_new_rank, self._has_had_loop = restorer.is_new_rank, restorer.place["loop"] >= 0
            self._catch_up = CatchUp(restorer, self._at, self._world, self._variables, self._launcher.began)
            self._coverage.note_loop()  # it has saved before, and may have no save left to make
        self._coverage.watch()
        self._updates.watch()
        atexit.register(self._send_last_metrics)
        self._launcher.note_stateful(on_success=self._conclude)

    @property
    def step(self) -> int:
        """How many steps the job has completed."""
        if not self._has_had_loop:  # the script may loop by itself
            return self._at.step + self._updates.steps_outside
        return self._early_exit.step if self._early_exit else self._at.step

    def begin(self, make_source: Callable[[int], LoopSource], call: CallSite | None = None) -> StepIterator:
        """Begin a loop, and return the steps that are left of it. `make_source` gets the loop's number."""
        self._discard_repeated_metrics()
        self._capturer.is_scripts_loop = call is None
        call = call or call_sites.call_site()
        number = self._catch_up.loop_number(call) if self._catch_up else self._at.loop + 1
        source = make_source(number)
        self._world.check_same(f"state.{source.kind}", source.terms)
        self._leave(self._at.loop, is_now=False)
        self._has_had_loop = True
        self._at.step, early_exit, self._early_exit = self.step, self._early_exit, None
        left_at = early_exit and self._at.stored(early_exit)
        self._at.enter_loop(number, source, call)
        self._coverage.note_loop()
        if early_exit and left_at and not early_exit.is_at_end:
            self._exits.save_between_loops(early_exit, left_at, is_accumulating=self._updates.is_accumulating)
        goes_on, is_whole = True, not self._catch_up or source.kind == "loader"
        carried = {}
        if self._catch_up:
            goes_on = self._catch_up.enter_loop(source)
            carried, self._catch_up.carried = self._catch_up.carried, {}
            if self._catch_up.has_arrived:
                self._catch_up = None
                self._at.at_loop_end = self._capture().small_entries()
        steps = self._steps(source, number, carried, threading.get_ident()) if goes_on else self._no_steps(carried)
        done = self._at.step - self._at.first_step
        return StepIterator(steps, partial(self._leave, number), is_whole=is_whole, done=done if goes_on else None)

    def save(self) -> None:
        """Save now, together with all other ranks."""
        condition = call_sites.rank_condition() if self._world.size > 1 else None
        if condition:
            raise UsageError(f"every rank has to call state.save(); take it out of `if {condition}`")
        self._coverage.note_loop()
        self._world.meet("state.save()")
        if self._current:
            self._in_step.save(self._current)
        else:
            self._save_outside_loops(call_sites.call_site())

    def log(self, metrics: dict[str, Any]) -> None:
        """Keep metrics for the step in hand or, between steps, for the last one that was completed."""
        if self._current:
            self._saver.metrics.add(self._at.step + 1, metrics)
            return
        self._saver.metrics.add(self.step, metrics)
        if not self._catch_up:
            self._saver.metrics.show(at_once=self._has_had_loop)  # a script that loops by itself logs often

    def _discard_repeated_metrics(self) -> None:
        """On the way back to its snapshot, a script logs again what it had logged before, of weights from later on."""
        if self._catch_up:
            self._saver.metrics.discard()

    def save_soon(self) -> None:
        """Save once the step in hand is complete. Every rank has to call this."""
        self._saver.is_due = True

    @property
    def is_save_due(self) -> bool:
        """Whether a save has been asked for, and is not yet made."""
        return self._saver.is_due

    def count_from(self, step: int) -> None:
        """Count the steps from this one on, before the first loop, unless a snapshot has its own count."""
        if not self._catch_up:
            self._at.step = step

    def load_again(self) -> None:
        """Restore the objects once more, before the first loop."""
        if self._catch_up:
            self._catch_up.load_again()

    def abandon(self) -> None:
        """Forget the step in hand, so that nothing of it is saved as the loop is closed."""
        self._set_current(None)

    def note_read(self) -> None:
        """Note that the script has read a plain value, or the step."""
        if self._catch_up:
            self._catch_up.note_read()

    def _no_steps(self, carried: dict[str, Any]) -> Generator[Any, None, None]:
        """Stand in for a loop that was done before a restart."""
        if self._capturer.is_scripts_loop:
            self._variables.restore_left(self._at.numbers.get(self._at.calls[-1][0], {}), only_unset=self._is_new_rank)
            self._variables.restore_carried(carried)
        yield from ()

    def _steps(self, source: LoopSource, loop: int, carried: dict[str, Any], thread: int) -> Generator[Any, None, None]:
        if self._capturer.is_scripts_loop:  # a trainer's source takes longer to read than a restart does
            self._variables.restore_carried(carried)
        self._updates.begin_loop()
        counters, first, left = self._counters, self._at.step, source.steps_left()
        look_ahead: LookAheadCheck | None = None  # until the script has used an item
        left_out: LeftOutCheck | None = None
        lines = StepLines(first + left) if left and not self._world.rank else None
        self._counted_to = self._counted_to or time.monotonic()
        with ExitStack() as stack:
            stopping = stack.enter_context(StopSignals())
            if self._world.size > 1:
                stack.enter_context(ddp.timing_waits(self._contents.objects.values(), self._waited))
            stack.callback(counters.__setitem__, ProgressField.WATCHED, 0)
            counters[ProgressField.WATCHED], counters[ProgressField.STEP] = not source.is_slow_to_start, self._at.step
            for step in source.steps(first):
                self._catch_up = None
                self._at.move(step.start, is_finished=False)
                is_first = self._at.step == first
                if is_first and self._capturer.is_scripts_loop:
                    look_ahead = LookAheadCheck(thread) if self._has_optimizer else None
                    left_out = LeftOutCheck(self._contents, is_resumed=first > self._at.first_step)
                self._set_current(CurrentStep(step, self._at.step, stopping, is_first, threading.get_ident()))
                try:
                    yield step.item
                except GeneratorExit:
                    self._leave(loop)
                    raise
                if loop != self._at.loop:
                    raise UsageError("a loop of the State was begun inside another; evaluate with a plain DataLoader")
                if is_first and self._capturer.is_scripts_loop:
                    self._variables.check_carried()
                if left_out:
                    left_out.check()
                if look_ahead and not look_ahead.is_holding(has_trained=self._updates.has_worked_in(self._at.step)):
                    look_ahead = None
                self._complete(step, stopping, first, is_held=bool(look_ahead))
                if lines:
                    lines.commit(self._at.step)
            if self._at.step > first:
                self._end(stopping)
            elif self._at.is_finished:
                yield from self._no_steps(carried)

    def _end(self, stopping: StopSignals) -> None:
        """Save a loop that has had its last step. With gradients pending, that waits for an update or for the exit."""
        at = self._at
        is_accumulating = self._updates.is_accumulating and at.is_finished  # its latest step was known as the last
        at.is_finished = True
        if not self._saver.end_loop(stopping, is_accumulating=is_accumulating):
            capture = self._capture().set_aside()
            self._early_exit = EarlyExit(at.step, at.bookmark, stopping, capture=capture, is_at_end=True)
        at.at_loop_end = self._capture().small_entries()
        self._counted_to = time.monotonic()

    def _complete(self, step: LoopStep, stopping: StopSignals, first: int, *, is_held: bool) -> None:
        assert self._counted_to
        counters = self._counters
        self._set_current(None)
        self._updates.end_step(self._at.step, first)
        if step.is_last:
            self._capturer.note_left()
        self._at.step += 1
        self._at.move(step.end, is_finished=step.is_last)
        self._early_exit = None
        counters[ProgressField.WORKED] += time.monotonic() - self._counted_to
        counters[ProgressField.SAMPLES] += step.samples
        counters[ProgressField.WATCHED], counters[ProgressField.STEP] = 1, self._at.step
        counters[ProgressField.COMPLETED] += 1
        self._in_step.after_step(step)
        self._saver.after_step(self._at.step, stopping, is_accumulating=is_held or self._updates.is_accumulating)
        self._counted_to = time.monotonic()

    def _set_current(self, current: CurrentStep | None) -> None:
        self._current = current
        self._updates.note_step(self._at.step if current else None)

    def _save_outside_loops(self, call: CallSite) -> None:
        steps, self._updates.steps_outside = self._updates.steps_outside, 0
        if self._catch_up:
            is_past = self._catch_up.is_past_save(call)
            self._catch_up = None if self._catch_up.has_arrived else self._catch_up
            if not is_past:
                self._saver.metrics.discard()
                return
        if self._world.greatest([self._updates.would_lose_gradients()])[0]:
            self._saver.is_due = True
            return
        early_exit, self._early_exit = self._early_exit, None
        if early_exit:
            self._at.step, self._at.bookmark = early_exit.step, early_exit.bookmark
            self._at.is_over = not early_exit.is_at_end
            self._at.at_loop_end = early_exit.capture.small_entries() if early_exit.capture else None
        if not self._has_had_loop:
            self._at.step += steps
            self._counters[ProgressField.STEP] = self._at.step
        self._at.note_save(call)
        self._saver.save(is_urgent=True)

    def _leave(self, loop: int, *, is_now: bool = True) -> None:
        """The script is leaving a loop in one of its steps or, unless `is_now`, has left it unnoticed."""
        current = self._current
        if loop != self._at.loop or not current:
            return
        early_exit = self._early_exit = current.stopped(self._updates)
        self._set_current(None)
        self._in_step.forget()
        early_exit.raised_at = exception_in_flight() if is_now else set()
        self._counters[ProgressField.WATCHED] = 0
        if is_now and not early_exit.raised_at:
            self._counters[ProgressField.STEP] = early_exit.step
            self._capturer.note_left()
            with suppress(UsageError):  # the save will say so
                early_exit.capture = self._capture(early_exit).set_aside()
        else:
            self._capturer.note_carried()
        self._updates.leave_step(self._at.step)
        early_exit.would_lose_gradients = self._updates.would_lose_gradients()

    def _send_last_metrics(self) -> None:
        """Send the metrics that have led up to a failure. After a success, `_conclude` does."""
        if not self._launcher.success:
            self._discard_repeated_metrics()
            self._saver.metrics.close()

    def _conclude(self, success: ExitKind) -> None:
        self._finish(success)
        self._saver.metrics.close()

    def _finish(self, success: ExitKind) -> None:
        """The script is about to exit with 0. Save the loop that it has left, if every other rank does the same."""
        self._coverage.check_at_exit()
        if self._catch_up:
            self._catch_up.check_at_exit()
        exit, left_abruptly = success.exit, self._current if success.is_abrupt else None
        if left_abruptly and left_abruptly.thread != threading.get_ident():  # the step goes on meanwhile
            return
        self._leave(self._at.loop, is_now=False)
        if self._early_exit:
            self._exits.save_at_exit(self._early_exit, exit, is_abrupt=bool(left_abruptly))

    def _waited(self, seconds: float) -> None:
        self._counters[ProgressField.WAITED] += seconds

    def _capture(self, stop: EarlyExit | None = None) -> CapturedState:
        return self._capturer.capture(stop, has_left=bool(self._early_exit))
