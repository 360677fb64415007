"""Trying a choice on one rank: a forward and a backward pass, beside as much memory as the rest of it will take.

It has no collective, so a rank that runs out of memory leaves no other waiting, and another choice can be tried.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from covey.elastic.parallel.applying.checkpointing import checkpoint_block
from covey.elastic.parallel.deciding.facts import Choice
from covey.elastic.parallel.measuring.memory import memory_in_use, release_memory
from covey.elastic.parallel.measuring.stand_ins import TrialRunner

_BALLAST_PIECE_BYTES = 64 << 20


def try_choice(runner: TrialRunner, blocks: list[Any], choice: Choice, ballast: int) -> int:
    """Return the working memory of the two passes. `ballast` is allocated meanwhile, for any real limit to count."""
    device = runner.device
    with runner.standing_in(), ExitStack() as stack:
        for block in blocks[: choice.checkpointing]:
            checkpoint_block(block)
        pieces = (min(ballast - at, _BALLAST_PIECE_BYTES) for at in range(0, ballast, _BALLAST_PIECE_BYTES))
        held = [torch.empty(size, dtype=torch.uint8, device=device) for size in pieces]
        stack.callback(held.clear)
        # A script's loop most often holds the model's outputs in a variable.
        stack.enter_context(runner.model.register_forward_hook(lambda _, __, outputs: held.append(outputs)))
        release_memory(device)
        with _PeakWatcher(device) as watcher:
            loss = runner.loss(choice.micro_batch, choice.precision)
            for leaf in _leaves(loss) | {weight for weight in runner.model.parameters() if weight.requires_grad}:
                stack.callback(setattr, leaf, "grad", leaf.grad)  # some may be the script's, outside the model
                leaf.grad = None
                stack.enter_context(leaf.register_post_accumulate_grad_hook(_drop_gradient))
            loss.backward()
        return int(watcher.growth)


def _drop_gradient(weight: Any) -> None:
    weight.grad = None


def _leaves(loss: Any) -> set[Any]:
    queue, seen = [loss.grad_fn], {loss.grad_fn, None}
    for node in filter(None, queue):
        found = {one for one, _ in node.next_functions} - seen
        seen |= found
        queue += found
    return {node.variable for node in queue if hasattr(node, "variable")}


class _PeakWatcher(TorchDispatchMode):  # type: ignore[misc]
    """Looks at the memory after each operation. Resetting the kernel's or CUDA's peak would spoil the script's."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device, self._before, self.growth = device, memory_in_use(device), 0

    def __torch_dispatch__(self, function: Any, _: object, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        self.growth = max(self.growth, memory_in_use(self._device) - self._before)
        return result
