"""The process that copies a run's metrics to one tracker. After any trouble it starts from what the tracker holds."""

import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from covey.core.console.reporting import FAILED, interrupt_once
from covey.core.console.terminal import clipped, say
from covey.core.process.keeper import STOP_SIGNALS
from covey.core.secrets import masking
from covey.core.secrets.secret_finder import secrets_in
from covey.jobs.tracking.points import FolderMetrics, JobMetrics, MetricsSource, MetricsTail, Points
from covey.protocol.states import JobState

_LOOK_SECONDS = 1.0
_RETRY_SECONDS = 5.0


class Tracker(Protocol):
    """One run in a tracking tool, such as TensorBoard or MLflow."""

    def sync(self, points: Points, *, repeats_steps: bool = False) -> None:
        """Make the run hold these points, each once, whatever an earlier try has left.

        If the job `repeats_steps` as a matter of course, a tracker that can take nothing back keeps the first try.
        """

    def add(self, points: Points) -> None:
        """Append new points."""

    def end(self, state: str) -> None:
        """Record the state that the run has ended in."""


class MetricsExporter:
    """Reads the new metrics of a run, and hands them to a tracker."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._request, where = request, request["source"]
        self._source: MetricsSource = FolderMetrics(**where) if "folder" in where else JobMetrics(**where)
        self._tail = MetricsTail(self._source)
        self.tracker: Tracker | None = None

    def catch_up(self, last_state: str | None) -> str | None:
        """Send what is new, and end the run if it has a `last_state`. Return what went wrong, if anything did."""
        request = self._request
        try:
            tracker_class = _tracker_class(request["tracker"])
            points, are_all = self._tail.read()
            if points and (are_all or not self.tracker):
                id = self._source.id()
                self.tracker = tracker_class(request["place"], request["app"], self._source.name, id, request["params"])
                self.tracker.sync(points, repeats_steps=self._tail.repeats_steps)
            elif points and self.tracker:
                self.tracker.add(points)
            if last_state and self.tracker:
                self.tracker.end(last_state)
        except Exception as error:  # whatever a library raises
            self.tracker = None
            self._tail.rewind()
            return _first_cause(error)
        return None


def _tracker_class(name: str) -> Callable[[str, str, str, str, Mapping[str, Any]], Tracker]:
    """Import one tracker alone, as the other's library may not be installed."""
    if name == "mlflow":
        from covey.jobs.tracking.to_mlflow import MlflowTracker

        return MlflowTracker
    from covey.jobs.tracking.to_tensorboard import TensorBoardTracker

    return TensorBoardTracker


def main() -> None:
    """Export until the command says that the run has ended.

    The command writes two lines of JSON to a pipe: first what to export, and at the end the run's last state.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, interrupt_once(STOP_SIGNALS))
    with suppress(KeyboardInterrupt), os.fdopen(int(sys.argv[-1]), "rb", buffering=0) as command:
        request = json.loads(command.readline())
        masking.set_secrets(secrets_in({"place": request["place"]}, os.environ))
        exporter, flag, had_trouble = MetricsExporter(request), f"--{request['tracker']}", False
        try:
            while not select.select([command], [], [], 0)[0]:
                trouble = exporter.catch_up(None)
                if trouble and not had_trouble:
                    say(f"{flag}: {trouble}; the run goes on, and its metrics are sent later")
                had_trouble = bool(trouble)
                select.select([command], [], [], _RETRY_SECONDS if trouble else _LOOK_SECONDS)
            last_state = command.readline()
            if not last_state:  # the command has died, and the keeper is about to stop us
                time.sleep(_RETRY_SECONDS)
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            if exporter.tracker and "folder" in request["source"]:  # a job on a coordinator goes on
                with suppress(Exception):
                    exporter.tracker.end(JobState.CANCELLED)
            raise
        trouble = exporter.catch_up(json.loads(last_state))
        if trouble:
            say(f"{flag}: {trouble}. Metrics are missing there; {request['advice']}")
            sys.exit(FAILED)


def _first_cause(error: BaseException) -> str:
    """The innermost error, in one line.

    Libraries wrap "Connection refused" in several lines that show the address, and so a password.
    """
    while not getattr(error, "strerror", None):
        cause = error.__cause__ or error.__context__
        if not cause:
            break
        error = cause
    return clipped(getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__, 300)
