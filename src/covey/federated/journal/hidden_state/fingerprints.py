"""A short digest of any object of the app's, which is the same in another process if the object is.

Nothing is pickled and no method of the app's is called, so taking one has no effect on the app.
"""

import inspect
import itertools
import math
import operator
import random
import sys
import sysconfig
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType, GeneratorType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from covey.core.console.tracebacks import is_ours
from covey.federated.aggregate.gathered import Gathered
from covey.federated.client import Result

_MOST_PARTS = 20_000  # of one object; what lies beyond is not looked at
_MOST_ELEMENTS = 1 << 16  # of one array, taken at even steps
_MOST_CONVERTED = 1 << 27  # elements of a tensor that has to be copied whole to be looked at
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = {"site-packages", "dist-packages"}  # of this environment, the user's or the system's
# Their objects count by the arrays in them. Those of other libraries, such as plots and progress bars, do not count.
_FRAMEWORKS = {
    "torch",
    "tensorflow",
    "keras",
    "tf_keras",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "sklearn",
    "pandas",
    "flwr",
}
_SCALARS = (bool, int, float, complex, str, np.generic)
_SEQUENCES = (list, tuple, deque)
_ITERATORS = {type(iter(sequence)) for sequence in ([0], (0,), range(0))}


@dataclass
class Fingerprint:
    """The digest of an object, and what kinds of thing it holds."""

    digest: int = 0
    length: int = 0  # of all its lists and dicts together
    arrays: dict[int, int] = field(default_factory=dict)  # the size of each, by a digest that leaves out its dtype
    has_generator: bool = False
    without_flags: int = 0  # the digest of all but True and False

    @property
    def is_empty(self) -> bool:
        """Whether the object holds nothing that could be seen to change."""
        return self == Fingerprint()

    def add(self, text: object) -> None:
        """Mix a scalar, by its text, into the digests."""
        encoded = ascii(text).encode()
        self.digest = zlib.crc32(encoded, self.digest or 1)
        if not isinstance(text, bool | np.bool_):
            self.without_flags = zlib.crc32(encoded, self.without_flags or 1)


def fingerprint(thing: object) -> Fingerprint:
    """Take the fingerprint of `thing` and of all that it holds."""
    found, seen = Fingerprint(), set[int]()
    pending = deque([(thing, True)])
    for _ in range(_MOST_PARTS):
        if not pending:
            break
        part, scalars_count = pending.popleft()
        if part is None or issubclass(type(part), _SCALARS):
            if scalars_count:
                found.add(hex(part) if type(part) is int else part)
            continue
        sample = _sample(part)
        if sample is not None:
            digest, size = sample
            found.add(digest)
            if size:
                found.arrays[digest] = size
            continue
        state = _generator_state(part)
        if state is not None:
            found.add(state)
            found.has_generator = True
        elif id(part) not in seen:
            seen.add(id(part))
            members, members_count = _members(part)
            if scalars_count and issubclass(type(part), (dict, set, *_SEQUENCES)):
                found.length += len(part)  # type: ignore[arg-type]
                found.add(len(part))  # type: ignore[arg-type]
            room = max(_MOST_PARTS - len(pending), 0)
            pending.extend((member, scalars_count and members_count) for member in members[:room])
    return found


def _is_global_generator(thing: object) -> bool:
    """Whether this is the generator behind the functions of `random` or `np.random`, which a resume restores."""
    return thing is random.random.__self__ or thing is np.random.random.__self__  # type: ignore[attr-defined]


@cache
def is_users(filename: str | None) -> bool:
    """Whether this file is the app's own, and neither Covey's nor a library's."""
    if not filename:
        return True
    is_librarys = filename.startswith(_STANDARD_LIBRARY) or not _INSTALLED.isdisjoint(filename.split("/"))
    return not (is_librarys or is_ours(filename))


