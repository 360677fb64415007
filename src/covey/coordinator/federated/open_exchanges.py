"""The running jobs' exchanges, in memory, so that waiting for work or for reports costs no query.

The store has the truth. Each change is committed there first, and a restart fills this from it.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from covey.coordinator.notifier import Notifier
from covey.protocol.messages import Assignment, JobInfo, SharedCall, TaskReport
from covey.protocol.specs import FederatedSpec


@dataclass
class OpenExchange:
    """One call to a cohort of nodes, and their reports so far. Clients go by their index."""

    id: str
    job: JobInfo
    call: SharedCall
    unanswered: set[int] = field(default_factory=set)
    answered: set[int] = field(default_factory=set)
    reports: list[tuple[int, TaskReport]] = field(default_factory=list)  # in order of arrival
    last_report: int = 0  # its number among all the reports that have been taken
    news: Notifier = field(default_factory=Notifier)
    posted: float | None = field(default_factory=time.monotonic)  # a restart loses it
    seconds: dict[int, float] = field(default_factory=dict)  # from then to each client's report


class OpenExchanges:
    """The exchanges of all running jobs, and the tasks that each node has yet to answer."""

    def __init__(self) -> None:
        self.notifiers: defaultdict[str, Notifier] = defaultdict(Notifier)  # by node
        self.endings: defaultdict[str, Notifier] = defaultdict(Notifier)  # by job; woken when an exchange is complete
        self._arriving: list[str] = []
        self._reports = itertools.count(1)
        self._exchanges: defaultdict[str, dict[str, OpenExchange]] = defaultdict(dict)  # by job
        self._tasks: defaultdict[str, dict[str, Assignment]] = defaultdict(dict)  # by node

    def tasks_of(self, node: str) -> dict[str, Assignment]:
        """A node's unanswered tasks, by id."""
        return self._tasks[node]

    def exchanges_of(self, job: str) -> dict[str, OpenExchange]:
        """A job's exchanges, by id."""
        return self._exchanges.get(job, {})

    def count_tasks(self) -> int:
        """Count the unanswered tasks, without those of secret exchanges, whose number is secret too."""
        return sum(not task.call.is_secret for tasks in self._tasks.values() for task in tasks.values())

    def blobs_of(self, job: str) -> set[str]:
        """The blobs that a job's exchanges need, and any that are arriving."""
        payloads = [
            payload
            for exchange in self.exchanges_of(job).values()
            for payload in (exchange.call.arguments, *(report.value for _, report in exchange.reports))
        ]
        return {payload.blob for payload in payloads if payload and payload.blob}.union(self._arriving)

    @contextmanager
    def arriving(self, blob: str | None) -> Iterator[None]:
        """Keep a report's blob from being swept, as by a stream, until the report itself has been taken."""
        self._arriving.append(blob or "")
        try:
            yield
        finally:
            self._arriving.remove(blob or "")

    def post(self, job: JobInfo, id: str, call: SharedCall, cohort: dict[int, str | None]) -> OpenExchange:
        """Add an exchange or join one, and wake the nodes with a task. `cohort` has each client's version of state."""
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
            self.notifiers[job.nodes[client]].notify_all()
        return exchange

    def exchange_for(self, task: Assignment) -> OpenExchange:
        """The exchange that a task belongs to."""
        return self._exchanges[task.job][task.id.rpartition("-")[0]]

    def answer(self, exchange: OpenExchange, client: int, report: TaskReport) -> None:
        """Take a client's first report, and wake whoever waits for it."""
        if client in exchange.answered:
            return
        self._take_back(exchange, client)
        exchange.answered.add(client)
        exchange.reports.append((client, report))
        exchange.last_report = next(self._reports)
        if exchange.posted is not None:
            exchange.seconds[client] = time.monotonic() - exchange.posted
        if not exchange.unanswered:
            self.endings[exchange.job.id].notify_all()
        # Small reports are quicker to hand over together. A blob is worth adding up while others travel.
        if not exchange.unanswered or (report.value and report.value.blob):
            exchange.news.notify_all()

    def withdraw(self, exchange: OpenExchange) -> None:
        """Take back an exchange's unanswered tasks, so that their nodes stop them."""
        for client in list(exchange.unanswered):
            self._take_back(exchange, client)
            self.notifiers[exchange.job.nodes[client]].notify_all()

    def drop_other_commits(self, job: str, commit_ids: Collection[str]) -> None:
        """Drop a job's exchanges of every other commit."""
        for exchange in list(self.exchanges_of(job).values()):
            if exchange.call.epoch not in commit_ids:
                self.remove(exchange)

    def remove(self, exchange: OpenExchange) -> None:
        """Withdraw an exchange's tasks, and forget its reports."""
        self.withdraw(exchange)
        self.exchanges_of(exchange.job.id).pop(exchange.id, None)

    def drop(self, job: JobInfo) -> None:
        """Forget all exchanges of a job that has ended."""
        self.drop_other_commits(job.id, ())
        self.endings.pop(job.id, None)
        self._exchanges.pop(job.id, None)
        for node in job.nodes:
            self.notifiers[node].notify_all()

    def _take_back(self, exchange: OpenExchange, client: int) -> None:
        exchange.unanswered.discard(client)
        self._tasks[exchange.job.nodes[client]].pop(f"{exchange.id}-{client}", None)
