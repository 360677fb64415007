"""What DistributedDataParallel needs so that a restart changes no bit, and what it can tell about waiting."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def _layers(thing: Any) -> Iterator[Any]:
    """A model, and what lies under each wrapper of DDP and `torch.compile`."""
    while thing is not None:
        yield thing
        if isinstance(thing, DistributedDataParallel):
            thing = thing.module
        else:
            thing = getattr(thing, "_orig_mod", None) if isinstance(thing, torch.nn.Module) else None


def unwrapped(thing: Any) -> Any:
    """Return the model under all wrappers of DDP and `torch.compile`. Anything else is returned as it is."""
    return [*_layers(thing)][-1]


def wrappers(things: Iterable[Any]) -> list[Any]:
    """Return the DDP wrappers among these things, including those under `torch.compile`."""
    return [layer for thing in things for layer in _layers(thing) if isinstance(layer, DistributedDataParallel)]


def fix_buckets(wrapper: Any) -> None:
    """Run DDP's first backward pass on zeros, so that its gradient buckets are final before training.

    It regroups its gradients after that pass, and among three ranks or more the grouping decides the order of the sum.
    The first step after a restart would otherwise round differently from the same step in an unbroken run.
    """
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    is_sparse = any(getattr(layer, "sparse", False) is True for layer in wrapper.modules())
    if is_sparse or wrapper.static_graph or wrapper.find_unused_parameters:  # the last never regroups
        return

    class Zeros(torch.nn.Module):  # type: ignore[misc]
        def forward(self, _: object) -> Any:
            return sum(parameter.sum().real.float() for parameter in parameters) * 0

    module, stand_in = wrapper.module, Zeros()
    stand_in.inner = module  # where DDP looks for the buffers
    wrapper.module = stand_in
    try:
        with torch.enable_grad():
            wrapper.forward(None).backward()
    finally:
        wrapper.module = module
    wrapper.zero_grad()


@contextmanager
def timing_waits(things: Iterable[Any], add: Callable[[float], None]) -> Iterator[None]:
    """Time the gap from this rank's last gradient to its optimiser's step, in which DDP waits for the slowest rank."""
    optimizer = next((thing for thing in things if isinstance(thing, torch.optim.Optimizer)), None)
    groups = optimizer.param_groups if optimizer else ()
    first = next((one for group in groups for one in group["params"] if one.requires_grad), None)
    ready: list[float] = []

    def note_gradient(_: object) -> None:
        ready[:] = [time.monotonic()]

    def note_step(*_: object) -> None:
        if ready:
            add(time.monotonic() - ready.pop())

    with ExitStack() as hooks:
        if optimizer and first is not None:
            hooks.enter_context(first.register_post_accumulate_grad_hook(note_gradient))
            hooks.enter_context(optimizer.register_step_pre_hook(note_step))
        yield
