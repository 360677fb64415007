"""Applying a choice to a model, and making its optimiser."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from covey.core import linux
from covey.core.errors import UsageError
from covey.elastic.parallel.applying import batch_norm
from covey.elastic.parallel.applying.averaging import GradientAverager, no_sync
from covey.elastic.parallel.applying.blocks import find_blocks
from covey.elastic.parallel.applying.checkpointing import checkpoint_block
from covey.elastic.parallel.applying.first_values import FirstValues, replace_tensors, tensors_of
from covey.elastic.parallel.applying.lockstep import LockstepCheck
from covey.elastic.parallel.applying.sharded_model import ShardedModelHooks
from covey.elastic.parallel.deciding.facts import HALF, Choice
from covey.elastic.training.sharding.optimizers import parameters_of

KEPT_BYTES = 2**31 - 1  # of the heap, under a plan that has room for it: all, since the next step needs it again


def autocast(device: Any, precision: str) -> Any:
    """Return the context for a forward pass. Its cache would keep a copy of each weight that FSDP2 has let go of."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == HALF, cache_enabled=False)


def distribute(
    model: Any,
    make_optimizer: Callable[[Any], Any],
    choice: Choice,
    block_numbers: list[int],
    first_values: FirstValues,
    device: Any,
) -> tuple[Any, LockstepCheck | None]:
    """Change the model in place. Return its optimiser and, if it is sharded, the check on using it alone."""
    ranks, pieces = dist.get_world_size() if dist.is_initialized() else 1, find_blocks(model)
    blocks = [pieces[number] for number in block_numbers]
    inside = {module for piece in pieces for module in piece.modules()}
    outside = [module for module in model.modules() if module not in inside]
    shard = _sharder(choice, ranks, device)
    for piece in (*pieces, model):
        modules = outside if piece is model else list(piece.modules())
        _place(modules, first_values, device, ranks)
        if shard and (piece is model or piece in blocks):
            shard(piece)
    for block in blocks[: choice.checkpointing]:
        checkpoint_block(block)
    model.no_sync = partial(no_sync, model)
    optimizer, lockstep = optimizer_for(model, make_optimizer), None
    if choice.sharding == "zero":
        optimizer = _sharded_optimizer(optimizer)
    if ranks > 1:
        batch_norm.share_statistics(model)
    if shard:
        hooks = ShardedModelHooks(model, blocks, device)
        optimizer.register_step_pre_hook(hooks.drop_unused_gradients)
        lockstep = hooks.lockstep
    elif ranks > 1:
        optimizer.register_step_pre_hook(GradientAverager(model).before_update)
    linux.release_freed_memory()
    return optimizer, lockstep


def optimizer_for(model: Any, make_optimizer: Callable[[Any], Any]) -> Any:
    """Call the script's function, and refuse an optimiser of any other weights than the model has now."""
    optimizer = make_optimizer(list(model.parameters()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer= has to return a torch optimiser, and has returned {type(optimizer).__name__}")
    if not set(parameters_of(optimizer)) <= set(model.parameters()):
        raise UsageError(
            "optimizer= has made an optimiser of weights that the model does not have; make it from the function's "
            "argument or from the model, inside the function, and put all that is trained in the model"
        )
    return optimizer


def _place(modules: list[Any], first_values: FirstValues, device: Any, ranks: int) -> None:
    """Put these modules' tensors on the device, with rank 0's values."""
    first_values.fill(modules, device)
    replace_tensors(modules, lambda tensor: tensor if tensor.device == device else tensor.detach().to(device))
    for tensor in dict.fromkeys(tensor for *_, tensor in tensors_of(modules)) if ranks > 1 else ():
        dense = tensor.detach().contiguous()
        if dense.numel() and dense.layout == torch.strided:
            dist.broadcast(dense.view(-1).view(torch.uint8), 0)
            if not tensor.is_contiguous():
                tensor.data = dense if 0 in tensor.stride() else tensor.detach().copy_(dense)


def _sharder(choice: Choice, ranks: int, device: Any) -> Callable[[Any], object] | None:
    if choice.shards == 1:
        return None
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if choice.shards == ranks:
        mesh = init_device_mesh(device.type, (ranks,))
    else:
        shape = (ranks // choice.shards, choice.shards)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    # The root is resharded too, so that between passes `model.parameters()` are always those of the optimiser.
    return partial(fully_shard, mesh=mesh, reshard_after_forward=True)


def _sharded_optimizer(whole: Any) -> Any:
    """Wrap the script's own optimiser, which is left with this rank's weights, in a ZeroRedundancyOptimizer."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def local(groups: list[dict[str, Any]], **_: object) -> Any:
        whole.param_groups = groups
        for weight in whole.state.keys() - set(parameters_of(whole)):
            del whole.state[weight]
        return whole

    groups = [{key: one for key, one in group.items() if key != "param_names"} for group in whole.param_groups]
    return ZeroRedundancyOptimizer(groups, local, **whole.defaults)
