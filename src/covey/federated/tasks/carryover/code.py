"""Looking up the app's functions, classes and variables without running any of its code."""

import functools
import gc
import inspect
import itertools
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

from covey.federated.journal.hidden_state.fingerprints import is_users
from covey.federated.task import Task
from covey.federated.tasks.carryover.places import Root

CACHED_FUNCTION = type(functools.cache(len))
_SAMPLED = 16


class NewObject(NamedTuple):
    """Stands for an object of which only the class is known."""

    kind: type


def class_of(thing: object) -> type:
    """The class of an object, or of the one that it stands for."""
    return thing.kind if type(thing) is NewObject else type(thing)


def users_function(thing: Any) -> FunctionType | None:
    """The app's own function that this is, under any decorators that are not the app's."""
    if type(thing) in (Task, staticmethod, classmethod, FunctionType):
        function = inspect.unwrap(thing, stop=_is_users_function)
        if _is_users_function(function):
            return function
    return None


def _is_users_function(thing: object) -> TypeGuard[FunctionType]:
    return type(thing) is FunctionType and is_users(thing.__code__.co_filename)


def is_users_module(thing: object) -> bool:
    """Whether this is a module of the app's own."""
    return type(thing) is ModuleType and is_users(vars(thing).get("__file__") or __file__)


def is_users_class(kind: type) -> bool:
    """Whether this is a class of the app's own. One that was sent to a worker may name a module that is not there."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    return package == "__main__" or is_users(getattr(sys.modules.get(package), "__file__", None))


def global_root(namespace: dict[str, Any], name: str) -> Root:
    """A global of a module."""
    return Root((id(namespace), name), name, lambda: namespace.get(name))


def outer_root(function: FunctionType, name: str) -> Root:
    """The variable that a function means by a name which is not one of its locals."""
    if name not in function.__code__.co_freevars:
        return global_root(function.__globals__, name)
    cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]

    def value() -> object:
        with suppress(ValueError):  # it is empty
            return cell.cell_contents
        return None

    return Root((id(cell),), name, value)


def object_root(thing: object, name: str) -> Root:
    """An object that stays the same one, under whatever name."""
    return Root((id(thing),), name, lambda: thing)


def attribute(thing: object, name: str) -> Any:
    """An attribute as it is stored, or None. torch stores a network's layers apart."""
    if thing is None:
        return None
    holder = thing.kind if type(thing) is NewObject else thing
    layers = inspect.getattr_static(holder, "_modules", None)
    return inspect.getattr_static(holder, name, layers.get(name) if isinstance(layers, dict) else None)


def is_stored_in(thing: object, name: str) -> bool:
    """Whether `thing.name(...)` calls something that `thing` only holds, and not a method of its own."""
    if thing is None or issubclass(type(thing), type):
        return False
    kind = class_of(thing)
    is_holder = issubclass(kind, ModuleType) or is_users_class(kind) or attribute(thing, name) is not None
    return is_holder and attribute(kind, name) is None


def item(thing: Any, key: object) -> Any:
    """What a list, a dict or a cache has under a key. For an unknown key, an object of the class that it holds."""
    if type(thing) is CACHED_FUNCTION:
        thing = cached_results(thing)
    if type(thing) in (list, tuple):
        thing = dict(enumerate(thing[:_SAMPLED]))
    if not issubclass(type(thing), dict):
        return None
    if isinstance(key, str | int):
        return dict.get(thing, key)
    members = list(itertools.islice(dict.values(thing), _SAMPLED))
    objects = [one for one in members if is_users_class(type(one))] or members
    is_uniform = len({type(one) for one in objects}) == 1 and type(objects[0]) is not FunctionType
    return objects[0] if is_uniform else None


def cached_results(function: Any) -> dict[Any, Any]:
    """The contents of an `lru_cache`, which it shows only to the garbage collector. With a `maxsize`, its keys too."""
    held = [one for one in gc.get_referents(function) if one is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return next(one for one in held if type(one) is dict)
    return {("entry", id(one)): one for one in held if not issubclass(type(one), type)}


def methods_in(namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    """The methods of the app's classes that a module names, by itself or through another of the app's modules."""
    values = list(namespace.values())
    values += [inner for value in values if is_users_module(value) for inner in vars(value).values()]
    kinds = (value if issubclass(type(value), type) else type(value) for value in values)
    bases = dict.fromkeys(base for kind in dict.fromkeys(kinds) if is_users_class(kind) for base in kind.__mro__)
    return [(name, one) for base in bases for name, one in vars(base).items() if users_function(one)]
