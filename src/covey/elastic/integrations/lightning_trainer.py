"""`elastic.attach` for Lightning's Trainer, from `lightning` or `pytorch_lightning`.

A callback restores the trainer. Lightning would begin an epoch's data again, so its fit loop gets another data fetcher.
"""

import importlib
import inspect
import os
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic.integrations.added_groups import AddedGroups
from covey.elastic.integrations.feed import BatchFeed, check_parts, has_snapshot, once_only, other_release
from covey.elastic.integrations.lightning_files import CheckpointFiles
from covey.elastic.integrations.lightning_progress import LightningProgress
from covey.elastic.integrations.lightning_updates import UpdateCounter

_OWN_CHECKPOINTS = "leave elastic.attach out, and resume with ckpt_path"
# These change the optimisers or the model's shape as they train, or train by themselves.
_UNRESTORABLE = ("BaseFinetuning", "StochasticWeightAveraging", "ModelPruning", "BatchSizeFinder", "LearningRateFinder")
_RELEASES = ">=2.2,<2.7"
_PRIVATE_PARTS = (
    *("_logger_connector.log_metrics", "_logger_connector._callback_metrics", "strategy._lightning_optimizers"),
    *("_signal_connector.register_signal_handlers", "strategy.process_dataloader", "strategy.remove_checkpoint"),
    *(f"_checkpoint_connector.{name}" for name in ("dump_checkpoint", "_select_ckpt_path", "_loaded_checkpoint")),
    *(f"_checkpoint_connector.restore_{name}" for name in ("datamodule", "callbacks", "precision_plugin_state")),
    *(f"fit_loop.{name}" for name in ("_combined_loader", "_data_fetcher", "epoch_progress.reset_on_restart")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("_results", "batch_progress.current.ready", "val_loop.restarting")),
    *(f"fit_loop.epoch_loop.{name}_optimization.restarting" for name in ("automatic", "manual")),
)


