"""Running a ServerApp from start to end, and keeping what it has reached however it ends."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from covey.core import files, linux
from covey.core.complaints import Complaints
from covey.core.errors import CoveyError, UsageError
from covey.federated.deployment.fleet import NodeFleet
from covey.federated.intake import OpenFleet
from covey.federated.run import Run
from covey.flower.courier import AppStart, Courier
from covey.flower.failures import Failures
from covey.flower.grid import SERVER, CoveyGrid, become
from covey.flower.model import GlobalModel
from covey.flower.numbering import Numbering
from covey.flower.post import Post
from covey.flower.project import Project
from covey.flower.rounds import RoundLog
from covey.flower.starts import Start
from covey.flower.strategies import StrategyWatch

logger = logging.getLogger("covey")

_HELD_BYTES = 1 << 30  # a strategy frees a whole round's replies at once, and the next round needs as much
_UNWIND_SECONDS = 5.0  # for the `finally` blocks of a ServerApp that is stopped
_DISK_SECONDS = 60  # that a finished app waits for room, rather than lose its result or start over


class Serving:
    """One run of a ServerApp. It gets a thread of its own, as in Flower, so that signals reach the fleet's owner."""

    def __init__(self, run: Run, project: Project, overrides: dict[str, Any]) -> None:
        asker = run._asker
        fleet, nodes = asker.fleet, len(run.clients)
        if isinstance(fleet, OpenFleet):
            raise UsageError("a Flower app addresses nodes by their ids, so it cannot run on devices; use --on nodes")
        if fleet.now is not None:
            raise UsageError("--clock cannot go with a Flower app, which keeps its own real time")
        self._failures = Failures(asker, project.min_clients)
        self._start = Start(asker.folder, project.folder if isinstance(fleet, NodeFleet) else None)
        self._post, numbering = Post(), Numbering()
        self._model = GlobalModel(asker.folder.path, keeps_digests=isinstance(fleet, NodeFleet))
        self._log = RoundLog(asker, self._failures, self._model)
        self._watch = StrategyWatch(self._post, numbering, self._log, self._model, self._failures, nodes)
        # Apps name files and experiments by the id, so it does not follow from the seed.
        run_id = 1 + secrets.randbelow(2**63 - 1)
        self._job = AppStart(
            run_id, run._moment.seed, self._start.number, project.config | overrides, self._watch.factors
        )
        self._grid = CoveyGrid(
            self._post, numbering, self._log, self._model, run_id, nodes, overrides, self._watch.weights
        )
        self._courier = Courier(fleet, asker.folder, self._job, self._post, self._log, self._tend)
        self._raised: BaseException | None = None

    def serve(self, server_app: ServerApp) -> None:
        """Return if the app has succeeded."""
        linux.keep_freed_memory(_HELD_BYTES)
        self._courier.start_workers()
        self._watch.install()
        become(self._job.run_id, SERVER)
        thread = threading.Thread(target=self._call, args=(server_app,), name="ServerApp", daemon=True)
        self._post.app_thread = thread
        thread.start()
        try:
            self._courier.carry()
            if failure := self._post.failure or self._raised:
                raise failure
        except BaseException:
            self._salvage(thread)
            raise
        for step in (self._model.write, self._start.rescue_files, lambda: self._log.write_rest(has_returned=True)):
            _when_there_is_room(step)
        self._model.conclude()
        self._failures.check(self._watch.has_skipped_every_round)

    def _call(self, server_app: ServerApp) -> None:
        try:
            server_app(self._grid, Context(self._job.run_id, SERVER, {}, RecordDict(), dict(self._job.run_config)))
        except SystemExit as stop:
            self._raised = stop if stop.code else None
        except BaseException as error:
            self._raised = error
        finally:
            self._post.close()

    def _tend(self) -> None:
        """Keep what is new, and stop an app that gets nowhere. The courier calls it often."""
        with suppress(files.DiskError):  # it waits for room, since the app would have to start over
            self._log.write_finished()
            self._start.rescue_files_if_due()
        if error := self._failures.of_training():
            raise error

    def _salvage(self, thread: threading.Thread) -> None:
        """Keep what can be kept. The error that has ended the run is the one to tell."""
        self._model.write_if_possible()
        self._post.close()
        with suppress(CoveyError):
            self._log.write_rest(has_returned=False)
        if self._post.is_app_waiting:
            thread.join(_UNWIND_SECONDS)
        with suppress(CoveyError):
            self._start.rescue_files()


def _when_there_is_room(write: Callable[[], None]) -> None:
    complain = Complaints(lambda error: logger.warning("%s; trying again", error))
    for _ in range(_DISK_SECONDS):
        try:
            return write()
        except files.DiskError as error:
            complain(error)
            time.sleep(1)
    return write()
