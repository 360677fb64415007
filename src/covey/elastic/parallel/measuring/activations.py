"""Measuring what a forward pass saves for the backward pass, without keeping any of it."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from covey.elastic.parallel.applying.blocks import size_of
from covey.elastic.parallel.measuring.stand_ins import TrialRunner


class ActivationCounter(TorchFunctionMode):  # type: ignore[misc]
    """Follows one forward pass. Lists have an entry for each block, and `saved` a last one for all that is outside."""

    def __init__(self, runner: TrialRunner, blocks: list[Any]) -> None:
        super().__init__()
        self._runner, self._blocks = runner, blocks
        self.saved, self.inputs, self.calls = [0] * (len(blocks) + 1), [0] * len(blocks), [0] * len(blocks)
        self.largest = 0
        self.unfit: set[int] = set()  # blocks that change their inputs, or whose weights are used from outside
        self.used_outside: set[str] = set()  # weights that are used outside the model's `forward`
        model = runner.model
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._homes = {id(weight): number for number, block in enumerate(blocks) for weight in block.parameters()}
        self._counted = weakref.WeakSet(
            one.untyped_storage() for one in (*model.parameters(), *model.buffers()) if one.layout == torch.strided
        )
        self._inside: list[tuple[int, list[tuple[Any, int]]]] = []  # blocks, with their inputs and those' versions
        self._depth = 0

    def run(self, size: int, precision: str) -> None:
        """Run the pass, and count."""
        around_model = _around([self._runner.model], partial(self._descend, 1), partial(self._descend, -1))
        with around_model, _around(self._blocks, self._enter, self._leave), _dropping_saved(self._count), self:
            self._runner.loss(size, precision)

    def __torch_function__(self, function: Any, _: object, arguments: Any = (), options: Any = None) -> Any:
        """Note where each weight is used. Asking for its shape or its type is no use."""
        result = function(*arguments, **(options or {}))
        if _tensors_in(result):
            for weight in (id(one) for one in tree_leaves((arguments, options)) if id(one) in self._names):
                if not self._depth:
                    self.used_outside.add(self._names[weight])
                if weight in self._homes and all(number != self._homes[weight] for number, _ in self._inside):
                    self.unfit.add(self._homes[weight])
        return result

    def _descend(self, levels: int, *_: object) -> None:
        self._depth += levels

    def _enter(self, number: int, given: Any) -> None:
        tensors = _tensors_in(given)
        self._inside.append((number, [(one, one._version) for one in tensors]))
        self.calls[number] += 1
        self.inputs[number] += size_of([one for one in tensors if one.requires_grad] or tensors[:1])

    def _leave(self, number: int, _: object) -> None:
        if any(one._version != version for one, version in self._inside.pop()[1]):
            self.unfit.add(number)

    def _count(self, tensor: Any) -> None:
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if storage is None or storage in self._counted:
            return
        self._counted.add(storage)
        # A sample may be a slice of the whole data set, which is in memory anyway.
        size = storage.nbytes() if tensor.requires_grad else min(storage.nbytes(), size_of([tensor]))
        self.saved[self._inside[-1][0] if self._inside else -1] += size
        self.largest = max(self.largest, size)


def time_forward(runner: TrialRunner, blocks: list[Any], size: int, precision: str) -> tuple[float, list[float]]:
    """Return the seconds of a forward pass, and those of each block in it."""
    by_block = [0.0] * len(blocks)

    def note(sign: int, number: int, _: object) -> None:
        by_block[number] += sign * clock(runner.device)

    with _around(blocks, partial(note, -1), partial(note, 1)), _dropping_saved(lambda _: None):
        began = clock(runner.device)
        runner.loss(size, precision)
        return clock(runner.device) - began, by_block


def clock(device: Any) -> float:
    """Return a time for measuring computation. A rank with one thread counts its own, which others do not disturb."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif torch.get_num_threads() == 1:
        return time.thread_time()
    return time.perf_counter()


@contextmanager
def _around(modules: list[Any], enter: Callable[[int, Any], None], leave: Callable[[int, Any], None]) -> Iterator[None]:
    """Call two functions around each module's `forward`, with its number, and its inputs or its outputs."""
    with ExitStack() as hooks:
        for number, module in enumerate(modules):
            before = module.register_forward_pre_hook(lambda _, *given, at=number: enter(at, given), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(lambda _, __, result, at=number: leave(at, result)))
        yield


def _dropping_saved(note: Callable[[Any], None]) -> Any:
    def pack(tensor: Any) -> Any:
        note(tensor)
        return tensor.shape, tensor.dtype, tensor.device

    def unpack(about: Any) -> Any:
        """A loss may take gradients itself, as for a penalty. Their values do not matter here."""
        return torch.zeros(about[0], dtype=about[1], device=about[2])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _tensors_in(value: Any) -> list[Any]:
    return [one for one in tree_leaves(value) if isinstance(one, torch.Tensor)]
