"""Giving a model on the meta device its first values, by its own initialisation, one piece at a time.

A piece is a block, or all that is outside the blocks. While one is real the others stay on the meta device, where
initialising does nothing. Each has seeds of its own, so its values depend on neither the plan nor the world size.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from covey.core.errors import UsageError, sample
from covey.elastic.parallel.applying.lost_writes import lost_writes
from covey.elastic.training import generators

_METHODS = ("reset_parameters", "_reset_parameters", "_init_weights", "init_weights")
_ADVICE = (
    "move all code that sets such values into a reset_parameters() of their module, or of the model, "
    "or make the model off the meta device"
)


class _Initialiser(NamedTuple):
    name: str
    module: Any  # within which it writes
    run: Callable[[], object]


def tensors_of(modules: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield these modules' own weights and buffers, each after the dict that holds it and its key there."""
    for module in modules:
        for table in (module._parameters, module._buffers):
            yield from ((table, key, tensor) for key, tensor in list(table.items()) if tensor is not None)


def replace_tensors(modules: Iterable[Any], make: Callable[[Any], Any]) -> None:
    """Put what `make` returns in place of each weight and buffer. Tied ones stay tied."""
    made: dict[Any, Any] = {}
    for table, key, old in list(tensors_of(modules)):
        if old not in made:
            new = make(old)
            is_weight = isinstance(old, torch.nn.Parameter) and new is not old
            made[old] = torch.nn.Parameter(new, old.requires_grad) if is_weight else new
        table[key] = made[old]


@contextmanager
def replaced_tensors(modules: list[Any], make: Callable[[Any], Any]) -> Iterator[None]:
    """Call `replace_tensors`, and put the modules' own tensors back afterwards."""
    before = [(table, dict(table)) for module in modules for table in (module._parameters, module._buffers)]
    try:
        replace_tensors(modules, make)
        yield
    finally:
        for table, entries in before:
            table.clear()
            table.update(entries)


