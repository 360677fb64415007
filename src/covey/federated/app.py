"""An app: its tasks, and the server function that calls them."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar

from covey.core.errors import UsageError
from covey.federated.client import Client, Result
from covey.federated.sites import roster_of
from covey.federated.task import P, Task

if TYPE_CHECKING:
    from covey.federated.runner import Outcome

logger = logging.getLogger("covey")

Server = TypeVar("Server", bound=Callable[..., Any])


class App:
    def __init__(self) -> None:
        self._tasks: dict[str, Task[...]] = {}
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

    def _ready_tasks(self) -> dict[str, Task[...]]:
        self._warm_up()
        return self._tasks

    def _server_function(self) -> Callable[..., Any]:
        if self._server is None:
            raise UsageError("the app has no server function; mark one with @app.server")
        return self._server

    def run(
        self,
        *,
        clients: int | Sequence[str] | Mapping[str, Mapping[str, Any]],
        workers: int | None = None,
        threads: int = 1,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        force: bool = False,
        settings: Mapping[str, Any] | None = None,
        clock: Mapping[str, float] | None = None,
    ) -> "Outcome":
        """Simulate the app on this machine, as `covey run` does, and return its `model` and `metrics`.

        Args:
            clients: A count, a list of names, or each name with its `client.config`.
            workers: Worker processes; one for each core by default. With 0, tasks run in this process.
            threads: Threads for each task.
            seed: Decides cohorts and generators.
            out: The run's folder. Without one, nothing is kept.
            resume: Go on from the last round committed in `out`.
            force: Resume although the code or the settings have changed.
            settings: Arguments for the server function.
            clock: Run in virtual time, with these `seconds`, `spread` and `dropout`.
        """
        from covey.federated.simulation.simulate import Simulation  # which imports this file

        if os.environ.get("COVEY_SERVER"):
            logger.warning(
                "app.run() simulates its clients on this machine, although COVEY_SERVER is set. "
                "To run on that coordinator's nodes, use `covey run` on the app's file"
            )
        folder = None if out is None else Path(out)
        roster = roster_of(clients)
        return Simulation(roster, workers, threads, seed, folder, resume, force, settings or {}, clock).run(self)


def _check(function: Callable[..., Any], role: str, first: str) -> None:
    name = getattr(function, "__name__", None)
    if name is None or not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"@app.{role} goes on a plain function, not on {function!r}")
    if not inspect.signature(function).parameters:
        raise UsageError(f"{name}() needs a first parameter to take the {first}: def {name}({first}, ...)")
