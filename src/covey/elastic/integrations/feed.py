"""Saving a trainer between its optimiser steps, and giving it its batches from where it was."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from covey.core.errors import UsageError
from covey.elastic import launcher_connection
from covey.elastic.training.data import prepared
from covey.elastic.training.data.order import DataPosition
from covey.elastic.training.data.source import Bookmark, LoopSource, LoopStep
from covey.elastic.training.loop.call_sites import CallSite
from covey.elastic.training.loop.leaving import StepIterator
from covey.elastic.training.loop.runner import LoopRunner
from covey.elastic.training.state import State
from covey.elastic.training.world import Collectives

# The key, in the state dict of a trainer's progress, of what only its own rank may get.
OWN = "covey:own"
_THE_ONLY_LOOP = CallSite(0, 0, 0, is_in_while=False)


def has_snapshot() -> bool:
    """Whether this start of the script goes on from a save."""
    return bool(launcher_connection.current and launcher_connection.current.snapshot is not None)


def once_only(method: str) -> UsageError:
    """The error for a trainer that is asked to train a second time."""
    return UsageError(
        f"an attached trainer can {method}() only once, since a restart could not tell the calls apart; "
        "attach it just before its last training, or launch each as a job of its own"
    )


def check_parts(trainer: Any, package: str, paths: Iterable[str], releases: str) -> None:
    """Refuse a release that lacks one of the private parts that are used, each a path of attributes from `trainer`."""
    for path in paths:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            raise other_release(package, f"has no {path}", releases) from None


def other_release(package: str, fault: str, releases: str) -> UsageError:
    """The error for a release that does not fit. `releases` are those that are known to."""
    return UsageError(
        f"elastic.attach cannot restore the Trainer of {package} {sys.modules[package].__version__}, which {fault}; "
        f"install '{package}{releases}', or leave elastic.attach out and resume from its own checkpoints"
    )


class UpdateSource(LoopSource):
    """A step for each of a trainer's optimiser steps, until it `is_over`. The place in the data is saved apart."""

    kind = "attach"

    def __init__(self) -> None:
        self.shape, self.terms = [0, ""], {}
        self.is_over = False
        self.samples = 0  # that the trainer has taken since the step before

    def steps(self, first: int) -> Iterator[LoopStep]:
        """Yield steps that hold nothing."""
        while not self.is_over:
            samples, self.samples = self.samples, 0
            yield LoopStep(None, Bookmark(), Bookmark(), samples, is_last=False)


class EpochPlace:
    """Which epoch a trainer is in, and how far it has got there."""

    def __init__(self) -> None:
        self.epoch = 0
        self.bookmark: Bookmark | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the place. The end of one epoch is the start of the next."""
        if self.bookmark and not self.bookmark.position.epoch:
            return {"epoch": self.epoch, "offset": self.bookmark.position.offset, "cursor": self.bookmark.cursor}
        return {"epoch": self.epoch + bool(self.bookmark), "offset": 0, "cursor": None}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go to a saved place."""
        self.epoch = saved["epoch"]
        self.bookmark = Bookmark(DataPosition(0, saved["offset"]), saved["cursor"]) if saved["cursor"] else None


class AttachedState(State):
    """The State of a trainer: its `progress`, its `place` in the data, and its model, optimisers and schedulers."""

    def __init__(self, objects: Mapping[str, Any], progress: Any, place: EpochPlace, save_every: Any) -> None:
        rules = {"trainer": _for_rank, "data": _for_rank}
        super().__init__(save_every=save_every, on_resize=rules, **objects, trainer=progress, data=place)
        self._as_restored = self._version() if has_snapshot() else None
        assert launcher_connection.current
        launcher_connection.current.on_success = None  # a trainer that is left early is in the middle of a step

    @property
    def runner(self) -> LoopRunner:
        """What runs and saves its loop."""
        assert isinstance(self._loops, LoopRunner)
        return self._loops

    @property
    def world(self) -> Collectives:
        """Its collective operations."""
        return self._world

    def undo_changes(self) -> None:
        """Restore it again if the trainer's hooks have changed it, as by initialising weights when training begins."""
        if self._as_restored and self._world.greatest([self._as_restored != self._version()])[0]:
            self.runner.load_again()

    def _version(self) -> object:
        objects = {name: one for name, one in self._contents.objects.items() if name not in ("trainer", "data")}
        return replace(replace(self._contents, objects=objects).capture(), generators=b"").version()


def _for_rank(states: list[dict[str, Any]], rank: int, size: int) -> dict[str, Any]:
    """A new rank gets rank 0's, as from the trainer's own checkpoints, but for the totals that are each rank's own."""
    return states[rank] if rank < len(states) else {key: value for key, value in states[0].items() if key != OWN}


