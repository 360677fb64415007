"""Deciding after each step, together with the other ranks, whether to save and whether to stop."""

import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.elastic.tether import Dial, Tether
from covey.elastic.training import pace, ranks
from covey.elastic.training.buffers import Buffers
from covey.elastic.training.capture import Capture
from covey.elastic.training.pace import Huddle
from covey.elastic.training.restoring import GENERATORS, PLACE, RANKS, Place
from covey.elastic.training.snapshot import Draft
from covey.elastic.training.stopping import Stopping
from covey.elastic.training.world import StoreWorld, World


class Every(NamedTuple):
    """How often the script wants saves. With neither, their cost decides."""

    steps: int | None = None
    seconds: float | None = None


class Saver:
    """The first rank of each node saves all of the state, so that no node matters more than another."""

    def __init__(
        self, ties: Tether, world: World, every: Every, capture: Callable[[], Capture], place: Callable[[], Place]
    ) -> None:
        self._ties, self._world, self._every = ties, world, every
        self._capture, self._place = capture, place
        self._buffers = Buffers(ties.vault) if os.environ["LOCAL_RANK"] == "0" else None
        self._cost, self._size = 0.0, 0
        self._saved_at = self._met_at = time.monotonic()
        self._stride = self._steps_left = 1

    def after_step(self, step: int, stopping: Stopping) -> None:
        self._steps_left -= 1
        is_due = bool(self._every.steps) and not step % (self._every.steps or 1)
        if self._buffers and not self._size:  # only now does the optimiser have its state
            capture = self._capture()
            self._size = self._draft(capture, self._place(), [capture.generators] * self._world.size, []).size
            self._buffers.prepare(self._size)
        if not self._steps_left:
            agreed = self._confer(stopping.asked)
            if agreed.must_stop:
                self.save(is_last=True)
                stopping.leave()
            wait = self._every.seconds or pace.interval(agreed.save_seconds, self._ties.between_failures)
            is_due |= not (self._every.steps or agreed.lacks_buffer) and agreed.unsaved_seconds >= wait
        if is_due:
            self.save()

    def end_loop(self, stopping: Stopping) -> None:
        must_stop = self._confer(stopping.asked).must_stop
        self.save(is_last=True)
        self._stride = self._steps_left = 1
        if must_stop:
            stopping.leave()

    def save(
        self,
        capture: Capture | None = None,
        place: Place | None = None,
        *,
        is_last: bool = False,
        world: StoreWorld | None = None,
    ) -> None:
        """Save the state as it is now, or as it was captured. Every rank has to call this."""
        began = time.monotonic()
        capture, place = capture or self._capture(), place or self._place()
        generators, by_rank = self._compare(capture, world or self._world)
        if self._buffers:
            draft = self._draft(capture, place, generators, by_rank)
            self._buffers.save(draft, place["step"], urgent=is_last or any(self._every))
            self._size = 0 if is_last else draft.size
            if not is_last:
                self._buffers.prepare(draft.size)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began
        self._met_at += self._cost

    def _compare(self, capture: Capture, world: World | StoreWorld) -> tuple[list[bytes], list[Any]]:
        """Every rank's generators and, if their states differ, a snapshot of each rank's own parts."""
        if world.size == 1:
            return [capture.generators], []
        summary = json.dumps([bool(self._buffers), ranks.checksums_of(capture.states)]).encode()
        said = [one.split(b"\n", 1) for one in world.gathered(summary + b"\n" + capture.generators)]
        saves, checksums = zip(*(json.loads(summary) for summary, _ in said), strict=True)
        parts = ranks.own_parts(capture.states, checksums)
        receivers = [rank for rank, is_saver in enumerate(saves) if is_saver]
        return [drawn for _, drawn in said], world.collected(Draft(parts), receivers) if parts else []

    def _draft(self, capture: Capture, place: Place, generators: list[bytes], by_rank: list[Any]) -> Draft:
        ours = {PLACE: place, GENERATORS: generators, RANKS: by_rank}
        return Draft(capture.states | ours, self._ties.invocation.arguments)

    def _confer(self, must_stop: bool) -> Huddle:
        now, lacks_buffer = time.monotonic(), bool(self._buffers and not self._buffers.is_ready())
        ours = Huddle(must_stop, lacks_buffer, (now - self._met_at) / self._stride, now - self._saved_at, self._cost)
        agreed = Huddle(*self._world.greatest(ours))
        self._stride = self._steps_left = pace.next_stride(self._stride, agreed.step_seconds)
        self._met_at = time.monotonic()
        self._ties.board.dials[Dial.WAITED] += self._met_at - now
        return agreed
