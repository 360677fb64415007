"""What an app consists of: its tasks, its transforms and its server function. `App` adds the means to run them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, TypeVar

from covey.core.errors import UsageError
from covey.federated.client import Client, Result
from covey.federated.declarations import checked_patterns
from covey.federated.task import P, Task
from covey.federated.transforms.chain import Transform, app_transforms
from covey.federated.transforms.compression import Compression

Server = TypeVar("Server", bound=Callable[..., Any])
TransformClass = TypeVar("TransformClass", bound=type[Transform])


class AppDefinition:
    """An app's tasks, transforms and server function, as its decorators have marked them."""

    def __init__(self, *, include: Sequence[str] = ()) -> None:
        checked_patterns(include, "App's include")
        self._tasks: dict[str, Task[...]] = {}
        self._transforms: dict[str, type[Transform]] = {}
        self._server: Callable[..., Any] | None = None
        self._warm_up: Callable[[], object] = lambda: None  # in a worker, before any task's clock runs
        # For the report, where the app only wraps another: that one's `settings` and `code`, given our settings.
        self._origin: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda settings: {}

    def task(self, function: Callable[Concatenate[Client, P], Result]) -> Task[P]:
        """Mark a function that runs on clients. It gets a `Client` first and returns a `Result`."""
        _check(function, "task", "client")
        task = Task(function)
        earlier = self._tasks.get(task.name)
        # The same module may define it again: a notebook's cell was run twice.
        if earlier and earlier.function.__module__ != function.__module__:
            raise UsageError(f"two tasks are named {task.name!r}; rename one")
        self._tasks[task.name] = task
        return task

    def server(self, function: Server) -> Server:
        """Mark the function that leads the run. It gets a `Run` first; its other parameters are settings."""
        _check(function, "server", "run")
        self._server = function
        return function

    def transform(self, kind: TransformClass) -> TransformClass:
        """Mark a subclass of `Transform` or `Compression`, so that clients and the server find it by its name.

        Args:
            kind: The class. For one that is defined in another module, call `app.transform(kind)`.
        """
        _check_transform(kind)
        earlier = self._transforms.get(kind.__name__)
        if earlier and earlier.__module__ != kind.__module__:  # as for tasks
            raise UsageError(f"two transforms are named {kind.__name__!r}; rename one")
        self._transforms[kind.__name__] = kind
        return kind

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Let the server find this app's transforms: those that are marked by now, since workers know no others."""
        token = app_transforms.set(dict(self._transforms))
        try:
            yield
        finally:
            app_transforms.reset(token)

    def _ready_tasks(self) -> dict[str, Task[...]]:
        """Prepare a worker process to run this app's tasks, and return them."""
        app_transforms.set(self._transforms)
        self._warm_up()
        return self._tasks

    def _server_function(self) -> Callable[..., Any]:
        if self._server is None:
            raise UsageError("the app has no server function; mark one with @app.server")
        return self._server


def _check_transform(kind: object) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Transform)):
        raise UsageError(f"@app.transform goes on a subclass of Transform or Compression, not on {kind!r}")
    for base in (base for base in kind.__mro__ if issubclass(base, Transform)):
        # An annotation in any other class makes no field, and a setting given for it would be lost.
        if "__dataclass_fields__" not in vars(base) and ("__init__" in vars(base) or inspect.get_annotations(base)):
            raise UsageError(
                f"{base.__name__} travels as its fields, so make it a dataclass: put @dataclass(frozen=True) right "
                "above the class, and below @app.transform"
            )
    if issubclass(kind, Compression):
        # These two would run outside the clipping and the noise, with the client's data at hand.
        if kind.perform is not Compression.perform or kind.receive is not Compression.receive:
            raise UsageError(f"{kind.__name__} may not override perform or receive; define pack and unpack instead")
        if inspect.isabstract(kind):
            raise UsageError(f"{kind.__name__} must define {', '.join(sorted(kind.__abstractmethods__))}")


def _check(function: Callable[..., Any], role: str, first: str) -> None:
    name = getattr(function, "__name__", None)
    if name is None or not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"@app.{role} goes on a plain function, not on {function!r}")
    if not inspect.signature(function).parameters:
        raise UsageError(f"{name}() needs a first parameter to take the {first}: def {name}({first}, ...)")
