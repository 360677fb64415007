"""What a Lightning Trainer keeps beside its model, optimisers and schedulers."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from covey.elastic.integrations.attributes import HookAttributes, is_from_framework
from covey.elastic.integrations.feed import OWN
from covey.elastic.integrations.lightning_files import CheckpointFiles, keep_folder
from covey.elastic.integrations.lightning_updates import UpdateCounter

# What a State keeps by itself, and what the script makes anew.
_LEFT_OUT = (
    *("state_dict", "optimizer_states", "lr_schedulers"),
    *("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"),
)
_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")
_EXTRA, _ATTRIBUTES = "covey:extra", "covey:attributes"


class LightningProgress:
    """The rest of Lightning's own checkpoint, and what that lacks: running metrics, and what hooks have changed."""

    def __init__(self, trainer: Any, files: CheckpointFiles, updates: UpdateCounter) -> None:
        self._trainer, self._files, self._updates = trainer, files, updates
        apart = [
            trainer,
            trainer.datamodule,
            *trainer.loggers,
            *trainer.optimizers,
            *trainer.strategy._lightning_optimizers,
        ]
        apart += [config.scheduler for config in trainer.lr_scheduler_configs]
        self.attributes = HookAttributes(trainer.lightning_module, trainer.callbacks, apart)
        self._limits = [trainer.max_steps, trainer.max_epochs]
        self._saved: Mapping[str, Any] = {}
        self._totals: dict[str, list[Any]] = {}  # of `self.log(on_epoch=True)`, until each is logged again
        self.is_in_epoch = False
        # By now only `estimated_stepping_batches` can have set the loader up, and so has decided a schedule's length.
        follows_loader = trainer.fit_loop._combined_loader is not None and trainer.max_steps == -1
        configs = trainer.lr_scheduler_configs if follows_loader else []
        schedulers = [one.scheduler for one in configs if _steps_each_update(one)]
        self._as_made = {one: copy.deepcopy((one.state_dict(), _settings_of(one.optimizer))) for one in schedulers}

    def state_dict(self) -> dict[str, Any]:
        """Return it all."""
        trainer = self._trainer
        live = trainer.lightning_module.state_dict()
        # A strategy that shards would gather these, or copy them to the CPU.
        as_they_are = {"lightning_module_state_dict": live.copy, "optimizer_state": lambda _: {}}
        with _only_lightnings_hooks(trainer), _replaced(trainer.strategy, as_they_are):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        weights = checkpoint.get("state_dict", {})
        extra = {
            # A callback may have put others there, such as averages.
            "weights": {name: one for name, one in weights.items() if not _is_same(one, live.get(name))},
            "batches": trainer.num_training_batches,
            "is_in_epoch": self.is_in_epoch,
            "workers": trainer.world_size,
            "run": self._files.run,
            "retired": list(self._files.retired),
            "stopped_with": self._limits if trainer.should_stop else None,
            "last_saved": [getattr(one, "_last_global_step_saved", 0) for one in trainer.checkpoint_callbacks],
        }
        own = {
            "gradients": self._updates.pending_gradients(),
            "latest": dict(trainer._logger_connector._callback_metrics),
            "totals": self._totals | {key: _total_of(one) for key, one in self._epoch_metrics().items()},
            "metrics": {name: {key: getattr(one, key) for key in one._defaults} for name, one in self._metrics()},
        }
        kept = {key: value for key, value in checkpoint.items() if key not in _LEFT_OUT}
        return kept | {_EXTRA: extra, _ATTRIBUTES: self.attributes.state_dict(), OWN: own}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Put it all back, but as it was before the epoch in hand, so that Lightning begins that as any other."""
        is_first, self._saved = not self._saved, saved
        self.is_in_epoch = saved[_EXTRA]["is_in_epoch"]
        self._files.run = saved[_EXTRA]["run"]
        self.apply(is_in_epoch=False)
        if is_first:
            self._files.retired = list(saved[_EXTRA]["retired"])
            self._files.remove_retired()
            self.attributes.load_before_hooks(saved[_ATTRIBUTES])

    def make_hooks_objects(self) -> None:
        """With no step left Lightning skips the hooks for the start. Run the script's, if it lacks what they make."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for name in ("on_train_start", "on_train_epoch_start"):
            if self.attributes.lacks_objects(self._saved[_ATTRIBUTES]):
                module._current_fx_name = name  # which `self.log` asks for
                for callback in trainer.callbacks:
                    if not getattr(callback, name).__module__.startswith(
                        ("covey.", "lightning.", "pytorch_lightning.")
                    ):
                        getattr(callback, name)(trainer, module)
                getattr(module, name)()
                module._current_fx_name = None

    def apply_attributes(self) -> None:
        """Undo what the hooks that a restart runs again have done to the attributes of the module and the callbacks."""
        is_resized = self._saved[_EXTRA]["workers"] != self._trainer.world_size
        self.attributes.load_after_hooks(self._saved[_ATTRIBUTES], is_resized=is_resized)

    def apply(self, *, is_in_epoch: bool) -> None:
        """Put back what was loaded, whatever hooks have done to it since."""
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = copy.deepcopy({key: value for key, value in self._saved.items() if key != _ATTRIBUTES})
        extra, own = checkpoint.pop(_EXTRA), checkpoint.pop(OWN, None)
        checkpoint["state_dict"] = module.state_dict() | extra["weights"]
        checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        checkpoint["hyper_parameters"] = dict(module.hparams)
        for callback, step in zip(trainer.checkpoint_callbacks, extra["last_saved"], strict=False):
            keep_folder(callback, checkpoint["callbacks"].get(callback.state_key, {}))
            callback._last_global_step_saved = step
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint
        try:
            connector.restore_datamodule()
            with _only_lightnings_hooks(trainer):
                connector.restore_callbacks()
            connector.restore_precision_plugin_state()
        finally:
            connector._loaded_checkpoint = {}
        self._load_loops(checkpoint["loops"]["fit_loop"], is_in_epoch=is_in_epoch)
        trainer.should_stop = extra["stopped_with"] == self._limits
        if own:
            self._load_metrics(own)
            self._updates.load_gradients(own["gradients"])

    def add_saved_totals(self) -> None:
        """Add the epoch's steps before the restart to each metric that has now been logged."""
        if not self._totals:
            return
        for key, metric in self._epoch_metrics().items():
            if key in self._totals:
                value, count = (one.to(metric.value.device) for one in self._totals.pop(key))
                is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
                metric.value = metric.meta.reduce_fx(metric.value, value) if is_extreme else metric.value + value
                if metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = metric.cumulated_batch_size + count

    def fit_schedules(self, epoch: int, done: int) -> None:
        """After a resize, take the schedules that were made for the new number of steps to the same place in them."""
        trainer, as_made = self._trainer, self._as_made
        self._as_made = {}
        if not (as_made and self._saved) or self._saved[_EXTRA]["batches"] == trainer.num_training_batches:
            return
        pieces = trainer.accumulate_grad_batches
        for scheduler, (state, settings) in as_made.items():
            scheduler.load_state_dict(state)
            for group, fresh in zip(scheduler.optimizer.param_groups, settings, strict=True):
                group.update(fresh)
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for _ in range(epoch * math.ceil(trainer.num_training_batches / pieces) + done // pieces):
                for scheduler in as_made:
                    trainer.lightning_module.lr_scheduler_step(scheduler, None)

    def end_epoch(self) -> None:
        """Forget the totals of metrics that were not logged again."""
        self._totals = {}

    def _load_loops(self, state: dict[str, Any], *, is_in_epoch: bool) -> None:
        fit = self._trainer.fit_loop
        epoch = fit.epoch_loop
        fit.load_state_dict(state)
        for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
            loop.restarting = False  # or each would take its own measures for a restart
            if hasattr(loop, "on_iteration_done"):  # since Lightning 2.5
                loop.on_iteration_done()
        if not is_in_epoch:
            fit.epoch_progress.reset_on_restart()

    def _load_metrics(self, own: Mapping[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(own["latest"])
        self._totals = own["totals"] if self.is_in_epoch else {}
        for name, metric in self._metrics():
            for key, value in own["metrics"].get(name, {}).items():
                setattr(metric, key, value)

    def _epoch_metrics(self) -> dict[str, Any]:
        results = self._trainer.fit_loop.epoch_loop._results.items()
        running = {key: one for key, one in results if one.is_tensor and one.meta.on_epoch and not one.has_reset}
        return {key: one for key, one in running.items() if "epoch" not in one.meta.fx}

    def _metrics(self) -> list[tuple[str, Any]]:
        """The module's torchmetrics, whose states are in no state dict."""
        from torchmetrics import Metric

        return [(name, one) for name, one in self._trainer.lightning_module.named_modules() if isinstance(one, Metric)]


@contextmanager
def _only_lightnings_hooks(trainer: Any) -> Iterator[None]:
    """Leave out the script's checkpoint hooks, which may write files or count. What they read is in its attributes."""
    with ExitStack() as stack:
        for owner in (trainer.lightning_module, *trainer.callbacks):
            base = next(kind for kind in type(owner).__mro__ if is_from_framework(kind) and hasattr(kind, _HOOKS[0]))
            stack.enter_context(_replaced(owner, {name: getattr(base, name).__get__(owner) for name in _HOOKS}))
        yield


@contextmanager
def _replaced(owner: Any, methods: Mapping[str, Any]) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]
        vars(owner).update(own)


def _steps_each_update(config: Any) -> bool:
    return bool(config.interval == "step" and config.frequency == 1 and not config.reduce_on_plateau)


def _settings_of(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def _total_of(metric: Any) -> list[Any]:
    return [metric.value, metric.cumulated_batch_size if metric.meta.is_mean_reduction else torch.tensor(0)]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (torch.is_tensor(one) and torch.is_tensor(other) and one.data_ptr() == other.data_ptr())
