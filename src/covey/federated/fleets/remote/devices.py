"""The fleet of devices, reached through the coordinator.

Devices cannot be called. Each call is put out at the coordinator as an opening, and those that check in take it.
"""

import math
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from covey.core.console.terminal import clipped
from covey.core.errors import UsageError
from covey.core.storage.blobs import BlobStore
from covey.core.text import checks
from covey.federated.aggregate.reply import Reply
from covey.federated.exchange import cohort
from covey.federated.fleet import (
    FAILURES_FOR_EACH,
    TWO_WRITERS,
    Cohort,
    Delivery,
    Exchange,
    Fleet,
    Intake,
    Requirements,
    RunRecords,
    Sampling,
    StreamFeed,
    StreamRound,
)
from covey.federated.fleets.remote import reports
from covey.federated.fleets.remote.calls import KeptCommits, call_of, payload_of
from covey.federated.fleets.remote.countdown import Countdown
from covey.federated.position import RunPosition
from covey.federated.sites import Newcomers
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.protocol.states import MAX_GOAL


class _StreamPosition(NamedTuple):
    """Where a stream stands."""

    number: int  # of the call that is put out
    concurrency: int
    cursor: int  # how far earlier rounds have read the reports
    calls: Mapping[int, Exchange]  # those whose results are still of use


class _Arrival(NamedTuple):
    reply: Reply
    number: int  # of its call in a stream
    version: bytes | None  # the state that it started from


class _ArrivalBatch(NamedTuple):
    arrivals: list[_Arrival]  # in their order, and one at most for a client
    cursor: int
    live: list[int]  # the calls of a stream from which more may come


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


