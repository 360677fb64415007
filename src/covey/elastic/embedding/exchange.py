"""The all-to-all exchanges of tables, over a gloo group of their own.

Every call begins with an exchange of headers, so ranks that are in different calls are refused before rows move.
"""

import collections
import ctypes
import enum
import functools
import itertools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.elastic.embedding.absence import LOOK_SECONDS, StandstillReporter
from covey.elastic.embedding.keys import Array

_TIMEOUT = timedelta(minutes=30)  # torch's own
_QUIET_SECONDS = 30
_ADVICE = (
    "each rank has some of a GrowingEmbedding's rows, so all have to make the same calls in the same order, if need be "
    "with no ids; to use it on one rank, call table.export(path) on all, and GrowingEmbedding.load(path) on that one"
)


class TableCall(enum.Enum):
    """What a rank has called."""

    TRAIN = "a look-up for training"
    READ = "a look-up for evaluation"
    STEP = "table.step()"
    CLIP = "elastic.clip_grad_norm_()"
    COUNT = "table.count()"
    EXPORT = "table.export()"


_CALLS = list(TableCall)


class CallHeaders(NamedTuple):
    """What the ranks have said at the start of a call, by rank."""

    sizes: Array  # how many items each has for us
    words: Array  # a row of numbers from each


class TableExchange:
    """Connects the ranks for all tables of this process. With one rank, it hands everything straight back."""

    WORDS = 6

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._store = dist.distributed_c10d._get_default_store() if size > 1 else None
        self._group: Any = None
        self._works = collections.deque[Any](maxlen=2)
        self._call, self._failure = TableCall.READ, ""

    def begin(self, call: TableCall, words: Sequence[int] = (), sizes: Array | int = 0) -> CallHeaders:
        """Wait for all ranks to make this call. All get our `words`, and each gets its entry of `sizes`."""
        header = np.zeros((self.size, 2 + self.WORDS), np.int64)
        header[:, 0], header[:, 1], header[:, 2 : 2 + len(words)] = _CALLS.index(call), sizes, words
        if self.size > 1:
            if self._failure:
                raise UsageError(self._failure)
            self._call = call
            watch_standstills().begin_call()
            self._group = self._group or self._connect()
            ones = np.ones(self.size, np.int64)
            header = self.all_to_all(header, ones, ones)
            watch_standstills().note_meeting()
            for rank in np.flatnonzero(header[:, 0] != header[0, 0])[:1]:
                first, other = _CALLS[header[0, 0]].value, _CALLS[header[rank, 0]].value
                raise UsageError(f"rank 0 is in {first}, and rank {rank} in {other}: {_ADVICE}")
        return CallHeaders(header[:, 1], header[:, 2:])

    def all_to_all(self, items: Array, sent: Array, received: Array) -> Array:
        """Send each rank its run of the items, and return those that come, by rank."""
        if self.size == 1:
            return items
        found = np.empty((received.sum(), *items.shape[1:]), items.dtype)
        width = items.itemsize * int(np.prod(items.shape[1:]))
        ours, theirs = (
            torch.from_numpy(np.ascontiguousarray(one).reshape(-1).view(np.uint8)) for one in (items, found)
        )
        work = self._group.alltoall_base(theirs, ours, (received * width).tolist(), (sent * width).tolist())
        self._works.append(work)
        self._wait(functools.partial(self._is_done, work))
        return found

    def _connect(self) -> Any:
        store = dist.PrefixStore(f"covey/table/{next(_connections)}", self._store)
        store.set(f"here/{self.rank}", "")

        def are_all_here() -> bool:
            deadline = time.monotonic() + LOOK_SECONDS
            while not store.check([f"here/{rank}" for rank in range(self.size)]):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)  # seldom enough that the launcher does not take waiting for work
            return True

        self._wait(are_all_here)
        # Freeing a group waits for its threads, which may wait for the GIL or for a rank that is gone. So it stays.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return dist.ProcessGroupGloo(store, self.rank, self.size, _TIMEOUT)

    def _is_done(self, work: Any) -> bool:
        try:
            work.wait(timedelta(seconds=LOOK_SECONDS))
        except RuntimeError:
            if not work.is_completed():
                return False
            try:
                work.wait()
            except RuntimeError as error:
                raise self._lost("another rank", f" ({error})") from None
        return True

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Wait as long as the others may yet come. `is_done` itself waits for a moment."""
        began, has_said, reporter = time.monotonic(), False, watch_standstills()
        others = [rank for rank in range(self.size) if rank != self.rank]
        suspects: list[int] = []
        while not is_done():
            try:
                ended = [rank for rank in others if reporter.has_ended(self._store, rank)]
                elsewhere = [rank for rank in others if reporter.is_elsewhere(self._store, rank)]
            except RuntimeError as error:
                raise self._lost("the rank that serves the store", f" ({error})") from None
            if ended:
                raise self._lost(f"rank {ended[0]}")
            if elsewhere and elsewhere == suspects:
                self._failure = (
                    f"rank {self.rank} is in {self._call.value}, while rank {sample(list(map(str, elsewhere)))} "
                    f"waits in another collective, such as a barrier: {_ADVICE}"
                )
                raise UsageError(self._failure)
            suspects, waited = elsewhere, time.monotonic() - began
            if waited > _TIMEOUT.total_seconds():
                raise self._lost("another rank", " (it has not come for 30 minutes)")
            if waited > _QUIET_SECONDS and not has_said:
                say(f"covey: rank {self.rank} waits for the others in {self._call.value}, which all have to call")
                has_said = True

    def _lost(self, who: str, cause: str = "") -> RuntimeError:
        """This is no `UsageError`, since the other rank may have been killed, and a restart then helps."""
        return RuntimeError(
            f"{who} has ended while rank {self.rank} was in {self._call.value}{cause}. Unless it has failed: {_ADVICE}"
        )


ALONE = TableExchange()
_connections = itertools.count()
_by_group = weakref.WeakKeyDictionary[Any, TableExchange]()


def world_size() -> int:
    """How many ranks there are, or are going to be."""
    return int(dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", "1"))


def current_exchange() -> TableExchange | None:
    """The exchange among the ranks of the default process group, if there is one."""
    if not dist.is_initialized():
        return None
    if dist.group.WORLD not in _by_group:
        _by_group[dist.group.WORLD] = TableExchange(dist.get_rank(), dist.get_world_size())
    return _by_group[dist.group.WORLD]


@functools.cache
def watch_standstills() -> StandstillReporter:
    """Begin to report where this rank stands, unless that has begun."""
    return StandstillReporter()
