"""Letting requests wait until something has changed."""

import asyncio


class Notifier:
    """Wakes the coroutines that are waiting. Unlike `asyncio.Event`, it does not stay set."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[bool]] = set()

    def notify_all(self) -> None:
        """Wake all that are waiting at this moment."""
        for waiter in self._waiters:
            _settle(waiter, True)

    async def wait(self, seconds: float) -> bool:
        """Wait to be woken, for so many seconds at most. Return whether that came in time."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters.add(waiter)
        timer = loop.call_later(seconds, _settle, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            self._waiters.remove(waiter)


def _settle(waiter: asyncio.Future[bool], notified: bool) -> None:
    if not waiter.done():
        waiter.set_result(notified)
