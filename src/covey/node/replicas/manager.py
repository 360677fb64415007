"""All the replicas on this node."""

import logging
import os
import threading
from collections.abc import Callable

from covey.core.errors import CoveyError
from covey.core.storage.files import remove_tree
from covey.node.owner import OwnerSettings
from covey.node.replicas.job_files.workspace import Workspace
from covey.node.replicas.programs import Machine
from covey.node.replicas.replica import Replica
from covey.protocol.client.link import Link
from covey.protocol.messages import Orders
from covey.protocol.replicas import LaunchOrder

logger = logging.getLogger("covey")


class ReplicaManager:
    """Starts and stops replicas as the coordinator orders, each on a thread. It first clears what a crash has left."""

    def __init__(self, machine: Machine, owner: OwnerSettings, connect: Callable[[], Link]) -> None:
        self._machine, self._owner, self._connect = machine, owner, connect
        self._work = machine.folder / "work"
        self._threads: dict[Replica, threading.Thread] = {}
        self._lock = threading.Lock()
        left = list(self._work.glob("*"))  # by a node that was killed
        if left:
            if machine.engine:
                try:
                    machine.engine.sweep(str(machine.folder))
                except CoveyError as error:
                    logger.warning("%s", error)
            for workspace in left:
                remove_tree(workspace, ignore_errors=True)

    def held(self) -> dict[str, bool]:
        """The replicas that are here, by id, and whether each is halting."""
        return {one.order.id: one.halting.is_set() for one in self._replicas() if not one.disowned.is_set()}

    def heard(self) -> dict[str, int]:
        """How many notices each replica has heard, if any."""
        return {one.order.id: one.notices_heard for one in self._replicas() if one.notices_heard}

    def obey(self, orders: Orders) -> None:
        """Carry out the orders of one poll, without waiting for any replica."""
        for replica in self._replicas():
            for notice in orders.notices.get(replica.order.id, ()):
                replica.notify(notice)
            if replica.order.id in orders.disown:
                replica.disown()
            elif replica.order.id in orders.halt:
                replica.halt()
        for order in orders.launch:
            self._launch(order)

    def leave(self) -> float:
        """Halt all replicas, as the node is shutting down. Return the longest grace period."""
        replicas = self._replicas()
        for replica in replicas:
            replica.halt(node_is_leaving=True)
        return max((replica.order.grace for replica in replicas), default=0)

    def close(self) -> None:
        """Disown all replicas, and wait until they are gone."""
        with self._lock:
            threads = dict(self._threads)
        for replica in threads:
            replica.disown()
        for thread in threads.values():
            thread.join()

    def _replicas(self) -> list[Replica]:
        with self._lock:
            return list(self._threads)

    def _new_workspace(self, order: LaunchOrder) -> Workspace:
        """It has the same name on each node and at each start if it can, since checkpoints name files by full paths."""
        path = self._work / f"{order.job}-0"
        if path.exists() or any(one.workspace.path == path for one in self._threads):
            path = self._work / f"{order.job}-{os.urandom(3).hex()}"
        return Workspace(path, order.spec, self._machine.out)

    def _launch(self, order: LaunchOrder) -> None:
        def run() -> None:
            try:
                replica.run(predecessors)
            finally:
                with self._lock:
                    del self._threads[replica]
                    is_last = not any(other.workspace is workspace for other in self._threads)
                if is_last:
                    workspace.close()

        with self._lock:
            predecessors = [thread for other, thread in self._threads.items() if other.disowned.is_set()]
            siblings = [one for one in self._threads if one.order.job == order.job and not one.disowned.is_set()]
            workspace = siblings[0].workspace if siblings else self._new_workspace(order)
            replica = Replica(order, self._machine, workspace, self._connect, self._owner.objection_to_job(order.spec))
            self._threads[replica] = threading.Thread(target=run, name=order.id, daemon=True)
            self._threads[replica].start()
