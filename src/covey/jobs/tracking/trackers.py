"""The command's side: checking the flags, and starting and ending the exporters."""

import importlib.util
import json
import os
import re
import select
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.process.supervisor import ProcessTree, python_command
from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import SecretFinder, masked_settings
from covey.core.storage.places import expanded
from covey.core.text.pairs import guess
from covey.protocol import tokens
from covey.protocol.states import METRICS, JobKind, JobState

NOT_FROM_A_URL = "--tensorboard and --mlflow cannot follow a job whose --out is a URL; give it a folder"
_QUIET_WAIT_SECONDS = 10.0


@dataclass
class TrackedRunEnd:
    """How a tracked run has ended, and which trackers lack some of its metrics."""

    state: str = JobState.SUCCEEDED  # for the trackers, unless an exception says otherwise
    behind: list[str] = field(default_factory=list)  # afterwards, those that have not got everything


@dataclass(frozen=True)
class Trackers:
    """The trackers that a command has asked for. It is false if there are none."""

    places: Mapping[str, str]  # each tracker's folder or URI, by the name of its flag, library and extra

    @classmethod
    def of(cls, tensorboard: Path | None, mlflow: str | None) -> "Trackers":
        """Check the values of --tensorboard and --mlflow, and that their libraries are installed."""
        places = {"tensorboard": str(expanded(tensorboard).absolute())} if tensorboard else {}
        places |= {} if mlflow is None else {"mlflow": mlflow.strip()}
        for name in places:
            if not importlib.util.find_spec(name):
                raise UsageError(f"--{name} needs Covey's extra: pip install '.[{name}]' in Covey's folder")
        if mlflow is not None and not re.match(r"[a-z][\w+-]*://.|databricks$", places["mlflow"], re.IGNORECASE):
            raise UsageError("--mlflow takes a tracking URI, such as http://localhost:5000 or sqlite:///mlflow.db")
        if tensorboard:
            folder = Path(places["tensorboard"])
            nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                raise UsageError(f"--tensorboard: {nearest} is not a folder that you can write to")
        return cls(places)

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> "Trackers":
        """As `of`, for a command's flags by their parameters' names."""
        return cls.of(Path(given["tensorboard"]) if "tensorboard" in given else None, given.get("mlflow"))

    def __bool__(self) -> bool:
        return bool(self.places)

    @contextmanager
    def following_folder(self, out: Path, app: str, params: Mapping[str, Any]) -> Iterator[TrackedRunEnd]:
        """Export a local run's metrics while the block runs. Enter it before the run claims the folder."""
        out, earlier = expanded(out).absolute(), None
        with suppress(OSError):
            earlier = (out / METRICS).stat().st_ctime_ns
        source = {"folder": str(out), "earlier": earlier}
        advice = "the same command with --resume sends them"
        with self._exporting({"source": source, "app": app, "params": params, "advice": advice}) as ending:
            yield ending

    @contextmanager
    def following_job(self, url: str, job: Mapping[str, Any]) -> Iterator[TrackedRunEnd]:
        """Export the metrics of a job on a coordinator while the block runs."""
        spec, source = job["spec"], {"url": url, "id": job["id"], "name": job["name"]}
        if job["kind"] == JobKind.ELASTIC:
            params = script_params(spec["args"])
        else:
            count = spec["clients"] if isinstance(spec["clients"], int) else len(spec["clients"])
            params = {"clients": count, "seed": spec["seed"]}
            params |= {key: guess(text) for key, text in spec["settings"].items()}
        advice = f"`covey pull {job['id']}` with the same flag sends them"
        with self._exporting({"source": source, "app": job["name"], "params": params, "advice": advice}) as ending:
            yield ending

    @contextmanager
    def _exporting(self, request: Mapping[str, Any]) -> Iterator[TrackedRunEnd]:
        ending = TrackedRunEnd()
        params = json.loads(json.dumps(request["params"], default=str, skipkeys=True)) if self.places else {}
        request = {**request, "params": masked_settings(params)}
        with ExitStack() as stack:
            exporters = [
                stack.enter_context(_ExporterProcess(name, place, request)) for name, place in self.places.items()
            ]
            try:
                yield ending
            except (Exception, SystemExit) as error:  # after Ctrl-C, nobody waits for a tracker
                if not isinstance(error, SystemExit) or error.code:
                    ending.state = JobState.FAILED
                _finish(exporters, ending)
                raise
            _finish(exporters, ending)


def script_params(args: Sequence[str], secrets: Iterable[str] = ()) -> dict[str, Any]:
    """What a tracker is told of an elastic job: its script's arguments, less their secrets and these."""
    return {"args": shlex.join(map(Redactor(secrets).whole, SecretFinder().arguments(args)))}


class _ExporterProcess(ProcessTree):
    def __init__(self, name: str, place: str, request: Mapping[str, Any]) -> None:
        self.name = name
        theirs, self._ours = os.pipe()
        argv = [*python_command("covey.jobs.tracking.exporter"), str(theirs)]
        super().__init__(argv, env=os.environ | {"COVEY_TOKEN": tokens.given() or ""}, pass_fds=[theirs], output=2)
        os.close(theirs)
        self.tell({**request, "tracker": name, "place": place})  # not on a command line, as it may hold a password

    def tell(self, message: Any) -> None:
        with suppress(BrokenPipeError), open(self._ours, "w", closefd=False) as pipe:
            print(json.dumps(message, default=str, skipkeys=True), file=pipe)

    def close(self) -> int:
        try:
            return super().close()
        finally:
            os.close(self._ours)


def _finish(exporters: list[_ExporterProcess], ending: TrackedRunEnd) -> None:
    for exporter in exporters:
        exporter.tell(ending.state)
    for exporter in exporters:
        if not select.select([exporter], [], [], _QUIET_WAIT_SECONDS)[0]:
            say(f"sending the last metrics for --{exporter.name}; Ctrl-C leaves them")
        if exporter.poll(None):
            ending.behind.append(exporter.name)
