"""`covey run` with no coordinator."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core import linux
from covey.core.console.masked_output import masked_output
from covey.core.errors import UsageError
from covey.federated import settings
from covey.federated.fleets.local.simulate import Simulation
from covey.federated.lifecycle.identity import secrets_of_run
from covey.federated.lifecycle.source import AppFile
from covey.jobs import progress
from covey.jobs.tracking.trackers import Trackers
from covey.local.run_watch import RunWatch

if TYPE_CHECKING:
    from covey.jobs.app_files import AppFiles


def simulate(
    simulation: Simulation,
    file: AppFile,
    out: Path,
    name: str,
    trackers: Trackers,
    timeout: threading.Timer | None,
    watch: RunWatch,
) -> None:
    """Load the app and simulate it, showing its rounds and printing its result.

    `timeout` is the running timer of --timeout, which is cancelled once the last round is done.
    """
    linux.keep_freed_memory()
    del sys.argv[1:]  # as in a worker, so that an app that parses them gets the same in both
    with _advising_installs(file):
        app = file.load()
        params = {"clients": len(simulation.roster), "seed": simulation.seed}
        values = settings.resolve(app._server_function(), simulation.settings)
        secrets = secrets_of_run(app, values, simulation.roster.configs())
        with masked_output(secrets), trackers.following_folder(out, name, params | values):
            with progress.shown(redraw=simulation.workers != 0) as shown:  # a bar would draw over a debugger's prompt
                outcome = replace(simulation, watch=watch.watching).run(app, file, shown)
            if timeout:  # waiting for a tracker is not the run's time
                timeout.cancel()
            progress.print_result(out, outcome.metrics, outcome.left_out)


def on_ray(simulation: Simulation, app: "AppFiles", gpus: float) -> Simulation:
    """The same simulation with its workers on Ray, each with this share of a GPU."""
    from covey.engines.ray.cluster import check_installed
    from covey.engines.ray.executor import RayEngine

    check_installed()
    with app.bundled(app.select()) as archive:
        return replace(simulation, engine=RayEngine(archive.read_bytes(), gpus))


@contextmanager
def _advising_installs(file: AppFile) -> Iterator[None]:
    """Turn the failed import of a package that the app declares into the command that installs it."""
    try:
        yield
    except (UsageError, ModuleNotFoundError) as error:
        from covey.runtimes.execution import requirements

        cause = error.__context__ if isinstance(error, UsageError) else error
        if isinstance(cause, ModuleNotFoundError):
            declared = requirements.declared_in(file.path, file.source)
            lacking = requirements.missing(declared)
            if lacking:
                raise UsageError(f"{cause}. Install what the app declares: {requirements.pip(lacking)}") from None
        raise
