"""Waiting out a node's full disk, which is no fault of the job's."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from covey.core.storage import files

T = TypeVar("T")

_PATIENCE_SECONDS = 600.0  # after which the disk is likely too small for the job
_RETRY_SECONDS = 1.0


def when_there_is_room(step: Callable[[], T], give_up: threading.Event, say: Callable[[str], object]) -> T:
    """Call `step`, and again while it finds the disk full, for up to ten minutes. It must be safe to repeat."""
    deadline, wait = time.monotonic() + _PATIENCE_SECONDS, _RETRY_SECONDS
    while True:
        try:
            return step()
        except OSError as error:
            if not files.is_disk_full(error) or time.monotonic() > deadline:
                raise
            if wait == _RETRY_SECONDS:
                say("the node's disk is full; waiting for room")
            if give_up.wait(wait):
                raise
            wait = min(wait * 1.2, 30)  # a step may download much before it fails
