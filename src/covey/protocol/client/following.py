"""Following a job on a coordinator to its end."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

from covey.core.console.terminal import printable, say
from covey.protocol.states import UNFINISHED

if TYPE_CHECKING:
    from covey.protocol.client.link import Link

T = TypeVar("T")

_ASK_SECONDS = 0.25
_REASON_SECONDS = 1.0
_patience_ends: ContextVar[float] = ContextVar("patience_ends", default=float("inf"))


@contextmanager
def patient_until(moment: float) -> Iterator[None]:
    """Within this block, stop waiting for a coordinator that is down at `moment`, by the monotonic clock.

    From then on, `patiently` raises TimeoutError.
    """
    token = _patience_ends.set(moment)
    try:
        yield
    finally:
        _patience_ends.reset(token)


def patiently(attempt: Callable[[], T]) -> T:
    """Try a request until the coordinator answers. Its jobs go on while it is down."""
    from covey.protocol.client.link import persist

    said: set[str] = set()

    def complain(error: Exception) -> None:
        if time.monotonic() > _patience_ends.get():
            raise TimeoutError(str(error)) from None
        if not said:
            say(f"{error}; trying again")
        said.add(str(error))

    return persist(attempt, threading.Event(), complain)


def log(
    link: "Link", id: str, follow: bool, replica: str | None = None, offset: int = 0, rank: int | None = None
) -> Iterator[str]:
    """The log's text as it comes. While following, an empty piece marks each pause."""
    whose = ({"replica": replica} if replica else {}) | ({} if rank is None else {"rank": rank})
    while True:
        query = urlencode({"offset": offset, **whose})
        page = patiently(partial(link.call, "GET", f"/v1/jobs/{id}/log?{query}"))
        yield page["text"]
        if page["finished"] or not (follow or page["offset"] > offset):
            return
        if follow and page["offset"] - offset < 1 << 16:
            current(link, id, wait=_ASK_SECONDS)
        offset = page["offset"]


def shown(text: str) -> str:
    """A log without its colours, and with each redrawing of a progress bar on a line of its own."""
    return printable(re.sub(r"\r\n?", "\n", re.sub(r"\x1b\[[0-9;]*[mAK]|\x08", "", text)))


def current(link: "Link", id: str, wait: float = 0) -> Any:
    """The job, once it has ended or after `wait` seconds."""
    began = time.monotonic()
    job = patiently(lambda: link.call("GET", f"/v1/jobs/{id}?wait={wait:.3f}"))
    if job["state"] in UNFINISHED:  # an older coordinator answers at once
        time.sleep(max(min(wait, _ASK_SECONDS) - (time.monotonic() - began), 0))
    return job


def end(link: "Link", id: str) -> Any:
    """Wait until a job has ended, and return it."""
    while True:
        job = current(link, id, wait=5)
        if job["state"] not in UNFINISHED:
            return job


def advice(link: "Link", id: str) -> list[str]:
    """The coordinator's advice on an elastic job's resources."""
    return list(patiently(lambda: link.call("GET", f"/v1/jobs/{id}/advice")))


def narrate(link: "Link", id: str, write: Callable[[str], object] | None = None, offset: int = 0) -> Iterator[None]:
    """Write the log, and why the job waits, to standard error. Yields now and then, until the job has ended."""
    reason, asked = None, 0.0
    for text in log(link, id, follow=True, offset=offset):
        (write or sys.stderr.write)(shown(text))
        if not text and time.monotonic() - asked > _REASON_SECONDS:
            job, asked = current(link, id), time.monotonic()
            if job["state"] in UNFINISHED and job["reason"] not in (None, reason):
                say(job["reason"].partition("\n")[0])
            reason = job["reason"]
        yield


def state_and_reason(job: Any) -> str:
    """A job's state with its reason, fit to print."""
    return shown(job["state"] + (f": {job['reason']}" if job["reason"] else ""))
