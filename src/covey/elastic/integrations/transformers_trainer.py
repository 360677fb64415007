"""`elastic.attach` for transformers' Trainer.

A callback restores the trainer and hears its logs. No callback can begin an epoch in its middle, so `_run_epoch` is
wrapped too: its first call runs all epochs that are left, on the feed's batches.
"""

import copy
import inspect
import json
import math
import os
import sys
import warnings
from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic.integrations.added_groups import AddedGroups
from covey.elastic.integrations.attributes import HookAttributes, numbered
from covey.elastic.integrations.feed import OWN, BatchFeed, check_parts, has_snapshot, once_only, other_release
from covey.elastic.training.sharding.rows import rows_in

# Of its TrainerState. The other fields follow from the arguments and the rank.
_COUNTED = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_RUNNING = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")
_RELEASES = ">=5.3,<5.28"
_PRIVATE_PARTS = (
    *("_run_epoch", "_inner_training_loop", "_load_rng_state", "_created_lr_scheduler"),
    *("get_total_train_batch_size", "current_flos", *(f"state.{name}" for name in _COUNTED)),
)
_PARTS_IN_TRAINING = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
_EPOCH_ARGUMENTS = (
    *("epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    *("resume_from_checkpoint", "steps_trained_in_current_epoch"),
)
_OWN_CHECKPOINTS = "leave elastic.attach out, and resume from the Trainer's own checkpoints"


class TransformersAttachment:
    """Ties a transformers Trainer to a `BatchFeed`."""

    def __init__(self, trainer: Any, save_every: Any) -> None:
        _check_release(trainer)
        _check(trainer)
        self._trainer, self._save_every = trainer, save_every
        self._feed: BatchFeed | None = None
        self._train, self._run_epoch = trainer.train, trainer._run_epoch
        self._module: Any = sys.modules["transformers.trainer"]
        self._rotate = self._module.rotate_checkpoints
        self._evaluates_on_start = trainer.args.eval_on_start

        @wraps(self._train)
        def train(resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
            return self._run(resume_from_checkpoint, *arguments, **options)

        trainer.train, trainer._run_epoch = train, self._run_epochs
        trainer.callback_handler.callbacks.insert(0, self._callback())

    def _callback(self) -> Any:
        from transformers import TrainerCallback

        attachment = self

        class CoveyCallback(TrainerCallback):  # type: ignore[misc]
            def on_train_begin(self, *_: Any, **__: Any) -> None:
                attachment._restore()

            def on_epoch_begin(self, *_: Any, **__: Any) -> None:
                attachment._progress.attributes.note_first_epoch()

            def on_step_end(self, *_: Any, **__: Any) -> None:
                attachment._count_epoch()

            def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
                if attachment._feed:
                    attachment._feed.log(logs)

            def on_save(self, *_: Any, **__: Any) -> None:
                if attachment._feed:
                    attachment._progress.has_old_checkpoints = True
                    attachment._feed.save_soon(then=attachment._delete_old_checkpoints)

        return CoveyCallback()

    def _run(self, checkpoint: Any, *arguments: Any, **options: Any) -> Any:
        if self._feed:
            raise once_only("train")
        if checkpoint and has_snapshot():  # the Trainer's newest may be half written
            checkpoint = None
            if self._trainer.is_world_process_zero():
                say("covey: going on from Covey's own save, in place of resume_from_checkpoint")
        self._module.rotate_checkpoints = lambda *_, **__: None  # until a save no longer names the old ones
        try:
            return self._train(checkpoint, *arguments, **options)
        finally:
            self._module.rotate_checkpoints = self._rotate
            if self._feed:
                self._feed.close()

    def _delete_old_checkpoints(self) -> None:
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if self._progress.has_old_checkpoints and args.should_save:
            limit = args.save_total_limit
            self._rotate(output_dir=args.output_dir, save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)
        self._progress.has_old_checkpoints = False

    def _forget_lost_best(self) -> None:
        """It may be gone if the job has had to go back to an older save."""
        assert self._feed
        state = self._trainer.state
        best = state.best_model_checkpoint
        if self._feed.holds_on_rank_zero(bool(best) and not Path(best).exists()):
            if self._trainer.is_world_process_zero():
                say(f"covey: {best} is gone, so the Trainer takes its best model from the checkpoints to come")
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def _restore(self) -> None:
        trainer = self._trainer
        check_parts(trainer, "transformers", _PARTS_IN_TRAINING, _RELEASES)
        groups = AddedGroups(trainer.model, [getattr(trainer.optimizer, "optimizer", trainer.optimizer)])
        objects = {"model": trainer.model_wrapped, "groups": groups}
        objects |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        self._progress = TransformersProgress(trainer)
        self._feed = BatchFeed(objects, self._progress, self._save_every, lambda: trainer.state.global_step)
        trainer.args.eval_on_start &= not has_snapshot()

    def _run_epochs(self, **call: Any) -> None:
        """Stands in for `Trainer._run_epoch`, which has just had its first `on_epoch_begin`."""
        trainer, feed, progress = self._trainer, self._feed, self._progress
        assert feed
        trainer.args.eval_on_start = self._evaluates_on_start
        self._length = call["steps_in_epoch"]
        if has_snapshot():
            feed.undo_changes()
            progress.apply()
            progress.apply_attributes()
            if not progress.is_over():
                self._forget_lost_best()
            call["epoch"] = feed.place.epoch
        while not progress.is_over():
            progress.attributes.note_changes()
            self._begin_epoch(call)
            left = max(self._length - feed.done, 1)
            updates = math.ceil(left / trainer.args.gradient_accumulation_steps)
            if progress.has_other_plan:
                self._plan_anew(call["epoch"], call["num_update_steps_per_epoch"], updates)
            rest = {"train_dataloader": feed, "steps_in_epoch": left, "num_update_steps_per_epoch": updates}
            self._run_epoch(**call | rest | {"resume_from_checkpoint": None, "steps_trained_in_current_epoch": 0})
            call |= {"epoch": call["epoch"] + 1, "resume_from_checkpoint": None, "steps_trained_in_current_epoch": 0}
            progress.has_stopped = (
                trainer.control.should_training_stop or call["epoch"] >= trainer.state.num_train_epochs
            )
            if not progress.has_stopped:
                trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        feed.finish()
        self._delete_old_checkpoints()
        trainer.control.should_training_stop = True

    def _begin_epoch(self, call: Mapping[str, Any]) -> None:
        """With one of the Trainer's own checkpoints, its generators are loaded at the same point as it would."""
        assert self._feed
        loader, epoch, skipped = call["train_dataloader"], call["epoch"], call["steps_trained_in_current_epoch"]
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        batches = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        if batches is not None and hasattr(batches, "set_epoch"):
            batches.set_epoch(epoch)
        if not skipped:
            self._trainer._load_rng_state(call["resume_from_checkpoint"])
        self._feed.begin_epoch(loader, epoch, skipped)
        if skipped:
            self._trainer._load_rng_state(call["resume_from_checkpoint"])

    def _count_epoch(self) -> None:
        """The Trainer knows only of the batches that were left."""
        assert self._feed
        self._trainer.state.epoch = self._feed.place.epoch + self._feed.done / self._length

    def _plan_anew(self, epoch: int, epoch_updates: int, updates_left: int) -> None:
        """Make the Trainer end where its arguments say, though an epoch now has another number of steps."""
        trainer, state = self._trainer, self._trainer.state
        self._progress.has_other_plan = False
        if trainer.args.max_steps > 0:
            position = state.global_step
            state.num_train_epochs = max(state.num_train_epochs, epoch + 1 + math.ceil(state.max_steps / epoch_updates))
        else:
            position = min((epoch + 1) * epoch_updates - updates_left, state.max_steps - 1)
            state.max_steps += state.global_step - position
        if trainer._created_lr_scheduler and isinstance(trainer.lr_scheduler, LambdaLR):
            trainer.lr_scheduler.last_epoch = position - 1
            with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
                trainer.lr_scheduler.step()


class TransformersProgress:
    """All that a transformers Trainer counts, and its callbacks' states. It is made as training begins."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, args = trainer, trainer.args
        self._limits = [args.max_steps, args.num_train_epochs]
        self._plan = [trainer.state.max_steps, args.world_size, trainer.get_total_train_batch_size(args), *self._limits]
        self._saved: Mapping[str, Any] = {}
        apart = [trainer, trainer.args, trainer.state, trainer.control, trainer.accelerator, trainer.model_wrapped]
        apart += [trainer.optimizer, getattr(trainer.optimizer, "optimizer", None), trainer.lr_scheduler]
        self.attributes = HookAttributes(trainer.model, trainer.callback_handler.callbacks, apart)
        self.has_stopped = False
        self.has_old_checkpoints = False  # which `save_total_limit` is yet to delete
        self.has_other_plan = False  # it was saved with another global batch, or other limits

    def is_over(self) -> bool:
        """Whether no step is left. Lower limits than before may lie behind it."""
        state, (steps, epochs) = self._trainer.state, self._limits
        is_past = state.global_step >= steps if steps > 0 else state.epoch >= epochs
        return self.has_stopped or (self.has_other_plan and is_past)

    def state_dict(self) -> dict[str, Any]:
        """Return it all. The counts are JSON, as in the Trainer's own checkpoints."""
        trainer, state = self._trainer, self._trainer.state
        return {
            "counted": json.dumps({name: getattr(state, name) for name in _COUNTED}, default=_as_json),
            "running": {name: getattr(trainer, name) for name in _RUNNING if hasattr(trainer, name)},
            "plan": self._saved["plan"] if self.has_other_plan else self._plan,
            "ends": self._saved["ends"] if self.has_other_plan else [state.max_steps, state.num_train_epochs],
            "stopped_with": self._limits if self.has_stopped else None,
            "callbacks": {name: _state_of(callback) for name, callback in self._callbacks().items()},
            "attributes": self.attributes.state_dict(),
            "workers": trainer.args.world_size,
            "has_old_checkpoints": self.has_old_checkpoints,
            OWN: {"loss": trainer._tr_loss, "flos": trainer.current_flos},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Put it all back."""
        self._saved = saved
        self.has_old_checkpoints = saved["has_old_checkpoints"]
        self.apply()
        self.attributes.load_before_hooks(saved["attributes"])

    def apply_attributes(self) -> None:
        """Undo what the hooks that a restart runs again have done to the attributes of the model and the callbacks."""
        is_resized = self._saved["workers"] != self._trainer.args.world_size
        self.attributes.load_after_hooks(self._saved["attributes"], is_resized=is_resized)

    def apply(self) -> None:
        """Put back what was loaded, whatever callbacks have done to it since."""
        trainer, state, saved = self._trainer, self._trainer.state, self._saved
        vars(state).update(json.loads(saved["counted"]))
        vars(trainer).update(saved["running"])
        if state.best_model_checkpoint and not Path(state.best_model_checkpoint).exists():  # as on another node
            state.best_model_checkpoint = str(Path(trainer.args.output_dir, Path(state.best_model_checkpoint).name))
        self.has_stopped = saved["stopped_with"] == self._limits
        self.has_other_plan = saved["plan"] != self._plan
        if not self.has_other_plan:
            state.max_steps, state.num_train_epochs = saved["ends"]
        if OWN in saved:
            trainer._tr_loss.copy_(saved[OWN]["loss"])
            trainer.current_flos = saved[OWN]["flos"]
        for name, callback in self._callbacks().items():
            if name in saved["callbacks"]:
                _load_into(callback, saved["callbacks"][name])

    def _callbacks(self) -> dict[str, Any]:
        """Those that have a state, by their class and their number among its instances."""
        from transformers.trainer_callback import ExportableState

        callbacks = self._trainer.callback_handler.callbacks
        return numbered(one for one in callbacks if isinstance(one, ExportableState) or hasattr(one, "load_state_dict"))


def _state_of(callback: Any) -> Any:
    return callback.state_dict() if hasattr(callback, "load_state_dict") else callback.state().get("attributes", {})


def _load_into(callback: Any, state: Any) -> None:
    state = copy.deepcopy(state)
    if hasattr(callback, "load_state_dict"):
        callback.load_state_dict(state)
    else:
        for name, value in state.items():
            setattr(callback, name, value)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _check_release(trainer: Any) -> None:
    module = sys.modules["transformers.trainer"]
    check_parts(trainer, "transformers", _PRIVATE_PARTS, _RELEASES)
    check_parts(module, "transformers", ["rotate_checkpoints"], _RELEASES)
    taken = inspect.signature(module.Trainer._run_epoch).parameters
    for name in _EPOCH_ARGUMENTS:
        if name not in taken:
            raise other_release("transformers", f"gives _run_epoch no {name}", _RELEASES)


def _check(trainer: Any) -> None:
    """Refuse a Trainer that could not be restored."""
    args, workers = trainer.args, int(os.environ["WORLD_SIZE"])
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    unrestorable = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a sharded model": getattr(trainer, "is_distributed_loading_by_transformers", False)
        or (parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size),
        "XLA": args.device.type == "xla",
        "auto_find_batch_size": args.auto_find_batch_size,
        f"the optimiser {args.optim.value}": "layerwise" in args.optim.value or "lomo" in args.optim.value,
        "an _inner_training_loop of its own": type(trainer)._inner_training_loop.__module__ != "transformers.trainer",
    }
    for what, is_used in unrestorable.items():
        if is_used:
            raise UsageError(f"elastic.attach cannot restore a Trainer with {what}; {_OWN_CHECKPOINTS}")
    saves_as_usual = all(
        getattr(trainer, name).__module__ == "transformers.trainer" for name in ("save_model", "_save")
    )
    if args.save_strategy != "no" and saves_as_usual and rows_in(trainer.model.state_dict()):
        raise UsageError(
            'the Trainer\'s own checkpoints cannot hold a GrowingEmbedding; give TrainingArguments save_strategy="no", '
            "since Covey's have all of it, and call table.export(path) for inference"
        )
    if args.world_size != workers:
        raise UsageError(
            f"the job has {workers} workers, and the Trainer would train alone on each; "
            "without GPUs, give TrainingArguments use_cpu=True"
        )
