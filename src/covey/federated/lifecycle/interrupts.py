"""Knowing of a Ctrl-C even if the app catches it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def noticing_interrupts(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` whenever the handler of SIGINT raises. Only the main thread ever gets that exception."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def noticing(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException:
            notice()
            raise

    signal.signal(signal.SIGINT, noticing)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is noticing:  # the app, or the handler itself, may have set another
            signal.signal(signal.SIGINT, handler)
