"""Acting on a package as soon as it has been imported, without importing it."""

from __future__ import annotations  # a custom job's guard loads this in any Python

import importlib.machinery
import sys
from collections.abc import Callable, Collection, Sequence
from types import ModuleType


class AfterImport:
    """An entry of `sys.meta_path` that calls `act` with each module of these names, once its code has run."""

    def __init__(self, names: Collection[str], act: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._act = act

    def install(self) -> None:
        """Act on those that are imported already, and on each other before any module can import from it."""
        sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name):
                self._act(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Have the later finders find the module, and add to what its loader does."""
        if name not in self._names:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self._act(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
