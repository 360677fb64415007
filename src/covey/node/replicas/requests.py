"""A replica's requests to the coordinator, each tried until it works or is no longer wanted."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from covey.core.console.repeated_errors import RepeatFilter
from covey.protocol.client.link import Link, Rejected, Unavailable, persist
from covey.protocol.client.transfers import download, upload

logger = logging.getLogger("covey")
T = TypeVar("T")


class ReplicaRequests:
    """A replica's connection to the coordinator, for one thread at a time. It retries until `give_up` is set."""

    def __init__(self, link: Link, replica: str, give_up: threading.Event) -> None:
        self._link, self._give_up = link, give_up
        self._prefix = f"/v1/agent/replicas/{replica}"
        self._complain = RepeatFilter(partial(logger.warning, "replica %s: %s; trying again", replica))

    def call(self, method: str, path: str, message: Any = None) -> Any:
        """Call one of this replica's routes, and return the answer."""
        return self._persist(lambda: self._link.call(method, f"{self._prefix}/{path}", message))

    def local_host(self) -> str:
        """This machine's address on its way to the coordinator."""
        return self._persist(self._link.local_host)

    def download(self, digest: str, target: Path) -> None:
        """Fetch a blob of the job into `target`."""
        self._persist(lambda: download(self._link, f"{self._prefix}/blobs/{digest}", digest, target, self._give_up))

    def upload(self, source: Path, digest: str) -> None:
        """Send a file as a blob, and have the coordinator keep it for the job."""

        def attempt() -> None:
            upload(self._link, source, digest, self._give_up)
            try:
                self._link.call("PUT", f"{self._prefix}/blobs/{digest}")
            except Rejected as error:  # 409: the upload has been swept away
                raise Unavailable(str(error)) if error.status == 409 else error from None

        self._persist(attempt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.close()

    def _persist(self, attempt: Callable[[], T]) -> T:
        return persist(attempt, self._give_up, self._complain)
