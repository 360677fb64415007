"""Virtual time: simulated clients that are slow, or drop out, without anybody waiting for them."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.text import checks
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import Delivery, Exchange, ExchangeTerms, Flight, TaskExecutor
from covey.federated.fleets.direct import DirectFleet
from covey.federated.sites import Roster
from covey.federated.tasks.runner import late


@dataclass(frozen=True)
class VirtualClock:
    """The settings of `--clock`: how slow and how unreliable simulated clients are."""

    seconds: float = 1.0  # that a task takes on the median client
    spread: float = 0.0  # the deviation of the logarithm of the clients' speeds
    dropout: float = 0.0  # the chance that a client never answers a call

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "VirtualClock":
        """Check the settings that the user has given, and fill in the rest."""
        known = [field.name for field in fields(cls)]
        if not isinstance(given, Mapping) or given.keys() - known:
            raise UsageError(f"the clock takes {sample(known)}, each with a number, not {given!r}")
        return cls(
            checks.number("the clock's seconds", given.get("seconds", cls.seconds), above=0, most=1e9),
            checks.number("the clock's spread", given.get("spread", cls.spread), least=0, most=10),
            checks.number("the clock's dropout", given.get("dropout", cls.dropout), least=0, most=1),
        )


class ClockedFleet(DirectFleet):
    """The fleet of every simulation. It works out who answers when, and has the executor run only those who do.

    With no clock nothing is late or lost, and flights come back in the order of their launch.
    """

    is_remote = False

    def __init__(self, executor: TaskExecutor, roster: Roster, clock: VirtualClock | None) -> None:
        super().__init__(roster)
        self._roster = roster
        self.now = 0.0 if clock else None
        self._executor = executor
        self._clock = clock
        self._due: dict[int, float] = {}

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        if self.now is not None and exchange.terms.timed:
            self.now += self.seconds_for([client for group in exchange.groups for client in group], exchange.terms)
        return self.land(exchange)

    def seconds_for(self, clients: Sequence[int], terms: ExchangeTerms) -> float:
        return max(self._fate(client, terms)[0] for client in clients)

    def erase_updates(self) -> None:
        """A simulation has none outside the run's journal."""

    def launch(self, flights: Sequence[Flight], commit_id: str) -> None:
        for flight in flights:
            seconds = self._fate(flight.client, flight.exchange.terms)[0] if self._clock else 0
            self._due[flight.client] = flight.launched + seconds

    def recall(self, clients: Iterable[int]) -> None:
        """A flight is played only when it lands, so there is nothing to stop."""

    def poll(self, clients: Sequence[int], seconds: float, patient: bool = False) -> list[int]:
        """Move the virtual time on to the next flight that is due, and return that one."""
        client = min(clients, key=self._due.__getitem__)
        if self.now is not None:
            self.now = max(self.now, self._due[client])
        return [client]

    def land(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        fates: dict[int, tuple[float, str | None]] = {}
        if self._clock and exchange.terms.timed:
            fates = {client: self._fate(client, exchange.terms) for group in exchange.groups for client in group}
            yield Delivery([Reply(one, why, foreseen=True, seconds=took) for one, (took, why) in fates.items() if why])
            groups = [[client for client in group if not fates[client][1]] for group in exchange.groups]
            exchange = replace(exchange, groups=list(filter(None, groups)))
        if self._clock:
            exchange = replace(exchange, terms=replace(exchange.terms, deadline=None))
        with closing(self._executor.exchange(exchange)) as deliveries:
            for delivery in deliveries:
                replies = [reply._replace(seconds=fates[reply.client][0]) for reply in delivery.replies if fates]
                yield replace(delivery, replies=replies) if fates else delivery

    def forget(self, versions: Iterable[bytes]) -> None:
        self._executor.forget(versions)

    def _fate(self, client: int, terms: ExchangeTerms) -> tuple[float, str | None]:
        """How long the server waits for this client, and the reason if no answer comes."""
        assert self._clock
        speed = self._roster.config(client).get("speed")
        if speed is None:
            speed = math.exp(self._clock.spread * np.random.default_rng(terms.position.speed_entropy(client)).normal())
        seconds = self._clock.seconds / checks.number(f"the speed of {self.names[client]}", speed, least=1e-100)
        if terms.deadline and seconds > terms.deadline:
            return terms.deadline, late(terms.deadline)
        if np.random.default_rng(terms.position.dropout_entropy(client)).random() < self._clock.dropout:
            return seconds, "dropped out"
        return seconds, None