class DeviceFleet(Fleet):
    """Devices, which come and go. A cohort is made of the first that answer.

    `has_named_sites` says that the run admits only the `expected` sites that it has named.
    """

    is_remote = True
    may_grow = True

    def __init__(self, call: Callable[..., Any], expected: int, has_named_sites: bool, blobs: BlobStore) -> None:
        self.names = self._names = Newcomers()
        self.expected = expected
        self._has_named_sites = has_named_sites
        self._call = call
        self._blobs = blobs
        self._guard = CarryoverGuard()
        self._told: Mapping[int, bytes] | None = None  # the versions of state that the coordinator has
        self._held: set[str] = set()
        self._kept = KeptCommits(lambda: self._held)
        self._meet_newcomers()

    def sampling(self, is_named: bool, has_eligibility: bool) -> Sampling:
        return Sampling.FIRST_COME

    def draw(
        self,
        run: RunRecords,
        position: RunPosition,
        clients: int | Iterable[str | int] | None,
        fraction: float | None,
        min_clients: int | None,
    ) -> Cohort:
        """A cohort that is not named only says how many devices are wanted."""
        if isinstance(clients, Iterable) or None not in (clients, fraction):
            return cohort.choose(self.names, position, clients, fraction, min_clients)
        if fraction is None:
            goal = self.expected if clients is None else checks.whole_number("clients", clients, least=1)
        else:  # of those that there were when the round was first played
            goal = cohort.size(run.once("population", lambda: len(self.names)), None, fraction)
        if self._has_named_sites and goal > self.expected:
            raise UsageError(f"a cohort of {goal} was asked for, but the run's sites are only {self.expected}")
        if goal > MAX_GOAL:
            raise UsageError(f"a round takes at most {MAX_GOAL:,} devices, and {goal:,} were asked for; set clients=")
        return cohort.with_minimum(list(range(goal)), min_clients, math.ceil(goal / 2))

    def seats(self, goal: int, intake: Intake) -> int:
        return math.ceil(round(goal * intake.over_selection, 9))

    def send(
        self, run: RunRecords, exchange: Exchange, members: Sequence[int], intake: Intake
    ) -> tuple[Exchange, Generator[Delivery, None, None]]:
        """Wait for the replies. They are summed as if just the devices with a good one had been asked."""
        batch = self._recruit(replace(exchange, versions=run.versions(None)), intake)
        replies = [arrival.reply for arrival in batch.arrivals]
        groups = run.groups(sorted(reply.client for reply in replies if not reply.failure))
        return replace(exchange, groups=groups), (Delivery([reply]) for reply in replies)

    def feed(self, run: RunRecords, calls: Mapping[int, Exchange], saved: Mapping[str, Any]) -> StreamFeed:
        return _DeviceFeed(self, run, calls, saved.get("cursor", 0))

    def forget(self, versions: Iterable[bytes]) -> None:
        """Nothing to send: a device tells from its next task which states are over."""

    def erase_updates(self) -> None:
        self._call("DELETE", "/v1/leader/updates")

    def _hold(self, commit_ids: Collection[str], commit_id: str) -> None:
        """Keep a stream's calls of these commits going. `commit_id` names the last commit."""
        self._kept.add(commit_ids, commit_id)
        self._held = set(commit_ids)

    def _recruit(self, exchange: Exchange, intake: Intake, flow: _StreamPosition | None = None) -> _ArrivalBatch:
        """Put a call out, and take results until `terms.cohort_size` are good or no more will come."""
        terms, cursor = exchange.terms, flow.cursor if flow else 0
        countdown, arrivals, good = Countdown(terms.deadline), list[_Arrival](), 0
        path = f"/v1/leader/openings/{self._call('POST', '/v1/leader/openings', self._request(exchange, intake, flow))}"
        refusals, close, began = dict[int, str](), False, time.monotonic()
        is_patient = bool(terms.deadline) and intake.stage == 1  # for later stages, devices have stayed
        is_fixed = not flow and (self._has_named_sites or bool(intake.invitees))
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
                    arrivals.append(_Arrival(reply, entry["number"], entry["state"] and entry["state"].encode()))
                    good += not reply.failure
                    if reply.failure and not entry["report"]["failure"]:
                        refusals[cursor] = clipped(reply.failure, 500)
            if status["closed"] and not refusals:
                return _ArrivalBatch(arrivals, cursor, status["live"])
            over = is_over(
                status, good, len(arrivals) - good, terms.cohort_size, exchange.minimum, is_patient, is_fixed
            )
            close = close or countdown.has_run_out or over

    def _read(self, exchange: Exchange, flow: _StreamPosition | None, entry: Mapping[str, Any]) -> Reply:
        if flow and entry["number"] != flow.number:
            earlier = flow.calls.get(entry["number"])
            if not earlier:
                return Reply(entry["client"], "fell too many rounds behind")
            exchange = replace(exchange, arguments=earlier.arguments)
        reply = reports.read(exchange, entry["client"], entry["report"], self._blobs, self._guard)
        # A run needs its named sites, as it does its nodes. One device of a crowd must not be able to end it.
        return reply if self._has_named_sites else reply._replace(is_fatal=False)

    def _request(self, exchange: Exchange, intake: Intake, flow: _StreamPosition | None) -> dict[str, Any]:
        goal, told, versions = exchange.terms.cohort_size, self._told, exchange.versions
        changed = {client: version.decode() for client, version in versions.items() - (told or {}).items()}
        self._told = versions
        payload = payload_of(exchange.arguments, self._blobs, False)
        opening = {
            "call": call_of(exchange, payload, self._kept.besides(exchange.commit_id)),
            "goal": goal,
            "seats": flow.concurrency if flow else self.seats(goal, intake),
            "invitees": intake.invitees,
            "stage": intake.stage,
            "has_sequel": intake.has_sequel,
            "counts_seats": intake.counts_seats,
            "flow": flow and {"number": flow.number, "cursor": flow.cursor},
            **(self._requirements(intake.requirements, intake.turn) if intake.requirements else {}),
        }
        dropped = dict.fromkeys((told or {}).keys() - versions.keys())
        return {"terms": opening, "versions": changed | dropped, "afresh": told is None}

    def _requirements(self, requirements: Requirements, turn: int) -> dict[str, Any]:
        names = ("min_examples", "min_separation", "max_participations", "collection", "within")
        fields: dict[str, Any] = {"eligibility": {name: getattr(requirements, name) for name in names} | {"turn": turn}}
        if requirements.screening:
            task, arguments = requirements.screening
            fields["screening"] = {"task": task, "arguments": payload_of(arguments, self._blobs, False)["blob"]}
        return fields

    def _meet_newcomers(self) -> None:
        self._names.extend(self._call("GET", f"/v1/leader/members?after={len(self.names)}"))


class _DeviceFeed(StreamFeed):
    """Feeds a stream from devices. The coordinator numbers the reports, and a round commits how far it has read."""

    def __init__(self, fleet: DeviceFleet, run: RunRecords, calls: Mapping[int, Exchange], cursor: int) -> None:
        self._fleet, self._run, self._calls, self._cursor = fleet, run, calls, cursor
        self._live = set(calls)
        self._hold(self._live)

    def arrivals(self, round: StreamRound) -> Iterator[tuple[Reply, int]]:
        exchange = replace(round.exchange, versions=self._run.versions(None))
        oldest = round.number - round.max_staleness
        fresh = {number: call for number, call in self._calls.items() if number >= oldest}
        flow = _StreamPosition(round.number, round.concurrency, self._cursor, fresh)
        arrivals, self._cursor, live = self._fleet._recruit(exchange, round.intake, flow)
        self._live = {number for number in live if number in fresh and number > oldest}
        self._hold(self._live)
        for reply, number, version in arrivals:
            is_overtaken = reply.version and version != exchange.versions.get(reply.client)
            yield Reply(reply.client, TWO_WRITERS) if is_overtaken else reply, number

    def checkpoint(self) -> tuple[Collection[int], dict[str, Any]]:
        return self._live, {"cursor": self._cursor}

    def close(self) -> None:
        self._hold(())

    def _hold(self, numbers: Collection[int]) -> None:
        self._fleet._hold({self._calls[number].commit_id for number in numbers}, self._run.commit_id)
