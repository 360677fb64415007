"""The running jobs' exchanges, in memory, so that waiting for work or for reports costs no query.

The store has the truth. Each change is committed there first, and a restart fills this from it.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from covey.coordinator.waiting import Bell
from covey.protocol.messages import Assignment, Call, Job, Report
from covey.protocol.specs import FederatedSpec


@dataclass
class OpenExchange:
    id: str
    job: Job
    call: Call
    unanswered: set[int] = field(default_factory=set)
    answered: set[int] = field(default_factory=set)
    reports: list[tuple[int, Report]] = field(default_factory=list)  # in order of arrival
    last_report: int = 0  # its number among all the reports that the board has taken
    news: Bell = field(default_factory=Bell)
    posted: float | None = field(default_factory=time.monotonic)  # a restart loses it
    seconds: dict[int, float] = field(default_factory=dict)  # from then to each client's report


class Board:
    def __init__(self) -> None:
        self.bells: defaultdict[str, Bell] = defaultdict(Bell)  # by node
        self.endings: defaultdict[str, Bell] = defaultdict(Bell)  # by job; rings when an exchange is complete
        self._arriving: list[str] = []
        self._reports = itertools.count(1)
        self._exchanges: defaultdict[str, dict[str, OpenExchange]] = defaultdict(dict)  # by job
        self._tasks: defaultdict[str, dict[str, Assignment]] = defaultdict(dict)  # by node

    def tasks_of(self, node: str) -> dict[str, Assignment]:
        return self._tasks[node]

    def exchanges_of(self, job: str) -> dict[str, OpenExchange]:
        return self._exchanges.get(job, {})

    def count_tasks(self) -> int:
        return sum(map(len, self._tasks.values()))

    def blobs_of(self, job: str) -> set[str]:
        payloads = [
            payload
            for exchange in self.exchanges_of(job).values()
            for payload in (exchange.call.arguments, *(report.value for _, report in exchange.reports))
        ]
        return {payload.blob for payload in payloads if payload and payload.blob}.union(self._arriving)

    @contextmanager
    def arriving(self, blob: str | None) -> Iterator[None]:
        """A report's blob is among the job's before the report is here, and a stream may sweep meanwhile."""
        self._arriving.append(blob or "")
        try:
            yield
        finally:
            self._arriving.remove(blob or "")

    def post(self, job: Job, id: str, call: Call, cohort: dict[int, str | None]) -> OpenExchange:
        exchange = self._exchanges[job.id].setdefault(id, OpenExchange(id, job, call))
        assert isinstance(job.spec, FederatedSpec)
        shared = {"job": job.id, "kind": job.kind, "bundle": job.spec.bundle, "threads": job.spec.threads}
        shared["run"] = job.run if job.resumption else None
        for client in cohort.keys() - exchange.answered:
            own = {client: call.parcels[client]} if client in call.parcels else {}
            task = Assignment.model_validate(
                {
                    "id": f"{id}-{client}",
                    "call": call.model_copy(update={"parcels": own}) if call.parcels else call,
                    "index": client,
                    "count": len(job.nodes),
                    "state": cohort[client],
                }
                | shared
            )
            exchange.unanswered.add(client)
            self._tasks[job.nodes[client]][task.id] = task
            self.bells[job.nodes[client]].ring()
        return exchange

    def exchange_for(self, task: Assignment) -> OpenExchange:
        return self._exchanges[task.job][task.id.rpartition("-")[0]]

    def answer(self, exchange: OpenExchange, client: int, report: Report) -> None:
        if client in exchange.answered:
            return
        self._take_back(exchange, client)
        exchange.answered.add(client)
        exchange.reports.append((client, report))
        exchange.last_report = next(self._reports)
        if exchange.posted is not None:
            exchange.seconds[client] = time.monotonic() - exchange.posted
        if not exchange.unanswered:
            self.endings[exchange.job.id].ring()
        # Small reports are quicker to hand over together. A blob is worth adding up while others travel.
        if not exchange.unanswered or (report.value and report.value.blob):
            exchange.news.ring()

    def withdraw(self, exchange: OpenExchange) -> None:
        for client in list(exchange.unanswered):
            self._take_back(exchange, client)
            self.bells[exchange.job.nodes[client]].ring()

    def keep_epochs(self, job: str, epochs: Collection[str]) -> None:
        """Drop a job's exchanges of every other epoch."""
        for exchange in list(self.exchanges_of(job).values()):
            if exchange.call.epoch not in epochs:
                self.withdraw(exchange)
                del self._exchanges[job][exchange.id]

    def drop(self, job: Job) -> None:
        self.keep_epochs(job.id, ())
        self.endings.pop(job.id, None)
        self._exchanges.pop(job.id, None)
        for node in job.nodes:
            self.bells[node].ring()

    def _take_back(self, exchange: OpenExchange, client: int) -> None:
        exchange.unanswered.discard(client)
        self._tasks[exchange.job.nodes[client]].pop(f"{exchange.id}-{client}", None)
