"""How far a script has got: its step, its loop and the place in it, and its saves since that loop."""

from dataclasses import dataclass, field
from typing import Any

from covey.elastic.training.data.source import Bookmark, LoopSource
from covey.elastic.training.loop.call_sites import CallSite
from covey.elastic.training.loop.leaving import EarlyExit
from covey.elastic.training.saving.restoring import LoopPosition, Restorer


@dataclass
class ScriptPosition:
    """The live form of a snapshot's `LoopPosition`, which describes most of these fields."""

    job: str
    hyperparameters: dict[str, Any]
    parameters: dict[str, str]
    step: int = 0
    loop: int = -1
    first_step: int = 0
    kind: str = ""
    shape: list[Any] = field(default_factory=lambda: [0, ""])
    calls: list[tuple[int, int]] = field(default_factory=list)
    source: int = 0
    bookmark: Bookmark = field(default_factory=Bookmark)
    is_finished: bool = True
    is_over: bool = False
    saves: dict[str, Any] | None = None
    at_loop_end: dict[str, Any] | None = None  # the state's small entries, as the latest loop ended
    variables: dict[str, Any] = field(default_factory=dict)  # that the loops carried, as the latest one ended
    numbers: dict[int, dict[str, Any]] = field(default_factory=dict)  # that loops have left, by their calls' lines

    def enter_loop(self, number: int, source: LoopSource, call: CallSite) -> None:
        """Move to the start of a loop."""
        self.calls.append((call.lines, call.counters))
        self.first_step = self.step
        self.loop, self.kind, self.shape, self.source = number, source.kind, source.shape, call.source
        self.move(source.start, is_finished=False)

    def move(self, bookmark: Bookmark, *, is_finished: bool) -> None:
        """Move to a place in the loop."""
        self.bookmark, self.is_finished, self.is_over = bookmark, is_finished, False
        self.saves = self.at_loop_end = None

    def note_save(self, call: CallSite) -> None:
        """Count a call of `state.save()` outside loops."""
        here, before = [call.lines, call.counters], self.saves or {}
        self.saves = {"first": before.get("first", here), "last": here, "count": before.get("count", 0) + 1}

    def move_to_save(self, restorer: Restorer) -> None:
        """Move to where a snapshot was taken by `state.save()`, outside loops."""
        place = restorer.place
        self.loop, self.kind, self.shape = place["loop"], place["kind"], place["shape"]
        self.calls, self.source = list(place["calls"]), place["source"]
        self.bookmark, self.is_finished, self.is_over = restorer.bookmark(), place["is_finished"], place["is_over"]
        self.saves, self.at_loop_end = place["saves"], restorer.loop_end()
        self.variables = restorer.variables("in_loop")

    def stored(self, early_exit: EarlyExit | None = None) -> LoopPosition:
        """Return this as a snapshot holds it, or as it would be if the step in hand went no further."""
        return LoopPosition(
            loop=self.loop,
            shape=self.shape,
            step=early_exit.step if early_exit else self.step,
            position=list((early_exit or self).bookmark.position),
            is_over=self.is_over,
            job=self.job,
            hyperparameters=self.hyperparameters,
            parameters=self.parameters,
            kind=self.kind,
            first_step=self.first_step,
            is_finished=early_exit.is_at_end if early_exit else self.is_finished,
            calls=list(self.calls),
            source=self.source,
            saves=self.saves,
        )
