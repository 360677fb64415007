"""The fleet of enrolled nodes, reached through the coordinator."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from covey.core.blobs import Blobs
from covey.core.errors import CoveyError, sample
from covey.federated.deployment import reports
from covey.federated.deployment.calls import KeptEpochs, call_of, payload_of
from covey.federated.deployment.countdown import WAIT_SECONDS, Countdown
from covey.federated.fleet import Delivery, Exchange, Flight, Reply
from covey.federated.moment import Moment
from covey.federated.perform import late
from covey.federated.sites import Sites
from covey.protocol.states import COME_BACK_SECONDS

logger = logging.getLogger("covey")

_SILENT = f"fell silent, and did not come back within {COME_BACK_SECONDS:g} s"


@dataclass
class _Flying:
    id: str  # of its exchange
    epoch: str
    deadline: float | None
    since: float
    failure: str | None = None
    answers: Any = None  # if they have come with the news of its end


class NodeFleet:
    now: float | None = None

    def __init__(self, call: Callable[..., Any], names: Sites, blobs: Blobs) -> None:
        self.names = names
        self._call = call
        self._blobs = blobs
        self._flights: dict[int, _Flying] = {}
        self._awaited: list[int] = []
        self._kept = KeptEpochs(lambda: (flying.epoch for flying in self._flights.values()))
        self._launched: tuple[Moment, dict[str, str]] | None = None  # the latest call's payload

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        terms = exchange.terms
        unanswered = {client for group in exchange.groups for client in group}
        countdown = Countdown(terms.deadline)
        received = accepted = 0
        began = time.monotonic()
        id, request, awaited = None, self._request(exchange, unanswered, self._kept.besides(exchange.epoch)), set[int]()
        try:
            while unanswered:
                with countdown.waiting() as wait:
                    if id is None:
                        answers = self._call("POST", f"/v1/leader/exchanges?wait={wait:f}", request)
                    else:
                        answers = self._call("GET", f"/v1/leader/exchanges/{id}?after={received}&wait={wait:f}")
                id, received = answers["exchange"], received + len(answers["reports"])
                for (client, report), took in zip(answers["reports"], answers["seconds"], strict=True):
                    reply = reports.read(exchange, client, report, self._blobs)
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
                        logger.warning(
                            "%s waits for %s, to have the %d it needs", terms.moment, names, exchange.minimum
                        )
                    continue
                yield Delivery(
                    [Reply(client, reason, seconds=time.monotonic() - began) for client in sorted(unanswered)]
                )
                return
        finally:
            if id and unanswered:
                self._call("DELETE", f"/v1/leader/exchanges/{id}")

    def launch(self, flights: Sequence[Flight], epoch: str) -> None:
        """Each is an exchange of its own. After a crash the same request finds its task, or its report."""
        keeps = self._kept.besides(epoch) | {flight.exchange.epoch for flight in flights}
        for client, exchange, _ in flights:
            if not self._launched or self._launched[0] != exchange.terms.moment:
                self._launched = exchange.terms.moment, payload_of(exchange.arguments, self._blobs)
            others = keeps - {epoch} if exchange.epoch == epoch else keeps | {epoch}
            request = self._request(exchange, [client], others, self._launched[1])
            id = self._call("POST", "/v1/leader/exchanges", request)["exchange"]
            self._flights[client] = _Flying(id, exchange.epoch, exchange.terms.deadline, time.monotonic())
        self._kept.add(keeps, epoch)

    def recall(self, clients: Iterable[int]) -> None:
        for client in clients:
            with suppress(CoveyError):  # the loop may be ending because the job is
                self._call("DELETE", f"/v1/leader/exchanges/{self._flights.pop(client).id}")

    def first_back(self, clients: Sequence[int], patient: bool) -> int:
        while not (back := self.back(clients, WAIT_SECONDS / 4, patient)):
            pass
        return back[0]

    def back(self, clients: Sequence[int], seconds: float, patient: bool = False) -> list[int]:
        """Those of these flights that have ended, in order. With none, it waits so long for one."""
        by_id = {self._flights[client].id: client for client in clients}
        ended = self._call("POST", f"/v1/leader/endings?wait={seconds:f}", {"exchanges": list(by_id)})
        answered, absent = ([by_id[id] for id in ended[kind]] for kind in ("answered", "absent"))
        if ended["first"]:
            self._flights[answered[0]].answers = ended["first"]
        for client in clients:
            flying = self._flights[client]
            if client in answered:
                flying.failure = None
            elif flying.deadline and time.monotonic() - flying.since > flying.deadline:
                flying.failure = late(flying.deadline)
            else:
                flying.failure = _SILENT if client in absent and not patient else None
        if patient and absent and absent != self._awaited:
            logger.warning("the round waits for %s", sample([self.names[client] for client in absent]))
        self._awaited = absent
        return answered + [client for client in clients if self._flights[client].failure]

    def land(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        for (client,) in exchange.groups:
            if (flying := self._flights[client]).failure:
                self.recall([client])
                yield Delivery([Reply(client, flying.failure, seconds=time.monotonic() - flying.since)])
            else:
                del self._flights[client]
                answers = flying.answers or self._call("GET", f"/v1/leader/exchanges/{flying.id}")
                ((_, report),), (took,) = answers["reports"], answers["seconds"]
                yield Delivery([reports.read(exchange, client, report, self._blobs)._replace(seconds=took)])

    def forget(self, versions: Iterable[bytes]) -> None:
        """Nothing to send: a node tells from its next task which states are over."""

    def _request(
        self, exchange: Exchange, cohort: Iterable[int], keeps: set[str], payload: dict[str, str] | None = None
    ) -> dict[str, Any]:
        return {
            "call": call_of(exchange, payload or payload_of(exchange.arguments, self._blobs), keeps),
            "cohort": [(client, exchange.versions.get(client, b"").decode() or None) for client in sorted(cohort)],
        }
