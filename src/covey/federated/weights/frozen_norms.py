"""Having torch's normalisation layers use their stored statistics where a private task cannot change those.

In training mode they use each batch's, even if they are frozen. The layers after them would then learn from other
inputs than the saved model gives them. Keras runs a frozen layer in inference mode by itself.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_holding = ContextVar[tuple[Collection[str], ExitStack] | None]("holding", default=None)


@contextmanager
def holding_statistics(names: Collection[str]) -> Iterator[None]:
    """Until this ends, `set_weights` keeps in eval mode each layer whose `running_var` has one of these names."""
    with ExitStack() as undo:
        undo.callback(_holding.reset, _holding.set((names, undo)))
        yield


def hold(module: Any, keys: dict[str, str]) -> None:
    """Put the layers that `holding_statistics` has named in eval mode. `keys` maps names to `state_dict` keys."""
    holding = _holding.get()
    if not holding:
        return
    names, undo = holding
    held = {keys[name] for name in names if name in keys}
    for path, layer in module.named_modules():
        is_norm = isinstance(layer, sys.modules["torch"].nn.modules.batchnorm._NormBase)
        if is_norm and f"{path}.running_var" in held:
            undo.callback(layer.train, layer.training)
            undo.enter_context(layer.register_forward_pre_hook(_to_eval_mode))  # the task may call train() later


def _to_eval_mode(layer: Any, _: object) -> None:
    layer.training = False
