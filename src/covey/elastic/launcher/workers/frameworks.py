"""What workers have to know of particular frameworks, so that they train as one job, and a restart imports nothing."""

import functools
import os
import sys
from types import FrameType
from typing import Any

from covey.core.errors import UsageError
from covey.elastic.launcher.workers.import_hooks import after_import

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
    sizes = [int(os.environ[name]) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")]
    if sizes[0] > 1:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.trainer.trainer", functools.partial(_wrap_trainer, *sizes))


def _wrap_trainer(workers: int, local: int, nodes: int, module: Any) -> None:
    """`LightningCLI` passes on Lightning's defaults as if the script had given them, so no variable counts."""
    connector = getattr(module, "_AcceleratorConnector", None)
    if not (connector and hasattr(module.Trainer, "_fit_impl")):
        return
    connect, fit = connector.__init__, module.Trainer._fit_impl

    @functools.wraps(connect)
    def connect_to_job(self: Any, *arguments: Any, **options: Any) -> None:
        strategy, devices = options.get("strategy"), options.get("devices")
        kinds = [strategy] if isinstance(strategy, str) else [kind.__name__ for kind in type(strategy).__mro__]
        self.is_meant_to_be_alone = "SingleDeviceStrategy" in kinds or "single_device" in kinds
        # Lightning's manual has a script test on one device, after it has trained on many.
        asks_for_one = strategy == "auto" and (len(devices) == 1 if isinstance(devices, list) else devices in (1, "1"))
        if not (self.is_meant_to_be_alone or asks_for_one):
            options |= {"devices": local} if devices == "auto" else {}
            options |= {"num_nodes": nodes} if options.get("num_nodes") == 1 else {}
        connect(self, *arguments, **options)

    @functools.wraps(fit)
    def fit_together(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.world_size != workers and not self._accelerator_connector.is_meant_to_be_alone:
            raise UsageError(
                f"the job has {workers} workers, and Lightning's Trainer would train on {self.world_size}, apart from "
                f"the others; leave out its devices and num_nodes, or give devices={local} and num_nodes={nodes}. "
                "To train a model of its own on each worker, give it a SingleDeviceStrategy"
            )
        return fit(self, *arguments, **options)

    connector.__init__, module.Trainer._fit_impl = connect_to_job, fit_together
