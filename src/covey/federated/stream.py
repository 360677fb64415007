"""Asynchronous exchanges: a round takes the first results to come back, and the other clients work on.

Which clients are at work, and the calls that they work on, commit with each round. The order in
which they come back is journaled before it is acted on, so a round that is played again keeps to it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from covey.core import codec
from covey.core.errors import UsageError
from covey.federated import checks, spool
from covey.federated.asking import Asker, Question
from covey.federated.client import Result
from covey.federated.cohort import Cohort
from covey.federated.differences import Differences, find_origin
from covey.federated.fleet import Delivery, Exchange, Flight, Reply, Terms
from covey.federated.folder import writing
from covey.federated.layout import Layout, flatten
from covey.federated.moment import Moment
from covey.federated.spool import Spool
from covey.federated.tally import Gathered
from covey.federated.vetting import Refused, vet

_CALL = "call"
_TWO_WRITERS = "changed client.state while another of its tasks did so too; in a stream, let only one task write it"
_NO_GROUPS = (1 << 62, 1, 1)
# A round stops launching after so many failures for each result that it wants: the task is broken.
_FAILURES_FOR_EACH = 20


@dataclass(frozen=True)
class Pace:
    concurrency: int
    max_staleness: int
    discount: float

    def __post_init__(self) -> None:
        checks.whole_number("concurrency", self.concurrency, least=1)
        checks.whole_number("max_staleness", self.max_staleness, least=0)
        checks.number("discount", self.discount, least=0)


class Stream:
    """One loop's flights. Its calls are numbered, and a result's staleness is how many came after its own."""

    def __init__(self, asker: Asker, seed: int) -> None:
        self._asker, self._fleet = asker, asker.fleet
        self._key = f"stream/{asker.timeline.loop}"
        saved = asker.timeline.noted(self._key) or {"task": None, "count": 0, "calls": [], "flights": []}
        self._task: str | None = saved["task"]
        self._count: int = saved["count"]
        self._calls = {number: self._reopen(number, seed, *rest) for number, *rest in saved["calls"]}
        self._flights: dict[int, tuple[int, Flight]] = {}  # by client, in order of launch, with the call's number
        for client, number, version, launched in saved["flights"]:
            versions = {client: bytes.fromhex(version)} if version else {}
            self._flights[client] = number, Flight(client, replace(self._calls[number], versions=versions), launched)
        self._fleet.launch([flight for _, flight in self._flights.values()], asker.timeline.epoch)

    @staticmethod
    def is_under_way(asker: Asker) -> bool:
        return bool(asker.timeline.noted(f"stream/{asker.timeline.loop}"))

    def close(self) -> None:
        self._fleet.recall(self._flights)

    def gather(self, question: Question, pool: Sequence[int], wanted: int, pace: Pace) -> Gathered:
        if self._task not in (None, question.call.task):
            raise UsageError(f"a loop streams one task, and this one streams {self._task}")
        self._task, self._count = question.call.task, self._count + 1
        self._calls[self._count] = self._open(question)
        try:
            return self._gather(question, pool, wanted, pace)
        finally:
            self._save()

    def _gather(self, question: Question, pool: Sequence[int], wanted: int, pace: Pace) -> Gathered:
        stale = [client for client, (number, _) in self._flights.items() if self._count - number > pace.max_staleness]
        self._fleet.recall(stale)
        for client in stale:
            del self._flights[client]

        landing = Spool(self._asker.folder.journal.spools)
        replies, staleness = dict[int, Reply](), dict[int, int]()
        for reply, number in self._arrivals(question, pool, wanted, pace, landing):
            staleness[reply.client] = self._count - number
            replies[reply.client] = self._rebased(reply, question, number, pace, landing)

        cohort = Cohort(sorted(replies), question.cohort.minimum)
        tally = self._asker.tally(replace(question, cohort=cohort), _NO_GROUPS, landing)
        gathered = tally.gather(question.aggregate, (Delivery([reply]) for reply in replies.values()))
        self._asker.timeline.accept(tally.versions)
        ages = {client: age for client, age in staleness.items() if client in tally.accepted}
        self._asker.timeline.metrics["staleness"] = sum(ages.values()) / len(ages)
        too_old = dict.fromkeys(set(stale) - ages.keys(), f"fell over {pace.max_staleness} rounds behind")
        return replace(gathered, failures=too_old | gathered.failures, staleness=ages)

    def _arrivals(
        self, question: Question, pool: Sequence[int], wanted: int, pace: Pace, landing: Spool
    ) -> Iterator[tuple[Reply, int]]:
        """Until enough are good. A client is in a round once at most, so one that is back waits for the next."""
        journal, moment = self._asker.folder.journal, question.moment
        most = pace.concurrency + _FAILURES_FOR_EACH * wanted
        idle = _idle(pool, set(self._flights), most, np.random.default_rng(moment.cohort_entropy()))
        journaled, good = journal.arrivals(moment), 0
        while good < wanted:
            back: dict[int, tuple[int, Flight]] = {}
            while good + len(back) < wanted:
                self._launch([idle.pop() for _ in range(min(pace.concurrency - len(self._flights), len(idle)))])
                if not self._flights:
                    break
                patient = good + len(back) + len(self._flights) + len(idle) <= question.cohort.minimum
                repeat = next((client for client in journaled if client in self._flights), None)
                client = self._fleet.first_back(list(self._flights) if repeat is None else [repeat], patient)
                back[client] = self._flights.pop(client)
            if not back:
                return
            with writing(self._asker.folder.path):
                journal.arrive(moment, {c: self._count - back[c][0] for c in back if c not in journaled})
            landed = self._land(back, landing)
            good += sum(not reply.failure for reply in landed.values())
            yield from ((landed[client], number) for client, (number, _) in back.items())

    def _launch(self, clients: list[int]) -> None:
        call, versions = self._calls[self._count], self._asker.timeline.versions(clients)
        flights = [
            Flight(
                client,
                replace(call, versions={client: versions[client]} if client in versions else {}),
                self._fleet.now or 0,
            )
            for client in clients
        ]
        self._flights |= {flight.client: (self._count, flight) for flight in flights}
        self._fleet.launch(flights, self._asker.timeline.epoch)

    def _land(self, back: dict[int, tuple[int, Flight]], landing: Spool) -> dict[int, Reply]:
        by_call: defaultdict[int, list[int]] = defaultdict(list)
        for client in sorted(back):
            by_call[back[client][0]].append(client)
        replies: dict[int, Reply] = {}
        for number, clients in by_call.items():
            terms = replace(self._calls[number].terms, like=self._calls[self._count].terms.like, spool=landing.path)
            groups, versions = [[client] for client in clients], self._asker.timeline.versions(clients)
            exchange = replace(self._calls[number], terms=terms, groups=groups, versions=versions)
            with closing(self._fleet.land(exchange)) as deliveries:
                replies |= {reply.client: reply for delivery in deliveries for reply in delivery.replies}
            for client in clients:
                if replies[client].version and versions.get(client) != back[client][1].exchange.versions.get(client):
                    replies[client] = Reply(client, _TWO_WRITERS)
        return replies

    def _rebased(self, reply: Reply, question: Question, number: int, pace: Pace, landing: Spool) -> Reply:
        """What the client changed in the model that it was given, discounted, and applied to today's model."""
        if reply.failure or not reply.update:
            return reply
        assert question.like
        path, terms = landing.path / reply.update, self._asker.terms(question, landing)
        value = codec.load(path)
        if number < self._count:
            then, now = (
                Differences(question.like, find_origin(arguments, question.like) if question.wrapping.relative else {})
                for arguments in (self._calls[number].arguments, question.arguments)
            )
            value = now.applied(then.of(value) * (1 + self._count - number) ** -pace.discount, flatten(value))
        try:
            vet(Result(value, reply.weight), terms)
        except Refused as refusal:
            return Reply(reply.client, str(refusal))
        if number < self._count:
            path.unlink()  # it may be a link to the coordinator's copy
            with writing(landing.path):
                spool.put(landing.path, reply.update, value)
        return reply

    def _open(self, question: Question) -> Exchange:
        kept = Spool(self._asker.folder.journal.spools)
        with writing(kept.path):
            spool.put(kept.path, _CALL, question.arguments)
        self._asker.timeline.remember(f"{self._key}/{self._count}", kept)
        return self._exchange(kept, question.moment, self._asker.timeline.epoch, question.deadline, question.like)

    def _reopen(self, number: int, seed: int, place: list[int], epoch: str, deadline: float | None) -> Exchange:
        kept = self._asker.folder.journal.exchange(f"{self._key}/{number}")
        assert kept
        return self._exchange(kept, Moment(seed, *place), epoch, deadline, None)

    def _exchange(
        self, kept: Spool, moment: Moment, epoch: str, deadline: float | None, like: Layout | None
    ) -> Exchange:
        assert self._task
        terms = Terms(self._task, moment, 1, like, None, True, deadline, kept.path)
        return Exchange(terms, kept.read(_CALL), (), {}, 1, epoch)

    def _save(self) -> None:
        for number in self._calls.keys() - {number for number, _ in self._flights.values()}:
            del self._calls[number]
            self._asker.timeline.remember(f"{self._key}/{number}", None)
        calls = [(n, call.terms.moment[1:], call.epoch, call.terms.deadline) for n, call in self._calls.items()]
        flights = [
            (client, number, flight.exchange.versions.get(client, b"").hex(), flight.launched)
            for client, (number, flight) in self._flights.items()
        ]
        self._asker.timeline.note(
            self._key, {"task": self._task, "count": self._count, "calls": calls, "flights": flights}
        )


def _idle(pool: Sequence[int], busy: set[int], most: int, rng: np.random.Generator) -> list[int]:
    drawn = rng.choice(len(pool), min(most + len(busy), len(pool)), replace=False).tolist()
    return list(itertools.islice((pool[at] for at in drawn if pool[at] not in busy), most))
