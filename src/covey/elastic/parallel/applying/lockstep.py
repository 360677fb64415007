"""Refusing, where it would hang, a use of a sharded model that only some ranks make."""

import atexit
import itertools
import os
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from covey.core.errors import UsageError

_TELL_SECONDS = 0.5
_SURE_SECONDS = 2.0
_ENDED = 2**62
_NUMBERS = itertools.count()


class LockstepCheck:
    """Has the ranks meet in their store before they gather weights for anything but training.

    A rank that is only slow is waited for. One that has begun another collective, or has ended, will never come.
    """

    def __init__(self) -> None:
        self._store = dist.PrefixStore(f"covey/lockstep/{next(_NUMBERS)}", dist.distributed_c10d._get_default_store())
        self._rank, self._size, self._group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._meetings = self._passes = 0
        self._pid, self._has_ended = os.getpid(), threading.Event()
        self._store.set(str(self._rank), "0")
        self._teller = threading.Thread(target=self._keep_telling, name="covey-lockstep", daemon=True)
        self._teller.start()
        atexit.register(self._end)

    def note_training(self) -> None:
        """Count a training pass, whose collectives may be those of another group."""
        self._passes += 1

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
                    'them; do that on every rank, equally often, or pin sharding="zero" to keep the weights whole'
                )

    def _position(self) -> int:
        return self._passes + int(self._group._get_sequence_number_for_group())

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
