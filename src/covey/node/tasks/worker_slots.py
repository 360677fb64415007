"""Where a node's tasks meet its workers. Each job has a slot, with one worker and one task at a time."""

import logging
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from covey.core.clock import Clock
from covey.core.process.supervisor import describe_exit
from covey.core.storage.blobs import DamagedBlob, verify
from covey.core.storage.files import DiskError
from covey.node.storage import NodeJobFolder
from covey.node.tasks.call_secrets import CallSecrets
from covey.protocol import tokens
from covey.protocol.client.link import Abandoned
from covey.protocol.fields import Text
from covey.protocol.messages import Assignment, TaskReport
from covey.protocol.runtimes import Runtime
from covey.protocol.states import COME_BACK_SECONDS, MAX_ATTEMPTS, POLL_SECONDS
from covey.protocol.versions import OWN_VERSION

logger = logging.getLogger("covey")


class WorkerEnded(BaseModel):
    """The host's message that a worker has exited, or could not be started."""

    id: str
    status: int | None
    problem: Text | None
    disk_full: bool
    log: Text


@dataclass
class WantedWorker:
    """A worker that the node wants running. Its token is good for nothing but asking for its job's next task."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    token: str = field(default_factory=tokens.new)
    ordered: bool = False
    ended: WorkerEnded | None = None


@dataclass
class TaskAttempt:
    """One try at a task. Its token opens this task's input and output, until the try is over."""

    task: Assignment
    arguments: Path | None
    folder: NodeJobFolder
    verified: float  # when the arguments were last found whole
    secret: bytes = field(repr=False)  # the call's, and so the same for each try
    token: str = field(default_factory=tokens.new)
    taken: bool = False
    value_digest: str | None = None
    version: str | None = None
    damage: TaskReport | None = None  # stands in for whatever the worker reports
    end: TaskReport | OSError | DamagedBlob | None = None


@dataclass
class WorkerSlot:
    """One job's worker, and the task that it is to do."""

    job: str
    bundle: Path
    threads: int
    runtime: Runtime | None
    run: str | None = None  # the first job of the run that this one resumes
    worker: WantedWorker | None = None
    attempt: TaskAttempt | None = None
    changed: threading.Condition = field(default_factory=threading.Condition)


