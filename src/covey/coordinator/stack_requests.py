"""The requests for an elastic job's stacks that wait for its launchers. Nothing of them is stored."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from covey.coordinator.store.database import Conflict
from covey.protocol.replicas import RankStack

MAX_OPEN = 8
MAX_ASKED = 1000  # of one start of a replica, whose record keeps each notice
MAX_STACK_CHARACTERS = 16 << 10
MAX_CHARACTERS = 8 << 20  # of all the stacks in one answer
_CUT = "\n  (cut short)"


class StackRequest:
    """One caller's wait for the answers of some replicas."""

    def __init__(self, replicas: Collection[str]) -> None:
        self.awaited = set(replicas)
        self.answers: dict[str, list[RankStack]] = {}
        self._room = MAX_CHARACTERS // max(len(replicas), 1)  # for each, so that none can crowd the others out
        self._is_complete = asyncio.Event()

    def hear(self, replica: str, stacks: list[RankStack]) -> None:
        """Take a replica's answer, if it is awaited. Long stacks keep their innermost frames."""
        if replica in self.awaited:
            self.awaited.remove(replica)
            most = min(MAX_STACK_CHARACTERS, self._room // max(len(stacks), 1))
            self.answers[replica] = [_shortened(one, most) for one in stacks]
        if not self.awaited:
            self._is_complete.set()

    async def wait(self, seconds: float) -> None:
        """Wait until all have answered, for so many seconds at most."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_complete.wait(), seconds)


class StackRequests:
    """Hands each launcher's answer to all who are waiting for one."""

    def __init__(self) -> None:
        self._open: set[StackRequest] = set()

    @contextmanager
    def opened(self, replicas: Collection[str]) -> Iterator[StackRequest]:
        """Collect the answers of these replicas while the block lasts."""
        if len(self._open) >= MAX_OPEN:
            raise Conflict(f"{MAX_OPEN} requests for stacks are waiting already; try again in 10 s")
        request = StackRequest(replicas)
        self._open.add(request)
        try:
            yield request
        finally:
            self._open.remove(request)

    def hear(self, replica: str, stacks: list[RankStack]) -> None:
        """Take a replica's answer."""
        for request in self._open:
            request.hear(replica, stacks)


def _shortened(one: RankStack, most: int) -> RankStack:
    if len(one.stack) <= most:
        return one
    return RankStack(rank=one.rank, stack=one.stack[: max(most - len(_CUT), 0)] + _CUT)
