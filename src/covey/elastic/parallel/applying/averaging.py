"""Averaging the gradients of a model that is whole on every rank, in buckets, while the backward pass goes on.

This is DDP's method without its wrapper. The wrapper averages nothing if a script calls the model inside it or a method
other than `forward`, and has to be told beforehand of weights that go unused. Hooks on the weights have neither fault.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from covey.core.errors import UsageError
from covey.elastic.parallel.applying.groups import separate_group
from covey.elastic.parallel.deciding.costs import BUCKET_BYTES

_MOST_BUCKET_BYTES = 8 * BUCKET_BYTES
_UPDATES_MODULUS = 1 << 10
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
    """Leaves each gradient as the ranks' mean after a backward pass, or as None if no rank has one.

    Ranks that use different weights send a bucket at different points of the pass. So the buckets have a group of their
    own, apart from the model's collectives, and each rank sends each of them once before the ranks compare notes.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._ranks = model, dist.get_world_size()
        self._weights = [one for one in model.parameters() if one.is_floating_point() or one.is_complex()]
        self._group = separate_group(self._weights[0].device)
        self._sparse = {module.weight for module in model.modules() if getattr(module, "sparse", False) is True}
        self._trained: list[bool] = []
        self._buckets: list[list[Any]] = []
        self._ready: set[Any] = set()
        self._missing: set[Any] = set()  # that had no gradient on this rank
        self._set_aside: dict[Any, Any] = {}  # gradients on their way, of weights that have had another since
        self._sent: list[tuple[Any, Any]] = []  # the work and the tensor of each bucket so far
        self._is_pending, self._updates = False, 0
        self._ending: Callable[[], object] = lambda: None  # a weak reference to what autograd is to call at the end
        for weight in self._weights:  # frozen ones too, which the script may thaw
            is_trained = weight.requires_grad
            weight.requires_grad_(True)
            weight.register_hook(lambda _, weight=weight: self._before_gradient(weight))
            weight.register_post_accumulate_grad_hook(self._after_gradient)
            weight.requires_grad_(is_trained)

    def before_update(self, *_: object) -> None:
        """Average the gradients of a last pass under `no_sync`."""
        if self._ready:
            raise _broken_off()
        if self._is_pending:
            self._arrange()
            self._finish()
        self._updates = (self._updates + 1) % _UPDATES_MODULUS

    def _before_gradient(self, weight: Any) -> None:
        """Under reentrant checkpointing, a weight may get a second gradient while its first is on its way."""
        if self._ready and not self._ending():  # autograd has dropped the pass
            raise _broken_off()
        is_repeat = weight in self._ready and weight not in self._set_aside
        if is_repeat and weight in set().union(*self._buckets[: len(self._sent)]):
            self._set_aside[weight], weight.grad = weight.grad, None  # waiting for it here could deadlock

    def _after_gradient(self, weight: Any) -> None:
        self._is_pending = True
        if vars(self._model).get(_IS_PAUSED):
            return
        if not self._ready:
            self._arrange()
            ending = _EndOfBackward(self._finish)
            self._ending = weakref.ref(ending)
            ending.queue()
        self._ready.add(weight)
        while len(self._sent) < len(self._buckets) and self._ready.issuperset(self._buckets[len(self._sent)]):
            self._send()

    def _finish(self) -> None:
        while len(self._sent) < len(self._buckets):
            self._send()
        weights = [weight for bucket in self._buckets for weight in bucket]
        ours = [len(self._set_aside), self._updates, -self._updates, *(one not in self._missing for one in weights)]
        most = torch.tensor(ours, dtype=torch.int32, device=self._weights[0].device)
        work = dist.all_reduce(most, dist.ReduceOp.MAX, self._group, async_op=True)
        self._receive()
        work.wait()
        repeated, most_updates, minus_least_updates, *used = most.tolist()
        if most_updates != -minus_least_updates:
            raise UsageError(
                "the ranks are in different steps; between two steps of the optimiser, every rank has to make equally "
                "many backward passes that reach the model"
            )
        if repeated:  # the mean of an earlier mean and each rank's later gradients
            for _ in self._buckets:
                self._send()
            self._receive()
        for weight, is_used in zip(weights, used, strict=True):
            if not is_used:
                weight.grad = None
        self._ready, self._missing, self._is_pending = set(), set(), False

    def _receive(self) -> None:
        """Wait for the buckets, and put their means in the weights' gradients."""
        later = {weight: weight.grad for weight in self._set_aside if weight.grad is not None}
        for weight, gradient in self._set_aside.items():
            weight.grad = gradient
        for bucket, (work, flat) in zip(self._buckets, self._sent, strict=True):
            work.wait()
            if flat is not bucket[0].grad:
                for weight, part in zip(bucket, flat.split([one.numel() for one in bucket]), strict=True):
                    weight.grad.detach().copy_(part.view(weight.shape))
        for weight, gradient in later.items():
            weight.grad = weight.grad + gradient
        self._sent, self._set_aside = [], {}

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
            self._sent.append((dist.all_reduce(flat.div_(self._ranks), group=self._group, async_op=True), flat))


class _EndOfBackward:
    """Calls a function when the outermost backward pass ends. Reentrant checkpointing runs others within it."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call
        self._hooks: list[Any] = []

    def queue(self, *_: object) -> None:
        """Wait for the end of the pass that is running."""
        while self._hooks:
            self._hooks.pop().remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._at_end)

    def _at_end(self) -> None:
        outer = torch._C._current_autograd_node()
        self._hooks = [node.register_prehook(self.queue) for node, _ in (outer.next_functions if outer else ()) if node]
        if not self._hooks:
            self._call()


def _broken_off() -> UsageError:
    return UsageError(
        "an earlier backward pass has failed while the ranks were averaging its gradients, so they cannot go on "
        "together; let that exception end the script, and the job restarts from its last save"
    )