class WorkerSlots:
    """All jobs' slots. The node's threads put tasks in, and workers take them out through the task API."""

    def __init__(self, call_secrets: CallSecrets) -> None:
        self._call_secrets = call_secrets
        self._slots: dict[str, WorkerSlot] = {}
        self._wants_changed = threading.Condition()
        self._clock = Clock()
        self.host_mismatch: str | None = None  # why a host was refused, until another serves this node
        self._refused_hosts: set[str] = set()
        self._host: str | None = None
        self._host_heard = 0.0
        self._host_polled = 0.0  # by the real clock, since nobody reads ours while there is no task

    # What the node's own threads call.

    def run(
        self, task: Assignment, bundle: Path, arguments: Path | None, folder: NodeJobFolder, stop: threading.Event
    ) -> TaskReport:
        """Have a worker do the task, replacing workers that are lost. Raises `DamagedBlob` for a file of the cache."""
        verified = time.monotonic()
        slot = self._slots.setdefault(
            task.job, WorkerSlot(task.job, bundle, task.threads, task.bundle.runtime, run=task.run)
        )
        secret = self._call_secrets.of(task, slot.bundle.name)
        for _ in range(MAX_ATTEMPTS):
            end = self._try(slot, TaskAttempt(task, arguments, folder, verified, secret), stop)
            if isinstance(end, TaskReport):
                return end
            if end.disk_full:
                raise DiskError(end.problem)
            if end.problem:
                logger.warning("job %s: %s", task.job, end.problem)
                return TaskReport(failure="could not start the app; the node's log says why", log=end.problem)
            how = "was lost with its host" if end.status is None else describe_exit(end.status)
            logger.warning("job %s: the worker %s", task.job, how)
        return TaskReport(failure=f"lost its worker {MAX_ATTEMPTS} times; the last one {how}", log=end.log)

    def wake(self, job: str) -> None:
        """Wake a job's `run`, so that it notices its `stop` or the end of its task."""
        slot = self._slots.get(job)
        if slot:
            with slot.changed:
                slot.changed.notify_all()

    def close(self, job: str) -> None:
        """Drop a job's slot, and have its worker stopped."""
        slot = self._slots.pop(job, None)
        if slot:
            self._want(slot, None)

    def _try(self, slot: WorkerSlot, attempt: TaskAttempt, stop: threading.Event) -> TaskReport | WorkerEnded:
        worker = slot.worker
        if worker is None or worker.ended:
            verify(slot.bundle, slot.bundle.name)
            worker = WantedWorker()
            self._want(slot, worker)
        with slot.changed:
            slot.attempt = attempt
            slot.changed.notify_all()
            while not (attempt.end or worker.ended or stop.is_set() or self._is_host_absent()):
                slot.changed.wait(1)
            slot.attempt = None
        if isinstance(attempt.end, TaskReport):
            return attempt.end
        if attempt.end:
            raise attempt.end
        if attempt.damage:
            return attempt.damage
        if worker.ended:
            return worker.ended
        if attempt.taken or not stop.is_set():  # one that is still starting up is worth keeping
            self._want(slot, None)
        if stop.is_set():
            raise Abandoned("stopped")
        why = f"; {self.host_mismatch}" if self.host_mismatch else ""
        return TaskReport(failure=f"has no `covey worker` connected to it{why}")

    def _want(self, slot: WorkerSlot, worker: WantedWorker | None) -> None:
        with slot.changed:
            slot.worker = worker
            slot.changed.notify_all()
        with self._wants_changed:
            self._wants_changed.notify_all()

    def _is_host_absent(self) -> bool:
        return self._clock.now() - self._host_heard > COME_BACK_SECONDS

    # What the task API calls for the host.

    def orders_for_host(self, host: str, running: list[str]) -> dict[str, Any] | None:
        """Answer the host's poll with the workers to start and stop. None while another host is serving this node."""

        def wanted() -> dict[str, tuple[WorkerSlot, WantedWorker]]:
            pairs = [(slot, slot.worker) for slot in list(self._slots.values())]
            return {worker.id: (slot, worker) for slot, worker in pairs if worker and not worker.ended}

        if self._is_served_by_another(host):
            return None
        self.host_mismatch = None
        self._host, self._host_heard, self._host_polled = host, self._clock.now(), time.monotonic()
        for id, (_, worker) in wanted().items():
            if worker.ordered and id not in running:  # the host has been restarted
                self.worker_ended(WorkerEnded(id=id, status=None, problem=None, disk_full=False, log=""))
        with self._wants_changed:
            self._wants_changed.wait_for(lambda: wanted().keys() != set(running), POLL_SECONDS)
            workers, start = wanted(), []
            for id, (slot, worker) in workers.items():
                if not worker.ordered:
                    worker.ordered = True
                    order = {"id": id, "job": slot.job, "run": slot.run, "token": worker.token, "threads": slot.threads}
                    start.append(order | {"runtime": slot.runtime and slot.runtime.model_dump(mode="json")})
        return {"start": start, "stop": [id for id in running if id not in workers], "version": str(OWN_VERSION)}

    def refuse_host(self, host: str, mismatch: str) -> bool:
        """Record that a host speaks another protocol. Return whether it has been refused before."""
        is_known = host in self._refused_hosts
        self._refused_hosts.add(host)
        if not (self._is_served_by_another(host) or self.host_mismatch == mismatch):
            logger.warning("`covey worker` is refused; %s", mismatch)
            self.host_mismatch = mismatch
        return is_known

    def _is_served_by_another(self, host: str) -> bool:
        return self._host not in (None, host) and time.monotonic() - self._host_polled < POLL_SECONDS + 1

    def worker_ended(self, ended: WorkerEnded) -> None:
        """Record that a worker is gone, and wake the task that waits for it."""
        for slot in list(self._slots.values()):
            with slot.changed:
                if slot.worker and slot.worker.id == ended.id:
                    slot.worker.ended = ended
                    slot.changed.notify_all()

    def bundle_of(self, job: str) -> Path | None:
        """The file of a job's code, or None if the job has no slot."""
        slot = self._slots.get(job)
        return slot.bundle if slot else None

    # What it calls for workers.

    def take(self, worker_token: str) -> TaskAttempt | None:
        """Wait for this worker's next task. None means that the token is not, or no longer, good."""

        def is_its(slot: WorkerSlot) -> bool:
            worker = slot.worker
            return bool(worker and not worker.ended and secrets.compare_digest(worker.token, worker_token))

        for slot in filter(is_its, list(self._slots.values())):
            with slot.changed:
                while is_its(slot):
                    if slot.attempt and not slot.attempt.taken:
                        slot.attempt.taken = True
                        return slot.attempt
                    slot.changed.wait()
        return None

    def attempt_with(self, task_token: str) -> TaskAttempt | None:
        """The unfinished attempt that a task's token opens, if any."""
        attempts = [slot.attempt for slot in list(self._slots.values())]
        return next((a for a in attempts if a and not a.end and secrets.compare_digest(a.token, task_token)), None)

    def finish(self, attempt: TaskAttempt, end: TaskReport | OSError | DamagedBlob) -> None:
        """End an attempt with the worker's report, or with an error of the node's."""
        attempt.end = end
        self.wake(attempt.task.job)
