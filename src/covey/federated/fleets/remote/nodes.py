"""The fleet of enrolled nodes, reached through the coordinator."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from covey.core.errors import CoveyError, sample
from covey.core.storage.blobs import BlobStore
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import Delivery, Exchange, Flight
from covey.federated.fleets.direct import DirectFleet
from covey.federated.fleets.remote import reports
from covey.federated.fleets.remote.calls import KeptCommits, call_of, payload_of
from covey.federated.fleets.remote.countdown import Countdown
from covey.federated.position import RunPosition
from covey.federated.sites import Sites
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.federated.tasks.runner import late
from covey.protocol.states import COME_BACK_SECONDS

logger = logging.getLogger("covey")

_SILENT = f"fell silent, and did not come back within {COME_BACK_SECONDS:g} s"


@dataclass
class _FlightState:
    id: str  # of its exchange
    commit_id: str
    deadline: float | None
    since: float
    failure: str | None = None
    answers: Any = None  # if they have come with the news of its end


class NodeFleet(DirectFleet):
    """Nodes, which are always on. Each client's task waits at the coordinator until its node fetches it."""

    is_remote = True

    def __init__(self, call: Callable[..., Any], names: Sites, blobs: BlobStore) -> None:
        super().__init__(names)
        self._call = call
        self._blobs = blobs
        self._guard = CarryoverGuard()
        self._flights: dict[int, _FlightState] = {}
        self._awaited: list[int] = []
        self._kept = KeptCommits(lambda: (flight.commit_id for flight in self._flights.values()))
        self._launched: tuple[RunPosition, dict[str, str]] | None = None  # the latest call's payload

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        terms = exchange.terms
        unanswered = {client for group in exchange.groups for client in group}
        countdown = Countdown(terms.deadline)
        received = accepted = 0
        began = time.monotonic()
        id, request, awaited = (
            None,
            self._request(exchange, unanswered, self._kept.besides(exchange.commit_id)),
            set[int](),
        )
        try:
            while unanswered:
                with countdown.waiting() as wait:
                    if id is None:
                        answers = self._call("POST", f"/v1/leader/exchanges?wait={wait:f}", request)
                    else:
                        answers = self._call("GET", f"/v1/leader/exchanges/{id}?after={received}&wait={wait:f}")
                id, received = answers["exchange"], received + len(answers["reports"])
                for (client, report), took in zip(answers["reports"], answers["seconds"], strict=True):
                    reply = reports.read(exchange, client, report, self._blobs, self._guard)
                    unanswered.remove(client)
                    accepted += not reply.failure
                    yield Delivery([reply._replace(seconds=took)])

                all_absent = unanswered and unanswered <= set(answers["absent"])
                are_needed = accepted < exchange.minimum <= accepted + len(unanswered)
                if terms.deadline and countdown.has_run_out:
                    reason = late(terms.deadline)
                elif all_absent and not are_needed:
                    reason = _SILENT
                else:
                    if all_absent and awaited != unanswered:
                        awaited, names = set(unanswered), sample([self.names[client] for client in sorted(unanswered)])
                        whom = "nodes that are offline" if terms.is_secret else names
                        logger.warning(
                            "%s waits for %s, to have the %d it needs", terms.position, whom, exchange.minimum
                        )
                    continue
                yield Delivery(
                    [Reply(client, reason, seconds=time.monotonic() - began) for client in sorted(unanswered)]
                )
                return
        finally:
            if id and unanswered:
                self._call("DELETE", f"/v1/leader/exchanges/{id}")

    def launch(self, flights: Sequence[Flight], commit_id: str) -> None:
        """Each is an exchange of its own. After a crash the same request finds its task, or its report."""
        keeps = self._kept.besides(commit_id) | {flight.exchange.commit_id for flight in flights}
        for client, exchange, _ in flights:
            if not self._launched or self._launched[0] != exchange.terms.position:
                self._launched = exchange.terms.position, payload_of(exchange.arguments, self._blobs)
            others = keeps - {commit_id} if exchange.commit_id == commit_id else keeps | {commit_id}
            request = self._request(exchange, [client], others, self._launched[1])
            id = self._call("POST", "/v1/leader/exchanges", request)["exchange"]
            self._flights[client] = _FlightState(id, exchange.commit_id, exchange.terms.deadline, time.monotonic())
        self._kept.add(keeps, commit_id)

    def recall(self, clients: Iterable[int]) -> None:
        for client in clients:
            with suppress(CoveyError):  # the loop may be ending because the job is
                self._call("DELETE", f"/v1/leader/exchanges/{self._flights.pop(client).id}")

    def poll(self, clients: Sequence[int], seconds: float, patient: bool = False) -> list[int]:
        by_id = {self._flights[client].id: client for client in clients}
        ended = self._call("POST", f"/v1/leader/endings?wait={seconds:f}", {"exchanges": list(by_id)})
        answered, absent = ([by_id[id] for id in ended[kind]] for kind in ("answered", "absent"))
        if ended["first"]:
            self._flights[answered[0]].answers = ended["first"]
        for client in clients:
            flight = self._flights[client]
            if client in answered:
                flight.failure = None
            elif flight.deadline and time.monotonic() - flight.since > flight.deadline:
                flight.failure = late(flight.deadline)
            else:
                flight.failure = _SILENT if client in absent and not patient else None
        if patient and absent and absent != self._awaited:
            logger.warning("the round waits for %s", sample([self.names[client] for client in absent]))
        self._awaited = absent
        return answered + [client for client in clients if self._flights[client].failure]

    def land(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        for (client,) in exchange.groups:
            flight = self._flights[client]
            if flight.failure:
                self.recall([client])
                yield Delivery([Reply(client, flight.failure, seconds=time.monotonic() - flight.since)])
            else:
                del self._flights[client]
                answers = flight.answers or self._call("GET", f"/v1/leader/exchanges/{flight.id}")
                ((_, report),), (took,) = answers["reports"], answers["seconds"]
                yield Delivery(
                    [reports.read(exchange, client, report, self._blobs, self._guard)._replace(seconds=took)]
                )

    def forget(self, versions: Iterable[bytes]) -> None:
        """Nothing to send: a node tells from its next task which states are over."""

    def erase_updates(self) -> None:
        self._call("DELETE", "/v1/leader/updates")

    def _request(
        self, exchange: Exchange, cohort: Iterable[int], keeps: set[str], payload: dict[str, str] | None = None
    ) -> dict[str, Any]:
        return {
            "call": call_of(exchange, payload or payload_of(exchange.arguments, self._blobs), keeps),
            "cohort": [(client, exchange.versions.get(client, b"").decode() or None) for client in sorted(cohort)],
        }
