"""The records of jobs that ran on this machine alone, kept so as to advise their next runs.

~/.local/state/covey/history/HASH.json   {"format": 2, "runs": [RECORD, ...], "checksum": ...}, the newest last
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict

from covey.core.storage import places, private_files
from covey.elastic.launcher.storage import records
from covey.protocol.advice import RUNS_CONSIDERED
from covey.protocol.training import TrainingRecord

FORMAT = 2


class RunHistory:
    """The records of one command's latest runs. A file that cannot be used is ignored: advice must not fail a job."""

    def __init__(self, command: list[str]) -> None:
        self._path = (
            places.state() / "history" / f"{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:24]}.json"
        )

    def runs(self) -> list[TrainingRecord]:
        """Return the stored records, the newest last."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return list(map(TrainingRecord.read, records.load(self._path)["runs"]))
        return []

    def add(self, record: TrainingRecord) -> None:
        """Store one more record, and drop those that are too old to be considered."""
        runs = list(map(asdict, [*self.runs(), record][-RUNS_CONSIDERED:]))
        with suppress(OSError):
            private_files.private_folder(self._path.parent)
            records.store(self._path, {"format": FORMAT, "runs": runs})
