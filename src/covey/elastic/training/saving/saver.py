"""Deciding after each step, together with the other ranks, whether to save and whether to stop."""

import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.progress import ProgressField
from covey.elastic.training.metrics import MetricsBuffer
from covey.elastic.training.resharding import parts, refusals
from covey.elastic.training.saving import pace, ranks
from covey.elastic.training.saving.buffers import BufferClient
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.saving.pace import SaveVote
from covey.elastic.training.saving.restoring import GENERATORS, PLACE, RANKS, LoopPosition
from covey.elastic.training.sharding.optimizers import is_sharded
from covey.elastic.training.snapshot import PartsSummary, SnapshotPlan
from covey.elastic.training.stopping import StopSignals
from covey.elastic.training.world import Collectives, StoreCollectives


class SaveInterval(NamedTuple):
    """How often the script wants saves. With neither, their cost decides."""

    steps: int | None = None
    seconds: float | None = None


class _RankSummary(NamedTuple):
    """What each rank tells the others at a save."""

    saves_common: bool
    checksums: ranks.Checksums
    is_sharded: bool
    part_size: int
    layout: int  # a checksum of how its DTensors are sharded
    scattered: dict[str, list[Any]]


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
        self._buffers = BufferClient(launcher.buffer_channel)
        self._saves_common = os.environ["LOCAL_RANK"] == "0"
        self._has_peers = os.environ["GROUP_WORLD_SIZE"] != "1"
        self._is_sharded = self._is_prepared = False
        self.metrics = MetricsBuffer(launcher.channel, world)
        self._cost = 0.0
        self._saved_at = self._voted_at = time.monotonic()
        self._stride = self._steps_left = 1
        self.is_due = False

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
        agreed = self._vote(stopping.asked, is_accumulating)
        wait = self._every.seconds or pace.interval(agreed.save_seconds, self._launcher.between_failures)
        self.is_due |= not (self._every.steps or agreed.lacks_buffer) and agreed.unsaved_seconds >= wait
        if agreed.is_accumulating:
            if agreed.must_stop:
                self._stride = self._steps_left = 1
        elif agreed.must_stop:
            self.save(is_last=True)
            stopping.leave()
        elif self.is_due:
            self.save()

    def end_loop(self, stopping: StopSignals, *, is_accumulating: bool = False) -> bool:
        """Save at the end of a loop, and exit if any rank was asked to stop. Return whether it has saved.

        The save is put off if any rank `is_accumulating` gradients, which the next loop may use.
        """
        agreed = self._vote(stopping.asked, is_accumulating)
        self.is_due = True
        if not agreed.is_accumulating:
            self.save(is_last=True)
        self._stride = self._steps_left = 1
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
        began = time.monotonic()
        self.metrics.pool(world)
        capture, place = capture or self._capture(), place or self._place()
        common, part = self._plans(capture, place, world or self._world)
        size = self._buffers.take(common, part)
        if part and self._has_peers:
            # The buffers still hold the save before last. A node lends them only once it has a copy of its neighbour's
            # last parts, so when all ranks have theirs, that save is no longer needed.
            (world or self._world).greatest([0])
        self._buffers.save(common, part, place["step"], urgent=is_last or is_urgent or any(self._every))
        self._is_prepared = not is_last
        if size and not is_last:
            self._buffers.prepare(size)
        self._saved_at = time.monotonic()
        self._cost, self.is_due = self._saved_at - began, False
        self._voted_at += self._cost

    def _prepare(self) -> None:
        """Ask for a buffer for the first save, if this rank has anything to save."""
        self._is_prepared, capture, size = True, self._capture(), 0
        if self._saves_common:
            size += SnapshotPlan(capture.states | {GENERATORS: [capture.generators] * self._world.size}).size
        if self._is_sharded or is_sharded(capture.states):
            size += parts.plan_part(SnapshotPlan(capture.states).shards, self._world.size).size
        if size:
            self._buffers.prepare(size)

    def _plans(
        self, capture: CapturedState, place: LoopPosition, world: Collectives | StoreCollectives
    ) -> tuple[SnapshotPlan | None, SnapshotPlan | None]:
        """Compare the ranks' states, and lay out the common part and this rank's own, as far as it saves them."""
        self._is_sharded = self._is_sharded or is_sharded(capture.states)
        listed = SnapshotPlan(capture.states if self._is_sharded else {})
        part = parts.plan_part(listed.shards, world.size)
        checksums = ranks.checksums_of(capture.states) if world.size > 1 else {}
        layout = parts.layout_checksum(listed.shards)
        ours = _RankSummary(self._saves_common, checksums, self._is_sharded, part.size, layout, listed.scattered)
        said = [one.split(b"\n", 1) for one in world.gathered(json.dumps(ours).encode() + b"\n" + capture.generators)]
        summaries = [_RankSummary(*json.loads(summary)) for summary, _ in said]
        if any(summary.layout != layout for summary in summaries):
            refusals.refuse_layouts(listed.shards, world)
        self._is_sharded = any(summary.is_sharded for summary in summaries)
        differing = ranks.own_parts(capture.states, [one.checksums for one in summaries]) if checksums else {}
        receivers = [rank for rank, summary in enumerate(summaries) if summary.saves_common]
        by_rank = world.collected(SnapshotPlan(differing, named_as=listed), receivers) if differing else []
        common = None
        if self._saves_common:
            beside = {PLACE: place, GENERATORS: [drawn for _, drawn in said], RANKS: by_rank}
            all_parts = _all_parts(summaries) if self._is_sharded else None
            common = SnapshotPlan(capture.states | beside, self._launcher.invocation.arguments, all_parts, listed)
        return common, part if self._is_sharded else None

    def _vote(self, must_stop: bool, is_accumulating: bool = False) -> SaveVote:
        now, lacks_buffer = time.monotonic(), self._buffers.is_awaited()
        ours = SaveVote(
            must_stop,
            is_accumulating,
            lacks_buffer,
            (now - self._voted_at) / max(self._stride - self._steps_left, 1),
            now - self._saved_at,
            self._cost,
        )
        agreed = SaveVote(*self._world.greatest(ours))
        self._stride = self._steps_left = pace.next_stride(self._stride, agreed.step_seconds)
        self._voted_at = time.monotonic()
        self._launcher.progress.values[ProgressField.WAITED] += self._voted_at - now
        return agreed


def _all_parts(summaries: list[_RankSummary]) -> PartsSummary:
    scattered = {
        name: sorted((entry for summary in summaries for entry in summary.scattered[name]), key=lambda entry: entry[0])
        for name in summaries[0].scattered
    }
    return PartsSummary([summary.part_size for summary in summaries], scattered)
