"""The host starts and ends the workers that a node asks for.

It runs as a thread of the node, or as `covey worker` under another user or in a container. Either way it
knows the node only through the task API, so it needs none of the node's files.
"""

import logging
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from covey.core.console.terminal import clipped, last_part
from covey.core.errors import CoveyError
from covey.core.process.hardware import thread_variables
from covey.core.process.variables import inherited_secrets
from covey.core.secrets.redaction import Redactor
from covey.node.tasks.app_files import AppCopy
from covey.node.tasks.worker_slots import WorkerEnded
from covey.protocol.client.link import Abandoned, Link, Unavailable, VersionMismatch, persist
from covey.protocol.runtimes import Runtime
from covey.protocol.states import MAX_LOG_CHARACTERS
from covey.protocol.versions import OWN_VERSION, UNNAMED_VERSION, describe_mismatch
from covey.runtimes.execution.app_process import AppProcess, ProcessEnding, RuntimeAccess
from covey.runtimes.execution.containers.engine import ContainerEngine, find

logger = logging.getLogger("covey")

_TAIL_CHARACTERS = 4096
_READ_BYTES = 256 << 10


class WorkerHost:
    """Polls a node's task API, and keeps running the workers that it asks for."""

    def __init__(
        self, folder: Path, url: str, token: str, engine: ContainerEngine | None, mounts: Sequence[Path]
    ) -> None:
        """Without an `engine`, one is looked for when a job brings an image. Its workers see the `mounts`."""
        self._folder, self._engine, self._mounts = folder, engine, mounts
        self._url, self._token = url, token
        self._workers: dict[str, AppProcess] = {}
        self._stopping: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._has_node = True
        self._mismatch: str | None = None  # that has been logged
        self._runs: dict[str, str] = {}  # by worker
        for scratch in list(folder.glob("apps/*")):
            AppCopy(scratch).clear_away()

    def run(self) -> None:
        """Serve until `close`. While the node cannot be reached, its workers are stopped."""
        me = secrets.token_hex(8)
        with Link(self._url, self._token) as link, suppress(Abandoned):

            def poll() -> Any:
                with self._lock:
                    running = sorted(self._workers.keys() - self._stopping)
                orders = link.call("POST", "/v1/host/poll", {"host": me, "running": running})
                if "version" not in orders:
                    _refuse_first_release(link, orders)
                return orders

            while True:
                orders = persist(poll, self._closed, self._node_is_gone)
                self._has_node, self._mismatch = True, None
                self._stop(orders["stop"])
                with self._lock:
                    for order in () if self._closed.is_set() else orders["start"]:
                        self._workers[order["id"]] = self._start(**order)

    def close(self) -> None:
        """Stop all workers, and wait until they are gone."""
        with self._lock:
            self._closed.set()
            workers = dict(self._workers)
        self._stop(list(workers))
        for worker in workers.values():
            worker.join()

    def _node_is_gone(self, error: Unavailable) -> None:
        is_new_mismatch = isinstance(error, VersionMismatch) and str(error) != self._mismatch
        if (self._has_node or is_new_mismatch) and not self._closed.is_set():
            logger.warning("%s; trying again", error)
        if is_new_mismatch:
            self._mismatch = str(error)
        self._has_node = False
        self._stop(list(self._workers))

    def _stop(self, ids: list[str]) -> None:
        with self._lock:
            for id in self._workers.keys() & ids:
                self._stopping.add(id)
                self._workers[id].stop()

    def _start(
        self, id: str, job: str, token: str, threads: int, runtime: Any = None, run: str | None = None, **_: object
    ) -> AppProcess:
        scratch, log = self._folder / "apps" / id, self._folder / "logs" / f"{job}.log"
        copy, self._runs[id] = AppCopy(scratch), run or job
        replaced = [self._workers[other] for other in self._stopping if self._runs[other] == self._runs[id]]

        def fetch_bundle() -> Path:
            for folder in (scratch, log.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with (
                Link(self._url, self._token) as link,
                link.request("GET", f"/v1/host/bundles/{job}") as response,
                copy.bundle.open("wb") as file,
            ):
                file.writelines(link.pieces(response))
            for worker in replaced:
                worker.join()
            copy.set_up(run or job)
            return copy.bundle

        def ended(ending: ProcessEnding) -> None:
            problem = ending.problem and clipped(ending.problem, MAX_LOG_CHARACTERS)
            message = WorkerEnded(
                id=id, status=ending.status, problem=problem, disk_full=ending.disk_full, log=_tail(log)
            )
            copy.clear_away()  # first, so that the next worker finds its files
            # If the node does not hear this, it finds the worker missing from our next poll.
            with suppress(CoveyError), Link(self._url, self._token) as link:
                link.call("POST", "/v1/host/ended", message)
            with self._lock:
                self._workers.pop(id, None)
                self._runs.pop(id, None)
                self._stopping.discard(id)

        out = self._folder / "out" / (run or job)
        sockets = [Path(self._url.removeprefix("unix:"))] * ("unix:@" not in self._url)
        ours = {"COVEY_TASK_API": self._url, "COVEY_WORKER_TOKEN": token, "COVEY_OUT": str(out)}
        access = runtime and RuntimeAccess(
            Runtime(**runtime), lambda: self._engine or find(), [*self._mounts, *sockets], [out]
        )
        return AppProcess(
            archive=fetch_bundle,
            unpack_to=copy.code,
            environments=self._folder / "environments",
            module="covey.federated.fleets.remote.worker",
            variables=thread_variables(threads) | ours,
            log=log,
            cwd=Path.cwd(),  # so that the paths in the owner's --config mean what they seem to
            ended=ended,
            access=access,
        )


def _refuse_first_release(link: Link, orders: Any) -> NoReturn:
    """Such a node checks no version. It hears of ours as the reason why each worker that it wants cannot start."""
    mismatch = describe_mismatch(UNNAMED_VERSION, OWN_VERSION, "worker")
    for order in orders["start"]:
        ended = WorkerEnded(id=order["id"], status=None, problem=mismatch, disk_full=False, log="")
        link.call("POST", "/v1/host/ended", ended)
    raise VersionMismatch(mismatch)


def _tail(log: Path) -> str:
    """The end of a log. More is read than kept, so that the cut does not leave half of a secret unmasked."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - _READ_BYTES, 0))
        return last_part(Redactor(inherited_secrets()).whole(file.read().decode(errors="replace")), _TAIL_CHARACTERS)
    return ""
