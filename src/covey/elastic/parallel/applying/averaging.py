"""Averaging the gradients of a model that is whole on every rank, in buckets, while the backward pass goes on.

This is DDP's method without its wrapper. The wrapper averages nothing if a script calls the model inside it or a method
other than `forward`, and has to be told beforehand of weights that go unused. Hooks on the weights have neither fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from covey.elastic.parallel.deciding.costs import BUCKET_BYTES

_MOST_BUCKET_BYTES = 8 * BUCKET_BYTES
_IS_PAUSED = "_covey_is_in_no_sync"


@contextmanager
def no_sync(model: Any) -> Iterator[None]:
    """Leave gradients unaveraged until a later backward pass. Sharded ones are still averaged, to stay small."""
    was_paused = vars(model).get(_IS_PAUSED, False)
    vars(model)[_IS_PAUSED] = True
    try:
        yield
    finally:
        vars(model)[_IS_PAUSED] = was_paused


class GradientAverager:
    """Leaves each gradient as the ranks' mean after a backward pass, or as None if no rank has one."""

    def __init__(self, model: Any) -> None:
        self._model, self._ranks = model, dist.get_world_size()
        self._weights = [one for one in model.parameters() if one.is_floating_point() or one.is_complex()]
        self._sparse = {module.weight for module in model.modules() if getattr(module, "sparse", False) is True}
        self._trained: list[bool] = []
        self._buckets: list[list[Any]] = []
        self._ready: set[Any] = set()
        self._missing: set[Any] = set()  # that had no gradient on this rank
        self._sent: list[tuple[Any, Any]] = []  # the work and the tensor of each bucket so far
        self._is_pending = False
        for weight in self._weights:  # frozen ones too, which the script may thaw
            is_trained = weight.requires_grad
            weight.requires_grad_(True)
            weight.register_hook(lambda _, weight=weight: self._before_gradient(weight))
            weight.register_post_accumulate_grad_hook(self._after_gradient)
            weight.requires_grad_(is_trained)

    def finish(self, *_: object) -> None:
        """Average all that has not been averaged yet, and wait for it."""
        if not self._is_pending:
            return
        self._arrange()
        while len(self._sent) < len(self._buckets):
            self._send()
        weights = [weight for bucket in self._buckets for weight in bucket]
        users = torch.tensor([one not in self._missing for one in weights], dtype=torch.int32, device=weights[0].device)
        dist.all_reduce(users)
        for bucket, (work, flat) in zip(self._buckets, self._sent, strict=True):
            work.wait()
            if flat is not bucket[0].grad:
                for weight, part in zip(bucket, flat.split([one.numel() for one in bucket]), strict=True):
                    weight.grad.detach().copy_(part.view(weight.shape))
        for weight, count in zip(weights, users.tolist(), strict=True) if self._missing else ():
            if not count:
                weight.grad = None
        self._ready, self._missing, self._sent, self._is_pending = set(), set(), [], False

    def _before_gradient(self, weight: Any) -> None:
        """Under reentrant checkpointing, a weight may get a second gradient while its first is on its way."""
        if weight in self._ready:
            self.finish()

    def _after_gradient(self, weight: Any) -> None:
        self._is_pending = True
        if vars(self._model).get(_IS_PAUSED):
            return
        if not self._ready:
            self._arrange()
            torch.autograd.Variable._execution_engine.queue_callback(self.finish)
        self._ready.add(weight)
        while len(self._sent) < len(self._buckets) and self._ready.issuperset(self._buckets[len(self._sent)]):
            self._send()

    def _arrange(self) -> None:
        """Put the trained weights in buckets, last first. All ranks send them in that order, whatever comes first."""
        trained = [weight.requires_grad for weight in self._weights]
        if trained == self._trained:
            return
        self._trained, self._buckets = trained, []
        small: list[Any] = []
        for weight in (one for one in reversed(self._weights) if one.requires_grad):
            if weight.nbytes >= BUCKET_BYTES or weight in self._sparse:
                self._buckets.append([weight])
                continue
            if small and (small[0].dtype != weight.dtype or sum(one.nbytes for one in small) > _MOST_BUCKET_BYTES):
                self._buckets.append(small)
                small = []
            small.append(weight)
        self._buckets += [small] if small else []

    def _send(self) -> None:
        bucket = self._buckets[len(self._sent)]
        for weight in bucket:
            if weight.grad is None:
                self._missing.add(weight)
                zeros = torch.zeros_like(weight)
                weight.grad = zeros.to_sparse(1) if weight in self._sparse else zeros
        first = bucket[0].grad
        with torch.no_grad():
            is_alone = len(bucket) == 1 and (first.is_sparse or first.is_contiguous())
            flat = first if is_alone else torch.cat([weight.grad.reshape(-1) for weight in bucket])
            self._sent.append((dist.all_reduce(flat.div_(self._ranks), async_op=True), flat))
