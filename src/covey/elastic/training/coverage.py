"""Refusing a State that would not keep what the script trains: it lacks some weights, or it has no loop to save in."""

import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.core.errors import UsageError, counted, sample
from covey.core.tracebacks import is_ours
from covey.elastic.training import ranks
from covey.elastic.training.snapshot import Draft

_NO_LOOP = (
    "this script trains outside state.batches(), where elastic.State saves nothing; "
    "loop with `for batch in state.batches(dataset, batch_size, epochs)`"
)


class Coverage:
    """Watches the steps of every optimiser in this process."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._step: int | None = None  # that the script is in
        self._has_looped = self._has_trained = False
        self._first_steps = weakref.WeakKeyDictionary[Any, int]()
        self._checked = weakref.WeakKeyDictionary[Any, int]()  # how many weights each had then
        self._trained_in: int | None = None  # the latest step in which an optimiser has stepped
        self._optimizers = [one for one in objects.values() if isinstance(one, torch.optim.Optimizer)]
        for optimizer in self._optimizers:
            self._check_weights(optimizer)
        self._may_loop = _mentions_batches(_own_files())
        self._at_start: ranks.Checksums | None = None

    def watch(self) -> None:
        """Begin to watch, once the objects have been restored."""
        if not self._may_loop:
            self._at_start = self._checksums()
        register_optimizer_step_post_hook(self._note_optimizer_step)

    def note_loop(self) -> None:
        """The script has called `batches`."""
        self._has_looped = True

    def note_step(self, step: int | None) -> None:
        """The script is in this step, or in none."""
        self._step = step

    def has_trained_in(self, step: int, *, is_first: bool) -> bool:
        """Whether a step that the script has left counts, which it does not before its optimiser has stepped."""
        if is_first and self._optimizers:
            return self._trained_in == step
        return is_first or self._trained_in != step - 1

    def check_at_exit(self) -> None:
        """Refuse a script that has changed its objects, and has never looped."""
        if not self._has_looped and (self._has_trained or (self._at_start and self._at_start != self._checksums())):
            raise UsageError(_NO_LOOP)

    def _checksums(self) -> ranks.Checksums:
        return ranks.checksums_of({name: one.state_dict() for name, one in self._objects.items()})

    def _note_optimizer_step(self, optimizer: Any, *_: object) -> None:
        if self._step is not None:
            self._trained_in = self._step
            # One that lasts for a single step, as for an adversarial example, trains nothing that has to be kept.
            if self._first_steps.setdefault(optimizer, self._step) != self._step:
                self._check_weights(optimizer)
        elif not (self._has_looped or self._has_trained) and self._trains_ours(optimizer):
            if not (self._may_loop or _mentions_batches(_installed_files())):
                raise UsageError(_NO_LOOP)
            self._has_trained = True  # which may be a warm-up

    def _trains_ours(self, optimizer: Any) -> bool:
        modules = [one for one in self._objects.values() if isinstance(one, torch.nn.Module)]
        ours = {id(weight) for module in modules for weight in module.parameters()}
        return optimizer in self._optimizers or any(id(weight) in ours for weight in _trained_by(optimizer))

    def _check_weights(self, optimizer: Any) -> None:
        trained = _trained_by(optimizer)
        if self._checked.get(optimizer) == len(trained):
            return
        if missing := _missing(trained, self._objects):
            shapes = sample([str(tuple(weight.shape)) for weight in missing])
            raise UsageError(
                f"{type(optimizer).__name__} trains {counted(len(missing), 'parameter')} that elastic.State was not "
                f"given, with the shapes {shapes}, so a restart would lose them; give State the module that has them "
                "(for bare parameters, a torch.nn.ParameterList), or freeze them with requires_grad_(False)"
            )
        self._checked[optimizer] = len(trained)


def _trained_by(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def _missing(weights: Sequence[Any], objects: Mapping[str, Any]) -> list[Any]:
    """Those of the weights that are in no object's state dict, as themselves or as a copy."""

    def draft() -> Draft:
        return Draft({name: one.state_dict() for name, one in objects.items()})

    storages = {tensor.untyped_storage().data_ptr() for tensor in draft().tensors.values()}
    rest = [weight for weight in weights if weight.numel() and weight.untyped_storage().data_ptr() not in storages]
    if not rest:
        return []
    # A state dict may hold copies. Those follow when the weights change, and an average's or a teacher's do not.
    with _shifted(rest):
        copies = set(map(_checksum, draft().tensors.values()))
        rest = [weight for weight in rest if _checksum(weight) not in copies]
    before = draft().checksum()
    for at, weight in enumerate(rest):  # it may be there in another form, such as a list or 16 bits
        with _shifted([weight]):
            if draft().checksum() == before:
                return rest[at:]
    return []


def _checksum(tensor: Any) -> int:
    return Draft({"": tensor.detach().cpu()}).checksum()


@contextmanager
def _shifted(weights: Sequence[Any]) -> Iterator[None]:
    """Give each weight other values for a moment, and then its own memory back."""
    originals = [weight.data for weight in weights]
    try:
        for number, weight in enumerate(weights):
            weight.data = weight.data + (1.37 + number)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


def _mentions_batches(files: Iterable[str]) -> bool:
    """Whether any of these modules may come to call `batches`."""
    for file in files:
        with suppress(OSError):
            if b".batches" in Path(file).read_bytes():
                return True
    return False


def _own_files() -> Iterable[str]:
    """The code that is making the State, and the modules that are not installed packages."""
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    yield from (file for file in callers if not is_ours(file))
    yield from (file for file in _module_files() if "-packages/" not in file)


def _installed_files() -> Iterable[str]:
    """The installed modules that have been imported, but for torch. They are many, so they are read last."""
    return (
        file
        for file in _module_files()
        if "-packages/" in file and "-packages/torch/" not in file and file.endswith(".py")
    )


def _module_files() -> Iterable[str]:
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return (file for file in files if isinstance(file, str) and not is_ours(file))
