"""What is in the places that a task reads, at one moment. Large things are sampled, so taking it is quick."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from types import FunctionType, GeneratorType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from covey.federated.journal.hidden_state.fingerprints import fingerprint, is_optimizer
from covey.federated.task import Task
from covey.federated.tasks.carryover.code import CACHED_FUNCTION, cached_results, is_users_class
from covey.federated.tasks.carryover.places import OPTIMIZER, ClientName, Place, Root, overlap

_MOST_PARTS = 2000  # of one variable
_MOST_MEMBERS = 32  # from each end of a list or dict, besides the client's own
_MOST_ELEMENTS = 1024  # of an array, at even steps
_ITERATORS = {itertools.count, GeneratorType, *(type(iter(sequence)) for sequence in ([0], (0,), range(0)))}


class ContentKind(Enum):
    """What a place holds."""

    HOLDER = auto()  # its members are parts of their own
    OBJECT = auto()  # a holder of the app's own, whose attributes no library knows
    NETWORK = auto()  # a holder of parameters
    SCALAR = auto()  # also the length of a list, and the position of an iterator
    ARRAY = auto()
    PARAMETER = auto()  # of a network


class Content(NamedTuple):
    """The contents of one place."""

    kind: ContentKind
    thing: Any
    digest: object = None


def take(places: Collection[Place], own_keys: Collection[object]) -> dict[Place, Content]:
    """The parts of these places. In a long list or dict, the entries under `own_keys` are among them."""
    parts: dict[Place, Content] = {}
    for root in sorted({place[0] for place in places}, key=lambda root: root.name):
        with suppress(Exception):  # an object may be of any kind, and another thread may be changing it
            parts |= _parts_of(root, {place for place in places if place[0] == root}, own_keys)
    return parts


def is_frameworks(place: Place, parts: dict[Place, Content]) -> bool:
    """Whether this is a parameter, an iterator or a part of an optimiser, which change with no assignment to them."""
    kinds: Iterable[type] = (type(parts[place[:length]].thing) for length in range(1, len(place)))
    is_optimizers = any(is_optimizer(kind) or _is_from(kind, "BaseOptimizer", "keras") for kind in kinds)
    return is_optimizers or parts[place].kind is ContentKind.PARAMETER or type(parts[place].thing) in _ITERATORS


def aliases(before: dict[Place, Content], after: dict[Place, Content]) -> dict[Place, list[Place]]:
    """For each place that has kept its object, all those that have kept the same one, or a view of the same array."""
    by_identity = defaultdict[int, list[Place]](list)
    for place, (_, thing, _) in after.items():
        if place in before and before[place].thing is thing and not issubclass(type(thing), int | float | str):
            is_view = type(thing) is np.ndarray and thing.base is not None
            by_identity[id(thing.base if is_view else thing)].append(place)
    return {place: places for places in by_identity.values() for place in places}


def _parts_of(root: Root, wanted: set[Place], own_keys: Collection[object]) -> dict[Place, Content]:
    parts: dict[Place, Content] = {}
    pending: deque[tuple[Place, object, tuple[int, ...]]] = deque([((root,), root.value(), ())])
    for _ in range(_MOST_PARTS):
        if not pending:
            break
        place, thing, holders = pending.pop()
        if thing is not None and id(thing) not in holders and any(overlap(place, one) for one in wanted):
            parts[place] = _part(thing)
            if parts[place].kind not in (ContentKind.ARRAY, ContentKind.PARAMETER):
                members = sorted(_members(thing, own_keys).items(), key=lambda member: member[0] in own_keys)
                pending.extend(((*place, step), member, (*holders, id(thing))) for step, member in members)
    return parts


def _part(thing: Any) -> Content:
    kind: Any = type(thing)
    if issubclass(kind, int | float | np.number | np.bool_):
        return Content(ContentKind.SCALAR, thing, fingerprint(thing).digest)
    if issubclass(kind, list | deque):
        return Content(ContentKind.SCALAR, thing, len(thing))
    if kind in _ITERATORS:
        return Content(ContentKind.SCALAR, thing, fingerprint(thing).digest)
    if issubclass(kind, np.ndarray) or _is_from(kind, "Tensor", "torch") or _is_from(kind, "Array", "jax"):
        if _is_from(kind, "Parameter", "torch"):
            return Content(ContentKind.PARAMETER, thing, _digest(thing))
        return Content(ContentKind.ARRAY if thing.ndim else ContentKind.SCALAR, thing, _digest(thing))
    if _is_from(kind, "Variable", "keras"):
        return Content(ContentKind.ARRAY, thing, _digest(thing.value))
    if _is_from(kind, "Module", "torch"):
        return Content(ContentKind.NETWORK, thing)
    is_librarys = issubclass(kind, dict | tuple) or is_optimizer(kind) or _is_from(kind, "Layer", "keras")
    is_object = issubclass(kind, type | FunctionType | Task) or (is_users_class(kind) and not is_librarys)
    return Content(ContentKind.OBJECT if is_object else ContentKind.HOLDER, thing)


def _digest(array: Any) -> int | None:
    with suppress(Exception):  # a tensor may be sparse, lazy or given away
        step = math.prod(array.shape) // _MOST_ELEMENTS | 1
        elements = array.flat if isinstance(array, np.ndarray) else _flat(array)
        return fingerprint(elements[::step]).digest
    return None


def _flat(tensor: Any) -> Any:
    return (tensor if hasattr(tensor, "reshape") else np.asarray(tensor)).reshape(-1)


def _members(thing: Any, own_keys: Collection[object]) -> dict[object, object]:
    kind: Any = type(thing)
    if issubclass(kind, dict):
        keys = [*_ends(dict.keys(thing)), *(key for key in own_keys if dict.__contains__(thing, key))]
        steps = (ClientName(key) if type(key) is str and key in own_keys else _step(key) for key in keys)
        return {step: dict.get(thing, key) for step, key in zip(steps, keys, strict=True)}
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return dict(enumerate(thing)) | dict(zip(kind._fields, thing, strict=True))
    if kind in (list, tuple, deque):
        indices = range(len(thing))
        return {index: thing[index] for index in (*_ends(indices), *filter(indices.__contains__, own_keys))}
    if kind is CACHED_FUNCTION:
        return _members(cached_results(thing), own_keys)
    if is_optimizer(kind):
        rates = tuple({"lr": group.get("lr")} for group in vars(thing).get("param_groups", ()))
        return {"state": vars(thing).get("state"), "last_epoch": vars(thing).get("last_epoch"), "param_groups": rates}
    if _is_from(kind, "Module", "torch"):  # its buffers are statistics, which training does not read
        return {**vars(thing).get("_modules", {}), **vars(thing).get("_parameters", {})}
    if _is_from(kind, "Layer", "keras"):
        return {OPTIMIZER: vars(thing).get(OPTIMIZER)}
    if _is_from(kind, "BaseOptimizer", "keras"):  # the first two are its count of steps and its rate
        return {"variables": thing.variables[2:4]}
    if kind in (FunctionType, Task, SimpleNamespace):
        return _attributes(thing)
    if issubclass(kind, type):
        bases = (base for base in reversed(thing.__mro__) if is_users_class(base))
        return {name: value for base in bases for name, value in _attributes(base).items()}
    return _attributes(kind) | _attributes(thing) | _slots(thing) if is_users_class(kind) else {}


def _attributes(thing: object) -> dict[object, object]:
    with suppress(AttributeError):
        stored = vars(thing) if isinstance(thing, type) else object.__getattribute__(thing, "__dict__")
        return {name: value for name, value in stored.items() if not name.startswith("__")}
    return {}


def _slots(thing: object) -> dict[object, object]:
    found: dict[object, object] = {}
    for name, slot in vars(type(thing)).items():
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):  # it is empty
                found[name] = slot.__get__(thing)
    return found


def _ends(members: Any) -> Iterable[Any]:
    return (*itertools.islice(members, _MOST_MEMBERS), *itertools.islice(reversed(members), _MOST_MEMBERS))


def _step(key: object) -> object:
    """A key that is safe to compare: `==` on a tensor gives no truth value."""
    if isinstance(key, np.integer):
        return int(key)
    if isinstance(key, tuple | list):
        return tuple(map(_step, key))
    return key if isinstance(key, str | int | float) else ("key", id(key))


@cache
def _is_from(kind: type, name: str, package: str) -> bool:
    return any(base.__name__.endswith(name) and str(base.__module__).startswith(package) for base in kind.__mro__)
