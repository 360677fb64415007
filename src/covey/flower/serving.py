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

from covey.core import linux
from covey.core.console.repeated_errors import RepeatFilter
from covey.core.errors import CoveyError, UsageError
from covey.core.storage import files
from covey.federated.run import Run
from covey.flower.dispatcher import AppStart, MessageDispatcher
from covey.flower.grid import SERVER, CoveyGrid, become
from covey.flower.messages.numbering import RoundNumbering
from covey.flower.messages.queue import MessageQueue
from covey.flower.project import FlowerProject
from covey.flower.starts import AttemptFiles
from covey.flower.watching.failures import FailureCounter
from covey.flower.watching.model import GlobalModel
from covey.flower.watching.rounds import RoundLog
from covey.flower.watching.strategies import StrategyWatch

logger = logging.getLogger("covey")

_HELD_BYTES = 1 << 30  # a strategy frees a whole round's replies at once, and the next round needs as much
_UNWIND_SECONDS = 5.0  # for the `finally` blocks of a ServerApp that is stopped
_DISK_SECONDS = 60  # that a finished app waits for room, rather than lose its result or start over


class ServerAppRunner:
    """One run of a ServerApp. It gets a thread of its own, as in Flower, so that signals reach the fleet's owner."""

    def __init__(self, run: Run, project: FlowerProject, overrides: dict[str, Any]) -> None:
        sender = run._sender
        fleet, nodes = sender.fleet, len(run.clients)
        if fleet.caller is None:
            raise UsageError("a Flower app addresses nodes by their ids, so it cannot run on devices; use --on nodes")
        if fleet.now is not None:
            raise UsageError("--clock cannot go with a Flower app, which keeps its own real time")
        self._failures = FailureCounter(sender, project.min_clients)
        self._start = AttemptFiles(sender.folder, project.folder if fleet.is_remote else None)
        self._queue, numbering = MessageQueue(), RoundNumbering()
        self._model = GlobalModel(sender.folder.path, keeps_digests=fleet.is_remote)
        self._log = RoundLog(sender, self._failures, self._model)
        self._watch = StrategyWatch(self._queue, numbering, self._log, self._model, self._failures, nodes)
        # Apps name files and experiments by the id, so it does not follow from the seed.
        run_id = 1 + secrets.randbelow(2**63 - 1)
        self._job = AppStart(
            run_id, run._position.seed, self._start.number, project.config | overrides, self._watch.factors
        )
        self._grid = CoveyGrid(
            self._queue, numbering, self._log, self._model, run_id, nodes, overrides, self._watch.weights
        )
        self._dispatcher = MessageDispatcher(
            fleet, sender.folder, self._job, self._queue, self._log, self._housekeeping
        )
        self._raised: BaseException | None = None

    def serve(self, server_app: ServerApp) -> None:
        """Run the ServerApp to its end, and write its model and rounds. Raise if it has failed."""
        linux.keep_freed_memory(_HELD_BYTES)
        self._dispatcher.start_workers()
        self._watch.install()
        become(self._job.run_id, SERVER)
        thread = threading.Thread(target=self._call, args=(server_app,), name="ServerApp", daemon=True)
        self._queue.app_thread = thread
        thread.start()
        try:
            self._dispatcher.carry()
            failure = self._queue.failure or self._raised
            if failure:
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
            self._queue.close()

    def _housekeeping(self) -> None:
        """Keep what is new, and stop an app that gets nowhere. The dispatcher calls it often."""
        with suppress(files.DiskError):  # it waits for room, since the app would have to start over
            self._log.write_finished()
            self._start.rescue_files_if_due()
        error = self._failures.of_training()
        if error:
            raise error

    def _salvage(self, thread: threading.Thread) -> None:
        """Keep what can be kept. The error that has ended the run is the one to tell."""
        self._model.write_if_possible()
        self._queue.close()
        with suppress(CoveyError):
            self._log.write_rest(has_returned=False)
        if self._queue.is_app_waiting:
            thread.join(_UNWIND_SECONDS)
        with suppress(CoveyError):
            self._start.rescue_files()


def _when_there_is_room(write: Callable[[], None]) -> None:
    complain = RepeatFilter(lambda error: logger.warning("%s; trying again", error))
    for _ in range(_DISK_SECONDS):
        try:
            return write()
        except files.DiskError as error:
            complain(error)
            time.sleep(1)
    return write()
