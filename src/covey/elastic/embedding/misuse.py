"""Refusing scripts in which a table would silently learn nothing, or learn wrongly."""

import atexit
import functools
import gc
import sys
import traceback
import weakref
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic import launcher_connection
from covey.elastic.embedding.keys import Array
from covey.elastic.embedding.settings import TableSettings

FEW_GRADIENTS = 2  # may be left unused by a trial
_MOST_LOOK_UPS = 10_000  # between two steps
_MOST_EMPTIED = 32  # steps in a row. A GradScaler skips fewer while it finds its scale
_FORGOTTEN = (
    "{} without table.step(), and no torch optimiser updates a GrowingEmbedding; call table.step() after "
    "loss.backward(). To freeze the table, call table.requires_grad_(False){}"
)


class StepCheck:
    """Follows a table's look-ups, gradients and steps, to notice a `step()` that is missing or that would be wrong."""

    def __init__(self) -> None:
        self._look_ups = 0  # for training, since the latest step
        self._has_gradients = self._has_stepped = self._has_lost_gradients = self._has_sought_scaler = False
        self._passed_over = weakref.WeakKeyDictionary[Any, int]()  # how often each optimiser has stepped meanwhile
        self._unused = 0  # gradients of a table that has never stepped, not even before a restart
        self._has_discarded, self._emptied = False, 0  # steps in a row for which `zero_grad()` has left nothing
        _checks.add(self)

    def note_look_up(self) -> None:
        """Note a look-up for training."""
        self._look_ups += 1
        if self._look_ups > _MOST_LOOK_UPS:
            what = f"the script has made {_MOST_LOOK_UPS:,} look-ups in training mode"
            raise UsageError(_FORGOTTEN.format(what, ". To evaluate, call eval() or use torch.no_grad()"))

    def note_gradient(self, steps: int) -> None:
        """Note a gradient of a table that has made so many steps."""
        self._has_gradients = True
        self._unused += not steps
        _watch_optimizers()

    def note_lost_gradient(self) -> None:
        """Note a gradient for a look-up in evaluation mode."""
        self._has_lost_gradients = True

    def note_discard(self) -> None:
        """Note that a model's or an optimiser's `zero_grad()` has dropped all gradients."""
        self._has_gradients, self._has_discarded = False, True

    def note_zero_grad(self) -> None:
        """Note that the script has dropped the table's gradients itself."""
        self._look_ups = min(self._look_ups, 1)  # whose backward pass may be yet to come
        self._unused = 0
        self._has_gradients = self._has_lost_gradients = self._has_discarded = False

    def note_reset(self) -> None:
        """Note that the table has neither gradients nor look-ups in hand."""
        self.note_zero_grad()
        self._look_ups = 0

    def note_update(self, optimizer: Any) -> None:
        """Note that one of torch's optimisers has stepped. That matters until the table's first step."""
        if self._has_gradients and not self._has_stepped:
            self._has_gradients = False
            self._passed_over[optimizer] = self._passed_over.get(optimizer, 0) + 1
            if self._passed_over[optimizer] > 1:
                rarely = ". If it is to step less often than the optimiser, call table.step() once before the loop"
                raise UsageError(_FORGOTTEN.format(f"{type(optimizer).__name__} has stepped twice", rarely))

    def has_forgotten(self, most: int) -> bool:
        """Whether the table has had more than so many gradients, and has never used any."""
        return self._unused > most

    def check_trained(self, what: str, most: int = 0) -> None:
        """Refuse such a table, now that it is to be used."""
        if self.has_forgotten(most):
            raise UsageError(_FORGOTTEN.format(f"{what} after a backward pass", ""))

    def check_scaler(self, scaler: Any) -> None:
        """Refuse the table's first use of its gradients, if the script has a `GradScaler` and has not given it."""
        if self._look_ups and scaler is None and not self._has_sought_scaler:
            _refuse_scalers()
            self._has_sought_scaler = True

    def note_step(self, scaler: Any, *, has_gradients: bool) -> None:
        """Check a step of the table's."""
        is_evaluating = self._has_lost_gradients and not self._look_ups
        self.check_scaler(scaler)
        self._has_stepped = True
        self._emptied = self._emptied + 1 if self._has_discarded and not has_gradients else 0
        self.note_reset()
        if self._emptied >= _MOST_EMPTIED:
            raise UsageError(
                f"zero_grad() has dropped a GrowingEmbedding's gradients before each of its last {_MOST_EMPTIED} "
                "steps, so it learns nothing; call table.step() before zero_grad()"
            )
        if is_evaluating:
            raise UsageError(
                "table.step() follows a backward pass in evaluation mode, in which a GrowingEmbedding learns nothing; "
                "call model.train() first, or freeze the table with table.requires_grad_(False)"
            )


_checks = weakref.WeakSet[StepCheck]()


@atexit.register
def _check_at_exit() -> None:
    """A script with no other optimiser may come to its end unnoticed. Only a launcher can still fail it."""
    launcher = launcher_connection.current
    check = next((check for check in _checks if check.has_forgotten(FEW_GRADIENTS)), None)
    if check and launcher:
        launcher.on_success = lambda _: check.check_trained("the script has ended")
    elif check and not hasattr(sys, "last_value"):  # unless it has failed anyway
        say(f"covey: {_FORGOTTEN.format('the script has ended after a backward pass', '')}")


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_update)


def _note_update(optimizer: Any, *_: object) -> None:
    for check in list(_checks):
        check.note_update(optimizer)


def _refuse_scalers() -> None:
    """A table has no parameters for a `GradScaler` to unscale, so its gradients would be 65,536 times too large."""
    kinds = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    if any(type(one) in kinds and getattr(one, "_scale", None) is not None for one in gc.get_referrers(*kinds)):
        raise UsageError(
            "this script scales its loss with a GradScaler; call table.step(scaler) before scaler.update(), "
            "and give it to any elastic.clip_grad_norm_ too"
        )


def is_forward_pass() -> bool:
    """Whether a look-up is one that gradients may follow, and is no repeat of one for activation checkpointing."""
    # Reentrant checkpointing turns gradients off as `no_grad` does, but those of forward mode too.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return (torch.is_grad_enabled() or is_in_function) and torch._C._current_graph_task_id() == -1


def check_same_table(by_rank: Array, settings: TableSettings) -> None:
    """Refuse a call for which the ranks give different numbers, fingerprints or steps of their tables."""
    for rank, place in np.argwhere(by_rank != by_rank[0])[:1]:
        first, other = by_rank[[0, rank], place]
        raise UsageError(
            (
                f"rank 0 calls GrowingEmbedding number {first + 1}, and rank {rank} number {other + 1}; "
                "make the same tables on all ranks, and call them, in the same order",
                f"a GrowingEmbedding has other arguments on rank {rank} than on rank 0; make it alike on all ranks, "
                f"with the same seed too. This rank has {settings}",
                f"a GrowingEmbedding has made {first} steps on rank 0, and {other} on rank {rank}; "
                "load the same state on all ranks",
            )[place]
        )


def refuse_averaging() -> None:
    """Refuse the copy that `AveragedModel` makes. It averages parameters, and would keep the rows as they are now."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if "torch.optim.swa_utils" in callers:
        raise UsageError("a GrowingEmbedding's rows cannot be averaged; give AveragedModel the rest of the model")
