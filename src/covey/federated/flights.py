"""A stream over clients that can be asked: each that is at work has a flight.

Which clients those are commits with each round. The order in which they come back is journaled
before it is acted on, so a round that is played again keeps to it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from covey.federated.asking import Asker, Question
from covey.federated.fleet import FAILURES_FOR_EACH, Flight, Reply
from covey.federated.folder import writing
from covey.federated.intake import OpenFleet
from covey.federated.spool import Spool
from covey.federated.stream import TWO_WRITERS, Pace, Stream


class ClosedStream(Stream):
    def __init__(self, asker: Asker, seed: int) -> None:
        super().__init__(asker, seed)
        assert not isinstance(asker.fleet, OpenFleet)
        self._fleet = asker.fleet
        self._flights: dict[int, tuple[int, Flight]] = {}  # by client, in order of launch, with the call's number
        self._latest_landed = 0  # of the calls' numbers
        for client, number, version, launched in self._saved.get("flights", ()):
            versions = {client: bytes.fromhex(version)} if version else {}
            self._flights[client] = number, Flight(client, replace(self._calls[number], versions=versions), launched)
        self._fleet.launch([flight for _, flight in self._flights.values()], asker.timeline.epoch)

    @property
    def busy(self) -> Collection[int]:
        return self._flights.keys()

    @property
    def overtaken(self) -> Collection[int]:
        return [client for client, (number, _) in self._flights.items() if number < self._latest_landed]

    def close(self) -> None:
        self._fleet.recall(self._flights)

    def _give_up(self, pace: Pace) -> list[int]:
        stale = [client for client, (number, _) in self._flights.items() if self._count - number > pace.max_staleness]
        self._fleet.recall(stale)
        for client in stale:
            del self._flights[client]
        return stale

    def _arrivals(
        self, question: Question, pool: Sequence[int], pace: Pace, landing: Spool
    ) -> Iterator[tuple[Reply, int]]:
        """Until enough are good. A client is in a round once at most, so one that is back waits for the next."""
        journal, moment = self._asker.folder.journal, question.moment
        wanted = len(question.cohort.members)
        most = pace.concurrency + FAILURES_FOR_EACH * wanted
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
        self._latest_landed = max(self._latest_landed, *by_call)
        replies: dict[int, Reply] = {}
        for number, clients in by_call.items():
            terms = replace(self._calls[number].terms, like=self._calls[self._count].terms.like, spool=landing.path)
            groups, versions = [[client] for client in clients], self._asker.timeline.versions(clients)
            exchange = replace(self._calls[number], terms=terms, groups=groups, versions=versions)
            with closing(self._fleet.land(exchange)) as deliveries:
                replies |= {reply.client: reply for delivery in deliveries for reply in delivery.replies}
            for client in clients:
                if replies[client].version and versions.get(client) != back[client][1].exchange.versions.get(client):
                    replies[client] = Reply(client, TWO_WRITERS)
        return replies

    def _standing(self) -> tuple[Collection[int], dict[str, Any]]:
        flights = [
            (client, number, flight.exchange.versions.get(client, b"").hex(), flight.launched)
            for client, (number, flight) in self._flights.items()
        ]
        return {number for number, _ in self._flights.values()}, {"flights": flights}


def _idle(pool: Sequence[int], busy: set[int], most: int, rng: np.random.Generator) -> list[int]:
    drawn = rng.choice(len(pool), min(most + len(busy), len(pool)), replace=False).tolist()
    return list(itertools.islice((pool[at] for at in drawn if pool[at] not in busy), most))
