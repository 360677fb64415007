"""Batch normalisation over all ranks' samples. torch's `SyncBatchNorm` runs only on GPUs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from covey.core.errors import UsageError


def batch_norms(model: Any) -> list[Any]:
    """Return the model's layers of batch normalisation."""
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def share_statistics(model: Any, *, is_trial: bool = False) -> None:
    """Have the layers take their statistics from all ranks as they train. In a trial they only take the same memory."""
    for layer in batch_norms(model):
        if type(layer).forward in (_BatchNorm.forward, torch.nn.SyncBatchNorm.forward):
            layer.forward = partial(_normalised, layer, _leave if is_trial else dist.all_reduce)


class SplitBatchCheck:
    """Refuses a batch that comes in pieces because of the plan's micro-batch, since each is normalised by itself.

    That shows as two passes whose gradients add up, and whose samples would not have fitted in one.
    """

    def __init__(self, model: Any, optimizer: Any, micro_batch: int) -> None:
        self._layers, self._micro_batch = batch_norms(model), micro_batch
        self._samples = 0  # in the latest pass since an update
        model.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        optimizer.register_step_post_hook(self._after_update)

    def _before_forward(self, model: Any, *given: object) -> None:
        if not (torch.is_grad_enabled() and any(layer.training for layer in self._layers)):
            return
        sizes = (len(one) for one in tree_leaves(given) if isinstance(one, torch.Tensor) and one.dim())
        before, self._samples = self._samples, next(sizes, 0)
        is_split = max(before, self._samples) <= self._micro_batch < before + self._samples
        if is_split and any(weight.grad is not None for weight in model.parameters()):
            raise UsageError(
                f"the batch comes in pieces of at most {self._micro_batch} samples, and batch normalisation would take "
                "its statistics from each by itself; give parallelize batch_size= for a plan that keeps the batch "
                "whole, or pin micro_batch= to normalise over pieces"
            )

    def _after_update(self, *_: object) -> None:
        self._samples = 0


def _leave(_: Any) -> None:
    """Stands in for the sum over all ranks."""


def _normalised(layer: Any, add_up: Callable[[Any], object], inputs: Any) -> Any:
    if not (layer.training and torch.is_grad_enabled()):  # as in an evaluation, which one rank may do alone
        return _BatchNorm.forward(layer, inputs)
    layer._check_input_dim(inputs)
    with torch.no_grad():
        variance, mean = torch.var_mean(_widened(inputs), _other_dimensions(inputs), correction=0)
        variance, mean = variance.double(), mean.double()
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (inputs.numel() // len(mean))
        add_up(sums)
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean**2).clamp(min=0)
        if layer.track_running_stats:
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), momentum)
            layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), momentum)
    return _Normalise.apply(inputs, layer.weight, layer.bias, mean, (variance + layer.eps).rsqrt(), count, add_up)


class _Normalise(torch.autograd.Function):  # type: ignore[misc]
    """Keeps only its input for the backward pass, as torch's own layer does."""

    @staticmethod
    def forward(
        context: Any, inputs: Any, weight: Any, bias: Any, mean: Any, scale: Any, count: Any, add_up: Any
    ) -> Any:
        context.save_for_backward(inputs, weight, mean, scale, count)
        context.add_up = add_up
        wide = _widened(inputs)
        outputs = (wide - _along(mean, wide)).mul_(_along(scale if weight is None else scale * weight, wide))
        return (outputs if bias is None else outputs.add_(_along(bias, wide))).to(inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        inputs, weight, mean, scale, count = context.saved_tensors
        wide, others = _widened(gradient), _other_dimensions(inputs)
        normal = (inputs - _along(mean, wide)).mul_(_along(scale, wide))
        of_bias, of_weight = wide.sum(others), (wide * normal).sum(others)
        sums = torch.stack([of_bias, of_weight])
        context.add_up(sums)
        of_inputs = normal.mul_(_along(-sums[1] / count, wide)).add_(wide).sub_(_along(sums[0] / count, wide))
        of_inputs.mul_(_along(scale if weight is None else scale * weight, wide))
        found = zip((of_inputs, of_weight, of_bias), context.needs_input_grad, strict=False)
        return *(one if is_needed else None for one, is_needed in found), None, None, None, None


def _widened(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dimensions(inputs: Any) -> list[int]:
    return [0, *range(2, inputs.dim())]


def _along(by_channel: Any, like: Any) -> Any:
    return by_channel.to(like.dtype).view(-1, *[1] * (like.dim() - 2))
