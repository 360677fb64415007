"""The node's main loop: tell the coordinator what we hold, and start and stop what it says."""

import logging
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from covey.core import files, logfile, places
from covey.core.errors import CoveyError
from covey.node import identity
from covey.node.engagement import Engagement
from covey.node.owner import Owner
from covey.node.replicas.crew import Crew
from covey.node.replicas.programs import Machine
from covey.node.retention import Retention
from covey.node.storage import Cache, JobFolder
from covey.node.workshop import open_workshop
from covey.protocol.link import Link, Rejected, Unavailable, persist
from covey.protocol.messages import Assignment, Orders, Poll
from covey.protocol.states import POLL_SECONDS

logger = logging.getLogger("covey")

_POLL_TIMEOUT_SECONDS = POLL_SECONDS + 5  # a link that has gone dead is given up before a round gives up on us
_LEAVING_SECONDS = 60.0
_FIRST_CALL_SECONDS = 30.0
_RELEASE_SECONDS = 1.0


class Agent:
    def __init__(self, folder: Path, owner: Owner) -> None:
        self._folder = places.expanded(folder).absolute()
        self._owner = owner
        self._engagements: dict[str, Engagement] = {}
        self._retention = Retention(self._folder / "jobs")
        self._connected: bool | None = None
        self._has_connected = False
        self._never = threading.Event()

    def run(self, server: str | None, token: str | None, name: str | None, task_socket: Path | None) -> None:
        """Serve until interrupted or revoked."""
        logfile.guard_output()
        with ExitStack() as stack:
            with files.using(task_socket or self._folder):
                stack.enter_context(files.occupied(self._folder, "another node"))
                self._me = identity.establish(self._folder, server, token, name, self._persist)
                self._credentials = identity.Credentials(self._folder, self._me)
                self._cache = Cache(self._folder / "cache")
                self._desks = open_workshop(stack, self._folder, self._owner, self._me.name, task_socket)
                stack.push(self._release)
                self._crew = Crew(self._machine(), self._owner, self._connect)
                stack.callback(self._crew.close)
            link = stack.enter_context(self._connect())
            try:
                while True:
                    self._obey(self._persist(lambda: self._poll(link)))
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
        give_up = time.monotonic() + self._crew.leave() + _LEAVING_SECONDS
        with suppress(CoveyError), self._connect() as link:
            while self._owner.terms.capacity and time.monotonic() < give_up:
                held = Poll(tasks=[], jobs=[], replicas=self._crew.held(), leaving=True)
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

    def _poll(self, link: Link) -> Orders:
        if not self._connected:
            link.call("PUT", "/v1/agent/terms", self._owner.terms, timeout=_POLL_TIMEOUT_SECONDS)
            logger.info("node %s is connected to %s", self._me.name, self._me.server)
            self._connected = self._has_connected = True
        engagements = self._engagements.values()
        held = Poll(
            # One that is stopping is left out, or we would be told to stop it again and again.
            tasks=[id for one in engagements for id, stop in list(one.held.items()) if not stop.is_set()],
            jobs=list(self._engagements),
            replicas=self._crew.held(),
            notices=self._crew.heard(),
            trouble=next((one.trouble for one in engagements if one.trouble), None),
        )
        return Orders.model_validate(link.call("POST", "/v1/agent/poll", held, timeout=_POLL_TIMEOUT_SECONDS))

    def _obey(self, orders: Orders) -> None:
        self._crew.obey(orders)
        for id in orders.stop:
            for engagement in self._engagements.values():
                engagement.stop(id)
        for job in self._engagements.keys() & orders.ended_jobs:
            ended = self._engagements.pop(job)
            ended.end()
            if ended.folder.path.name not in self._runs():
                ended.folder.trim()
        for task in orders.start:
            self._engagement(task).start(task)

    def _engagement(self, task: Assignment) -> Engagement:
        if (job := task.job) not in self._engagements:
            link, folder = self._connect(), JobFolder(self._folder / "jobs" / (task.run or job), job)
            self._engagements[job] = Engagement(job, link, folder, self._cache, self._desks, self._owner)
        return self._engagements[job]

    def _runs(self) -> set[str]:
        return {engagement.folder.path.name for engagement in self._engagements.values()}

    def _persist(self, attempt: Any) -> Any:
        began = time.monotonic()

        def complain(error: Unavailable) -> None:
            patience = self._owner.patience
            if patience and time.monotonic() - began > (patience if self._has_connected else _FIRST_CALL_SECONDS):
                raise CoveyError(f"{error}; is the coordinator's advertised address right?")
            if self._connected is not False:
                logger.warning("%s; trying again", error)
            self._connected = False

        return persist(attempt, self._never, complain)