def is_model(thing: object) -> bool:
    """Whether this is a framework's object that holds arrays, and is no array or optimiser itself."""
    kind: type = type(thing)
    return _is_frameworks(kind) and not (hasattr(kind, "__array__") or is_optimizer(kind))


@cache
def is_optimizer(kind: type) -> bool:
    """Whether this is one of torch's optimisers or schedules, which keep their rates and counts as plain numbers."""
    return any(str(base.__module__).startswith("torch.optim.") for base in kind.__mro__)


def _members(thing: Any) -> tuple[list[object], bool]:
    """What an object holds, and whether the scalars among that count."""
    kind: Any = type(thing)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(thing), _MOST_PARTS)), True
    if issubclass(kind, _SEQUENCES):
        return list(itertools.islice(thing, _MOST_PARTS)), True
    if kind is MethodType:
        return [] if _is_global_generator(thing.__self__) else [thing.__self__], True
    if kind is partial:
        return [thing.func, thing.args, thing.keywords], True
    if kind is itertools.count:
        return [repr(thing)], True
    if kind in _ITERATORS:
        return [operator.length_hint(thing)], True
    if kind is GeneratorType and is_users(thing.gi_code.co_filename):
        return list(inspect.getgeneratorlocals(thing).values()), True
    if kind is FunctionType and is_users(thing.__code__.co_filename):
        return list(vars(thing).values()), True
    if kind is type and _is_plain(thing):
        return [value for name, value in vars(thing).items() if not name.startswith("__")], True
    if _is_frameworks(kind):
        return _attributes(thing), is_optimizer(kind)
    return ([*_attributes(thing), kind], True) if _is_plain(kind) else ([], False)


def _attributes(thing: object) -> list[object]:
    found: list[object] = []
    with suppress(AttributeError):
        found += object.__getattribute__(thing, "__dict__").values()
    for slot in vars(type(thing)).values():
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):  # it is empty
                found.append(slot.__get__(thing))
    return found


@cache
def _is_frameworks(kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] in _FRAMEWORKS for base in kind.__mro__)


@cache
def _is_plain(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    is_apps = package not in sys.stdlib_module_names and is_users(getattr(sys.modules.get(package), "__file__", None))
    return (is_apps and not issubclass(kind, type)) or kind in (SimpleNamespace, Gathered, Result)


def _sample(thing: Any) -> tuple[int, int] | None:
    """The digest and the size of an array, a tensor or bytes. A tensor without dimensions has the size 0."""
    kind: Any = type(thing)
    if kind in (bytes, bytearray):
        return zlib.crc32(thing[:: len(thing) // _MOST_ELEMENTS + 1]), len(thing)
    if not (issubclass(kind, np.ndarray) or (_is_frameworks(kind) and hasattr(kind, "__array__"))):
        return None
    # A tensor may be sparse, on no device or given away, and an array may hold text. None of those is looked into.
    with suppress(Exception), np.errstate(all="ignore"):
        size = math.prod(thing.shape)
        step = size // _MOST_ELEMENTS + 1
        if hasattr(kind, "detach"):  # sampled on its own device
            elements = thing.detach().reshape(-1)[::step].float().cpu().numpy()
        elif issubclass(kind, np.ndarray) or size <= _MOST_CONVERTED:
            elements = np.asarray(thing).flat[::step].real.astype(np.float32)
        else:
            return 0, 0
        return zlib.crc32(elements.tobytes()), size if len(thing.shape) else 0
    return 0, 0


def _generator_state(thing: Any) -> object:
    kind = type(thing)
    if issubclass(kind, np.random.Generator):
        return thing.bit_generator.state
    if issubclass(kind, np.random.RandomState):
        return hash(tuple(thing.get_state()[1].tolist())), thing.get_state()[2]
    if kind.__name__ == "Generator" and kind.__module__ == "torch._C":
        return zlib.crc32(thing.get_state().numpy())
    return hash(thing.getstate()[1]) if kind is random.Random else None
