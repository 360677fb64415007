"""The first half of a save: the ranks compare their states, and so find out what each has to write."""

import json
import time
from typing import Any, NamedTuple

from covey.core.secrets.arguments import Arguments
from covey.elastic.training.resharding import parts, refusals
from covey.elastic.training.resharding.parts import PartPlan
from covey.elastic.training.resharding.row_area import RowLayout
from covey.elastic.training.saving import ranks
from covey.elastic.training.saving.capture import CapturedState
from covey.elastic.training.saving.pace import SaveVote
from covey.elastic.training.saving.restoring import GENERATORS, PLACE, RANKS, LoopPosition
from covey.elastic.training.snapshot import PartsSummary, SnapshotPlan
from covey.elastic.training.world import Collectives, StoreCollectives


class _RankSummary(NamedTuple):
    """What each rank tells the others at a save."""

    saves_common: bool
    checksums: ranks.Checksums
    part_size: int
    layout: int  # a checksum of how its DTensors are sharded
    scattered: dict[str, list[Any]]
    has_metrics: bool
    vote: SaveVote | None


class StateComparison:
    """Compares this rank's state with the others', in one collective. Every rank has to make one.

    A collective costs as much as saving a small model, so this one also carries the ranks' votes, if they have any.
    """

    def __init__(
        self,
        capture: CapturedState,
        world: Collectives | StoreCollectives,
        layout: RowLayout,
        *,
        saves_common: bool,
        is_sharded: bool,
        has_metrics: bool,
        vote: SaveVote | None,
    ) -> None:
        began = time.monotonic()
        self._capture, self.world = capture, world
        self._listed = SnapshotPlan(capture.states) if is_sharded else None
        shards = self._listed.shards if self._listed else {}
        self._part = PartPlan.of(self._listed, world.size, layout) if self._listed else None
        self._ours = _RankSummary(
            saves_common,
            ranks.checksums_of(capture.states) if world.size > 1 else {},
            self._part.size if self._part else 0,
            parts.layout_checksum(shards),
            self._listed.scattered if self._listed else {},
            has_metrics,
            vote,
        )
        self.own_seconds = time.monotonic() - began  # without the wait for other ranks
        said = world.gathered(json.dumps(self._ours).encode() + b"\n" + capture.generators)
        summaries, self._generators = zip(*(one.split(b"\n", 1) for one in said), strict=True)
        self._summaries = [_RankSummary(*json.loads(summary)) for summary in summaries]
        if any(summary.layout != self._ours.layout for summary in self._summaries):
            refusals.refuse_layouts(shards, world)
        self.has_metrics = any(summary.has_metrics for summary in self._summaries)

    def agreed(self) -> SaveVote:
        """Return the greatest of each field of the ranks' votes."""
        votes = [summary.vote for summary in self._summaries if summary.vote]
        return SaveVote(*map(max, zip(*votes, strict=True)))

    def plans(self, place: LoopPosition, arguments: Arguments) -> tuple[SnapshotPlan | None, PartPlan | None]:
        """Lay out the common part and this rank's own, as far as it saves them. Every rank has to call this."""
        states, summaries = self._capture.states, self._summaries
        differing = ranks.own_parts(states, [one.checksums for one in summaries]) if self._ours.checksums else {}
        receivers = [rank for rank, summary in enumerate(summaries) if summary.saves_common]
        by_rank = self.world.collected(SnapshotPlan(differing, named_as=self._listed), receivers) if differing else []
        common = None
        if self._ours.saves_common:
            beside = {PLACE: place, GENERATORS: list(self._generators), RANKS: by_rank}
            common = SnapshotPlan(states | beside, arguments, self._all_parts(), self._listed)
        return common, self._part

    def _all_parts(self) -> PartsSummary | None:
        if not self._part:
            return None
        summaries = self._summaries
        scattered = {
            name: sorted((entry for one in summaries for entry in one.scattered[name]), key=lambda entry: entry[0])
            for name in summaries[0].scattered
        }
        return PartsSummary([summary.part_size for summary in summaries], scattered)
