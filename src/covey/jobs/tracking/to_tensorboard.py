"""Writing metrics for TensorBoard. Its own writer is not used, since that imports TensorFlow wherever it can."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from covey.core.console.terminal import printable
from covey.jobs.tracking.points import Points

_PATTERN = "events.out.tfevents.{}.covey"


class TensorBoardTracker:
    """A `Tracker` that keeps a run as one event file."""

    def __init__(self, place: str, app: str, name: str, id: str, params: Mapping[str, Any]) -> None:
        self._folder = Path(place, f"{name.replace('/', '-')}-{id}")
        self._file = self._folder / _PATTERN.format(time.time_ns())
        self._params = {
            printable(key): printable(value)
            if isinstance(value, str)
            else value
            if isinstance(value, int | float)
            else json.dumps(value)
            for key, value in params.items()
        }

    def sync(self, points: Points, *, repeats_steps: bool = False) -> None:
        """Write a new file, since a crash may have torn the last record. A running TensorBoard goes on to it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for earlier in self._folder.glob(_PATTERN.format("*")):
            earlier.unlink()
        self._write([{"file_version": "brain.Event:2"}, {"summary": hparams_pb(self._params, self._folder.name)}])
        self.add(points)

    def add(self, points: Points) -> None:
        steps: dict[int, Any] = {}
        for (name, step), value in points.items():
            steps.setdefault(step, Summary()).value.add(tag=printable(name), simple_value=value)
        self._write([{"step": step, "summary": summary} for step, summary in steps.items()])

    def end(self, state: str) -> None:
        """Do nothing: TensorBoard does not record how a run has ended."""

    def _write(self, events: list[dict[str, Any]]) -> None:
        with self._file.open("ab") as file:
            records = RecordWriter(file)
            for fields in events:
                records.write(Event(wall_time=time.time(), **fields).SerializeToString())
