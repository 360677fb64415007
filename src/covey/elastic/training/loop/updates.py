"""Following the optimisers' updates, to tell whether a step has trained and whether it has left gradients pending."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.elastic.training.sharding import gradients
from covey.elastic.training.sharding.dtensors import is_dtensor

_MOST_PIECES = 1024  # steps of a loop that make up one of an optimiser


class UpdateTracker:
    """Watches every optimiser in this process. `on_update` gets each that steps, with the step in hand."""

    def __init__(self, objects: Mapping[str, Any], on_update: Callable[[Any, int | None], None]) -> None:
        self._on_update = on_update
        self._optimizers = [one for one in objects.values() if isinstance(one, torch.optim.Optimizer)]
        self._step: int | None = None  # that the script is in
        self._trained_in: int | None = None  # the latest step in which an optimiser has stepped
        self.steps_outside = 0  # of the State's first optimiser, outside loops
        self._gradient: tuple[int, int] | None = None  # the identity and the version of one, after the step before
        self._unreduced: tuple[int, int] | None = None  # the same, of one that FSDP2 keeps to itself
        self._fsdp_groups = gradients.parameter_groups(objects.values())

    def watch(self) -> None:
        """Begin to watch, once the objects have been restored."""
        register_optimizer_step_post_hook(self._note_update)

    def is_accumulating(self, step: int, first: int) -> bool:
        """Whether this step has left gradients that no optimiser has used yet. Its loop began with the step `first`."""
        gradient = next(
            (one.grad for optimizer in self._optimizers for one in _weights(optimizer) if one.grad is not None), None
        )
        before, self._gradient = self._gradient, _version_of(gradient)
        unreduced_before, self._unreduced = self._unreduced, None
        if self.has_stepped_in(step):
            return False
        self._unreduced = _version_of(gradients.unreduced_gradient(self._fsdp_groups))
        is_between_updates = self._trained_in is not None and max(first, step - _MOST_PIECES) <= self._trained_in
        has_grown = self._gradient not in (None, before) or self._unreduced not in (None, unreduced_before)
        return is_between_updates or has_grown

    def note_step(self, step: int | None) -> None:
        """Note which step the script is in, or None if it is in none."""
        self._step = step

    def has_stepped_in(self, step: int) -> bool:
        """Whether an optimiser has stepped in this step of a loop."""
        return self._trained_in == step

    def has_trained_in(self, step: int, *, is_first: bool) -> bool:
        """Whether a step that the script has left counts, which it does not before its optimiser has stepped."""
        if is_first and self._optimizers:
            return self.has_stepped_in(step)
        return is_first or self._trained_in != step - 1

    def _note_update(self, optimizer: Any, *_: object) -> None:
        if self._step is None:
            self.steps_outside += optimizer in self._optimizers[:1]
        else:
            self._trained_in = self._step
        self._on_update(optimizer, self._step)


def _version_of(gradient: Any) -> tuple[int, int] | None:
    """FSDP2 adds to a DTensor's local tensor, which the DTensor's own version does not count."""
    if gradient is None:
        return None
    return id(gradient), gradient._version + (gradient._local_tensor._version if is_dtensor(gradient) else 0)


def _weights(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
