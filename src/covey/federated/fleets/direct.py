"""What the fleets that can call their clients have in common: simulations and nodes."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey.federated.exchange import cohort
from covey.federated.fleet import (
    ClientCaller,
    Cohort,
    Delivery,
    Exchange,
    Fleet,
    Intake,
    RunRecords,
    Sampling,
    StreamFeed,
)
from covey.federated.fleets.flights import FlightFeed
from covey.federated.position import RunPosition


class DirectFleet(Fleet, ClientCaller):
    """A fleet of a fixed set of clients, of which the server picks a cohort. A subclass implements `ClientCaller`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.expected = len(names)

    @property
    def caller(self) -> ClientCaller:
        return self

    def sampling(self, is_named: bool, has_eligibility: bool) -> Sampling:
        if has_eligibility:
            return Sampling.ELIGIBLE
        return Sampling.NAMED if is_named else Sampling.RANDOM

    def draw(
        self,
        run: RunRecords,
        position: RunPosition,
        clients: int | Iterable[str | int] | None,
        fraction: float | None,
        min_clients: int | None,
    ) -> Cohort:
        return cohort.choose(self.names, position, clients, fraction, min_clients)

    def seats(self, goal: int, intake: Intake) -> int:
        return goal

    def send(
        self, run: RunRecords, exchange: Exchange, members: Sequence[int], intake: Intake
    ) -> tuple[Exchange, Generator[Delivery, None, None]]:
        exchange = replace(exchange, groups=run.groups(members), versions=run.versions(members))
        return exchange, self.exchange(exchange)

    def feed(self, run: RunRecords, calls: Mapping[int, Exchange], saved: Mapping[str, Any]) -> StreamFeed:
        return FlightFeed(self, lambda: self.now, run, calls, saved)