class BatchFeed:
    """Gives a trainer the batches of each epoch. It restores the trainer's objects as it is made.

    It saves only as the trainer asks for the first batch after an optimiser step. By then that step's logging,
    evaluation and checkpoint are done, and no gradient is pending. `count_updates` returns the trainer's global step.
    """

    def __init__(
        self, objects: Mapping[str, Any], progress: Any, save_every: Any, count_updates: Callable[[], int]
    ) -> None:
        self.place = EpochPlace()
        self.done = 0  # batches of this epoch, as if all of it had been at this number of workers
        self._state = AttachedState(objects, progress, self.place, save_every)
        self._count_updates, self._updates = count_updates, -1
        self._source = UpdateSource()
        self._batches: Iterator[LoopStep] = iter(())
        self._next: LoopStep | None = None
        self._loop: StepIterator | None = None
        self._after_save: Callable[[], None] | None = None

    @property
    def has_begun(self) -> bool:
        """Whether an epoch has begun since the script started."""
        return self._loop is not None

    @property
    def ends_epoch(self) -> bool:
        """Whether the epoch has had its last batch."""
        return bool(self.place.bookmark and self.place.bookmark.position.epoch)

    def undo_changes(self) -> None:
        """Undo what the hooks that a restart has run again have done to the model, optimisers and schedulers."""
        if not self.has_begun:
            self._state.undo_changes()

    def begin_epoch(self, loader: Any, epoch: int, skipped: int = 0) -> None:
        """Begin an epoch, at the saved place if that lies in it, or else after `skipped` batches."""
        self._close_epoch()
        source = prepared.source_of(loader, 1, self._state.world, is_saved=True)
        self._state.world.check_same("the trainer's DataLoader", source.terms)
        if not self.has_begun and self.place.bookmark and self.place.epoch == epoch:
            source.resume(self.place.bookmark)
        elif skipped:
            source.resume(Bookmark(DataPosition(0, skipped), source.start.cursor))
        self.place.epoch, self.place.bookmark = epoch, source.start
        self._source.is_slow_to_start = source.is_slow_to_start
        self._complete_update()
        self._batches = source.steps(0)
        for step in self._batches:
            self._next, self.done = step, _batches_before(step, source)
            if self.done >= skipped:  # a stream has to be read up to there
                return
        self._next, self.place.bookmark = None, Bookmark(DataPosition(1))

    def __iter__(self) -> "BatchFeed":
        return self

    def __next__(self) -> Any:
        if self.ends_epoch:
            raise StopIteration
        if self._next is None:
            self._complete_update()
        step, self._next = self._next or next(self._batches), None
        self.place.bookmark = step.end
        self.done += 1
        self._source.samples += step.samples
        return step.item

    def save_soon(self, then: Callable[[], None]) -> None:
        """Save after the step in hand. Only `then` may the trainer delete checkpoints, which the save before names."""
        self._state.runner.save_soon()
        self._after_save = then

    def holds_on_rank_zero(self, fact: bool) -> bool:
        """Return rank 0's `fact`. Every rank has to call this."""
        return bool(self._state.world.greatest([fact and not self._state.world.rank])[0])

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record those of a trainer's metrics that are single numbers."""
        found = {name: value for name, value in metrics.items() if _is_number(value) and name != "step"}
        if found:
            self._state.log(found)

    def finish(self) -> None:
        """Save the trainer, which has done its last step."""
        self._close_epoch()
        self._source.is_over = True
        next(self._begun(), None)
        self._follow_save()

    def close(self) -> None:
        """Stop saving. A step in hand may be half done, and does not count."""
        self._close_epoch()
        self._state.runner.abandon()
        if self._loop:
            self._loop.close()

    def _complete_update(self) -> None:
        if self._updates != self._count_updates():
            self._updates = self._count_updates()
            next(self._begun())
            self._follow_save()

    def _follow_save(self) -> None:
        if self._after_save and not self._state.runner.is_save_due:
            action, self._after_save = self._after_save, None
            action()

    def _begun(self) -> StepIterator:
        """Beginning the loop restores the random generators, so it waits until the trainer's set-up has drawn."""
        if self._loop is None:
            self._state.runner.count_from(self._count_updates())  # as from the trainer's own checkpoint
            self._loop = self._state.runner.begin(lambda _: self._source, _THE_ONLY_LOOP)
        return self._loop

    def _close_epoch(self) -> None:
        self._batches, self._next = iter(()), None


def _batches_before(step: LoopStep, source: LoopSource) -> int:
    """After a resize a source counts only what is left of the epoch, where a trainer counts back from its end."""
    cursor = step.end.cursor or {}
    length: int = source.terms.get("the number of batches in an epoch") or 0
    if not step.end.position.offset:
        return length - 1 if length else step.start.position.offset
    before = step.end.position.offset - 1
    if "done" not in cursor:
        return before
    _, replicas, batch_size = cursor["layout"]
    return max(int(before + length - math.ceil((source.shape[0] - cursor["done"]) / (replicas * batch_size))), 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
