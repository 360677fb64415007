"""All the replicas on this node."""

import logging
import os
import shutil
import threading
from collections.abc import Callable

from covey.core.errors import CoveyError
from covey.node.owner import Owner
from covey.node.replicas.programs import Machine
from covey.node.replicas.replica import Replica
from covey.node.replicas.workspace import Workspace
from covey.protocol.link import Link
from covey.protocol.messages import Orders
from covey.protocol.replicas import Launch

logger = logging.getLogger("covey")


class Crew:
    def __init__(self, machine: Machine, owner: Owner, connect: Callable[[], Link]) -> None:
        self._machine, self._owner, self._connect = machine, owner, connect
        self._work = machine.folder / "work"
        self._threads: dict[Replica, threading.Thread] = {}
        self._lock = threading.Lock()
        if self._work.exists():  # a killed node has left it
            if machine.engine:
                try:
                    machine.engine.sweep(str(machine.folder))
                except CoveyError as error:
                    logger.warning("%s", error)
            shutil.rmtree(self._work, ignore_errors=True)

    def held(self) -> dict[str, bool]:
        return {one.order.id: one.halting.is_set() for one in self._replicas() if not one.disowned.is_set()}

    def heard(self) -> dict[str, int]:
        """How many notices each replica has heard, if any."""
        return {one.order.id: one.notices_heard for one in self._replicas() if one.notices_heard}

    def obey(self, orders: Orders) -> None:
        for replica in self._replicas():
            for notice in orders.notices.get(replica.order.id, ()):
                replica.hear(notice)
            if replica.order.id in orders.disown:
                replica.disown()
            elif replica.order.id in orders.halt:
                replica.halt()
        for order in orders.launch:
            self._launch(order)

    def leave(self) -> float:
        """Halt them all. Return the longest grace period."""
        for replica in (replicas := self._replicas()):
            replica.halt(node_is_leaving=True)
        return max((replica.order.grace for replica in replicas), default=0)

    def close(self) -> None:
        with self._lock:
            threads = dict(self._threads)
        for replica in threads:
            replica.disown()
        for thread in threads.values():
            thread.join()

    def _replicas(self) -> list[Replica]:
        with self._lock:
            return list(self._threads)

    def _launch(self, order: Launch) -> None:
        def live() -> None:
            try:
                replica.live(forerunners)
            finally:
                with self._lock:
                    del self._threads[replica]
                    is_last = not any(other.workspace is workspace for other in self._threads)
                if is_last:
                    workspace.close()

        with self._lock:
            forerunners = [thread for other, thread in self._threads.items() if other.disowned.is_set()]
            mates = [one for one in self._threads if one.order.job == order.job and not one.disowned.is_set()]
            workspace = (
                mates[0].workspace
                if mates
                else Workspace(self._work / f"{order.job}-{os.urandom(3).hex()}", order.spec, self._machine.out)
            )
            replica = Replica(order, self._machine, workspace, self._connect, self._owner.objection_to_job(order.spec))
            self._threads[replica] = threading.Thread(target=live, name=order.id, daemon=True)
            self._threads[replica].start()
