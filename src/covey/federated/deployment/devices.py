"""The fleet of devices, reached through the coordinator. Each exchange is an opening there."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from covey.core.blobs import Blobs
from covey.core.terminal import clipped
from covey.federated.deployment import reports
from covey.federated.deployment.calls import KeptEpochs, call_of, payload_of
from covey.federated.deployment.countdown import Countdown
from covey.federated.eligibility import Eligibility, Screen
from covey.federated.fleet import FAILURES_FOR_EACH, Exchange, Reply
from covey.federated.intake import Arrival, Flow, Haul, Intake, OpenFleet
from covey.federated.sites import Newcomers
from covey.federated.wrapping import Wrapping


def is_over(
    status: Mapping[str, Any], good: int, failed: int, goal: int, minimum: int, has_deadline: bool, is_fixed: bool
) -> bool:
    """Whether to stop waiting for devices. A deadline says that those which come seldom are worth the wait.

    `is_fixed` says that only the devices that are there already can fill the round.
    """
    if good >= goal or failed >= FAILURES_FOR_EACH * goal:
        return True
    if status["working"]:
        return False
    if (status["exhausted"] and good >= minimum) or (status["used_up"] and is_fixed):
        return True
    nobody_comes = status["quiet"] and (status["exhausted"] or not has_deadline)
    return bool(nobody_comes) and good + failed >= minimum


class DeviceFleet(OpenFleet):
    def __init__(self, call: Callable[..., Any], expected: int, is_closed: bool, blobs: Blobs) -> None:
        self.names = self._names = Newcomers()
        self.expected, self.is_closed = expected, is_closed
        self._call = call
        self._blobs = blobs
        self._told: Mapping[int, bytes] | None = None  # the versions of state that the coordinator has
        self._held: set[str] = set()
        self._kept = KeptEpochs(lambda: self._held)
        self._meet_newcomers()

    def hold(self, epochs: Collection[str], epoch: str) -> None:
        self._kept.add(epochs, epoch)
        self._held = set(epochs)

    def recruit(self, exchange: Exchange, intake: Intake, flow: Flow | None = None) -> Haul:
        terms, cursor = exchange.terms, flow.cursor if flow else 0
        countdown, arrivals, good = Countdown(terms.deadline), list[Arrival](), 0
        path = f"/v1/leader/openings/{self._call('POST', '/v1/leader/openings', self._request(exchange, intake, flow))}"
        refusals, close, began = dict[int, str](), False, time.monotonic()
        is_patient = bool(terms.deadline) and intake.stage == 1  # for later stages, devices have stayed
        is_fixed = not flow and (self.is_closed or bool(intake.invitees))
        while True:
            review = {"after": cursor, "refusals": refusals, "close": close}
            with countdown.waiting() as wait:
                status = self._call("POST", f"{path}?wait={wait:f}", review)
            if status["population"] > len(self.names):
                self._meet_newcomers()
            # In a stream, a device may have had its task since an earlier round.
            refusals, took = {}, None if flow else time.monotonic() - began
            for entry in status["reports"]:
                if good < terms.cohort_size:  # in a stream, the rest are the next round's
                    cursor, reply = entry["sequence"], self._read(exchange, flow, entry)._replace(seconds=took)
                    arrivals.append(Arrival(reply, entry["number"], entry["state"] and entry["state"].encode()))
                    good += not reply.failure
                    if reply.failure and not entry["report"]["failure"]:
                        refusals[cursor] = clipped(reply.failure, 500)
            if status["closed"] and not refusals:
                return Haul(arrivals, cursor, status["live"])
            over = is_over(
                status, good, len(arrivals) - good, terms.cohort_size, exchange.minimum, is_patient, is_fixed
            )
            close = close or countdown.has_run_out or over

    def _read(self, exchange: Exchange, flow: Flow | None, entry: Mapping[str, Any]) -> Reply:
        if flow and entry["number"] != flow.number:
            if not (earlier := flow.calls.get(entry["number"])):
                return Reply(entry["client"], "fell too many rounds behind")
            exchange = replace(exchange, arguments=earlier.arguments)
        reply = reports.read(exchange, entry["client"], entry["report"], self._blobs)
        # A run needs its named sites, as it does its nodes. One device of a crowd must not be able to end it.
        return reply if self.is_closed else reply._replace(is_fatal=False)

    def _request(self, exchange: Exchange, intake: Intake, flow: Flow | None) -> dict[str, Any]:
        goal, told, versions = exchange.terms.cohort_size, self._told, exchange.versions
        changed = {client: version.decode() for client, version in versions.items() - (told or {}).items()}
        self._told = versions
        payload = payload_of(exchange.arguments, self._blobs, False)
        opening = {
            "call": call_of(exchange, payload, self._kept.besides(exchange.epoch)),
            "goal": goal,
            "seats": flow.concurrency if flow else intake.seats(goal),
            "invitees": intake.invitees,
            "stage": intake.stage,
            "has_sequel": intake.has_sequel,
            "counts_seats": intake.counts_seats,
            "flow": flow and {"number": flow.number, "cursor": flow.cursor},
            **(self._demands(intake.eligible, intake.turn) if intake.eligible else {}),
        }
        dropped = dict.fromkeys((told or {}).keys() - versions.keys())
        return {"terms": opening, "versions": changed | dropped, "afresh": told is None}

    def _demands(self, eligible: Eligibility, turn: int) -> dict[str, Any]:
        names = ("min_examples", "min_separation", "max_participations", "collection")
        demands: dict[str, Any] = {"eligibility": {name: getattr(eligible, name) for name in names}}
        demands["eligibility"] |= {"within": eligible._seconds, "turn": turn}
        if call := eligible._call:  # a device counts its examples itself, and needs no worker for that
            arguments = Wrapping((Screen(0, None, None, True),)).around(call.args, call.kwargs)
            demands["screening"] = {"task": call.task, "arguments": payload_of(arguments, self._blobs, False)["blob"]}
        return demands

    def _meet_newcomers(self) -> None:
        self._names.extend(self._call("GET", f"/v1/leader/members?after={len(self.names)}"))
