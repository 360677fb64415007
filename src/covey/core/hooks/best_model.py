"""Having every rank of a transformers Trainer end with the best model, if that is asked for.

A rank whose node lacks the best checkpoint only warns, and keeps the last weights. So all take those of rank 0.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

MODULES = ("transformers.trainer",)


def wrap(module: Any) -> None:
    """Wrap the Trainer's `train`."""
    train = getattr(vars(module).get("Trainer"), "train", None)
    if not train:
        return

    @functools.wraps(train)
    def train_and_share(trainer: Any, *arguments: Any, **options: Any) -> Any:
        try:
            result = train(trainer, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        if getattr(getattr(trainer, "args", None), "load_best_model_at_end", False):
            _take_first_ranks_weights(getattr(trainer, "model_wrapped", None))
        return result

    module.Trainer.train = train_and_share


def _take_first_ranks_weights(model: Any) -> None:
    """Only what a checkpoint holds is sent. Other buffers may be caches, of another size on each rank."""
    torch = sys.modules["torch"]
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return
    group = model.process_group
    first = 0 if group is torch.distributed.group.WORLD else torch.distributed.get_global_rank(group, 0)
    saved = model.module.state_dict().keys() - set(getattr(model, "parameters_to_ignore", ()))
    for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
        if name in saved:
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            torch.distributed.broadcast(copy, first, group)
            tensor.detach().copy_(copy)
