"""Deciding after each step, together with the other ranks, whether to save and whether to stop."""

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.progress import ProgressField
from covey.elastic.training.metrics import MetricsBuffer
from covey.elastic.training.resharding.parts import PartPlan
from covey.elastic.training.resharding.row_area import RowLayout
from covey.elastic.training.saving import pace
from covey.elastic.training.saving.buffers import BufferClient
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.saving.comparison import StateComparison
from covey.elastic.training.saving.pace import SaveVote
from covey.elastic.training.saving.restoring import GENERATORS, LoopPosition
from covey.elastic.training.sharding.optimizers import is_sharded
from covey.elastic.training.snapshot import SnapshotPlan
from covey.elastic.training.stopping import StopSignals
from covey.elastic.training.world import Collectives, StoreCollectives


class SaveInterval(NamedTuple):
    """How often the script wants saves. With neither, their cost decides."""

    steps: int | None = None
    seconds: float | None = None


class Saver:
    """Decides when to save, and saves.

    The first rank of each node saves all that is not sharded, so any node can be lost. Each rank saves its own shards.
    """

    def __init__(
        self,
        launcher: LauncherConnection,
        world: Collectives,
        every: SaveInterval,
        capture: Callable[[], CapturedState],
        place: Callable[[], LoopPosition],
    ) -> None:
        self._launcher, self._world, self._every = launcher, world, every
        self._capture, self._place = capture, place
        self._saves_common = os.environ["LOCAL_RANK"] == "0"
        self._has_peers = os.environ["GROUP_WORLD_SIZE"] != "1"
        self._buffers = BufferClient(launcher.buffer_channel, has_peers=self._has_peers)
        self._layout = RowLayout(world.rank)
        self._is_sharded = self._is_prepared = False
        self.metrics = MetricsBuffer(launcher.channel, world)
        self._cost = 0.0
        self._saved_at = self._voted_at = time.monotonic()
        self._longest_stride = self._stride = self._steps_left = 1  # from one vote to the next
        self.is_due = self._expects_save = False

    def after_step(self, step: int, stopping: StopSignals, *, is_accumulating: bool = False) -> None:
        """Save if a save is due. If the ranks vote to stop, save and exit. Every rank has to call this.

        Both are put off while any rank `is_accumulating` gradients.
        """
        self._steps_left -= 1
        self.is_due |= bool(self._every.steps) and not step % (self._every.steps or 1)
        self.metrics.after_step(step)
        if not self._is_prepared:  # only now does the optimiser have its state
            self._prepare()
        if self._steps_left and not self.is_due:
            return
        agreed, comparison = self._vote(stopping.asked, is_accumulating)
        wait = self._every.seconds or pace.interval(agreed.save_seconds, self._launcher.between_failures)
        is_timed = not (self._every.steps or agreed.lacks_buffer)
        self.is_due |= is_timed and (comparison is not None or agreed.unsaved_seconds >= wait)
        is_saving = (self.is_due or agreed.must_stop) and not agreed.is_accumulating
        if is_saving:
            comparison = comparison or self._compare(self._capture(), self._world)
            self._write(comparison, self._place(), is_last=bool(agreed.must_stop), is_urgent=False)
            if agreed.must_stop:
                stopping.leave()
        can_foresee = is_timed and not agreed.is_accumulating and bool(agreed.save_seconds or self._every.seconds)
        seconds_to_save = wait if is_saving else wait - agreed.unsaved_seconds
        self._plan_next_vote(agreed.step_seconds, seconds_to_save if can_foresee else math.inf)
        if agreed.must_stop:  # as soon as the gradients have been used
            self._stride = self._steps_left = 1

    def end_loop(self, stopping: StopSignals, *, is_accumulating: bool = False) -> bool:
        """Save at the end of a loop, and exit if any rank was asked to stop. Return whether it has saved.

        The save is put off if any rank `is_accumulating` gradients, which the next loop may use.
        """
        self._expects_save = False
        agreed, _ = self._vote(stopping.asked, is_accumulating)
        self.is_due = True
        if not agreed.is_accumulating:
            self.save(is_last=True)
        self._longest_stride = self._stride = self._steps_left = 1
        if agreed.must_stop:
            stopping.leave()
        return not agreed.is_accumulating

    def save(
        self,
        capture: CapturedState | None = None,
        place: LoopPosition | None = None,
        *,
        is_last: bool = False,
        is_urgent: bool = False,
        world: StoreCollectives | None = None,
    ) -> None:
        """Save the state as it is now, or as it was captured. Every rank has to call this."""
        comparison = self._compare(capture or self._capture(), world or self._world)
        self._write(comparison, place or self._place(), is_last=is_last, is_urgent=is_urgent)

    def _prepare(self) -> None:
        """Ask for a buffer for the first save, if this rank has anything to save."""
        self._is_prepared, capture = True, self._capture()
        common = part = None
        if self._saves_common:
            common = SnapshotPlan(capture.states | {GENERATORS: [capture.generators] * self._world.size})
        if self._is_sharded or is_sharded(capture.states):
            part = PartPlan.of(SnapshotPlan(capture.states), self._world.size, self._layout)
        self._buffers.prepare(common, part)

    def _compare(
        self, capture: CapturedState, world: Collectives | StoreCollectives, vote: SaveVote | None = None
    ) -> StateComparison:
        self._is_sharded = self._is_sharded or is_sharded(capture.states)
        return StateComparison(
            capture,
            world,
            self._layout,
            saves_common=self._saves_common,
            is_sharded=self._is_sharded,
            has_metrics=self.metrics.has_unpooled,
            vote=vote,
        )

    def _write(self, comparison: StateComparison, place: LoopPosition, *, is_last: bool, is_urgent: bool) -> None:
        """Save what has been compared. Every rank has to call this."""
        began, world = time.monotonic(), comparison.world
        if comparison.has_metrics:
            self.metrics.pool(world)
        common, part = comparison.plans(place, self._launcher.invocation.arguments)
        self._buffers.take(common, part)
        if part and self._has_peers:
            # The buffers still hold the save before last. A node lends them only once it has a copy of its neighbour's
            # last parts, so when all ranks have theirs, that save is no longer needed.
            world.greatest([0])
        self._buffers.save(common, part, place["step"], urgent=is_last or is_urgent or any(self._every))
        self._is_prepared = not is_last
        if not is_last:
            self._buffers.prepare(common, part)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began + comparison.own_seconds
        self._voted_at += self._saved_at - began
        self.is_due = self._expects_save = False

    def _vote(self, must_stop: bool, is_accumulating: bool) -> tuple[SaveVote, StateComparison | None]:
        """Return what the ranks agree on. If a save is expected, they compare their states in the same collective."""
        now, lacks_buffer = time.monotonic(), self._buffers.is_awaited()
        ours = SaveVote(
            must_stop,
            is_accumulating,
            lacks_buffer,
            (now - self._voted_at) / max(self._stride - self._steps_left, 1),
            now - self._saved_at,
            self._cost,
        )
        comparison = self._compare(self._capture(), self._world, ours) if self._expects_save else None
        agreed = comparison.agreed() if comparison else SaveVote(*self._world.greatest(ours))
        self._expects_save, self._voted_at = False, time.monotonic()
        waited = self._voted_at - now - (comparison.own_seconds if comparison else 0)
        self._launcher.progress.values[ProgressField.WAITED] += waited
        return agreed, comparison

    def _plan_next_vote(self, step_seconds: float, seconds_to_save: float) -> None:
        """Put the next vote at the step at which a save will be due, if that is soon enough."""
        self._longest_stride = pace.next_stride(self._longest_stride, step_seconds)
        steps_to_save = seconds_to_save / max(step_seconds, pace.LEAST_STEP_SECONDS)
        self._expects_save = steps_to_save <= self._longest_stride
        stride = max(math.ceil(steps_to_save), 1) if self._expects_save else self._longest_stride
        self._stride = self._steps_left = stride
