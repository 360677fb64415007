"""An attribute's value in a form that a snapshot can hold, and back. Nothing is pickled, and nothing is imported."""

import collections
import copy
import dataclasses
import enum
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.snapshot import SnapshotPlan

ABSENT: Any = object()
_DEEPEST = 8
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_STANDARD = (*_CONTAINERS, collections.OrderedDict, collections.Counter, SimpleNamespace, torch.Size)
_DATA = (Dataset, DataLoader, Sampler)


class CannotRebuild(Exception):
    """A value held an object that the restarted script has not made. One that `has_state` had a state dict."""

    def __init__(self, kind: str, *, has_state: bool = False) -> None:
        super().__init__(kind.rpartition(":")[2])
        self.has_state = has_state


class ValueCodec:
    """Describes values, and rebuilds them. It looks into objects of the script's own classes, and into dataclasses.

    Numbers, text, tensors and arrays stand for themselves. Anything else is a dict with its `class` and its contents.
    """

    def __init__(self, saved_apart: Iterable[Any], packages: set[str]) -> None:
        self._apart = {id(one): one for one in saved_apart}
        self._packages = packages

    def describe(self, value: Any, parents: tuple[int, ...] = ()) -> Any:
        """Describe a value. Of what cannot be saved, only the class is noted."""
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        about: dict[str, Any] = {"class": _name_of(type(value))}
        if id(value) in self._apart or id(value) in parents or len(parents) > _DEEPEST or isinstance(value, _DATA):
            return about
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return value if not isinstance(value, torch.nn.Parameter) and _can_save(value) else about
        if isinstance(value, enum.Enum):
            return about | {"member": value.name}
        if isinstance(value, PurePath):
            return about | {"path": str(value)}
        if generators.is_generator(value):
            return about | {"drawn": generators.state_of(value)}
        parents = (*parents, id(value))
        if isinstance(value, _CONTAINERS):
            members = value.items() if isinstance(value, dict) else ((None, one) for one in value)
            about["items"] = [[self.describe(key, parents), self.describe(one, parents)] for key, one in members]
            about["maxlen"] = value.maxlen if isinstance(value, collections.deque) else None
            factory = value.default_factory if isinstance(value, collections.defaultdict) else None
            about["factory"] = getattr(factory, "__name__", None)
        elif hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
            state = value.state_dict()
            about |= {"state": state} if _can_save(state) else {}
        elif self._is_open(type(value)) and hasattr(value, "__dict__"):
            about["fields"] = {name: self.describe(one, parents) for name, one in vars(value).items()}
        return about

    def rebuild(self, saved: Any, live: Any = ABSENT) -> Any:
        """Return the saved value. Where the `live` one is of its class, that is changed in place."""
        if not isinstance(saved, dict):
            return live if _is_equal_array(saved, live) else copy.deepcopy(saved)
        name = saved["class"]
        live = live if _name_of(type(live)) == name else ABSENT
        if "items" in saved:
            return self._container(saved, live)
        if "member" in saved and issubclass(_class_named(name), enum.Enum):
            return _class_named(name)[saved["member"]]
        if "path" in saved and issubclass(_class_named(name), PurePath):
            return _class_named(name)(saved["path"])
        if "fields" in saved:
            live = self._blank(name) if live is ABSENT else live
            fields = vars(live)
            fields.update({key: self.rebuild(one, fields.get(key, ABSENT)) for key, one in saved["fields"].items()})
        elif live is ABSENT:
            raise CannotRebuild(name, has_state="state" in saved or "drawn" in saved)
        elif "state" in saved:
            live.load_state_dict(copy.deepcopy(saved["state"]))
        elif "drawn" in saved:
            generators.load_state(live, saved["drawn"])
        return live

    def _container(self, saved: dict[str, Any], live: Any) -> Any:
        live = self._empty(saved) if live is ABSENT else live
        if isinstance(live, dict):
            keys = [self.rebuild(key) for key, _ in saved["items"]]
            pairs = zip(keys, saved["items"], strict=True)
            entries = {key: self.rebuild(one, live.get(key, ABSENT)) for key, (_, one) in pairs}
            live.clear()
            for key, one in entries.items():
                live[key] = one
            return live
        before = list(live) if len(live) == len(saved["items"]) else [ABSENT] * len(saved["items"])
        if len({id(one) for one in before}) < len(before):  # as in `[[]] * 3`, whose members have since been replaced
            before = [ABSENT] * len(before)
        members = [self.rebuild(one, old) for (_, one), old in zip(saved["items"], before, strict=True)]
        if isinstance(live, tuple | frozenset):
            return getattr(type(live), "_make", type(live))(members)
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(members)
        return live

    def _empty(self, saved: dict[str, Any]) -> Any:
        kind = _class_named(saved["class"])
        if kind is collections.deque:
            return collections.deque(maxlen=saved["maxlen"])
        if kind is collections.defaultdict and saved["factory"] in _FACTORIES:
            return collections.defaultdict(_FACTORIES[saved["factory"]])
        return self._blank(saved["class"])

    def _blank(self, name: str) -> Any:
        kind = _class_named(name)
        if kind in _STANDARD:
            return kind()
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            return tuple.__new__(kind)
        if not self._is_open(kind) or hasattr(kind, "__del__"):
            raise CannotRebuild(name)
        base: Any = next((one for one in (collections.OrderedDict, *_CONTAINERS) if issubclass(kind, one)), object)
        try:
            return base.__new__(kind)
        except TypeError:
            raise CannotRebuild(name) from None

    def _is_open(self, kind: type) -> bool:
        if dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
            return True
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_local = file and "-packages/" not in file and not file.startswith(sysconfig.get_path("stdlib"))
        package = kind.__module__.partition(".")[0]
        return package in self._packages or bool(is_local and package != "covey")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise CannotRebuild(name)
    return found


def _can_save(value: Any) -> bool:
    try:
        shards = SnapshotPlan({"": value}).shards
    except UsageError:
        return False
    if shards:
        raise UsageError(
            "elastic.attach cannot restore sharded tensors in a plain attribute of the model or of a callback; "
            "make them buffers or a submodule of the model"
        )
    return True


def _is_equal_array(saved: Any, live: Any) -> bool:
    """A live one that is equal stays, since it may share its memory with another."""
    if not (isinstance(saved, torch.Tensor | np.ndarray) and type(live) is type(saved) and _can_save(live)):
        return False
    return SnapshotPlan({"": saved}).checksum() == SnapshotPlan({"": live}).checksum()
