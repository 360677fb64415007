"""Having a Lightning Trainer train with the job's other processes, or refuse to train."""

from __future__ import annotations

import functools
from typing import Any

MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def wrap(module: Any, *, nodes: int, workers: int, local: int | None, error: type[Exception]) -> None:
    """Wrap the Trainer in one of `MODULES`. The job has `local` of its `workers` here, if it starts them all.

    `LightningCLI` passes on Lightning's defaults as if the script had given them, so no variable can change them.
    """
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
            if local and devices == "auto":
                options["devices"] = local
            if options.get("num_nodes") == 1:
                options["num_nodes"] = nodes
        connect(self, *arguments, **options)

    @functools.wraps(fit)
    def fit_together(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.world_size < workers and not self._accelerator_connector.is_meant_to_be_alone:
            settings = f"devices={local} and num_nodes={nodes}" if local else f"num_nodes={nodes}"
            raise error(
                f"the job has {workers} workers, and Lightning's Trainer would train on {self.world_size}, apart from "
                f"the others; leave out its devices and num_nodes, or give {settings}. "
                "To train a model of its own on each worker, give it a SingleDeviceStrategy and num_nodes=1"
            )
        return fit(self, *arguments, **options)

    connector.__init__, module.Trainer._fit_impl = connect_to_job, fit_together
