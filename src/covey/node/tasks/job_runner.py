"""A node's part in one job: fetch each task's input, have a worker do it, and deliver the result."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from covey.core.console.repeated_errors import RepeatFilter
from covey.core.storage.blobs import DamagedBlob
from covey.core.storage.files import DiskError
from covey.node.owner import OwnerSettings
from covey.node.storage import LOST_STATE, BlobCache, NodeJobFolder
from covey.node.tasks.worker_slots import WorkerSlots
from covey.protocol.client.link import Abandoned, Link, Rejected, Unavailable, persist
from covey.protocol.client.transfers import upload
from covey.protocol.messages import Assignment, TaskReport
from covey.protocol.phases import PhaseOutcome
from covey.protocol.states import MAX_ATTEMPTS

logger = logging.getLogger("covey")
T = TypeVar("T")

_DISK_RETRY_SECONDS = 3.0


class JobRunner:
    """Does one federated job's tasks on this node, one at a time.

    It has a thread and a link of its own, so that one job's transfers hold up neither other jobs nor the heartbeat.
    """

    def __init__(
        self, job: str, link: Link, folder: NodeJobFolder, cache: BlobCache, slots: WorkerSlots, owner: OwnerSettings
    ) -> None:
        self.held: dict[str, threading.Event] = {}  # the tasks taken and not yet reported, each with its stop
        self.trouble: str | None = None
        self._job, self._link, self.folder = job, link, folder
        self._cache, self._slots, self._owner = cache, slots, owner
        self._bundle: Path | None = None
        self._is_bundle_suspect = False
        self._complain = RepeatFilter(partial(logger.warning, "job %s: %s; trying again", job))
        self._queue: queue.SimpleQueue[tuple[Assignment, threading.Event] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=f"job {job}", daemon=True).start()

    def start(self, task: Assignment) -> None:
        """Queue a task."""
        stop = self.held[task.id] = threading.Event()
        self._queue.put((task, stop))

    def stop(self, id: str) -> None:
        """Give a task up, whether it is queued or running."""
        event = self.held.get(id)
        if event:
            event.set()
            self._slots.wake(self._job)

    def end(self) -> None:
        """Give up all tasks, and have the thread clear up and exit. It does not wait."""
        for id in list(self.held):
            self.stop(id)
        self._queue.put(None)

    def _run(self) -> None:
        for task, stop in iter(self._queue.get, None):
            try:
                self.folder.erase_secret_result(unless_in=(task.call.epoch, *task.call.keeps))
                self._deliver(task, self._perform(task, stop), stop)
            except Abandoned:
                pass
            except Exception as error:  # if the task is still open, a poll will bring it again
                if not (isinstance(error, Rejected) and error.status == 404):
                    logger.warning("job %s: %s", self._job, error)
                stop.wait(1)
            if task.call.is_secret:
                with suppress(OSError):
                    self.folder.value.unlink()
            if self.held.get(task.id) is stop:  # or it was stopped, and has been handed out again
                del self.held[task.id]
            if task.call.arguments.blob:
                self._cache.sweep()
        self._slots.close(self._job)
        self._link.close()
        self.folder.value.unlink(missing_ok=True)
        self.folder.erase_secret_result()
        self._cache.sweep(ended_job=self._job)
        logger.info("job %s has ended", self._job)

    def _perform(self, task: Assignment, stop: threading.Event) -> TaskReport:
        """Do a task. A full disk is not the task's fault, so it is waited out rather than reported as a failure.

        A damaged blob of the cache is fetched again, a few times.
        """
        damages = 0
        while not stop.is_set():
            try:
                report = self._try(task, stop)
            except DamagedBlob as error:
                logger.warning("job %s: %s", self._job, error)
                self._is_bundle_suspect, damages = True, damages + 1
                if damages == MAX_ATTEMPTS:
                    return TaskReport(
                        failure=f"found a blob of its task damaged {damages} times; the node's log names it"
                    )
            except (OSError, DiskError) as error:
                cause = getattr(error, "strerror", None) or error
                self.trouble = f"cannot use its disk: {cause}".partition("\n")[0][:200]
                self._complain(f"this node {self.trouble}")
                stop.wait(_DISK_RETRY_SECONDS)
            else:
                self.trouble = None
                return report
        self.trouble = None
        raise Abandoned("stopped")

    def _try(self, task: Assignment, stop: threading.Event) -> TaskReport:
        blobs, code = f"/v1/agent/tasks/{task.id}/blobs", task.bundle.digest
        if self._bundle is None:  # the bundle that passes here is the only one that this job will run
            objection = self._owner.objection_to(task.kind, task.bundle)
            if objection:
                return TaskReport(failure=objection)
            self.folder.create()
            self._bundle = self._persist(lambda: self._cache.bundle(self._link, f"{blobs}/{code}", code, stop), stop)
            logger.info("job %s begins, with this node as client %d of %d", self._job, task.index, task.count)
        elif self._is_bundle_suspect:
            code = self._bundle.name
            self._persist(lambda: self._cache.bundle(self._link, f"{blobs}/{code}", code, stop), stop)
        self._is_bundle_suspect = False
        if self.folder.has_lost(task.state):
            # A resumed run must not go on without this client, as its result would differ.
            return TaskReport(failure=LOST_STATE, fault=PhaseOutcome.FAILED_HALTED if task.run else None)
        self.folder.prune(task)
        if task.call.is_secret:
            self.folder.mark_secret(task.call.epoch)
        arguments = None
        digest = task.call.arguments.blob
        if digest:
            arguments = self._persist(
                lambda: self._cache.arguments(self._link, self._job, f"{blobs}/{digest}", digest, stop), stop
            )
        return self._slots.run(task, self._bundle, arguments, self.folder, stop)

    def _deliver(self, task: Assignment, report: TaskReport, stop: threading.Event) -> None:
        if report.failure:
            logger.warning("job %s: this client %s", self._job, report.failure)
        report.log = self._owner.shared_log(report.log)

        def send() -> None:
            path = f"/v1/agent/tasks/{task.id}/report"
            try:
                if report.value and report.value.blob:
                    upload(self._link, self.folder.value, report.value.blob, stop)
                self._link.call("POST", path, report)
            except Rejected as error:
                if error.status == 409:  # the upload has been swept away
                    raise Unavailable(str(error)) from None
                if error.status not in (413, 422):
                    raise
                self._link.call("POST", path, TaskReport(failure=f"could not deliver its result: {error}"))

        self._persist(send, stop)
        self._complain.clear()

    def _persist(self, attempt: Callable[[], T], stop: threading.Event) -> T:
        return persist(attempt, stop, self._complain)
