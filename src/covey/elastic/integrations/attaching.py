"""Telling which kind of trainer a script has."""

from datetime import timedelta
from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic import launcher_connection
from covey.elastic.integrations.lightning_trainer import LightningAttachment
from covey.elastic.integrations.transformers_trainer import TransformersAttachment
from covey.elastic.training.state import save_interval

_ATTACHMENTS = {
    "transformers.trainer": TransformersAttachment,
    "lightning.pytorch.trainer.trainer": LightningAttachment,
    "pytorch_lightning.trainer.trainer": LightningAttachment,
}
_attached: list[Any] = []


def attach(trainer: Any, *, save_every: int | str | timedelta | None = None) -> None:
    """Have a transformers or Lightning Trainer go on from where it was after any failure. Call it before training.

    The trainer's own checkpoints, evaluation and callbacks go on working. `save_every` is as for `State`, and counts
    optimiser steps. Without `covey launch`, the trainer is left as it is.
    """
    kind = next((kind for kind in type(trainer).__mro__ if kind.__module__ in _ATTACHMENTS), None)
    if kind is None:
        raise UsageError(
            f"elastic.attach takes a Trainer of transformers or Lightning, not a {type(trainer).__name__}; "
            "for a loop of your own, or Accelerate's, use elastic.State"
        )
    save_interval(save_every)
    if not launcher_connection.current:
        if getattr(trainer, "is_global_zero", None) or getattr(trainer, "is_world_process_zero", bool)():
            say("covey: nothing is saved, since this script was not started by `covey launch`")
        return
    if _attached or launcher_connection.current.is_stateful:
        raise UsageError(
            "a script has one attached trainer or one elastic.State; launch each training as a job of its own"
        )
    _attached.append(_ATTACHMENTS[kind.__module__](trainer, save_every))
