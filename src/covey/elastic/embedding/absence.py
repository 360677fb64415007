"""Telling a rank that is late for a table's call from one that will never come.

One that has gone on to a collective of the script's, such as a barrier, waits for us while we wait for it. Its main
thread is blocked, so a thread of its own tells the ranks' store where it stands.
"""

import atexit
import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from covey.elastic import launcher_connection
from covey.elastic.training.world import Collectives

LOOK_SECONDS = 1.0
_KEY = "covey/table/standstill/{}"
_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "covey.elastic.training")


class Standstill(NamedTuple):
    """Where a rank stands."""

    calls: int  # of tables, that it has begun
    collectives: dict[str, int]  # that it has begun since, in each process group. None count unless it waits in one
    has_ended: bool


class StandstillReporter:
    """Reports where this rank stands whenever it has stood still for a moment, and reads the others' reports."""

    def __init__(self) -> None:
        self._calls, self._before = 0, dict[str, int]()
        self._store: Any = None
        self._rank, self._process = 0, os.getpid()
        self._find_store()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="covey-table", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def begin_call(self) -> None:
        """Note that this rank has come to a table's call."""
        self._calls += 1
        if self._calls == 1:
            self._find_store()

    def note_meeting(self) -> None:
        """Note that all ranks have come. Sends and receives count as collectives, so the counts are set level here."""
        self._before = _collectives()

    def has_ended(self, store: Any, rank: int) -> bool:
        """Whether that rank's script has ended without making our latest call."""
        theirs = self._absent(store, rank)
        return bool(theirs and theirs.has_ended)

    def is_elsewhere(self, store: Any, rank: int) -> bool:
        """Whether that rank has not made our latest call, and waits in a collective that we have not joined."""
        theirs, ours = self._absent(store, rank), self._since_meeting()
        if not theirs:
            return False
        return any(count > ours.get(group, count) for group, count in theirs.collectives.items())

    def _absent(self, store: Any, rank: int) -> Standstill | None:
        key = _KEY.format(rank)
        theirs = Standstill(*json.loads(store.get(key))) if store.check([key]) else None
        return theirs if theirs and theirs.calls == self._calls - 1 else None

    def _since_meeting(self) -> dict[str, int]:
        return {group: count - self._before.get(group, 0) for group, count in _collectives().items()}

    def _watch(self) -> None:
        before = reported = None
        while not self._has_ended.wait(LOOK_SECONDS):
            with suppress(RuntimeError, ValueError):  # the group or its store is being taken down
                now = self._standing()
                is_waiting = now == before and bool(now.collectives)
                if reported != (now if is_waiting else None):
                    reported = now if is_waiting else None
                    self._report(reported or Standstill(now.calls, {}, has_ended=False))
                before = now

    def _standing(self) -> Standstill:
        frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
        # NCCL's collectives return at once, and the thread then waits wherever it next needs the GPU.
        is_waiting = frame.f_globals.get("__name__", "").startswith(_WAITING_MODULES) or torch.cuda.is_initialized()
        return Standstill(self._calls, self._since_meeting() if is_waiting else {}, has_ended=False)

    def _report(self, standing: Standstill) -> None:
        self._find_store()
        if self._store:
            self._store.set(_KEY.format(self._rank), json.dumps(standing))

    def _find_store(self) -> None:
        """Keep the ranks' store, if there is one by now. The script may destroy its group before it ends."""
        if dist.is_initialized():
            self._store, self._rank = dist.distributed_c10d._get_default_store(), dist.get_rank()

    def _end(self) -> None:
        if os.getpid() != self._process:
            return
        self._has_ended.set()
        self._thread.join(LOOK_SECONDS)
        # Otherwise the others see its connections close. A launcher's worker may stay, for a last save with them.
        if not self._calls or launcher_connection.current:
            with suppress(RuntimeError, ValueError):
                self._report(Standstill(self._calls, {}, has_ended=True))


def _collectives() -> dict[str, int]:
    """How many collectives this rank has begun in each of its process groups, and in the State's meetings."""
    counts = {"state.save()": Collectives.meetings_begun}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # a backend that does not count them
            counts[name] = group._get_sequence_number_for_group()
    return counts
