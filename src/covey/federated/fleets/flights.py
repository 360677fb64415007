"""Feeding a stream from clients that can be called: each that is at work has a flight.

Which clients those are commits with each round. The order in which they come back is journaled
before it is acted on, so a round that is played again keeps to it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import (
    FAILURES_FOR_EACH,
    TWO_WRITERS,
    ClientCaller,
    Exchange,
    Flight,
    RunRecords,
    StreamFeed,
    StreamRound,
)

_POLL_SECONDS = 0.25


class FlightFeed(StreamFeed):
    """Launches an idle client whenever a flight ends. `now` gives the virtual time, if there is one."""

    def __init__(
        self,
        caller: ClientCaller,
        now: Callable[[], float | None],
        run: RunRecords,
        calls: Mapping[int, Exchange],
        saved: Mapping[str, Any],
    ) -> None:
        self._caller, self._now, self._run, self._calls = caller, now, run, calls
        self._flights: dict[int, tuple[int, Flight]] = {}  # by client, in order of launch, with the call's number
        self._latest_landed = 0  # of the calls' numbers
        for client, number, version, launched in saved.get("flights", ()):
            versions = {client: bytes.fromhex(version)} if version else {}
            self._flights[client] = number, Flight(client, replace(calls[number], versions=versions), launched)
        caller.launch([flight for _, flight in self._flights.values()], run.commit_id)

    @property
    def busy(self) -> Collection[int]:
        return self._flights.keys()

    @property
    def overtaken(self) -> Collection[int]:
        return [client for client, (number, _) in self._flights.items() if number < self._latest_landed]

    def close(self) -> None:
        self._caller.recall(self._flights)

    def give_up(self, before: int) -> list[int]:
        stale = [client for client, (number, _) in self._flights.items() if number < before]
        self._caller.recall(stale)
        for client in stale:
            del self._flights[client]
        return stale

    def arrivals(self, round: StreamRound) -> Iterator[tuple[Reply, int]]:
        """Yield replies until enough are good. A client that is back is not launched again until the next round."""
        position, wanted = round.exchange.terms.position, round.exchange.terms.cohort_size
        most = round.concurrency + FAILURES_FOR_EACH * wanted
        idle = _idle(round.pool, set(self._flights), most, np.random.default_rng(position.cohort_entropy()))
        journaled, good = self._run.arrivals(position), 0
        while good < wanted:
            back: dict[int, tuple[int, Flight]] = {}
            while good + len(back) < wanted:
                free = min(round.concurrency - len(self._flights), len(idle))
                self._launch([idle.pop() for _ in range(free)], round.number)
                if not self._flights:
                    break
                patient = good + len(back) + len(self._flights) + len(idle) <= round.exchange.minimum
                repeat = next((client for client in journaled if client in self._flights), None)
                client = self._first_back(list(self._flights) if repeat is None else [repeat], patient)
                back[client] = self._flights.pop(client)
            if not back:
                return
            self._run.record_arrivals(position, {c: round.number - back[c][0] for c in back if c not in journaled})
            landed = self._land(back, round)
            good += sum(not reply.failure for reply in landed.values())
            yield from ((landed[client], number) for client, (number, _) in back.items())

    def _first_back(self, clients: list[int], patient: bool) -> int:
        while True:
            ended = self._caller.poll(clients, _POLL_SECONDS, patient)
            if ended:
                return ended[0]

    def _launch(self, clients: list[int], number: int) -> None:
        call, versions = self._calls[number], self._run.versions(clients)
        flights = [
            Flight(
                client,
                replace(call, versions={client: versions[client]} if client in versions else {}),
                self._now() or 0,
            )
            for client in clients
        ]
        self._flights |= {flight.client: (number, flight) for flight in flights}
        self._caller.launch(flights, self._run.commit_id)

    def _land(self, back: dict[int, tuple[int, Flight]], round: StreamRound) -> dict[int, Reply]:
        by_call: defaultdict[int, list[int]] = defaultdict(list)
        for client in sorted(back):
            by_call[back[client][0]].append(client)
        self._latest_landed = max(self._latest_landed, *by_call)
        replies: dict[int, Reply] = {}
        for number, clients in by_call.items():
            terms = replace(self._calls[number].terms, like=round.exchange.terms.like, spool=round.exchange.terms.spool)
            groups, versions = [[client] for client in clients], self._run.versions(clients)
            exchange = replace(self._calls[number], terms=terms, groups=groups, versions=versions)
            with closing(self._caller.land(exchange)) as deliveries:
                replies |= {reply.client: reply for delivery in deliveries for reply in delivery.replies}
            for client in clients:
                if replies[client].version and versions.get(client) != back[client][1].exchange.versions.get(client):
                    replies[client] = Reply(client, TWO_WRITERS)
        return replies

    def checkpoint(self) -> tuple[Collection[int], dict[str, Any]]:
        flights = [
            (client, number, flight.exchange.versions.get(client, b"").hex(), flight.launched)
            for client, (number, flight) in self._flights.items()
        ]
        return {number for number, _ in self._flights.values()}, {"flights": flights}


def _idle(pool: Sequence[int], busy: set[int], most: int, rng: np.random.Generator) -> list[int]:
    drawn = rng.choice(len(pool), min(most + len(busy), len(pool)), replace=False).tolist()
    return list(itertools.islice((pool[at] for at in drawn if pool[at] not in busy), most))
