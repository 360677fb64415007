"""Where an app's code comes from, and loading it from there in this process or another."""

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from covey.core.console.tracebacks import users_traceback
from covey.core.errors import UsageError, sample
from covey.core.garbage import full_collections_put_off
from covey.federated.definition import AppDefinition

_loading = False


@dataclass(frozen=True)
class AppFile:
    """An app's Python file. It holds the text too, so that a worker started after an edit runs what the server does."""

    path: Path
    text: bytes

    @classmethod
    def find(cls, given: Path) -> "AppFile":
        """Read the app from a `.py` file, or from the `app.py` in a folder."""
        path = given / "app.py" if given.is_dir() else given
        if not path.exists():
            raise UsageError(f"{given} has no app.py" if given.is_dir() else f"there is no {given}")
        if path.suffix != ".py":
            raise UsageError(f"{given} is not an app: give a .py file, or a folder with an app.py")
        try:
            return cls(path.resolve(), path.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None

    @property
    def name(self) -> str:
        """The app's name: that of its file, or of its folder for an `app.py`."""
        return self.path.stem if self.path.name != "app.py" and self.path.exists() else self.path.parent.name

    @property
    def source(self) -> str:
        """The code as text, with Unix line ends."""
        return self.text.decode("utf-8-sig", "replace").replace("\r\n", "\n")

    def load(self) -> AppDefinition:
        """Import the file, and return the app that it defines."""
        name = self.path.stem
        if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
            name = "covey_app"
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(self.path)
        sys.path.insert(0, str(self.path.parent))
        with loading(str(self.path)):
            exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(module))

        apps = {thing: name for name, thing in vars(module).items() if isinstance(thing, AppDefinition)}
        named = vars(module).get("app")
        if isinstance(named, AppDefinition):
            return named
        if len(apps) > 1:
            raise UsageError(f"{self.path} has several apps ({sample(list(apps.values()))}); name one `app`")
        if not apps:
            raise UsageError(f"{self.path} defines no app; it needs `app = App()` from covey.federated")
        return next(iter(apps))


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Wrap the import of a user's code. An exception becomes a `UsageError` that shows only the user's frames."""
    global _loading
    _loading = True
    try:
        with full_collections_put_off():
            yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {what}\n\n{users_traceback(error)}") from None
    finally:
        _loading = False


def refuse_while_loading() -> None:
    """Refuse to start a run while an app is imported, or each worker would start one of its own, without end."""
    if _loading:
        raise UsageError('app.run() was called as the app was imported; put it under `if __name__ == "__main__":`')
