"""What a model under FSDP2 needs in order to behave as it did when it was whole."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from covey.core.errors import UsageError
from covey.elastic.parallel.applying.lockstep import LockstepCheck
from covey.elastic.training.sharding.dtensors import is_dtensor

GATHERS = "calls plan.full_state_dict()"
_TRAINS, _EVALUATES, _UPDATES = "runs the model", "evaluates the model", "steps the optimiser"
_ENDS_FORWARD, _ENDS_BACKWARD = "ends its forward pass", "ends its backward pass"


class ShardedModelHooks:
    """Keeps unused weights without gradients, and refuses what would hang or would save only one rank's shards."""

    def __init__(self, model: Any, blocks: list[Any], device: Any) -> None:
        paths = {module: path or "the model" for path, module in model.named_modules()}
        self._forward = {block: f"runs the block {paths[block]}" for block in blocks}
        self._backward = {unit: f"takes gradients through {paths[unit]}" for unit in (*blocks, model)}
        actions = [GATHERS, _TRAINS, _EVALUATES, _UPDATES, _ENDS_FORWARD, _ENDS_BACKWARD]
        self.lockstep = LockstepCheck([*actions, *self._forward.values(), *self._backward.values()], device)
        self._backward_pass = -1  # autograd's number for the latest
        self._weights = dict(model.named_parameters())
        self._used: set[str] = set()
        names = {weight: name for name, weight in self._weights.items()}
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        for unit in (*blocks, model):
            own = {key: names[one] for key, one in unit.named_parameters() if unit is not model or one not in in_blocks}
            self._watch(unit, own)
            unit.register_forward_pre_hook(self._before_forward, prepend=True)
            unit.register_forward_hook(self._after_forward, prepend=True)
            unit.register_forward_hook(_without_views, prepend=True)
        # Ranks that left out different weights would otherwise reduce buffers of different sizes.
        self._fills_unused = hasattr(model, "set_reduce_scatter_unused_params")
        if self._fills_unused:
            model.set_reduce_scatter_unused_params(True)
        model._register_state_dict_hook(_forbid_pickling)

    def drop_unused_gradients(self, *_: object) -> None:
        """Take away the zeros of weights that no rank has used since the last update, so that they do not decay."""
        self.lockstep.compare(_UPDATES)
        if not self._fills_unused:
            return
        device = next(iter(self._weights.values())).device
        users = torch.tensor([name in self._used for name in self._weights], dtype=torch.int32, device=device)
        dist.all_reduce(users)
        for weight, count in zip(self._weights.values(), users.tolist(), strict=True):
            if not count:
                weight.grad = None
        self._used.clear()

    def _watch(self, unit: Any, names: dict[str, str]) -> None:
        """The whole weights, which get the gradients, are there only once FSDP2 has gathered them for a pass."""

        def hook_whole_weights(*_: object) -> None:
            for key in list(names):
                whole = unit.get_parameter(key)
                if whole.requires_grad:
                    name = names.pop(key)
                    whole.register_post_accumulate_grad_hook(lambda _, name=name: self._used.add(name))

        unit.register_forward_pre_hook(hook_whole_weights)

    def _before_forward(self, unit: Any, _: object) -> None:
        if unit in self._forward:
            self.lockstep.compare(self._forward[unit])
        else:
            self.lockstep.meet(_TRAINS if torch.is_grad_enabled() and unit.training else _EVALUATES)

    def _after_forward(self, unit: Any, _: object, outputs: Any) -> None:
        """A rank may also run a block and drop its result. These hooks come before FSDP2's on the same tensors."""
        if unit not in self._forward:
            self.lockstep.compare(_ENDS_FORWARD)
        tensors = [one for one in tree_leaves(outputs) if isinstance(one, torch.Tensor) and one.grad_fn]
        if tensors:
            torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: self._before_backward(unit), mode="any")

    def _before_backward(self, unit: Any) -> None:
        self.lockstep.compare(self._backward[unit])
        if self._backward_pass != torch._C._current_graph_task_id():
            self._backward_pass = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self.lockstep.compare(_ENDS_BACKWARD))


def _without_views(_unit: Any, _inputs: object, outputs: Any) -> Any:
    """FSDP2 begins a backward pass from a hook on the outputs, which a view loses if it is changed in place."""

    def is_view(one: object) -> bool:
        return isinstance(one, torch.Tensor) and one.requires_grad and one._is_view()

    def own(one: Any) -> Any:
        if not is_view(one):
            return one
        return torch.ops.aten._unsafe_view(one, one.shape) if one.is_contiguous() else one.clone()

    return tree_map(own, outputs) if any(map(is_view, tree_leaves(outputs))) else outputs


def _forbid_pickling(_model: Any, state: dict[str, Any], *_: object) -> None:
    for tensor in state.values():
        if is_dtensor(tensor) and not isinstance(tensor, torch.nn.Parameter):
            tensor.__reduce_ex__ = _refuse_pickling


def _refuse_pickling(_: object) -> NoReturn:
    raise UsageError(
        "the plan has sharded the model, so its state_dict() holds only this rank's part; "
        "call plan.full_state_dict() on every rank, and save what that returns on rank 0"
    )
