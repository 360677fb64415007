"""Following the optimisers' updates, to tell whether a step has trained and whether it has left gradients pending."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.core.errors import UsageError
from covey.elastic.training import accelerated
from covey.elastic.training.saving.gradients import is_savable, named_weights
from covey.elastic.training.sharding import gradients
from covey.elastic.training.sharding.dtensors import is_dtensor
from covey.elastic.training.sharding.rows import KeyedRows, update_watchers

_MOST_PIECES = 1024  # steps of a loop that make up one of an optimiser
_NUMBERS = itertools.count()

# Which tensor a gradient is, and how often it has been written to.
_Version: TypeAlias = tuple[int, int]


class UpdateTracker:
    """Watches every optimiser and table in this process. `on_update` gets each that steps, with the step in hand.

    A table is known by its keyed rows, and `tables` has those of the State's.
    """

    def __init__(
        self, objects: Mapping[str, Any], tables: Sequence[KeyedRows], on_update: Callable[[Any, int | None], None]
    ) -> None:
        self._on_update, self._tables = on_update, tables
        self._passes: object = None  # the backward passes that the tables had pending, after the latest step
        self._steps_pending = 0  # in a row, that have left a table with gradients
        self._steps_alone = 0  # in which tables have stepped since an optimiser last did
        self._optimizers = [one for one in objects.values() if isinstance(one, torch.optim.Optimizer)]
        self._step: int | None = None  # that the script is in
        self._trained_in: int | None = None  # the latest step in which an optimiser has stepped
        self.steps_outside = 0  # of the State's first optimiser or, if it has none, of its table that stepped first
        self._counted: Any = next(iter(self._optimizers), None)
        self._objects = objects
        self._gradient: _Version | None = None  # of one gradient, after the latest step
        self._unreduced: _Version | None = None  # the same, of one that FSDP2 keeps to itself
        self._used = dict[Any, _Version | None]()  # of one of each optimiser's gradients, at its latest update
        self._has_accumulated = False
        self.is_accumulating = False  # the latest step has left gradients, and no optimiser has stepped since
        self._fsdp_groups = gradients.parameter_groups(objects.values())

    def watch(self) -> None:
        """Begin to watch, once the objects have been restored."""
        register_optimizer_step_post_hook(self._note_update)
        update_watchers.append(self._note_update)

    def begin_loop(self) -> None:
        """Note the gradients that a loop begins with, which a restart may have loaded."""
        self._gradient, self._unreduced, self._passes = self._versions()
        self.is_accumulating = self.is_accumulating or bool(self.pending_gradients())

    def leave_step(self, step: int) -> None:
        """Note that the script has left its loop in this step."""
        self.is_accumulating |= not self.has_stepped_in(step) and self.has_grown()

    def end_step(self, step: int, first: int) -> None:
        """Find out whether this step leaves the script accumulating. Its loop began with the step `first`."""
        self._check_tables_step()
        if self._trained_in == step:
            self._gradient, self._passes = self._gradient_version(), self._pending_passes()
            self.is_accumulating = self._has_gradients_left()
            return
        is_between_updates = self._trained_in is not None and max(first, step - _MOST_PIECES) <= self._trained_in
        has_grown = self.has_grown()
        self._has_accumulated |= has_grown
        self.is_accumulating = is_between_updates or has_grown or self.would_lose_gradients()
        self._gradient, self._unreduced, self._passes = self._versions()

    def has_grown(self) -> bool:
        """Whether there has been a backward pass in the step in hand."""
        now, before = self._versions(), (self._gradient, self._unreduced, self._passes)
        return any(one not in (None, other) for one, other in zip(now, before, strict=True))

    def would_lose_gradients(self) -> bool:
        """Whether the script is accumulating gradients that a snapshot cannot hold."""
        return bool(self._pending_passes()) or (self.is_accumulating and self._has_unsavable_gradients())

    def pending_gradients(self) -> dict[str, Any]:
        """Return the gradients that no optimiser has used yet, by their weights' names, as far as they can be saved."""
        weights = {weight for one in self._unused() for weight in _weights(one) if is_savable(weight.grad)}
        if not any(weight.grad.any() for weight in weights):
            return {}
        return {name: weight.grad for name, weight in named_weights(self._objects).items() if weight in weights}

    def note_step(self, step: int | None) -> None:
        """Note which step the script is in, or None if it is in none."""
        self._step = step

    def has_stepped_in(self, step: int) -> bool:
        """Whether an optimiser has stepped in this step of a loop."""
        return self._trained_in == step

    def has_worked_in(self, step: int) -> bool:
        """Whether the step in hand has had a backward pass or an update."""
        return self.has_stepped_in(step) or self.has_grown()

    def has_trained_in(self, step: int, *, is_first: bool) -> bool:
        """Whether a step that the script has left counts, which it does not before its optimiser has stepped."""
        if self._has_accumulated:  # then its backward pass is enough
            return self.has_worked_in(step)
        if is_first and (self._optimizers or self._tables):
            return self.has_stepped_in(step)
        return is_first or self._trained_in != step - 1

    def _has_gradients_left(self) -> bool:
        """Whether a save has to wait in spite of an update. Tables and optimisers may step at different rates."""
        is_between_updates = 0 < self._steps_alone <= _MOST_PIECES
        return bool(self._pending_passes()) or (is_between_updates and self._has_unsavable_gradients())

    def _has_unsavable_gradients(self) -> bool:
        if accelerated.is_accumulating():
            return True
        found = (weight.grad for one in self._unused() for weight in _weights(one) if weight.grad is not None)
        return gradients.unreduced_gradient(self._fsdp_groups) is not None or not all(map(is_savable, found))

    def _unused(self) -> Iterator[Any]:
        """The optimisers whose gradients have changed since they last stepped."""
        for optimizer in self._optimizers:
            if _version_of(_first_gradient(optimizer)) not in (None, self._used.get(optimizer)):
                yield optimizer

    def _versions(self) -> tuple[_Version | None, _Version | None, object]:
        unreduced = gradients.unreduced_gradient(self._fsdp_groups)
        return self._gradient_version(), _version_of(unreduced), self._pending_passes()

    def _pending_passes(self) -> list[int | None] | None:
        passes = [rows.pending for rows in self._tables]
        return passes if any(passes) else None

    def _check_tables_step(self) -> None:
        """Saves wait while a table has gradients, and would do so for ever if it never stepped."""
        self._steps_pending = self._steps_pending + 1 if self._pending_passes() else 0
        if self._steps_pending > _MOST_PIECES:
            raise UsageError(
                f"a table has had unused gradients for {_MOST_PIECES:,} steps, and nothing can be saved while it does; "
                "call table.step() after the backward pass, or freeze the table"
            )

    def _gradient_version(self) -> _Version | None:
        for optimizer in self._optimizers:
            gradient = _first_gradient(optimizer)
            if gradient is not None:
                return _version_of(gradient)
        return None

    def _note_update(self, optimizer: Any, *_: object) -> None:
        if self._counted is None and optimizer in self._tables:
            self._counted = optimizer
        if not isinstance(optimizer, KeyedRows):
            self._steps_alone = 0
        elif self._step not in (None, self._trained_in):
            self._steps_alone += 1
        if self._step is None:
            self.steps_outside += optimizer is self._counted
        else:
            self._trained_in = self._step
        if optimizer in self._optimizers:
            self._used[optimizer] = _version_of(_first_gradient(optimizer))
        self.is_accumulating, self._unreduced = self._has_gradients_left(), None
        self._on_update(optimizer, self._step)


def _version_of(gradient: Any) -> _Version | None:
    """FSDP2 adds to a DTensor's local tensor, which the DTensor's own version does not count."""
    if gradient is None:
        return None
    writes = gradient._version + (gradient._local_tensor._version if is_dtensor(gradient) else 0)
    return vars(gradient).setdefault("_covey_number", next(_NUMBERS)), writes  # its id may be that of the one before


def _first_gradient(optimizer: Any) -> Any:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                return weight.grad
    return None


def _weights(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
