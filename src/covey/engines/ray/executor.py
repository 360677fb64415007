"""Running a simulation's tasks on the actors of a Ray cluster."""

import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError, UsageError
from covey.core.values import codec
from covey.engines.ray.client_files import ClientFiles
from covey.engines.ray.cluster import joined
from covey.engines.ray.worker import BatchResult, RayWorker
from covey.federated.fleet import Delivery, Exchange
from covey.federated.fleets.local.batch import ClientBatch, GroupSum, plan
from covey.federated.fleets.local.store import ClientStore
from covey.federated.journal.run_folder import RunFolder
from covey.federated.sites import Roster
from covey.protocol.states import MAX_ATTEMPTS

logger = logging.getLogger("covey")

_HAND_OVER_SECONDS = 3e-3
_HAND_OVER_BYTES_A_SECOND = 5e8
_PARK_BYTES = 16 << 20  # a larger subtotal waits for its turn on disk
_NOTICE_SECONDS = 15.0


@dataclass(frozen=True)
class RayEngine:
    """The `engine` of a `Simulation` on Ray. Calling it joins the cluster and gives the executor."""

    bundle: bytes
    gpus: float  # for each worker

    @contextmanager
    def __call__(self, roster: Roster, folder: RunFolder, workers: int | None, threads: int) -> Iterator["RayExecutor"]:
        with joined() as ray:
            has = ray.cluster_resources()
            room = min(has.get("CPU", 0) / threads, has.get("GPU", 0) / self.gpus if self.gpus else math.inf)
            count = workers or math.floor(room + 1e-9)
            if not count:
                raise UsageError(
                    f"Ray has {has.get('CPU', 0):g} CPUs and {has.get('GPU', 0):g} GPUs, and a worker needs {threads} "
                    f"and {self.gpus:g}; if the cluster grows on demand, say how many to wait for with --workers"
                )
            yield RayExecutor(ray, self, roster, folder, min(count, len(roster)), threads)


class RayExecutor:
    """A `TaskExecutor` that workers_free batches to `count` Ray workers, and replaces those that are lost."""

    def __init__(
        self, ray: Any, engine: RayEngine, roster: Roster, folder: RunFolder, count: int, threads: int
    ) -> None:
        self._ray, self._roster, self._folder, self._count = ray, roster, folder, count
        self._actor_class = ray.remote(num_cpus=threads, num_gpus=engine.gpus, scheduling_strategy="SPREAD")(RayWorker)
        self._setup = (ray.put(engine.bundle), len(roster), threads, str(Path.cwd()))
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, ClientBatch | None]] = {}  # with no batch, it is being prepared
        self._task_seconds: dict[str, float] = {}
        self._false_starts = 0
        for _ in range(count):
            self._start_worker()

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        terms, data = exchange.terms, b"".join(codec.encode(exchange.arguments))
        # Ray brings this to each machine once, however many Ray workers it has.
        shared, client_files = (os.urandom(8).hex(), self._ray.put(data), terms), ClientFiles(self._folder, terms.spool)
        workers_free = max(len(self._idle), 1)
        hand_over_seconds = workers_free * (_HAND_OVER_SECONDS + len(data) / _HAND_OVER_BYTES_A_SECOND)
        batches = deque(
            plan(exchange, self._roster, workers_free, self._task_seconds.get(terms.task, math.inf) < hand_over_seconds)
        )
        losses: Counter[int] = Counter()

        def feed() -> None:
            while batches and self._idle:
                ray_worker, batch = self._idle.pop(), batches.popleft()
                self._calls[ray_worker.play.remote(*shared, batch, client_files.pack(batch))] = ray_worker, batch

        try:
            while batches or self._busy():
                feed()
                if terms.by_hand:  # its caller has other things to watch
                    yield Delivery([])
                for batch, played in self._wait(patient=not terms.by_hand):
                    if played:
                        feed()
                        self._task_seconds[terms.task] = played.task_seconds
                        client_files.unpack(played.files)
                        yield _delivery(played, terms.spool)
                        continue
                    batches.appendleft(batch)
                    # Each Ray worker of a lost node may take it once before Ray notices.
                    losses[batch.members[0].client] += 1
                    if max(losses.values()) > self._count + MAX_ATTEMPTS:
                        raise CoveyError(f"Ray keeps losing whichever worker plays {batch.members[0].name}")
        finally:
            for call in self._busy():
                self._replace(self._calls.pop(call)[0])

    def forget(self, versions: Iterable[bytes]) -> None:
        ClientStore(self._folder.journal.folder).forget(versions)

    def _busy(self) -> list[Any]:
        return [call for call, (_, batch) in self._calls.items() if batch]

    def _wait(self, patient: bool) -> Iterator[tuple[ClientBatch, BatchResult | None]]:
        """A batch that has been played, or lost. Ray workers that have become ready join the idle ones."""
        began, errors = time.monotonic(), self._ray.exceptions
        while True:
            done = self._ray.wait(list(self._calls), timeout=_NOTICE_SECONDS if patient else 1)[0]
            if done or not patient:
                break
            if not self._busy() and time.monotonic() - began < 2 * _NOTICE_SECONDS:
                logger.warning("waiting for Ray to find room for a worker, and to start it")
        for call in done:
            ray_worker, batch = self._calls.pop(call)
            try:
                played = self._ray.get(call)
            except errors.RayError as error:
                self._lose(ray_worker, error, is_start=not batch)
                played = None
            else:
                self._idle.append(ray_worker)
                self._false_starts = 0
            if isinstance(played, CoveyError):
                raise played
            if batch:
                yield batch, played

    def _lose(self, ray_worker: Any, error: Exception, is_start: bool) -> None:
        self._false_starts += is_start
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
        if self._false_starts > self._count * MAX_ATTEMPTS:
            raise CoveyError(f"Ray cannot start a worker, which needs NumPy, ml_dtypes and safetensors: {cause}")
        if not is_start:
            logger.warning("Ray has lost a worker; its clients are played again")
        self._replace(ray_worker)

    def _replace(self, ray_worker: Any) -> None:
        self._ray.kill(ray_worker)
        self._start_worker()

    def _start_worker(self) -> None:
        ray_worker = self._actor_class.remote()
        self._calls[ray_worker.prepare.remote(*self._setup)] = ray_worker, None


def _delivery(played: BatchResult, spool: Path) -> Delivery:
    subtotal = GroupSum(played.partial) if played.partial else None
    if subtotal and played.partial and sum(array.nbytes for array in played.partial.arrays.values()) > _PARK_BYTES:
        subtotal.park(spool)
    return Delivery(played.replies, subtotal)
