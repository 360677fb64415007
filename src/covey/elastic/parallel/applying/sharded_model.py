"""What a model under FSDP2 needs in order to behave as it did when it was whole."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from covey.core.errors import UsageError
from covey.elastic.parallel.applying.lockstep import LockstepCheck
from covey.elastic.training.sharding.dtensors import is_dtensor


class ShardedModelHooks:
    """Keeps unused weights without gradients, and refuses what would hang or would save only one rank's shards."""

    def __init__(self, model: Any, blocks: list[Any]) -> None:
        self.lockstep = LockstepCheck()
        self._weights = dict(model.named_parameters())
        self._used: set[str] = set()
        names = {weight: name for name, weight in self._weights.items()}
        in_blocks = {weight for block in blocks for weight in block.parameters()}
        for unit in (*blocks, model):
            own = {key: names[one] for key, one in unit.named_parameters() if unit is not model or one not in in_blocks}
            self._watch(unit, own)
            unit.register_forward_hook(_without_views, prepend=True)
        # Ranks that left out different weights would otherwise reduce buffers of different sizes.
        self._fills_unused = hasattr(model, "set_reduce_scatter_unused_params")
        if self._fills_unused:
            model.set_reduce_scatter_unused_params(True)
        model.register_forward_pre_hook(self._before_forward, prepend=True)
        model._register_state_dict_hook(_forbid_pickling)

    def drop_unused_gradients(self, *_: object) -> None:
        """Take away the zeros of weights that no rank has used since the last update, so that they do not decay."""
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

    def _before_forward(self, model: Any, _: object) -> None:
        if model.training and torch.is_grad_enabled():
            self.lockstep.note_training()
        else:
            self.lockstep.meet("evaluates the model")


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
