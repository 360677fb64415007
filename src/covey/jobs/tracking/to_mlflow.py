"""Sending metrics to an MLflow tracking server."""

import math
import os
import re
import sys
import time
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from covey.core.console.terminal import clipped, printable
from covey.jobs.tracking.points import AFTER, Points
from covey.protocol.states import UNFINISHED, JobState

# Before the import. Nothing calls home, and the exporter does the retrying: MLflow's own goes on for minutes.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

_TAG = "covey.id"
_STATUS = {JobState.SUCCEEDED: "FINISHED", JobState.FAILED: "FAILED"} | dict.fromkeys(UNFINISHED, "RUNNING")
_LONGEST_NAME, _LONGEST_VALUE = 200, 6000


class MlflowTracker:
    """A `Tracker` for one MLflow run, which is found again by its tag."""

    def __init__(self, place: str, app: str, name: str, id: str, params: Mapping[str, Any]) -> None:
        self._client, self._name, self._id = MlflowClient(place), printable(name), id
        self._params = {_legal(key): clipped(str(value), _LONGEST_VALUE) for key, value in params.items()}
        self._held: set[tuple[str, int]] = set()  # the names and steps that the run had at the last `sync`
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME") or app
        found = self._client.get_experiment_by_name(title)
        self._experiment = found.experiment_id if found else self._client.create_experiment(title)

    def sync(self, points: Points, *, repeats_steps: bool = False) -> None:
        """Send the points that the run lacks.

        MLflow takes nothing back. So if a resume has, the earlier run stays as it is and a new one begins.
        A job that `repeats_steps` stays in its run, or each of its restarts would begin another.
        """
        client, legal = self._client, {(_legal(name), step): value for (name, step), value in points.items()}
        # The newest comes first.
        run = next(iter(client.search_runs([self._experiment], f"tags.`{_TAG}` = '{self._id}'", max_results=1)), None)
        held = {
            (name, metric.step): math.inf if metric.value == sys.float_info.max else metric.value  # as it stores that
            for name in (run.data.metrics if run else ())
            for metric in client.get_metric_history(run and run.info.run_id, name)
        }
        # What follows the last loop is never committed, so a resume that extends the loop leaves it behind.
        is_taken_back = any(legal.get(key) != held[key] for key in held if not key[0].startswith(AFTER))
        if not run or (is_taken_back and not repeats_steps):
            run, held = client.create_run(self._experiment, tags={_TAG: self._id}, run_name=self._name), {}
        self._run, known = run.info.run_id, run.data.params
        client.update_run(self._run, status="RUNNING")
        client.log_batch(
            self._run,
            params=[Param(key, value) for key, value in self._params.items() if key not in known],
            tags=[RunTag(f"resumed.{key}", now) for key, now in self._params.items() if known.get(key, now) != now],
            synchronous=True,
        )
        self._held = set(held)
        self.add(points)

    def add(self, points: Points) -> None:
        now = round(time.time() * 1000)
        metrics = [Metric(_legal(name), value, now, step) for (name, step), value in points.items()]
        metrics = [metric for metric in metrics if (metric.key, metric.step) not in self._held]
        self._client.log_batch(self._run, metrics, synchronous=True)

    def end(self, state: str) -> None:
        status = _STATUS.get(JobState(state), "KILLED")
        if status != "RUNNING":
            self._client.set_terminated(self._run, status)


def _legal(name: str) -> str:
    """A name that MLflow takes: few characters, and nothing like an odd path. Names that differ stay apart."""
    plain = "/".join(re.sub(r"^\.|[^\w. :-]", "_", part) or "_" for part in name[:_LONGEST_NAME].split("/"))
    return name if plain == name else f"{plain}-{sha256(ascii(name).encode()).hexdigest()[:4]}"
