"""What a resumed run must have in common with the run that it goes on from."""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, TypedDict

import numpy as np

from covey.core.errors import sample
from covey.core.sources import local_sources
from covey.federated.app import App

EARLIER_IDENTITIES = "earlier identities"  # in the journal, each with the count of rounds `until` which it held


class Identity(TypedDict):
    options: dict[str, Any]  # of the command: clients, seed, threads
    settings: dict[str, Any]
    code: dict[str, str]  # a digest for each file, or for each function of a notebook


def identify(app: App, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Identity:
    as_json = json.loads(json.dumps(settings, default=_describe, skipkeys=True))
    return Identity(options=dict(options), settings=as_json, code=_code_digests(app))


def differences(old: Identity, new: Identity, committed_rounds: int) -> list[str]:
    """Say what has changed. `rounds` may, as long as it covers the rounds that are committed."""
    if not (isinstance(old, dict) and all(isinstance(old.get(part), dict) for part in new)):
        return ["its journal's record of the settings and the code is damaged"]
    found = [
        f"--{name} was {value}, now {new['options'].get(name)}"
        for name, value in old["options"].items()
        if value != new["options"].get(name)
    ]
    for name in sorted(old["settings"].keys() & new["settings"].keys()):
        was, now = old["settings"][name], new["settings"][name]
        if was != now and not (name == "rounds" and _may_become(was, now, committed_rounds)):
            found.append(f"{name} was {was!r}, now {now!r}")
    if added := sorted(old["settings"].keys() ^ new["settings"].keys()):
        found.append(f"settings were added or dropped: {sample(added)}")
    if edited := sorted({name for name, _ in old["code"].items() ^ new["code"].items()}):
        found.append(f"the code has changed: {sample(edited)}")
    return found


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
    """Of these files, and of those below `root` that they import."""
    paths = sorted({path for entry in entries for path in local_sources(entry, root)})
    return {str(path.relative_to(root)): _digest(path.read_bytes()) for path in paths}


def _code_digests(app: App) -> dict[str, str]:
    server = inspect.unwrap(app._server_function())
    module = sys.modules.get(server.__module__)
    file = getattr(module, "__file__", None)
    if file and server.__module__ != "__main__" and "<locals>" not in server.__qualname__:
        root = Path(file).parents[server.__module__.count(".") + (Path(file).name == "__init__.py")]
        return file_digests([Path(file)], root)
    # A notebook has no file, and a script's holds the call to app.run, which is edited to resume.
    functions = [server, *(task.function for task in app._tasks.values())]
    digests = {}
    for function in _with_callees(functions):
        # The server function's defaults are settings, which are compared by name.
        defaults = (
            [] if function is server else [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        )
        simple = [value for value in defaults if isinstance(value, int | float | str)]
        digests[f"{function.__qualname__.rpartition('>.')[2]}()"] = _digest(
            repr((_essence(function.__code__), simple)).encode()
        )
    return digests


def _with_callees(functions: list[Callable[..., Any]]) -> list[FunctionType]:
    """These functions, and the functions and methods of their own module that they name."""
    found: list[FunctionType] = []
    modules = {function.__module__ for function in functions}
    queue: list[Any] = list(functions)
    while queue:
        thing = queue.pop()
        if not callable(thing) or getattr(thing, "__module__", None) not in modules:
            continue
        if isinstance(thing, type):
            queue += (member for member in vars(thing).values() if isinstance(member, FunctionType))
        elif isinstance(thing := inspect.unwrap(thing), FunctionType) and thing not in found:
            found.append(thing)
            queue += map(thing.__globals__.get, _names(thing.__code__))
    return found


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
