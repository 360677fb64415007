"""Taking the optimisers and schedulers out of the wrappers that Accelerate's `prepare` returns."""

import sys
from collections.abc import Mapping
from typing import Any

from covey.core.errors import UsageError

_UNRESTORABLE = ("deepspeed", "megatron")


def without_wrappers(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is to be saved of these objects, by name. An optimiser's gradient scaler is added to them."""
    kept = dict(objects)
    for name, one in objects.items():
        modules = [kind.__module__ for kind in type(one).__mro__]
        if any(module.removeprefix("accelerate.utils.").startswith(_UNRESTORABLE) for module in modules):
            raise UsageError(
                f"{name} is a {type(one).__name__}, and Covey cannot restore what DeepSpeed or Megatron-LM keeps; "
                "leave elastic.State out, and resume from the script's own checkpoints"
            )
        if "accelerate.optimizer" in modules:
            kept[name] = one.optimizer
            if one.scaler is not None:
                kept[f"{name}:scaler"] = one.scaler
        elif "accelerate.scheduler" in modules:
            kept[name] = one.scheduler
    return kept


def is_accumulating() -> bool:
    """Whether Accelerate is between two updates, by a count of its own that no snapshot holds."""
    module = sys.modules.get("accelerate.state")
    return bool(module and not module.GradientState().sync_gradients)
