"""What workers have to know of particular frameworks, so that they train as one job, and a restart imports nothing."""

import functools
import os
import sys
from types import FrameType

from covey.core.errors import UsageError
from covey.core.hooks import lightning
from covey.core.import_hook import AfterImport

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


def make_lightning_use_all_workers() -> None:
    """Have each Lightning Trainer in this worker train with the job's other workers, or refuse to train."""
    workers, local, nodes = (int(os.environ[f"{scope}WORLD_SIZE"]) for scope in ("", "LOCAL_", "GROUP_"))
    if workers > 1:
        wrap = functools.partial(lightning.wrap, nodes=nodes, workers=workers, local=local, error=UsageError)
        AfterImport(lightning.MODULES, wrap).install()