class FirstValues:
    """Initialises what a model has on the meta device. It refuses a model whose constructor did more than it can."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model, self._seed = model, seed
        self._names = {module: name for name, module in model.named_modules()}
        self._has_work = any(tensor.is_meta for *_, tensor in tensors_of(self._names))
        self._initialisers = self._find_initialisers() if self._has_work else []
        if self._has_work:
            self._check_constructors()
            self._check_source()

    def fill(self, piece: list[Any], device: Any) -> None:
        """Give these modules' tensors their values on a device. All others are left as they are."""
        empty = [(table, key) for table, key, tensor in tensors_of(piece) if tensor.is_meta]
        if not empty:
            return
        real = [(table, key, tensor) for table, key, tensor in tensors_of(piece) if not tensor.is_meta]
        replace_tensors(piece, lambda old: _unset(old, device))
        members = set(piece)
        with replaced_tensors([module for module in self._names if module not in members], _on_meta):
            for one in self._initialisers:
                if not members.isdisjoint(one.module.modules()):
                    self._run(one, generators.seed_from(self._seed, self._names[piece[0]], one.name), device)
        for table, key, tensor in real:
            table[key] = tensor
        unset = {id(table[key]) for table, key in empty if _is_unset(table[key])}
        if unset:
            names = [name for name, tensor in self._named_tensors() if id(tensor) in unset]
            raise UsageError(f"the model is on the meta device, and nothing initialises {sample(names)}; {_ADVICE}")

    def _run(self, initialiser: _Initialiser, seed: int, device: Any) -> None:
        gpus = [device] if device.type == "cuda" else []
        with generators.seeded([seed] * 3, ""), torch.random.fork_rng(gpus), torch.no_grad():
            if gpus:
                torch.cuda.manual_seed(seed)
            try:
                initialiser.run()
            except NotImplementedError as error:  # which is what reading a tensor on the meta device raises
                raise UsageError(
                    f"{initialiser.name} reads the values of other blocks, so the model cannot be initialised in "
                    "pieces; make it off the meta device"
                ) from error

    def _named_tensors(self) -> list[tuple[str, Any]]:
        return [*self._model.named_parameters(), *self._model.named_buffers()]

    def _find_initialisers(self) -> list[_Initialiser]:
        """List them as constructors run them: a module's after those of its parts."""
        found = list(self._initialisers_in(self._model, None))
        self._borrowers = {module for module in self._names if self._borrows_weight(module)}
        is_first = [one.module in self._borrowers and one.name.endswith("reset_parameters") for one in found]
        return [one for _, one in sorted(zip(is_first, found, strict=True), key=lambda pair: not pair[0])]

    def _initialisers_in(self, module: Any, pretrained: Any) -> Iterator[_Initialiser]:
        pretrained = module if _is_pretrained(module) else pretrained
        for child in module.children():
            yield from self._initialisers_in(child, pretrained)
        name = self._names[module] or "model"
        for key in () if module is pretrained else _METHODS:
            method = getattr(module, key, None)
            if callable(method) and _takes(method):
                yield _Initialiser(f"{name}.{key}", module, method)
            elif callable(method) and _takes(method, module):
                for part in _parts_first(module):
                    yield _Initialiser(f"{name}.{key}({self._names[part]})", part, partial(method, part))
        if pretrained is not None:
            yield _Initialiser(f"_init_weights({name})", module, partial(pretrained._init_weights, module))

    def _borrows_weight(self, module: Any) -> bool:
        """Whether a constructor has given this module another's weight, as in `self.head.weight = ...`."""
        path = self._names[module].split(".")
        owners = (self._model.get_submodule(".".join(path[:end])) for end in range(len(path)))
        pattern = rf"\.{re.escape(path[-1])}\.weight\s*=\s*[\w.\[\]]+\.weight\b"
        return "weight" in module._parameters and any(re.search(pattern, _constructor_of(one)) for one in owners)

    def _check_constructors(self) -> None:
        """A tensor on the meta device counts the writes to it, so a dry run shows whether there have been others."""
        modules = list(self._names)
        exempt = {part for module in modules if _is_pretrained(module) for part in module.modules()}
        tensors = tensors_of(module for module in modules if module not in exempt)
        written = [(table, key, tensor, tensor._version) for table, key, tensor in tensors if tensor.is_meta]
        with replaced_tensors(modules, _on_meta):
            resets: dict[Any, int] = {}
            for one in self._initialisers:
                own = {tensor: tensor._version for *_, tensor in tensors_of([one.module])}
                self._run(one, 0, torch.device("cpu"))
                if one.name.endswith("reset_parameters"):
                    for tensor, version in own.items():
                        resets[tensor] = resets.get(tensor, 0) + tensor._version - version
            unknown = {id(old) for table, key, old, count in written if count > table[key]._version}
            only_reset = {id(old) for table, key, old, _ in written if table[key]._version == resets.get(table[key])}
        kinds: dict[int, set[type]] = {}
        for module in (one for one in modules if one not in self._borrowers):
            for weight in module.parameters(recurse=False):
                kinds.setdefault(id(weight), set()).add(type(module))
        unknown |= {weight for weight in only_reset if len(kinds.get(weight, ())) > 1}  # tied, and to whose values?
        if unknown:
            names = [name for name, tensor in self._named_tensors() if id(tensor) in unknown]
            raise UsageError(
                f"the model is on the meta device, where the values that its constructor gave {sample(names)} "
                f"are lost; {_ADVICE}"
            )

    def _check_source(self) -> None:
        """Refuse writes that the tensors have not counted."""
        methods = (getattr(one.run, "func", one.run) for one in self._initialisers)
        replayed = {getattr(method, "__func__", method) for method in methods}
        unfilled = [module for module in self._names if any(one.is_meta for *_, one in tensors_of(module.modules()))]
        lost = [f"`{line:.80}`" for line in lost_writes(unfilled, replayed)]
        if lost:
            raise UsageError(f"the model is on the meta device, where {sample(lost)} had no effect; {_ADVICE}")


def _is_pretrained(module: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _takes(method: Callable[..., object], *arguments: object) -> bool:
    with suppress(TypeError):
        inspect.signature(method).bind(*arguments)
        return True
    return False


def _parts_first(module: Any) -> list[Any]:
    parts: list[Any] = []
    module.apply(parts.append)
    return parts


def _constructor_of(module: Any) -> str:
    if not type(module).__module__.startswith(("torch.", "transformers.")):
        with suppress(OSError, TypeError):
            return inspect.getsource(type(module).__init__)
    return ""


def _on_meta(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _unset(like: Any, device: Any) -> Any:
    """Make a tensor in which it will show whether anything has been written."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
    if like.is_floating_point() or like.is_complex():
        return tensor.fill_(torch.nan)
    tensor.view(-1).view(torch.uint8).fill_(0xA5)
    return tensor


def _is_unset(tensor: Any) -> bool:
    if tensor.is_meta or not tensor.numel():
        return bool(tensor.is_meta)
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor.reshape(-1).view(torch.uint8) == 0xA5).all())
