"""Refusing, where it would hang, a use of a sharded model that only some ranks make."""

import atexit
import itertools
import os
import threading
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from covey.core.errors import UsageError
from covey.elastic.parallel.applying.groups import separate_group
from covey.elastic.training.world import Collectives

_TELL_SECONDS = 0.5
_SURE_SECONDS = 2.0
_ENDED = 2**62
_ADVICE = 'do the same on every rank, or pin sharding="zero" to keep the weights whole'
_NUMBERS = itertools.count()


class LockstepCheck:
    """Has the ranks meet in their store before a pass, and compare what they do at each point within it.

    A rank that is only slow is waited for. One that has begun another collective, or has ended, will never come.
    `actions` has the words for all that they may compare.
    """

    def __init__(self, actions: list[str], device: Any) -> None:
        self._actions, self._codes = actions, {action: code for code, action in enumerate(actions)}
        self._own_group = separate_group(device, "gloo")
        self._store = dist.PrefixStore(f"covey/lockstep/{next(_NUMBERS)}", dist.distributed_c10d._get_default_store())
        self._rank, self._size, self._group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._meetings = self._comparisons = 0
        self._calls_before = self._calls()  # the latest comparison
        self._pid, self._has_ended = os.getpid(), threading.Event()
        self._store.set(str(self._rank), "0")
        self._teller = threading.Thread(target=self._keep_telling, name="covey-lockstep", daemon=True)
        self._teller.start()
        atexit.register(self._end)

    def compare(self, action: str) -> None:
        """Raise on all ranks unless all are about to do this. Blocks of one size would be mixed up with no error."""
        self._calls_before = self._calls()
        self._comparisons += 1
        most = torch.tensor([self._codes[action], -self._codes[action]], device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, self._own_group)
        one, other = (self._actions[abs(code)] for code in most.tolist())
        if one != other:
            raise UsageError(
                f"one rank {one} while another {other}, but the plan has sharded the weights among them; {_ADVICE}"
            )

    def meet(self, what: str) -> None:
        """Wait until all ranks are here, or raise if one has gone another way."""
        self._meetings += 1
        began, ours, everyone = time.monotonic(), self._position(), self._meetings * self._size
        count, ahead_since = self._store.add("arrivals", 1), None
        while count < everyone:
            waited = time.monotonic() - began
            time.sleep(min(waited / 10 + 1e-4, 0.1))
            others = range(self._size) if waited > _TELL_SECONDS else ()
            ahead = [rank for rank in others if int(self._store.get(str(rank))) > ours]
            ahead_since = (ahead_since or waited) if ahead else None
            count = self._store.add("arrivals", 0)
            if count < everyone and ahead_since and waited - ahead_since > _SURE_SECONDS:
                raise UsageError(
                    f"rank {self._rank} {what} without rank {ahead[0]}, but the plan has sharded the weights among "
                    f"them; {_ADVICE}"
                )
        self.compare(what)

    def _position(self) -> int:
        return (self._comparisons << 24) + self._calls() - self._calls_before

    def _calls(self) -> int:
        """Count the calls that all ranks make together."""
        in_group = int(self._group._get_sequence_number_for_group()) - Collectives.messages_swapped
        return in_group + Collectives.meetings_begun

    def _keep_telling(self) -> None:
        """This is a thread because the rank itself may be stuck in the collective that the others have to know of."""
        with suppress(RuntimeError):  # the store or the group is gone
            while not self._has_ended.wait(_TELL_SECONDS):
                self._store.set(str(self._rank), str(self._position()))

    def _end(self) -> None:
        if os.getpid() == self._pid:
            self._has_ended.set()
            self._teller.join(_SURE_SECONDS)
            with suppress(RuntimeError):
                self._store.set(str(self._rank), str(_ENDED))
