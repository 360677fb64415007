"""Refusing a State that would not keep what the script trains: it lacks some weights, or it has no loop to save in."""

import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from covey.core.console.tracebacks import is_ours
from covey.core.errors import UsageError, counted, sample
from covey.elastic.training.saving import ranks
from covey.elastic.training.sharding.dtensors import is_dtensor, local_of
from covey.elastic.training.sharding.optimizers import parameters_of, state_of
from covey.elastic.training.sharding.rows import KeyedRows
from covey.elastic.training.snapshot import SnapshotPlan

_NO_LOOP = (
    "this script trains outside state.batches(), state.loader() and state.steps(), and never calls state.save(), "
    "so elastic.State saves nothing; loop with `for inputs, targets in state.loader(loader, epochs)`"
)
_NO_TABLE = (
    "the script trains a table that elastic.State was not given, so a restart would lose its rows; "
    "give it to the State, as in State(..., table=table), or make it a part of a model that the State has"
)
_MAY_SAVE = re.compile(rb"\.(batches|loader\(|steps\(|save\(\s*\))")


class CoverageCheck:
    """Checks that a State has all that the script trains, given each step of every optimiser and table in this process.

    A table is known by its keyed rows, and `tables` has those of the State's.
    """

    def __init__(self, objects: Mapping[str, Any], tables: Sequence[KeyedRows] = ()) -> None:
        self._objects, self._tables = objects, tables
        self._has_looped = self._has_trained = False
        self._first_steps = weakref.WeakKeyDictionary[Any, int]()
        self._checked = weakref.WeakKeyDictionary[Any, int]()  # how many weights each had then
        self._optimizers = [one for one in objects.values() if isinstance(one, torch.optim.Optimizer)]
        for optimizer in self._optimizers:
            self._check_weights(optimizer)
        self._may_loop = _mentions_saving(_own_files())
        self._at_start: ranks.Checksums | None = None

    def watch(self) -> None:
        """Begin to watch, once the objects have been restored."""
        if not self._may_loop:
            self._at_start = self._checksums()

    def note_loop(self) -> None:
        """Note that the script has begun a loop, or has saved by itself."""
        self._has_looped = True

    def check_at_exit(self) -> None:
        """Refuse a script that has changed its objects, and has never looped."""
        if not self._has_looped and (self._has_trained or (self._at_start and self._at_start != self._checksums())):
            raise UsageError(_NO_LOOP)

    def _checksums(self) -> ranks.Checksums:
        return ranks.checksums_of({name: state_of(one) for name, one in self._objects.items()}, with_shards=True)

    def check_update(self, optimizer: Any, step: int | None) -> None:
        """Check an optimiser that has stepped, in this step of a loop or outside loops."""
        if step is not None:
            # One that lasts for a single step, as for an adversarial example, trains nothing that has to be kept.
            if self._first_steps.setdefault(optimizer, step) != step:
                self._check_weights(optimizer)
        elif not (self._has_looped or self._has_trained) and self._trains_ours(optimizer):
            if not (self._may_loop or _mentions_saving(_installed_files())):
                raise UsageError(_NO_LOOP)
            self._has_trained = True  # which may be a warm-up

    def _trains_ours(self, optimizer: Any) -> bool:
        if isinstance(optimizer, KeyedRows):
            return optimizer in self._tables
        modules = [one for one in self._objects.values() if isinstance(one, torch.nn.Module)]
        ours = {id(weight) for module in modules for weight in module.parameters()}
        return optimizer in self._optimizers or any(id(weight) in ours for weight in _trained_by(optimizer))

    def _check_weights(self, optimizer: Any) -> None:
        if isinstance(optimizer, KeyedRows):
            if optimizer not in self._tables:
                raise UsageError(_NO_TABLE)
            return
        trained = _trained_by(optimizer)
        if self._checked.get(optimizer) == len(trained):
            return
        missing = _missing(trained, self._objects)
        if missing:
            shapes = sample([str(tuple(weight.shape)) for weight in missing])
            raise UsageError(
                f"{type(optimizer).__name__} trains {counted(len(missing), 'parameter')} that elastic.State was not "
                f"given, with the shapes {shapes}, so a restart would lose them; give State the module that has them "
                "(for bare parameters, a torch.nn.ParameterList), or freeze them with requires_grad_(False)"
            )
        self._checked[optimizer] = len(trained)


def _trained_by(optimizer: Any) -> list[Any]:
    return [weight for weight in parameters_of(optimizer) if weight.requires_grad]


def _missing(weights: Sequence[Any], objects: Mapping[str, Any]) -> list[Any]:
    """Those of the weights that are in no object's state dict, as themselves or as a copy."""

    def plan() -> SnapshotPlan:
        return SnapshotPlan({name: state_of(one) for name, one in objects.items()})

    storages = set(map(_storage, plan().local_tensors()))
    rest = [weight for weight in weights if local_of(weight).numel() and _storage(weight) not in storages]
    if not rest:
        return []
    # A state dict may hold copies. Those follow when the weights change, and an average's or a teacher's do not.
    with _shifted(rest):
        copies = set(map(_checksum, plan().local_tensors()))
        rest = [weight for weight in rest if _checksum(weight) not in copies]
    before = plan().checksum(with_shards=True)
    for at, weight in enumerate(rest):  # it may be there in another form, such as a list or 16 bits
        with _shifted([weight]):
            if plan().checksum(with_shards=True) == before:
                return rest[at:]
    return []


def _storage(tensor: Any) -> int:
    return int(local_of(tensor).untyped_storage().data_ptr())


def _checksum(tensor: Any) -> int:
    return SnapshotPlan({"": local_of(tensor).cpu()}).checksum()


@contextmanager
def _shifted(weights: Sequence[Any]) -> Iterator[None]:
    """Give each weight other values for a moment, and then its own memory back."""
    weights = [weight._local_tensor if is_dtensor(weight) else weight for weight in weights]
    originals = [weight.data for weight in weights]
    try:
        for number, weight in enumerate(weights):
            weight.data = weight.data + (1.37 + number)
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


def _mentions_saving(files: Iterable[str]) -> bool:
    """Whether any of these modules may come to begin a loop, or to save."""
    for file in files:
        with suppress(OSError):
            if _MAY_SAVE.search(Path(file).read_bytes()):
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
