"""Running a script's `trial` so that it leaves no trace, and needs no room for weights that are not there yet."""

import gc
import random
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from covey.core.errors import UsageError
from covey.elastic.parallel.applying import batch_norm
from covey.elastic.parallel.applying.distributing import autocast
from covey.elastic.parallel.applying.first_values import replaced_tensors
from covey.elastic.training import generators

_MOST_LOOKED_AT, _MOST_ITEMS = 20_000, 200


class TrialRunner:
    """Calls the script's `trial` on its model, within `standing_in`."""

    def __init__(self, model: Any, trial: Callable[[Any, int], Any], device: Any, ranks: int) -> None:
        self.model, self.device, self._trial, self._ranks = model, device, trial, ranks
        near = _objects_near(trial, *model.modules())
        found = (one for one in near if generators.is_generator(one) and not isinstance(one, random.SystemRandom))
        self._generators = {str(number): one for number, one in enumerate(found)}
        self._tables = [one for one in near if type(one).__name__ == "GrowingEmbedding"]

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Give the model other weights and buffers. Afterwards it, and all generators, are as they were."""
        modules, drawn = list(self.model.modules()), generators.capture(self._generators)
        attributes = {module: dict(vars(module)) for module in modules if module not in self._tables}
        modes = [table.training for table in self._tables]
        try:
            with replaced_tensors(modules, self._stand_in_maker()), torch.enable_grad():
                if not self.model.training:  # as from `from_pretrained`. The script will train it
                    self.model.train()
                for table in self._tables:  # so that the trial's ids get no rows
                    table.eval()
                if self._ranks > 1:
                    batch_norm.share_statistics(self.model, is_trial=True)
                yield
        finally:
            for module, before in attributes.items():
                vars(module).clear()
                vars(module).update(before)
            for table, mode in zip(self._tables, modes, strict=True):
                table.train(mode)
            generators.restore(drawn, self._generators)

    def loss(self, size: int, precision: str) -> Any:
        """Run a forward pass."""
        with autocast(self.device, precision):
            loss = self._trial(self.model, size)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(f"trial= has to return the loss, as a tensor of one number, and has returned {got}")
        if not loss.requires_grad:
            raise UsageError("the loss from trial= has no gradient; compute it with the model that the function gets")
        return loss

    def _stand_in_maker(self) -> Callable[[Any], Any]:
        """A weight on the device lends its memory. All others are views of one tensor, as large as the largest."""
        absent = [weight for weight in self.model.parameters() if weight.device != self.device]
        shared: dict[Any, Any] = {}

        def make(tensor: Any) -> Any:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            if is_weight and tensor.device == self.device:
                return tensor.data
            if not (is_weight or tensor.is_meta):
                return tensor.detach().to(self.device, copy=True)
            if not (is_weight and tensor.dim() > 1 and tensor.is_floating_point()):
                is_index = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
                return torch.full(tensor.shape, not is_index, dtype=tensor.dtype, device=self.device)
            if tensor.dtype not in shared:
                most = max(weight.numel() for weight in absent if weight.dtype == tensor.dtype)
                shared[tensor.dtype] = torch.empty(most, dtype=tensor.dtype, device=self.device).uniform_(-0.03, 0.03)
            return shared[tensor.dtype][: tensor.numel()].view(tensor.shape).data

        return make


def _objects_near(*roots: object) -> list[Any]:
    """Find what these functions and objects can reach, nearest first, as far as a short search goes."""
    queue, seen = list(roots), set(map(id, roots))
    for thing in queue:
        for one in _referents(thing) if len(queue) < len(roots) + _MOST_LOOKED_AT else ():
            if id(one) not in seen and not isinstance(one, int | float | str | torch.Tensor | type):
                seen.add(id(one))
                queue.append(one)
    return queue


def _referents(thing: Any) -> list[Any]:
    if isinstance(thing, types.FunctionType):
        if "-packages/" in thing.__code__.co_filename:
            return []
        cells = gc.get_referents(*thing.__closure__ or ())
        named = [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
        return [*cells, *named, *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, list | tuple | dict):
        return [] if len(thing) > _MOST_ITEMS else list(thing.values() if isinstance(thing, dict) else thing)
    if isinstance(thing, types.ModuleType):
        return [one for one in list(vars(thing).values()) if generators.is_generator(one)]
    return list(getattr(thing, "__dict__", {}).values())


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()
