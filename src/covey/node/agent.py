"""The node's main loop: tell the coordinator what we hold, and start and stop what it says."""

import logging
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError
from covey.core.storage import files, logfile, places
from covey.node import home, identity
from covey.node.owner import OwnerSettings
from covey.node.replicas.manager import ReplicaManager
from covey.node.replicas.programs import Machine
from covey.node.retention import Retention
from covey.node.storage import BlobCache, NodeJobFolder, secret_jobs
from covey.node.tasks.job_runner import JobRunner
from covey.node.tasks.service import open_task_service
from covey.protocol.client.link import Link, Rejected, Unavailable, VersionMismatch, persist
from covey.protocol.messages import Orders, Poll
from covey.protocol.states import POLL_SECONDS
from covey.protocol.versions import FIRST_NODE_PROTOCOL, NODE_PROTOCOL, OWN_VERSION, PeerVersion, describe_mismatch

logger = logging.getLogger("covey")

_POLL_TIMEOUT_SECONDS = POLL_SECONDS + 5  # a link that has gone dead is given up before a round gives up on us
_LEAVING_SECONDS = 60.0
_FIRST_CALL_SECONDS = 30.0
_RELEASE_SECONDS = 1.0


class Agent:
    """A running node. It polls the coordinator, and hands tasks to job runners and replicas to their manager."""

    def __init__(self, folder: Path, owner: OwnerSettings, is_in_pod: bool = False) -> None:
        """In a pod the folder is out of all others' reach, and the job's container enters it as another user."""
        self._is_in_pod = is_in_pod
        self._folder = places.expanded(folder).absolute()
        self._owner = owner
        self._job_runners: dict[str, JobRunner] = {}
        self._retention = Retention(self._folder / "jobs")
        self._connected: bool | None = None
        self._has_connected = False
        self._never = threading.Event()

    def run(self, server: str | None, token: str | None, name: str | None, task_socket: Path | None) -> None:
        """Serve until interrupted or revoked."""
        logfile.guard_output()
        with ExitStack() as stack:
            with files.using(task_socket or self._folder):
                if not self._is_in_pod:
                    stack.enter_context(home.occupied(self._folder, "another node", task_socket))
                self._me = identity.establish(self._folder, server, token, name, self._persist)
                self._credentials = identity.Credentials(self._folder, self._me)
                self._cache = BlobCache(self._folder / "cache")
                self._slots = open_task_service(stack, self._folder, self._owner, self._me.name, task_socket)
                stack.push(self._release)
                self._replica_manager = ReplicaManager(self._machine(), self._owner, self._connect)
                stack.callback(self._replica_manager.close)
            link = stack.enter_context(self._connect())
            for job, run in secret_jobs(self._folder / "jobs"):  # to hear whether they ended while we were down
                self._job_runner(job, run)
            try:
                while True:
                    self._obey(self._persist(lambda: self._poll_or_stop_work(link)))
                    self._retention.drop_expired(link, self._runs())
            except Rejected as error:
                raise identity.turned_away(self._folder, error) from None
            except KeyboardInterrupt:
                self._leave()
                raise

    def _machine(self) -> Machine:
        owner, capacity = self._owner, self._owner.terms.capacity
        environments = owner.environments or self._folder / "environments"
        return Machine(
            self._me.name,
            self._folder,
            environments,
            capacity.accelerator if capacity else None,
            owner.engine,
            owner.address,
            owner.shared_gpus,
            owner.patience is not None,
            owner.out,
        )

    def _connect(self) -> Link:
        return self._credentials.connect()

    def _leave(self) -> None:
        """Give replicas their grace period, and stay until their checkpoints are with the coordinator."""
        give_up = time.monotonic() + self._replica_manager.leave() + _LEAVING_SECONDS
        with suppress(CoveyError), self._connect() as link:
            while self._owner.terms.capacity and time.monotonic() < give_up:
                held = Poll(tasks=[], jobs=[], replicas=self._replica_manager.held(), leaving=True)
                link.call("POST", "/v1/agent/poll", held, timeout=_POLL_TIMEOUT_SECONDS)
                if not held.replicas:
                    return
                time.sleep(0.1)

    def _release(self, kind: type[BaseException] | None, *_: object) -> None:
        """After a stop, and once no replica is left: let the folder be started elsewhere without a wait."""
        if kind is KeyboardInterrupt and self._connected:
            thread = threading.Thread(target=self._tell_of_release, daemon=True)
            thread.start()
            thread.join(_RELEASE_SECONDS)

    def _tell_of_release(self) -> None:
        with suppress(CoveyError), self._connect() as link:
            link.call("DELETE", "/v1/agent/instance")

    def _poll_or_stop_work(self, link: Link) -> Orders:
        """A coordinator of another protocol takes none of our results, cannot stop our work, and gives it to others."""
        try:
            return self._poll(link)
        except VersionMismatch:
            tasks = [id for one in self._job_runners.values() for id in list(one.held)]
            self._obey(Orders(start=[], stop=tasks, ended_jobs=[], disown=list(self._replica_manager.held())))
            for job in self._job_runners:
                self._slots.close(job)
            raise

    def _poll(self, link: Link) -> Orders:
        if not self._connected:
            self._introduce(link)
            logger.info("node %s is connected to %s", self._me.name, self._me.server)
            self._connected = self._has_connected = True
        job_runners = self._job_runners.values()
        held = Poll(
            # One that is stopping is left out, or we would be told to stop it again and again.
            tasks=[id for one in job_runners for id, stop in list(one.held.items()) if not stop.is_set()],
            jobs=list(self._job_runners),
            replicas=self._replica_manager.held(),
            notices=self._replica_manager.heard(),
            trouble=next((one.trouble for one in job_runners if one.trouble), self._slots.host_mismatch),
        )
        return Orders.model_validate(link.call("POST", "/v1/agent/poll", held, timeout=_POLL_TIMEOUT_SECONDS))

    def _introduce(self, link: Link) -> None:
        """Send the owner's terms. Raises `VersionMismatch` unless the coordinator speaks our protocol."""
        protocol = link.call("PUT", "/v1/agent/terms", self._owner.terms, timeout=_POLL_TIMEOUT_SECONDS)
        if protocol == NODE_PROTOCOL:
            return
        # The first release checks no versions. A node that says it is leaving is listed there with its trouble,
        # but counts as offline, and so is given no job.
        coordinator = PeerVersion(protocol or FIRST_NODE_PROTOCOL, link.call("GET", "/v1/me")["version"])
        mismatch = describe_mismatch(OWN_VERSION, coordinator)
        link.call("POST", "/v1/agent/poll", Poll(tasks=[], jobs=[], trouble=mismatch, leaving=True))
        raise VersionMismatch(mismatch)

    def _obey(self, orders: Orders) -> None:
        self._replica_manager.obey(orders)
        for id in orders.stop:
            for job_runner in self._job_runners.values():
                job_runner.stop(id)
        for job in self._job_runners.keys() & orders.ended_jobs:
            ended = self._job_runners.pop(job)
            ended.end()
            if ended.folder.path.name not in self._runs():
                ended.folder.trim()
        for task in orders.start:
            self._job_runner(task.job, task.run or task.job).start(task)

    def _job_runner(self, job: str, run: str) -> JobRunner:
        if job not in self._job_runners:
            link, folder = self._connect(), NodeJobFolder(self._folder / "jobs" / run, job)
            self._job_runners[job] = JobRunner(job, link, folder, self._cache, self._slots, self._owner)
        return self._job_runners[job]

    def _runs(self) -> set[str]:
        return {job_runner.folder.path.name for job_runner in self._job_runners.values()}

    def _persist(self, attempt: Any) -> Any:
        began = time.monotonic()
        mismatches: set[str] = set()  # that have been logged

        def complain(error: Unavailable) -> None:
            patience, is_mismatch = self._owner.patience, isinstance(error, VersionMismatch)
            if patience and is_mismatch:  # a pilot, which should not hold its room until somebody upgrades
                raise CoveyError(str(error))
            if patience and time.monotonic() - began > (patience if self._has_connected else _FIRST_CALL_SECONDS):
                raise CoveyError(f"{error}; is the coordinator's advertised address right?")
            if self._connected is not False or (is_mismatch and str(error) not in mismatches):
                logger.warning("%s; trying again", error)
            if is_mismatch:
                mismatches.add(str(error))
            self._connected = False

        return persist(attempt, self._never, complain)
