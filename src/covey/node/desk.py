"""Where a node's tasks meet its workers. Each job has a desk, with one worker and one task at a time."""

import logging
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from covey.core.blobs import DamagedBlob, verify
from covey.core.clock import Clock
from covey.core.files import DiskError
from covey.core.supervisor import describe_exit
from covey.node.storage import JobFolder
from covey.protocol import tokens
from covey.protocol.fields import Text
from covey.protocol.link import Abandoned
from covey.protocol.messages import Assignment, Report
from covey.protocol.runtimes import Runtime
from covey.protocol.states import COME_BACK_SECONDS, MAX_ATTEMPTS, POLL_SECONDS

logger = logging.getLogger("covey")


class WorkerEnded(BaseModel):
    id: str
    status: int | None
    problem: Text | None
    disk_full: bool
    log: Text


@dataclass
class Worker:
    """A worker that the node wants running. Its token is good for nothing but asking for its job's next task."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    token: str = field(default_factory=tokens.new)
    ordered: bool = False
    ended: WorkerEnded | None = None


@dataclass
class Attempt:
    """One try at a task. Its token opens this task's input and output, until the try is over."""

    task: Assignment
    arguments: Path | None
    folder: JobFolder
    verified: float  # when the arguments were last found whole
    token: str = field(default_factory=tokens.new)
    taken: bool = False
    value_digest: str | None = None
    version: str | None = None
    damage: Report | None = None  # stands in for whatever the worker reports
    end: Report | OSError | DamagedBlob | None = None


@dataclass
class Desk:
    job: str
    bundle: Path
    threads: int
    runtime: Runtime | None
    run: str | None = None  # the first job of the run that this one resumes
    worker: Worker | None = None
    attempt: Attempt | None = None
    changed: threading.Condition = field(default_factory=threading.Condition)


class Desks:
    def __init__(self) -> None:
        self._desks: dict[str, Desk] = {}
        self._wants_changed = threading.Condition()
        self._clock = Clock()
        self._host: str | None = None
        self._host_heard = 0.0
        self._host_polled = 0.0  # by the real clock, since nobody reads ours while there is no task

    # What the node's own threads call.

    def run(
        self, task: Assignment, bundle: Path, arguments: Path | None, folder: JobFolder, stop: threading.Event
    ) -> Report:
        """Have a worker do the task, replacing workers that are lost. Raises `DamagedBlob` for a file of the cache."""
        verified = time.monotonic()
        desk = self._desks.setdefault(task.job, Desk(task.job, bundle, task.threads, task.bundle.runtime, run=task.run))
        for _ in range(MAX_ATTEMPTS):
            end = self._try(desk, Attempt(task, arguments, folder, verified), stop)
            if isinstance(end, Report):
                return end
            if end.disk_full:
                raise DiskError(end.problem)
            if end.problem:
                logger.warning("job %s: %s", task.job, end.problem)
                return Report(failure="could not start the app; the node's log says why", log=end.problem)
            how = "was lost with its host" if end.status is None else describe_exit(end.status)
            logger.warning("job %s: the worker %s", task.job, how)
        return Report(failure=f"lost its worker {MAX_ATTEMPTS} times; the last one {how}", log=end.log)

    def wake(self, job: str) -> None:
        """Have `run` look at its `stop`."""
        if desk := self._desks.get(job):
            with desk.changed:
                desk.changed.notify_all()

    def close(self, job: str) -> None:
        if desk := self._desks.pop(job, None):
            self._want(desk, None)

    def _try(self, desk: Desk, attempt: Attempt, stop: threading.Event) -> Report | WorkerEnded:
        worker = desk.worker
        if worker is None or worker.ended:
            verify(desk.bundle, desk.bundle.name)
            self._want(desk, worker := Worker())
        with desk.changed:
            desk.attempt = attempt
            desk.changed.notify_all()
            while not (attempt.end or worker.ended or stop.is_set() or self._is_host_absent()):
                desk.changed.wait(1)
            desk.attempt = None
        if isinstance(attempt.end, Report):
            return attempt.end
        if attempt.end:
            raise attempt.end
        if attempt.damage:
            return attempt.damage
        if worker.ended:
            return worker.ended
        if attempt.taken or not stop.is_set():  # one that is still starting up is worth keeping
            self._want(desk, None)
        if stop.is_set():
            raise Abandoned("stopped")
        return Report(failure="has no `covey worker` connected to it")

    def _want(self, desk: Desk, worker: Worker | None) -> None:
        with desk.changed:
            desk.worker = worker
            desk.changed.notify_all()
        with self._wants_changed:
            self._wants_changed.notify_all()

    def _is_host_absent(self) -> bool:
        return self._clock.now() - self._host_heard > COME_BACK_SECONDS

    # What the task API calls, for the host.

    def orders_for_host(self, host: str, running: list[str]) -> dict[str, Any] | None:
        """None while another host is serving this node."""

        def wanted() -> dict[str, tuple[Desk, Worker]]:
            pairs = [(desk, desk.worker) for desk in list(self._desks.values())]
            return {worker.id: (desk, worker) for desk, worker in pairs if worker and not worker.ended}

        if self._host not in (None, host) and time.monotonic() - self._host_polled < POLL_SECONDS + 1:
            return None
        self._host, self._host_heard, self._host_polled = host, self._clock.now(), time.monotonic()
        for id, (_, worker) in wanted().items():
            if worker.ordered and id not in running:  # the host has been restarted
                self.worker_ended(WorkerEnded(id=id, status=None, problem=None, disk_full=False, log=""))
        with self._wants_changed:
            self._wants_changed.wait_for(lambda: wanted().keys() != set(running), POLL_SECONDS)
            workers, start = wanted(), []
            for id, (desk, worker) in workers.items():
                if not worker.ordered:
                    worker.ordered = True
                    order = {"id": id, "job": desk.job, "run": desk.run, "token": worker.token, "threads": desk.threads}
                    start.append(order | {"runtime": desk.runtime and desk.runtime.model_dump(mode="json")})
        return {"start": start, "stop": [id for id in running if id not in workers]}

    def worker_ended(self, ended: WorkerEnded) -> None:
        for desk in list(self._desks.values()):
            with desk.changed:
                if desk.worker and desk.worker.id == ended.id:
                    desk.worker.ended = ended
                    desk.changed.notify_all()

    def bundle_of(self, job: str) -> Path | None:
        return desk.bundle if (desk := self._desks.get(job)) else None

    # And for workers.

    def take(self, worker_token: str) -> Attempt | None:
        """Wait for this worker's next task. None means that the token is not, or no longer, good."""

        def is_its(desk: Desk) -> bool:
            worker = desk.worker
            return bool(worker and not worker.ended and secrets.compare_digest(worker.token, worker_token))

        for desk in filter(is_its, list(self._desks.values())):
            with desk.changed:
                while is_its(desk):
                    if desk.attempt and not desk.attempt.taken:
                        desk.attempt.taken = True
                        return desk.attempt
                    desk.changed.wait()
        return None

    def attempt_with(self, task_token: str) -> Attempt | None:
        attempts = [desk.attempt for desk in list(self._desks.values())]
        return next((a for a in attempts if a and not a.end and secrets.compare_digest(a.token, task_token)), None)

    def finish(self, attempt: Attempt, end: Report | OSError | DamagedBlob) -> None:
        attempt.end = end
        self.wake(attempt.task.job)
