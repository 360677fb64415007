"""Getting an app that lives in this process, perhaps in a notebook, to workers on the same machine."""

import functools
import importlib.machinery
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from covey.core.errors import UsageError
from covey.federated.definition import AppDefinition
from covey.federated.lifecycle.source import loading
from covey.federated.task import Task

_CACHED_FUNCTION = type(functools.cache(len))


@dataclass(frozen=True)
class PickledApp:
    """An app's tasks, pickled for the workers. Pickle is safe here: the bytes go from a process to its children."""

    data: bytes
    search_path: list[str]
    sources: dict[str, list[str]]  # for tracebacks: a notebook's cells are in no file

    @classmethod
    def of(cls, app: AppDefinition) -> "PickledApp":
        """Pickle an app's tasks, or raise `UsageError` if they use something that cannot be."""
        import cloudpickle

        # What a worker can import goes by name; a notebook's or a script's code goes whole.
        names = {task.function.__module__ for task in app._tasks.values()}
        names |= {kind.__module__ for kind in app._transforms.values()}
        whole = {name for name in names if name == "__main__" or not _importable(name)}
        modules = [sys.modules[name] for name in whole if name in sys.modules]
        sources: dict[str, list[str]] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, thing: Any) -> Any:
                if isinstance(thing, CodeType):  # cloudpickle would drop the file's name from tracebacks
                    sources[thing.co_filename] = linecache.getlines(thing.co_filename)
                    return marshal.loads, (marshal.dumps(thing),)
                if isinstance(thing, AppDefinition):
                    return AppDefinition, ()
                if isinstance(thing, Task) and thing.function.__module__ not in whole:
                    module = sys.modules[thing.function.__module__]
                    if vars(module).get(thing.name) == thing:
                        return getattr, (module, thing.name)
                if type(thing) is _CACHED_FUNCTION and thing.__module__ in {*whole, "__main__"}:
                    return _cached, (thing.__wrapped__, thing.cache_parameters())
                return super().reducer_override(thing)

        stream = io.BytesIO()
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            Pickler(stream).dump((app._tasks, app._transforms))
        except Exception as error:
            raise UsageError(
                f"the tasks use something that cannot be sent to a worker ({error}). "
                "Create it inside the task, or pass workers=0"
            ) from None
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return cls(stream.getvalue(), list(sys.path), sources)

    def load(self) -> AppDefinition:
        """Rebuild the app in a worker, with the parent's import path."""
        sys.path[:] = self.search_path
        for name, lines in self.sources.items():
            linecache.cache[name] = (0, None, lines, name)
        app = AppDefinition()
        with loading("the app in a worker"):
            app._tasks, app._transforms = pickle.loads(self.data)
        return app


def _importable(name: str) -> bool:
    top = name.partition(".")[0]
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    found = importlib.machinery.PathFinder.find_spec(top)
    return name in sys.modules and loaded is not None and found is not None and found.origin == loaded.origin


def _cached(function: Any, parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
