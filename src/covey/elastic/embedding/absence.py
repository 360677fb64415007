"""Telling a rank that is late for a table's call from one that will never come.

One that has gone on to a collective of the script's, such as a barrier, waits for us while we wait for it. Its main
thread is blocked, so a thread of its own tells the ranks' store how many collectives it has begun.
"""

import atexit
import json
import os
import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

LOOK_SECONDS = 1.0
_KEY = "covey/table/standstill/{}"


class StandstillReporter:
    """Reports where this rank stands whenever it has stood still for a moment, and reads the others' reports."""

    def __init__(self) -> None:
        self.calls = 0  # of tables, that this rank has begun
        self._store: Any = None
        self._rank, self._process = 0, os.getpid()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="covey-table", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def has_ended(self, store: Any, rank: int) -> bool:
        """Whether that rank's script has ended without making our latest call."""
        report = self._report_of(store, rank)
        return bool(report and report["has_ended"])

    def is_elsewhere(self, store: Any, rank: int) -> bool:
        """Whether that rank has not made our latest call, and stands in a collective that we have not joined."""
        report, ours = self._report_of(store, rank), _collectives()
        return bool(report and any(count > ours.get(group, count) for group, count in report["collectives"].items()))

    def _report_of(self, store: Any, rank: int) -> Any:
        report = json.loads(store.get(_KEY.format(rank))) if store.check([_KEY.format(rank)]) else None
        return report if report and report["calls"] == self.calls - 1 else None

    def _watch(self) -> None:
        before = reported = None
        while not self._has_ended.wait(LOOK_SECONDS):
            with suppress(RuntimeError, ValueError):  # the group or its store is being taken down
                now = self._standing()
                if now == before and now != reported:
                    self._report(now)
                    reported = now
                before = now

    def _standing(self) -> dict[str, Any]:
        return {"calls": self.calls, "collectives": _collectives(), "has_ended": self._has_ended.is_set()}

    def _report(self, standing: dict[str, Any]) -> None:
        self.find_store()
        if self._store:
            self._store.set(_KEY.format(self._rank), json.dumps(standing))

    def find_store(self) -> None:
        """Keep the ranks' store, if there is one by now. The script may destroy its group before it ends."""
        if dist.is_initialized():
            self._store, self._rank = dist.distributed_c10d._get_default_store(), dist.get_rank()

    def _end(self) -> None:
        if os.getpid() != self._process:
            return
        self._has_ended.set()
        self._thread.join(LOOK_SECONDS)
        if not self.calls:  # afterwards, the others notice that its connections close
            with suppress(RuntimeError, ValueError):
                self._report(self._standing())


def _collectives() -> dict[str, int]:
    """How many collectives this rank has begun in each of its process groups."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # a backend that does not count them
            counts[name] = group._get_sequence_number_for_group()
    return counts