class LightningAttachment:
    """Ties a Lightning Trainer to a `BatchFeed`."""

    def __init__(self, trainer: Any, save_every: Any) -> None:
        base = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
        self._package = importlib.import_module(base.__module__.removesuffix(".trainer.trainer"))
        self._trainer, self._save_every = trainer, save_every
        self._feed: BatchFeed | None = None
        self._check_release()
        self._check_strategy()
        self._check_callbacks()
        self._fit, self._save_checkpoint = trainer.fit, trainer.save_checkpoint
        self._files = CheckpointFiles(trainer)
        self._process_loader = trainer.strategy.process_dataloader
        self._log_metrics = trainer._logger_connector.log_metrics

        @wraps(self._fit)
        def fit(*arguments: Any, **options: Any) -> None:
            self._run(inspect.signature(self._fit).bind(*arguments, **options))

        trainer.fit, trainer.save_checkpoint = fit, self._save_own_checkpoint
        trainer.strategy.process_dataloader = self._held_back
        trainer._logger_connector.log_metrics = self._log
        # Its handler of SIGTERM would end the training before the save.
        trainer._signal_connector.register_signal_handlers = lambda: None
        trainer.callbacks.insert(0, self._callback())

    def _callback(self) -> Any:
        attachment = self

        class CoveyHooks(self._package.Callback):  # type: ignore[misc,name-defined]
            def setup(self, *_: Any, **__: Any) -> None:
                attachment._check_callbacks()  # now with the module's own

            def on_fit_start(self, *_: Any) -> None:
                attachment._restore()

            def on_train_start(self, *_: Any) -> None:
                attachment._files.watch()
                attachment._take_over_data()

            def on_train_epoch_start(self, *_: Any) -> None:
                attachment._progress.attributes.note_first_epoch()
                attachment._take_over_data()

            def on_train_batch_start(self, *_: Any) -> None:
                attachment._updates.begin_batch()

            def on_train_batch_end(self, *_: Any) -> None:
                attachment._updates.end_batch()
                attachment._progress.add_saved_totals()

            def on_fit_end(self, *_: Any) -> None:
                attachment._finish()

        return CoveyHooks()

    def _run(self, call: inspect.BoundArguments) -> None:
        trainer = self._trainer
        if self._feed:
            raise once_only("fit")
        sanity_steps = trainer.num_sanity_val_steps
        if has_snapshot():
            trainer.num_sanity_val_steps = 0  # as when it resumes by itself
            if call.arguments.pop("ckpt_path", None) and os.environ["RANK"] == "0":
                say("covey: going on from Covey's own save, in place of ckpt_path")
            trainer._checkpoint_connector._select_ckpt_path = lambda *_, **__: None  # nor one that it finds by itself
        try:
            self._fit(*call.args, **call.kwargs)
        finally:
            trainer.num_sanity_val_steps = sanity_steps
            vars(trainer._checkpoint_connector).pop("_select_ckpt_path", None)
            self._files.stop_retiring()
            if self._feed:
                self._updates.close()
                self._feed.close()

    def _restore(self) -> None:
        trainer = self._trainer
        if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
            raise self._refusal("a training_step that takes dataloader_iter")
        if self._is_fsdp and not trainer.lightning_module.automatic_optimization:
            raise self._refusal("both ModelParallelStrategy and manual optimisation")
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers):
            raise self._refusal("ZeroRedundancyOptimizer")
        objects = {"model": trainer.strategy.model, "groups": AddedGroups(trainer.lightning_module, trainer.optimizers)}
        for number, optimizer in enumerate(trainer.optimizers):
            objects[f"optimizer_{number}" if number else "optimizer"] = optimizer
        for number, config in enumerate(trainer.lr_scheduler_configs):
            objects[f"scheduler_{number}" if number else "scheduler"] = config.scheduler
        self._updates = UpdateCounter(trainer)
        self._progress = LightningProgress(trainer, self._files, self._updates)
        self._feed = BatchFeed(objects, self._progress, self._save_every, self._updates.count)

    def _held_back(self, loader: Any) -> Any:
        """Lightning begins to read a loader as it sets it up, which would take a stream's first samples."""
        loader = self._process_loader(loader)
        if not self._trainer.training:
            return loader
        if not isinstance(loader, DataLoader):
            raise self._refusal(f"training data in a {type(loader).__name__}, which is no DataLoader")
        return UnreadLoader(loader)

    def _take_over_data(self) -> None:
        """Give the fit loop our fetcher, and its real loader back. It sets both up anew if it reloads its loaders."""
        loop = self._trainer.fit_loop
        if isinstance(loop._data_fetcher, FeedFetcher):
            return
        assert self._feed
        combined = loop._combined_loader
        if len(combined.flattened) > 1:
            raise self._refusal("several training DataLoaders")
        (held,) = combined.flattened
        combined.flattened = [held.loader]
        loop._data_fetcher = FeedFetcher(self._trainer, self._feed, self._progress, self._files)

    def _finish(self) -> None:
        assert self._feed
        if has_snapshot() and not self._feed.has_begun:
            self._progress.make_hooks_objects()
            self._feed.undo_changes()
            self._progress.apply_attributes()
        self._progress.is_in_epoch = False
        self._feed.finish()

    def _save_own_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._save_checkpoint(*arguments, **options)
        if self._feed:
            self._feed.save_soon(then=self._files.remove_retired)

    def _log(self, metrics: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        self._log_metrics(metrics, *arguments, **options)
        if self._feed:
            self._feed.log(metrics)

    def _check_release(self) -> None:
        package = self._package.__name__.partition(".")[0]
        if tuple(map(int, self._package.__version__.split(".")[:2])) < (2, 2):  # which no part's name shows
            raise other_release(package, "fetches its batches in another way", _RELEASES)
        check_parts(self._trainer, package, _PRIVATE_PARTS, _RELEASES)

    def _check_strategy(self) -> None:
        """Refuse a strategy that cannot be restored, or leaves workers out. Tell the others the number of nodes."""
        strategy, strategies = self._trainer.strategy, self._package.strategies
        workers, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        self._is_fsdp = isinstance(strategy, getattr(strategies, "ModelParallelStrategy", ()))
        is_replicated = isinstance(strategy, strategies.DDPStrategy | strategies.SingleDeviceStrategy)
        if isinstance(strategy, strategies.DeepSpeedStrategy) or not (is_replicated or self._is_fsdp):
            raise self._refusal(type(strategy).__name__)
        if (
            self._is_fsdp
            and (local if strategy._tensor_parallel_size == "auto" else strategy._tensor_parallel_size) > 1
        ):
            raise self._refusal("tensor parallelism, which ModelParallelStrategy has unless tensor_parallel_size=1")
        is_ddp = isinstance(strategy, strategies.DDPStrategy) and strategy._start_method == "popen"
        if (is_ddp or self._is_fsdp) and strategy.num_processes == local:
            strategy.num_nodes = workers // local
        elif workers > 1 or not isinstance(strategy, strategies.SingleDeviceStrategy):
            raise UsageError(
                f"the job has {workers} workers, {local} on this node, and the Trainer would not train on them; "
                'give it strategy="ddp" and devices=int(os.environ["LOCAL_WORLD_SIZE"])'
            )

    def _check_callbacks(self) -> None:
        kinds = tuple(getattr(self._package.callbacks, name) for name in _UNRESTORABLE)
        for callback in self._trainer.callbacks:
            if isinstance(callback, kinds) and not self._feed:
                raise self._refusal(f"the callback {type(callback).__name__}")

    def _refusal(self, what: str) -> UsageError:
        return UsageError(f"elastic.attach cannot restore a Trainer with {what}; {_OWN_CHECKPOINTS}")


class UnreadLoader:
    """Looks like a DataLoader, and gives nothing."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


class FeedFetcher:
    """Stands in for the fit loop's data fetcher, and takes the batches from a `BatchFeed`."""

    def __init__(self, trainer: Any, feed: BatchFeed, progress: LightningProgress, files: CheckpointFiles) -> None:
        self._trainer, self._feed, self._progress, self._files = trainer, feed, progress, files
        self.fetched = 0  # which Lightning adds to

    @property
    def done(self) -> bool:
        """Whether the batch in hand is the epoch's last."""
        return self._feed.ends_epoch or self._feed.done >= self._trainer.num_training_batches

    def __iter__(self) -> "FeedFetcher":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        loop, feed = self._trainer.fit_loop, self._feed
        epoch = loop.epoch_progress.current.processed
        if not feed.has_begun or epoch != feed.place.epoch:
            self._begin_epoch(epoch)
        batch, index = next(feed), feed.done - 1
        combined = loop._combined_loader
        if not isinstance(combined.iterables, DataLoader):  # it is the only one in a list or a dict
            return tree_map(lambda _: batch, combined.iterables), index, 0
        return batch, index, 0

    def teardown(self) -> None:
        """Do nothing: the feed is closed as `fit` ends."""

    def _begin_epoch(self, epoch: int) -> None:
        trainer, feed = self._trainer, self._feed
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        skipped = counts.ready  # by a checkpoint of Lightning's own
        feed.undo_changes()
        if has_snapshot() and not feed.has_begun and self._progress.is_in_epoch:
            self._progress.apply(is_in_epoch=True)
            self._progress.apply_attributes()
        else:
            self._progress.end_epoch()
        if has_snapshot() and not feed.has_begun:
            self._files.forget_lost()
        self._progress.attributes.note_changes()
        self._progress.is_in_epoch = True
        feed.begin_epoch(trainer.fit_loop._combined_loader.flattened[0], epoch, skipped)
        # After a resize the epoch has another number of batches, and Lightning validates by their numbers.
        feed.done = min(feed.done, trainer.num_training_batches - 1)
        counts.ready = counts.started = counts.processed = counts.completed = feed.done
        self._progress.fit_schedules(epoch, feed.done)
