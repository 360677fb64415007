"""Running an app with all of its clients on this machine."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from covey.core import linux
from covey.core.errors import UsageError
from covey.core.secrets import masking
from covey.core.text.checks import whole_number
from covey.federated import settings
from covey.federated.definition import AppDefinition
from covey.federated.fleet import TaskExecutor
from covey.federated.fleets.local.clock import ClockedFleet, VirtualClock
from covey.federated.fleets.local.inline import InlineExecutor
from covey.federated.fleets.local.pickled_app import PickledApp
from covey.federated.fleets.local.pool import PoolExecutor
from covey.federated.fleets.local.store import ClientStore
from covey.federated.journal import Journal
from covey.federated.journal.commits import RoundListener
from covey.federated.journal.run_folder import RunFolder
from covey.federated.lifecycle.ending import ended_if_we_die
from covey.federated.lifecycle.identity import identify, secrets_of_run
from covey.federated.lifecycle.report import ReportWriter
from covey.federated.lifecycle.runner import Outcome, open_run, run_server_function
from covey.federated.lifecycle.source import AppFile, refuse_while_loading
from covey.federated.sites import Roster

MAX_WORKERS = 1024


@dataclass(frozen=True)
class Simulation:
    """The options of a simulated run, as `covey run` and `app.run` take them."""

    roster: Roster
    workers: int | None
    threads: int
    seed: int
    out: Path | None
    resume: bool
    force: bool
    settings: Mapping[str, Any]
    clock: Mapping[str, Any] | None
    runtime: str | None = None
    engine: Callable[[Roster, RunFolder, int | None, int], AbstractContextManager[TaskExecutor]] | None = None
    watch: Callable[[RunFolder], AbstractContextManager[None]] = ended_if_we_die  # sees to it if we are killed

    def run(self, app: AppDefinition, file: AppFile | None = None, progress: RoundListener | None = None) -> Outcome:
        """Check the options, open the run's folder, and run the app. Workers load it from `file`, if given."""
        refuse_while_loading()
        seed = whole_number("seed", self.seed, least=0)
        threads = whole_number("threads", self.threads, least=1)
        workers = min(self._workers(threads), len(self.roster))
        if self.resume and self.out is None:
            raise UsageError("to resume, say which run with out=")
        if self.force and not self.resume:
            raise UsageError("--force goes with --resume; a run is never overwritten")
        values = settings.resolve(app._server_function(), self.settings)
        masking.set_secrets(secrets_of_run(app, values, self.roster.configs()))
        clock = None if self.clock is None else VirtualClock.of(self.clock)
        options = {
            "clients": self.roster.describe(),
            "seed": seed,
            "threads": threads,
            "clock": clock and asdict(clock),
            "runtime": self.runtime,
        }
        identity = identify(app, options, values)

        with ExitStack() as stack:
            out = self.out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-")))
            opening = open_run(out, identity, resume=self.resume, force=self.force, site_configs=self.roster.configs())
            folder = stack.enter_context(opening)
            if self.out:
                stack.enter_context(self.watch(folder))
            _sweep_states(folder.journal)
            stack.callback(_sweep_states, folder.journal)
            executor: TaskExecutor
            if self.engine:
                executor = stack.enter_context(self.engine(self.roster, folder, self.workers, threads))
            elif workers:
                pool = PoolExecutor(file or PickledApp.of(app), self.roster, folder, workers, threads)
                executor = stack.enter_context(closing(pool))
                pool.warm_up()
            else:
                executor = InlineExecutor(app, self.roster, folder, threads)
            report = ReportWriter(folder, file.name if file else app._server_function().__name__)
            return run_server_function(
                app, ClockedFleet(executor, self.roster, clock), folder, seed, values, progress, report
            )

    def _workers(self, threads: int) -> int:
        if self.workers is None:
            return max(linux.usable_cores() // threads, 1)
        if whole_number("workers", self.workers, least=0) > MAX_WORKERS:
            raise UsageError(f"a simulation has at most {MAX_WORKERS} workers; one for each core is the best")
        return int(self.workers)


def _sweep_states(journal: Journal) -> None:
    if not journal.has_seals():  # which may name states that no commit does
        ClientStore(journal.folder).keep_only(journal.all_versions())
