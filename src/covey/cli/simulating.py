"""`covey run` with no coordinator."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from covey.cli import progress
from covey.cli.tracking.feeds import Trackers
from covey.cli.watch import RunWatch
from covey.core import linux
from covey.core.errors import UsageError
from covey.federated import settings
from covey.federated.simulation.simulate import Simulation
from covey.federated.source import AppFile


def simulate(
    simulation: Simulation,
    file: AppFile,
    out: Path,
    name: str,
    trackers: Trackers,
    timeout: threading.Timer | None,
    watch: RunWatch,
) -> None:
    linux.keep_freed_memory()
    del sys.argv[1:]  # as in a worker, so that an app that parses them gets the same in both
    with _advising_installs(file):
        app = file.load()
        params = {"clients": len(simulation.roster), "seed": simulation.seed}
        params |= settings.resolve(app._server_function(), simulation.settings)
        with trackers.following_folder(out, name, params):
            with progress.shown(redraw=simulation.workers != 0) as shown:  # a bar would draw over a debugger's prompt
                outcome = replace(simulation, watch=watch.watching).run(app, file, shown)
            if timeout:  # waiting for a tracker is not the run's time
                timeout.cancel()
            progress.print_result(out, outcome.metrics, outcome.left_out)


def on_ray(simulation: Simulation, app: Path, file: AppFile, gpus: float) -> Simulation:
    from covey.cli.submitting import bundled
    from covey.engines.ray.cluster import check_installed
    from covey.engines.ray.workforce import RayEngine

    check_installed()
    with bundled(app, file) as (archive, _):
        return replace(simulation, engine=RayEngine(archive.read_bytes(), gpus))


@contextmanager
def _advising_installs(file: AppFile) -> Iterator[None]:
    try:
        yield
    except (UsageError, ModuleNotFoundError) as error:
        from covey.runtimes import requirements

        cause = error.__context__ if isinstance(error, UsageError) else error
        if isinstance(cause, ModuleNotFoundError):
            declared = requirements.declared_in(file.path, file.source)
            if lacking := requirements.missing(declared):
                raise UsageError(f"{cause}. Install what the app declares: {requirements.pip(lacking)}") from None
        raise
