"""Reading `metrics.jsonl` as it grows, here or on a coordinator, into the points that trackers take."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from covey.core.storage import files
from covey.protocol import tokens
from covey.protocol.client.link import Link, Rejected
from covey.protocol.states import EPSILON, METRICS, NO_EPSILON, new_id

Points = dict[tuple[str, int], float]  # by name and step

AFTER = "after/"  # for what is logged after a loop, which would double its last round's step
_MARK = ".covey-tracked"  # in a run's folder, so that it stays the same run when it is resumed or moved
_LONGEST_LIST = 100


class MetricsSource(Protocol):
    """Where a run's `metrics.jsonl` is read from."""

    name: str

    def id(self) -> str:
        """The run's lasting id, by which a tracker finds it again. Asked only once there are metrics."""

    def read(self, offset: int) -> bytes:
        """The file from this offset on. Nothing if there is no such file yet."""


class FolderMetrics:
    """A `MetricsSource` for a run's folder on this machine."""

    def __init__(self, folder: str, earlier: int | None) -> None:
        """A run writes the file anew when it starts. Till then the `earlier` one, by its ctime, may be another's."""
        self._folder, self._earlier = Path(folder), earlier
        self.name = self._folder.name

    def id(self) -> str:
        mark = self._folder / _MARK
        if not mark.exists():
            with files.replacing(mark) as draft:
                draft.write_text(new_id())
        return mark.read_text().strip()

    def read(self, offset: int) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError):
            path = self._folder / METRICS
            if path.stat().st_ctime_ns != self._earlier:
                with path.open("rb") as file:
                    file.seek(offset)
                    return file.read()
        return b""


class JobMetrics:
    """A `MetricsSource` for a job on a coordinator."""

    def __init__(self, url: str, id: str, name: str) -> None:
        self._link, self._id, self.name = Link(url, tokens.given() or ""), id, name

    def id(self) -> str:
        return self._id

    def read(self, offset: int) -> bytes:
        path = f"/v1/jobs/{self._id}/outputs/{METRICS}"
        try:
            with self._link.request("GET", path, headers={"Range": f"bytes={offset}-"}) as response:
                return b"".join(map(bytes, self._link.pieces(response)))
        except Rejected as error:
            if error.status not in (400, 404, 416):  # which say that there is nothing at that offset
                raise
            return b""


class MetricsTail:
    """Turns the lines that are added to `metrics.jsonl` into points.

    In a federated run a step is a round, counted over all loops. An elastic job's lines begin with their step.
    """

    def __init__(self, source: MetricsSource) -> None:
        self._source = source
        self.repeats_steps = False  # as an elastic job does after each restart
        self.rewind()

    def rewind(self) -> None:
        """Make the next `read` start at the first line."""
        self._offset, self._last_line, self._step = 0, b"", 0

    def read(self) -> tuple[Points, bool]:
        """The new points, and whether they are all that there are: a resume may have taken lines back."""
        data = self._source.read(self._offset - len(self._last_line))
        if not data.startswith(self._last_line):
            self.rewind()
            data = self._source.read(0)
        points: Points = {}
        are_all = not self._offset
        for line in data[len(self._last_line) : data.rfind(b"\n") + 1].splitlines(keepends=True):
            metrics = json.loads(line)
            self._offset, self._last_line = self._offset + len(line), line
            if line.startswith(b'{"step"'):
                self.repeats_steps, step = True, metrics.pop("step")
                points |= {("/".join(name), step): value for name, value in _numbers(metrics)}
                continue
            round, _ = metrics.pop("round"), metrics.pop("loop", None)
            self._step += bool(round)
            for name, value in _numbers(metrics):
                points[AFTER * (round is None) + "/".join(name), self._step] = value
            if NO_EPSILON in metrics:  # or the tracker would go on showing the last finite one
                points[EPSILON, self._step + (round is None)] = math.inf
        return points, are_all


def _numbers(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        yield path, float(value)
    elif isinstance(value, dict) or (isinstance(value, list) and len(value) <= _LONGEST_LIST):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(part, (*path, str(key)))
