"""A run's report.html: its charts, and what it takes to repeat it."""

import json
import logging
import os
import platform
import sqlite3
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import covey
from covey.charts import page
from covey.core.errors import CoveyError
from covey.core.secrets.masking import masked
from covey.core.secrets.secret_finder import masked_settings
from covey.core.storage import files
from covey.federated.journal import participation
from covey.federated.journal.run_folder import RunFolder
from covey.federated.journal.summary import KEPT_ROUND, best_round_summary
from covey.federated.journal.timeline import is_timeline
from covey.federated.lifecycle.identity import EARLIER_IDENTITIES, RunIdentity
from covey.federated.privacy import ledger
from covey.protocol.states import METRICS, REPORT, TIMELINE

logger = logging.getLogger("covey")

FORMAT = 1
_MOST_BYTES = 32 << 20  # of each file of lines; of a longer one, the report has the end
_LEAST_PAUSE_SECONDS = 10.0
_WITHHELD = "The cause is in the log. It may name clients, so the report of a private run leaves it out."
_PAUSE_FACTOR = 200  # so that rewriting it never takes more than half a percent of the run


class ReportWriter:
    """Writes a run's report: now and then while the run goes on, and when it ends."""

    def __init__(
        self,
        folder: RunFolder,
        name: str,
        funnels: Callable[[], Sequence[Any]] = list,
        tell: Callable[[list[dict[str, Any]]], None] = lambda clients: None,
    ) -> None:
        """`tell` is given the clients that were left out, each time that the report is written."""
        self._folder, self._funnels, self._tell = folder, funnels, tell
        self._path = folder.path / REPORT
        # One that is there already tells how the run ended before it was resumed.
        self._due = time.monotonic() + (0 if is_report(self._path) else _LEAST_PAUSE_SECONDS)
        self.about: dict[str, Any] = {"name": name}  # what only the run's own process can know
        self._complaint = ""

    def describe(self, origin: Mapping[str, Any]) -> None:
        """Note this process's versions and packages. `origin` stands in for those parts of the run's identity."""
        versions = {"Covey": covey.__version__, "Python": platform.python_version(), "system": _system()}
        shown = {**origin, "settings": masked_settings(origin["settings"])} if "settings" in origin else dict(origin)
        self.about |= {"origin": shown, "versions": versions, "packages": _packages()}

    def refresh(self) -> None:
        """Write the report of a run that is still going, if that is due."""
        began = time.monotonic()
        if began >= self._due:
            self.write("running")
            self._due = began + max(_LEAST_PAUSE_SECONDS, (time.monotonic() - began) * _PAUSE_FACTOR)

    def write(self, state: str, reason: str | None = None) -> bool:
        """Write the report, and return whether that worked. The model matters more, so a failure is only a warning."""
        try:
            left_out = [client._asdict() for client in participation.left_out(self._folder.journal)]
            self._tell(left_out)
            if self._path.exists() and not is_report(self._path):
                raise CoveyError("another file has that name")
            text = page.report(f"{self.about['name']}: Covey report", self._contents(state, reason, left_out))
            with files.replacing(self._path) as draft:
                draft.write_text(text, encoding="utf-8", errors="replace")
        except (OSError, sqlite3.Error, CoveyError) as error:
            complaint = getattr(error, "strerror", None) or str(error)
            if complaint != self._complaint:
                logger.warning("cannot write %s: %s", self._path, complaint)
            self._complaint = complaint
            return False
        return True

    def _contents(self, state: str, reason: str | None, left_out: list[dict[str, Any]]) -> dict[str, Any]:
        journal, about = self._folder.journal, self.about
        identity: RunIdentity = journal.recall("identity")
        is_private, timeline = bool(ledger.recorded(self._folder)), self._folder.path / TIMELINE
        metrics = _end_of(self._folder.path / METRICS)
        has_best = state == "succeeded" and KEPT_ROUND in metrics
        return {
            "format": FORMAT,
            "name": about["name"],
            "state": state,
            "reason": _WITHHELD if reason and is_private and state == "failed" else reason and masked(reason),
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            **_to_repeat(identity | about["origin"]),
            "earlier": [
                {"until": stage["until"], **_to_repeat(stage["identity"])}
                for stage in journal.recall(EARLIER_IDENTITIES) or ()
            ],
            "versions": _as_text(about["versions"]),
            "packages": about["packages"],
            "left_out": left_out,
            "metrics": metrics,
            "best": best_round_summary([json.loads(line) for line in metrics.splitlines()]) if has_best else None,
            "spent": ledger.spent(self._folder),
            "timeline": _end_of(timeline) if is_timeline(timeline) else "",
            # How many devices answered is among what a private run keeps to itself.
            "funnels": [] if is_private else self._funnels(),
        }


def is_report(path: Path) -> bool:
    """Whether Covey has written this file. Users may have one of their own by that name, which is left alone."""
    with suppress(OSError), path.open("rb") as file:
        return page.GENERATOR.encode() in file.read(200)
    return False


def _end_of(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.seek(max(path.stat().st_size - _MOST_BYTES, 0)):
            file.readline()
        return file.read().decode(errors="replace")
    return ""


def _to_repeat(identity: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    options = {name: value for name, value in identity["options"].items() if value is not None}
    if "clients" in options:  # less the digest of the sites' settings, from which a password could be guessed
        options["clients"] = str(options["clients"]).partition(" (")[0]
    return {
        "options": _as_text(options),
        "settings": _as_text(masked_settings(identity["settings"])),
        "code": _as_text(identity["code"]),
    }


def _as_text(table: Mapping[str, Any]) -> list[tuple[str, str]]:
    """JavaScript would round a long seed."""
    return [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in table.items()]


def _system() -> str:
    return f"{platform.system()} {platform.release()} {platform.machine()}"


def _packages() -> list[str]:
    """By the names of their folders: `importlib.metadata` would take longer than a small run does."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):  # an entry of the path may be missing, or a zip file
            for entry in os.listdir(folder or "."):  # noqa: PTH208, as a `Path` for each would take most of the time
                name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                if name and entry.endswith(".dist-info"):
                    found.setdefault(name.lower().replace("_", "-"), version)
    return [f"{name}=={version}" for name, version in sorted(found.items())]
