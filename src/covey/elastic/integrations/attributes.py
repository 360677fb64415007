"""What hooks keep between steps in the attributes of a model and of callbacks, which is in no state dict."""

import dis
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any

import torch

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.elastic.integrations.attribute_values import ABSENT, CannotRebuild, ValueCodec
from covey.elastic.training.snapshot import SnapshotPlan

# What the classes of these modules set is the trainer's own business, but for `_STEERED`.
_FRAMEWORKS = (
    *("torch.nn.modules.module", "torchmetrics.", "lightning.", "pytorch_lightning.", "lightning_fabric."),
    *("transformers.trainer", "transformers.integrations.", "transformers.utils."),
)
_TABLES = "covey.elastic.embedding."
_STORE_ATTR = dis.opmap["STORE_ATTR"]
_STEERED = {"training", "_hparams", "_automatic_optimization"}


class HookAttributes:
    """Saves each attribute that has changed since this was made, and each parameter's `requires_grad` likewise.

    The others are left as the script makes them, so that a resumed job takes new arguments. `saved_apart` are the
    objects that an attribute may point at, and that are restored in another way.
    """

    def __init__(self, model: Any, callbacks: Iterable[Any], saved_apart: Iterable[Any]) -> None:
        self._model, self._callbacks = model, numbered(callbacks)
        owners = [model, *self._callbacks.values()]
        self._codec = ValueCodec([*owners, *model.modules(), *model.buffers(), *saved_apart], _packages_of(owners))
        self._as_made = self._fingerprints()
        self._at_first_epoch: dict[str, Any] | None = None
        self._changed: set[str] = set()
        self._changed_in_epochs: set[str] = set()

    def note_first_epoch(self) -> None:
        """Note what the hooks for the start of training have set."""
        if self._at_first_epoch is None:
            self._at_first_epoch = self._fingerprints()

    def note_changes(self) -> None:
        """Save what has changed by now from now on, even if it changes back, since a restart runs its hook again."""
        self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return all that has ever been seen to change."""
        values = {}
        for path, value, now in self._described():
            if path not in self._changed_in_epochs:
                if self._at_first_epoch is not None and now != self._at_first_epoch.get(path, ABSENT):
                    self._changed_in_epochs.add(path)
                if now != self._as_made.get(path, ABSENT) or path in self._changed_in_epochs:
                    self._changed.add(path)
            if path in self._changed:
                values[path] = value
        return {"values": values, "in_epochs": sorted(self._changed_in_epochs)}

    def load_before_hooks(self, saved: Mapping[str, Any]) -> None:
        """Put back what can be, before the hooks for the start of training have made their objects."""
        self._changed.update(saved["values"])
        self._changed_in_epochs.update(saved["in_epochs"])
        self._load(saved["values"])

    def lacks_objects(self, saved: Mapping[str, Any]) -> bool:
        """Whether the script is yet to make an object whose state was saved."""
        return any(lack.has_state for lack in self._load(saved["values"]).values())

    def load_after_hooks(self, saved: Mapping[str, Any], *, is_resized: bool) -> None:
        """Put it back again. What only the start of training sets stays if it may follow from the node or the size."""

        def is_made_anew(path: str, value: Any) -> bool:
            follows = isinstance(value, str) or (is_resized and isinstance(value, int | float))
            return follows and path not in self._changed_in_epochs

        values = {path: value for path, value in saved["values"].items() if not is_made_anew(path, value)}
        for path, lack in self._load(values).items():
            if lack.has_state:
                raise UsageError(
                    f"a hook has put a {lack} in {path} during the training, and a restart cannot make one; "
                    "make it in __init__ or setup, or in the load_state_dict of a callback"
                )
            say(f"covey: {path} starts afresh, since it held a {lack}, which cannot be saved")
        self._at_first_epoch = self._fingerprints()

    def _load(self, values: Mapping[str, Any]) -> dict[str, CannotRebuild]:
        owners, lacks = dict(self._owners()), {}
        for path, value in values.items():
            where, _, name = path.rpartition(".")
            if where not in owners:
                continue
            live = getattr(owners[where], name, ABSENT)
            try:
                restored = self._codec.rebuild(value, live)
            except CannotRebuild as lack:
                lacks[path] = lack
                continue
            if restored is not live:
                setattr(owners[where], name, restored)
        return lacks

    def _fingerprints(self) -> dict[str, Any]:
        return {path: fingerprint for path, _, fingerprint in self._described(marks_all=True)}

    def _described(self, *, marks_all: bool = False) -> Iterator[tuple[str, Any, Any]]:
        """Yield each attribute's path and description, and its fingerprint unless it is known to change.

        What many modules share, such as a configuration, is looked at once.
        """
        values = dict(self._attributes())  # which keeps their ids apart
        descriptions: dict[int, Any] = {}
        fingerprints: dict[int, Any] = {}
        for path, value in values.items():
            key = id(value)
            if key not in descriptions:
                descriptions[key] = self._codec.describe(value)
            if key not in fingerprints and (marks_all or path not in self._changed_in_epochs):
                fingerprints[key] = _fingerprint(descriptions[key])
            yield path, descriptions[key], fingerprints.get(key)

    def _owners(self) -> Iterator[tuple[str, Any]]:
        yield from self._model.named_modules(prefix="model")
        yield from self._model.named_parameters(prefix="model")
        yield from self._callbacks.items()

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for where, owner in self._owners():
            if isinstance(owner, torch.Tensor):
                yield f"{where}.requires_grad", owner.requires_grad
                continue
            reserved = _set_by_frameworks(owner.__class__)
            states = vars(owner).get("_defaults", ())  # of a torchmetric
            for name, value in list(vars(owner).items()):
                if type(value).__module__.startswith(_TABLES):  # whose state is in the model's state dict
                    continue
                if name not in reserved and name not in states and not (callable(value) and inspect.isroutine(value)):
                    yield f"{where}.{name}", value


def numbered(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Name each callback by its class, and its number among that class's instances."""
    found: dict[str, Any] = {}
    for callback in callbacks:
        number = sum(type(other) is type(callback) for other in found.values())
        found[f"{type(callback).__name__} {number}"] = callback
    return found


def is_from_framework(kind: type) -> bool:
    """Whether a class is a trainer's own, and not the script's."""
    return kind.__module__.startswith(_FRAMEWORKS)


def _packages_of(owners: Iterable[Any]) -> set[str]:
    """The script's own packages, which may be installed ones."""
    names = {type(owner).__module__.partition(".")[0] for owner in owners if not is_from_framework(type(owner))}
    return names - {"torch", "transformers", "covey"}


@cache
def _set_by_frameworks(kind: type) -> frozenset[str]:
    names = set(vars(torch.nn.Module()))
    for base in filter(is_from_framework, kind.__mro__):
        for member in vars(base).values():
            function = member.fset if isinstance(member, property) else member
            if inspect.isfunction(function):
                names.update(_attributes_set_by(inspect.unwrap(function).__code__))
    return frozenset(names - _STEERED)


@cache
def _attributes_set_by(code: CodeType) -> set[str]:
    """Read the bytecode directly where each name's number fits in a byte, since `dis` would double a restart's time."""
    if len(code.co_names) > 256:
        return {step.argval for step in dis.get_instructions(code) if step.opcode == _STORE_ATTR}
    steps = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return {code.co_names[number] for opcode, number in steps if opcode == _STORE_ATTR}


def _fingerprint(value: Any) -> Any:
    try:
        return hash(json.dumps(value))
    except TypeError:  # it has tensors, or something else that JSON lacks
        return SnapshotPlan({"": value}).checksum(with_shards=True)
