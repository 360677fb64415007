"""Activation checkpointing of a block in place, so that the names of its weights stay as they are."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

_MOST_STATISTICS = 1 << 16  # elements. Larger buffers are masks and tables, which a forward pass only reads


def checkpoint_block(block: Any) -> None:
    """Have a block keep only its inputs, and compute the rest again in the backward pass."""
    block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: Any, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    caches = [one for one in (*arguments, *options.values()) if _is_cache(one)]
    needs_cache = any(cache.get_seq_length() or not block.training for cache in caches)  # a prefix, or decoding
    if needs_cache or not torch.is_grad_enabled():
        return forward(*arguments, **options)
    if caches:  # of keys and values, which the second pass would add to again
        arguments = tuple(None if _is_cache(one) else one for one in arguments)
        options = {name: None if _is_cache(one) else one for name, one in options.items()}
    before = [
        (module, name, buffer.clone())
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _MOST_STATISTICS
    ]
    named = [name for name, one in options.items() if isinstance(one, torch.Tensor)]

    def run(*given: Any) -> Any:
        return forward(*given[len(named) :], **options | dict(zip(named, given, strict=False)))

    given = (*(options[name] for name in named), *arguments)  # checkpoint finds the devices' generators by these
    return checkpoint(run, *given, use_reentrant=False, context_fn=lambda: (nullcontext(), _OldBuffers(before)))


def _is_cache(thing: object) -> bool:
    return hasattr(thing, "get_seq_length")


class _OldBuffers:
    """Gives the second pass copies of the buffers as the first found them, so that statistics count a batch once."""

    def __init__(self, before: list[tuple[Any, str, Any]]) -> None:
        self._before = before
        self._now: list[Any] = []

    def __enter__(self) -> None:
        self._now = [module._buffers[name] for module, name, _ in self._before]
        for module, name, old in self._before:
            module._buffers[name] = old.clone()

    def __exit__(self, *_: object) -> None:
        for (module, name, _old), now in zip(self._before, self._now, strict=True):
            module._buffers[name] = now
