"""`parallelize`, and the plan that it returns."""

import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from covey.core import linux
from covey.core.errors import UsageError
from covey.core.text import units
from covey.elastic import launcher_connection
from covey.elastic.parallel.applying import batch_norm, distributing, sharded_model
from covey.elastic.parallel.applying.first_values import FirstValues
from covey.elastic.parallel.applying.lockstep import LockstepCheck
from covey.elastic.parallel.deciding.facts import PRECISIONS, SHARDINGS, Pins
from covey.elastic.parallel.measuring.hardware import device_for
from covey.elastic.parallel.measuring.stand_ins import TrialRunner
from covey.elastic.parallel.planning import Planner
from covey.elastic.parallel.remembering import RememberedPlan
from covey.elastic.training import ddp, generators
from covey.elastic.training.checks import as_count
from covey.elastic.training.sharding.dtensors import is_dtensor
from covey.elastic.training.world import Collectives

_CALLS = itertools.count()
_WORLDS: list[Collectives] = []  # kept beyond the script's end, as a State's is
_FIXED: list[bool] = []  # whether each plan so far needs the mmap threshold fixed


class ParallelPlan:
    """A model and its optimiser, ready to train on all ranks, with what has been chosen for them and why.

    `model` is the script's own module, changed in place. `micro_batch` is the most samples that one pass may take.
    `sharding`, `precision` and `checkpointing` are as `parallelize` would take them, and `reasons` has sentences.
    """

    def __init__(
        self, model: Any, optimizer: Any, device: Any, made: RememberedPlan, lockstep: LockstepCheck | None
    ) -> None:
        self.model, self.optimizer, self.device = model, optimizer, device
        self.micro_batch: int = made.choice.micro_batch
        self.sharding: str = made.choice.sharding
        self.precision: str = made.choice.precision
        self.checkpointing: int = made.choice.checkpointing
        self.reasons: list[str] = made.reasons
        self._lockstep = lockstep

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which to compute the loss, at the plan's precision."""
        return distributing.autocast(self.device, self.precision)  # type: ignore[no-any-return]

    def full_state_dict(self) -> dict[str, Any]:
        """Return the model's whole state dict, on the CPU. Every rank has to call this, and only rank 0's is filled."""
        if self._lockstep:
            self._lockstep.meet(sharded_model.GATHERS)
        is_first, whole = not (dist.is_initialized() and dist.get_rank()), {}
        for name, value in self.model.state_dict().items():
            value = value.full_tensor() if is_dtensor(value) else value
            if is_first:
                whole[name] = value.cpu() if isinstance(value, torch.Tensor) else value
        return whole


def parallelize(
    model: Any,
    *,
    optimizer: Callable[[Any], Any],
    trial: Callable[[Any, int], Any],
    memory: int | str | None = None,
    batch_size: int | None = None,
    sharding: str | None = None,
    precision: str | None = None,
    checkpointing: bool | int | None = None,
    micro_batch: int | None = None,
) -> ParallelPlan:
    """Find the fastest way to train a model that fits in each rank's memory, and apply it. Every rank calls this.

    `model` is a plain module, which may be on the meta device. `optimizer` makes an optimiser from a list of weights.
    `trial` gets the model and a size, and returns the loss on a micro-batch of that size. `memory` is what one rank may
    use, as "2G": by default the GPU's, or the rank's share of the machine. `batch_size` is the global batch, which
    makes for a better choice.

    The rest pin a choice: `sharding` is "ddp", "zero", "hybrid" or "fsdp", `precision` is "float32" or "bfloat16", and
    `checkpointing` is True, False or a number of blocks.
    """
    _check_model(model)
    _check_functions(optimizer, trial)
    pins = Pins(
        _one_of("sharding", sharding, SHARDINGS),
        _one_of("precision", precision, PRECISIONS),
        checkpointing if isinstance(checkpointing, bool | None) else as_count(checkpointing, "checkpointing", 0),
        None if micro_batch is None else as_count(micro_batch, "micro_batch"),
        None if batch_size is None else as_count(batch_size, "batch_size"),
    )
    limit = _as_memory(memory)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("call torch.distributed.init_process_group() before elastic.parallelize()")
    device, world = device_for(model), Collectives()
    _WORLDS.append(world)
    planner = Planner(TrialRunner(model, trial, device, world.size), world, pins, limit, next(_CALLS))
    with generators.kept():
        seed = int(world.gathered(str(int(torch.randint(2**31, (), device="cpu"))).encode())[0])
    first_values = FirstValues(model, seed)
    made, launcher = planner.plan(optimizer), launcher_connection.current
    if launcher and made.no_room_to_save:
        launcher.no_room_to_save = made.no_room_to_save
    if device.type == "cpu":
        linux.fix_mmap_threshold()  # so that whole weights go back to the kernel as they are sharded
    made_optimizer, lockstep = distributing.distribute(model, optimizer, made.choice, made.blocks, first_values, device)
    if batch_norm.batch_norms(model) and not (pins.batch_size or pins.micro_batch):
        batch_norm.SplitBatchCheck(model, made_optimizer, made.choice.micro_batch)
    _FIXED.append(made.choice.fixes_mmap_threshold)
    if device.type == "cpu" and not any(_FIXED):
        linux.keep_freed_memory(distributing.KEPT_BYTES)
    return ParallelPlan(model, made_optimizer, device, made, lockstep)


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}")
    weights = dict(model.named_parameters())
    if hasattr(model, "no_sync") or ddp.unwrapped(model) is not model or any(map(is_dtensor, weights.values())):
        raise UsageError("parallelize takes a plain module, once; this one is wrapped, sharded or compiled already")
    if any(map(torch.nn.parameter.is_lazy, weights.values())):
        raise UsageError("the model has lazy layers, whose sizes are not known yet; run it once before parallelize")
    if not any(weight.requires_grad for weight in weights.values()):
        raise UsageError("the model has no weights to train")


def _check_functions(optimizer: object, trial: object) -> None:
    if not callable(optimizer):
        raise UsageError(
            "optimizer= takes a function, since the optimiser has to be made after the model is sharded; "
            "write optimizer=lambda weights: torch.optim.AdamW(weights, 3e-4)"
        )
    if not callable(trial):
        raise UsageError("trial= takes a function, as in trial=lambda model, size: loss(model, sample(size))")


def _one_of(name: str, given: Any, options: tuple[str, ...]) -> str | None:
    word = str(given).removeprefix("torch.")
    if given is not None and word not in options:
        raise UsageError(f"{name} takes {', '.join(map(repr, options))} or None, not {given!r:.100}")
    return None if given is None else word


def _as_memory(given: object) -> int | None:
    if given is None:
        return None
    size = units.size(given)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 2**20 <= size < 2**60:
        raise UsageError(f'memory takes a size of at least 1M, as "2G" or a number of bytes, not {given!r:.100}')
    return int(size)
