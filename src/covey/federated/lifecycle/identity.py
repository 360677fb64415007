"""What a resumed run must have in common with the run that it goes on from."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NotRequired, TypedDict

import numpy as np

from covey.core.errors import sample
from covey.core.secrets.secret_finder import masked_settings, secrets_in
from covey.core.sources import local_sources
from covey.federated.definition import AppDefinition

EARLIER_IDENTITIES = "earlier identities"  # in the journal, each with the count of rounds `until` which it held


class RunIdentity(TypedDict):
    """The options, settings and code of a run, which a resume is compared with."""

    options: dict[str, Any]  # of the command: clients, seed, threads
    settings: dict[str, Any]
    code: dict[str, str]  # a digest for each file, or for each function of a notebook
    salt: NotRequired[str]
    secrets: NotRequired[dict[str, str]]  # a digest for each setting that is masked


def identify(app: AppDefinition, options: Mapping[str, Any], settings: Mapping[str, Any]) -> RunIdentity:
    """The identity of a run of this app, with its secrets still in the clear."""
    return RunIdentity(options=dict(options), settings=_as_json(settings), code=_code_digests(app))


def secrets_of_run(
    app: AppDefinition, settings: Mapping[str, Any], site_configs: Iterable[Mapping[str, Any]] = ()
) -> set[str]:
    """The secrets among all of a run's settings, with those of an app that this one wraps, and of its sites."""
    return secrets_in(_as_json(settings), app._origin(settings).get("settings", {}), *site_configs)


def sealed(identity: RunIdentity, like: RunIdentity | None = None) -> RunIdentity:
    """The identity as the journal keeps it: with masked settings, and a salted digest of each that holds a secret.

    It takes the salt of `like`, so that the two can be compared. One that is sealed or damaged stays as it is.
    """
    if not (isinstance(identity, dict) and isinstance(identity.get("settings"), dict)) or "salt" in identity:
        return identity
    real, shown = identity["settings"], masked_settings(identity["settings"])
    salt = (like.get("salt") if isinstance(like, dict) else None) or os.urandom(16).hex()
    digests = {
        name: _digest(json.dumps([salt, real[name]], sort_keys=True).encode())
        for name in real
        if json.dumps(real[name]) != json.dumps(shown[name])
    }
    return {**identity, "settings": shown, "salt": salt, "secrets": digests} if digests else identity


def differences(old: RunIdentity, new: RunIdentity, committed_rounds: int) -> list[str]:
    """Say what has changed. `rounds` may, as long as it covers the rounds that are committed. Both are sealed."""
    if not (isinstance(old, dict) and all(isinstance(old.get(part), dict) for part in ("options", "settings", "code"))):
        return ["its journal's record of the settings and the code is damaged"]
    found = [
        f"--{name} was {value}, now {new['options'].get(name)}"
        for name, value in old["options"].items()
        if value != new["options"].get(name)
    ]
    for name in sorted(old["settings"].keys() & new["settings"].keys()):
        was, now = old["settings"][name], new["settings"][name]
        digests = {identity.get("secrets", {}).get(name) for identity in (old, new)}
        if was == now and len(digests) > 1:
            found.append(f"{name} has changed")
        elif was != now and not (name == "rounds" and _may_become(was, now, committed_rounds)):
            found.append(f"{name} was {was!r}, now {now!r}")
    added = sorted(old["settings"].keys() ^ new["settings"].keys())
    if added:
        found.append(f"settings were added or dropped: {sample(added)}")
    edited = sorted({name for name, _ in old["code"].items() ^ new["code"].items()})
    if edited:
        found.append(f"the code has changed: {sample(edited)}")
    return found


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(settings, default=_describe, skipkeys=True)))


def _may_become(was: object, now: object, committed: int) -> bool:
    return isinstance(was, int) and isinstance(now, int) and now >= min(was, committed)


def _describe(thing: Any) -> Any:
    if isinstance(thing, np.ndarray):
        return f"array {_digest(thing.tobytes())}"
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, thing))
    return os.fspath(thing) if isinstance(thing, os.PathLike) else getattr(thing, "__qualname__", repr(thing))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def file_digests(entries: Iterable[Path], root: Path) -> dict[str, str]:
    """The digests of these files, and of those below `root` that they import, by their relative paths."""
    paths = sorted({path for entry in entries for path in local_sources(entry, root)})
    return {str(path.relative_to(root)): _digest(path.read_bytes()) for path in paths}


def _code_digests(app: AppDefinition) -> dict[str, str]:
    server = inspect.unwrap(app._server_function())
    module = sys.modules.get(server.__module__)
    file = getattr(module, "__file__", None)
    if file and server.__module__ != "__main__" and "<locals>" not in server.__qualname__:
        root = Path(file).parents[server.__module__.count(".") + (Path(file).name == "__init__.py")]
        return file_digests([Path(file)], root)
    # A notebook has no file, and a script's holds the call to app.run, which is edited to resume.
    functions = [server, *(task.function for task in app._tasks.values()), *app._transforms.values()]
    callees, extensions = _with_callees(functions)
    digests = {kind.__name__: _digest(repr(_constants(kind)).encode()) for kind in extensions}
    for function in callees:
        # The server function's defaults are settings, which are compared by name.
        defaults = (
            [] if function is server else [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        )
        simple = [value for value in defaults if isinstance(value, int | float | str)]
        digests[f"{function.__qualname__.rpartition('>.')[2]}()"] = _digest(
            repr((_essence(function.__code__), simple)).encode()
        )
    return digests


def _with_callees(functions: list[Callable[..., Any]]) -> tuple[list[FunctionType], list[type]]:
    """These functions, and the functions and methods of their own module that they name.

    Second come the classes among those that extend Covey's, such as strategies and transforms.
    """
    found: list[FunctionType] = []
    extensions: list[type] = []
    modules = {function.__module__ for function in functions}
    queue: list[Any] = list(functions)
    while queue:
        thing = queue.pop()
        if not callable(thing) or getattr(thing, "__module__", None) not in modules:
            continue
        if isinstance(thing, type) and any(base.__module__.startswith("covey.") for base in thing.__mro__):
            if thing not in extensions:
                extensions.append(thing)
                queue += [*thing.__bases__, *map(_function_of, vars(thing).values())]
        elif isinstance(thing, type):
            queue += (member for member in vars(thing).values() if isinstance(member, FunctionType))
            continue
        thing = inspect.unwrap(thing)
        if isinstance(thing, FunctionType) and thing not in found:
            found.append(thing)
            queue += map(thing.__globals__.get, _names(thing.__code__))
    return found, extensions


def _function_of(member: object) -> object:
    """The function behind a property, a static method or a class method. Any other member is returned as it is."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _constants(kind: type) -> object:
    """A class's bases, and the constants in its body. Among those are the defaults of its fields."""
    members = {name: member for name, member in vars(kind).items() if not name.startswith("__")}
    constants = {name: member for name, member in members.items() if isinstance(member, int | float | str | tuple)}
    return [base.__name__ for base in kind.__bases__], _as_json(constants)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _essence(thing: object) -> object:
    """A function's code without its file and line numbers, which change each time a cell is run."""
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_names, [_essence(constant) for constant in thing.co_consts]
    return sorted(map(repr, thing)) if isinstance(thing, frozenset) else thing
