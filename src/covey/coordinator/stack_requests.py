"""The requests for an elastic job's stacks that wait for its launchers. Nothing of them is stored."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from covey.protocol.replicas import RankStack


class StackRequest:
    """One caller's wait for the answers of some replicas."""

    def __init__(self, replicas: Collection[str]) -> None:
        self.awaited = set(replicas)
        self.answers: dict[str, list[RankStack]] = {}
        self._is_complete = asyncio.Event()

    def hear(self, replica: str, stacks: list[RankStack]) -> None:
        """Take a replica's answer, if it is awaited."""
        if replica in self.awaited:
            self.awaited.remove(replica)
            self.answers[replica] = stacks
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
