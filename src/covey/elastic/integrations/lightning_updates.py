"""Counting a Lightning Trainer's optimiser steps, which under manual optimisation the module takes as it likes."""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.elastic.training.sharding.optimizers import parameters_of


class UpdateCounter:
    """Lightning's global step, and one more for each batch in which only raw optimisers have stepped."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unseen = self._global_step = 0
        self._stepped: set[int] = set()  # the ids of those that have, in the latest batch
        self._hook = register_optimizer_step_post_hook(lambda optimizer, *_: self._stepped.add(id(optimizer)))

    def count(self) -> int:
        """Return a number that goes up with each batch that has trained."""
        return int(self._trainer.global_step + self._unseen)

    def begin_batch(self) -> None:
        """Note that a batch begins."""
        self._stepped.clear()
        self._global_step = self._trainer.global_step

    def end_batch(self) -> None:
        """Count the batch, if Lightning has not."""
        has_stepped = any(id(optimizer) in self._stepped for optimizer in self._trainer.optimizers)
        self._unseen += self._is_manual() and has_stepped and self._trainer.global_step == self._global_step

    def pending_gradients(self) -> dict[str, Any]:
        """Return the gradients of the optimisers that have sat out the latest batch, and may be accumulating."""
        if not self._is_manual():
            return {}
        waiting = (one for one in self._trainer.optimizers if id(one) not in self._stepped)
        ids = {id(weight) for one in waiting for weight in parameters_of(one)}
        weights = self._trainer.lightning_module.named_parameters()
        return {name: one.grad for name, one in weights if id(one) in ids and one.grad is not None}

    def load_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Put back what `pending_gradients` has returned."""
        for name, weight in self._trainer.lightning_module.named_parameters():
            if name in gradients:
                weight.grad = gradients[name].to(weight.device)

    def close(self) -> None:
        """Stop watching the optimisers."""
        self._hook.remove()

    def _is_manual(self) -> bool:
        return not self._trainer.lightning_module.automatic_optimization
