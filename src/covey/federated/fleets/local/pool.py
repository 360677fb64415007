"""A pool of warm worker processes, and the executor that runs a simulation's tasks on it."""

import math
import pickle
import select
import time
from collections.abc import Generator, Iterable, Iterator, Sequence

from covey.core.process.shared_memory import Mailbox, SharedMemory
from covey.core.storage.files import Buffer
from covey.core.values import codec
from covey.federated.fleet import Delivery, Exchange, ExchangeTerms
from covey.federated.fleets.local.batch import ClientBatch, plan
from covey.federated.fleets.local.pickled_app import PickledApp
from covey.federated.fleets.local.slot import PoolSlot
from covey.federated.fleets.local.store import ClientStore
from covey.federated.fleets.local.worker import WorkerSetup
from covey.federated.journal.run_folder import RunFolder
from covey.federated.lifecycle.source import AppFile
from covey.federated.sites import Roster

_HAND_OVER_SECONDS = 2e-4
_HAND_OVER_BYTES_A_SECOND = 4e9


class WorkerPool:
    """Worker processes that run batches of clients.

    They are fresh interpreters, not forks, since CUDA, JAX and OpenMP do not survive a fork.
    """

    def __init__(self, setup: WorkerSetup, workers: int, threads: int) -> None:
        self.task_seconds: dict[str, float] = {}
        self._setup = Mailbox()
        self._setup.post(setup)
        self._arguments = SharedMemory()
        self._slots = [PoolSlot(number, threads, (self._setup.fd, self._arguments.fd)) for number in range(workers)]

    def warm_up(self) -> None:
        """Start all workers, ahead of the first batch."""
        for slot in self._slots:
            slot.start_worker()

    def share(self, arguments: list[Buffer]) -> int:
        """Put a call's encoded arguments in memory that all workers see, and return their size."""
        return self._arguments.write(arguments)

    def play(self, terms: ExchangeTerms, size: int, batches: Iterator[ClientBatch]) -> Generator[Delivery, None, None]:
        """Run batches on the arguments that were last shared, of `size` bytes, and yield replies as they come."""
        pickled_terms = pickle.dumps(terms)

        def feed(slot: PoolSlot) -> None:
            batch = next(batches, None)
            if batch:
                slot.begin(terms, pickled_terms, size, batch)

        try:
            for slot in self._slots:
                feed(slot)
            while True:
                busy = [slot for slot in self._slots if slot.busy]
                if not busy:
                    break
                if terms.by_hand:  # its caller has other things to watch
                    yield Delivery([])
                for slot in _wait_for(busy):
                    delivery = slot.attend()
                    if delivery:
                        self.task_seconds[terms.task] = slot.task_seconds
                        if not (slot.busy or delivery.subtotal):  # a subtotal has to leave the arena first
                            feed(slot)
                        yield delivery
                    if not slot.busy:
                        feed(slot)
        finally:
            for slot in self._slots:
                if slot.busy:
                    slot.dismiss()
            for slot in self._slots:
                slot.reset()

    def close(self) -> None:
        """End the workers, and free the shared memory."""
        for slot in self._slots:
            slot.dismiss()
        for slot in self._slots:
            slot.close()
        self._setup.close()
        self._arguments.close()


class PoolExecutor(WorkerPool):
    """A `TaskExecutor` that spreads each exchange over a pool of workers."""

    def __init__(
        self, source: AppFile | PickledApp, roster: Roster, folder: RunFolder, workers: int, threads: int
    ) -> None:
        super().__init__(WorkerSetup(source, len(roster), folder.journal.folder, folder.client_outs), workers, threads)
        self._roster, self._states = roster, ClientStore(folder.journal.folder)

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        size = self.share(codec.encode(exchange.arguments))
        # Left to add every update itself, this process would be slower than the few workers with a group.
        hand_over_seconds = len(self._slots) * (_HAND_OVER_SECONDS + size / _HAND_OVER_BYTES_A_SECOND)
        quick = self.task_seconds.get(exchange.terms.task, math.inf) < hand_over_seconds
        yield from self.play(exchange.terms, size, plan(exchange, self._roster, len(self._slots), quick))

    def forget(self, versions: Iterable[bytes]) -> None:
        self._states.forget(versions)


def _wait_for(slots: Sequence[PoolSlot]) -> list[PoolSlot]:
    """Sleep until some slots need attention, and return those."""
    poller = select.poll()
    for slot in slots:
        for fd in slot.fds():
            poller.register(fd, select.POLLIN)
    sleep = min(slot.check_at for slot in slots) - time.monotonic()
    ready = {fd for fd, _ in poller.poll(max(sleep, 0) * 1000)}
    now = time.monotonic()
    return [slot for slot in slots if ready.intersection(slot.fds()) or slot.check_at <= now]
