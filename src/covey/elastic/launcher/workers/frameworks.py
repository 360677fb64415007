"""What the warm parent has to know of particular frameworks, so that a restart imports none of them again."""

import os
import sys
from types import FrameType

# For each package, what it imports only at first use, and then in every worker.
LAZY_IMPORTS = {
    "transformers": (
        "transformers.trainer",
        "transformers.modeling_layers",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ),
    "accelerate": ("datasets", "torchdata.stateful_dataloader", "torch.distributed.algorithms.ddp_comm_hooks"),
    "lightning": ("s3fs",),
    "pytorch_lightning": ("s3fs",),
}
# These draw a random number for an id as they are imported, which does no harm.
HARMLESS_DRAWS = dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"), "rich.style")
# These keep a variable in `rank_zero_only.rank` as they are imported, and nowhere else.
_RANK_KEEPERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}


def is_rank_keeper(frame: FrameType | None) -> bool:
    """Whether a variable is being read, from this frame or through `os.environ.get`, by one that `set_ranks` mends."""
    frames = (frame, frame and frame.f_back)
    return any(one and one.f_globals.get("__name__") in _RANK_KEEPERS for one in frames)


def set_ranks() -> None:
    """Tell the modules that the warm parent has imported which worker this is."""
    for name, variable in _RANK_KEEPERS.items():
        if name in sys.modules and variable in os.environ:
            sys.modules[name].rank_zero_only.rank = int(os.environ[variable])
