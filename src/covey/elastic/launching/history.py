"""The records of jobs that ran on this machine alone, kept so as to advise their next runs.

~/.local/state/covey/history/HASH.json   {"format": 2, "runs": [RECORD, ...], "checksum": ...}, the newest last
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict

from covey.core import places
from covey.elastic.launching import records
from covey.protocol.advice import RUNS_CONSIDERED
from covey.protocol.training import Record

FORMAT = 2


class History:
    """Advice is never worth failing a job for, so a file that cannot be used is passed over."""

    def __init__(self, command: list[str]) -> None:
        self._path = (
            places.state() / "history" / f"{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:24]}.json"
        )

    def runs(self) -> list[Record]:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return list(map(Record.read, records.load(self._path)["runs"]))
        return []

    def add(self, record: Record) -> None:
        runs = list(map(asdict, [*self.runs(), record][-RUNS_CONSIDERED:]))
        with suppress(OSError):
            records.store(self._path, {"format": FORMAT, "runs": runs})
