"""Deleting what a node holds for federated runs that are over.

A job's `client.state` and vault outlive it, since `covey run --resume` may go on with its run in another job.
The coordinator says when that is no longer possible.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError
from covey.node.storage import NodeJobFolder
from covey.protocol.client.link import Link

_ASK_SECONDS = 3600.0
_TIMEOUT_SECONDS = 2.0  # the node's heartbeat waits meanwhile


class Retention:
    """Looks after the folders in `jobs/`, each of which is named for the first job of its run."""

    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._ask_at = 0.0

    def drop_expired(self, link: Link, in_use: Collection[str]) -> None:
        """At first and then every hour, ask which runs can no longer be resumed, and delete their folders."""
        if time.monotonic() < self._ask_at:
            return
        self._ask_at = time.monotonic() + _ASK_SECONDS
        for folder in self._idle(in_use):  # a job may have ended while the node was down
            folder.trim()
        idle = {folder.path.name: folder for folder in self._idle(in_use)}
        if idle:
            with suppress(CoveyError):
                for run in idle.keys() & link.call("POST", "/v1/agent/expired", list(idle), timeout=_TIMEOUT_SECONDS):
                    idle[run].delete()

    def _idle(self, in_use: Collection[str]) -> list[NodeJobFolder]:
        return [NodeJobFolder(path) for path in self._jobs.glob("*") if path.name not in in_use]
