"""Carrying out a request: a plain exchange or a stream, inside secure aggregation and privacy where it asks."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.core import checks
from covey.core.errors import UsageError
from covey.core.tracebacks import call_site
from covey.federated import cohort, replay
from covey.federated.aggregate.collect import Results
from covey.federated.asking import Asker, Question
from covey.federated.attendance import Disclosure
from covey.federated.cohort import Cohort
from covey.federated.eligibility import check_supply
from covey.federated.flights import ClosedStream
from covey.federated.folder import ResumeRefused, writing
from covey.federated.intake import Intake, OpenFleet
from covey.federated.moment import Moment
from covey.federated.open_stream import OpenStream
from covey.federated.participation import ONLY_METRICS, OUTSIDE_ROUNDS
from covey.federated.privacy.ledger import Ledger
from covey.federated.privacy.options import CentralDP, LocalDP
from covey.federated.request import Request
from covey.federated.secure.options import SecureAggregation
from covey.federated.selection import Selection
from covey.federated.sites import Roster
from covey.federated.spool import Spool
from covey.federated.stalled import StallWatch
from covey.federated.stream import Pace, Stream
from covey.federated.tally import Gathered, RoundFailed
from covey.protocol.states import MAX_GOAL

if TYPE_CHECKING:
    from covey.federated.privacy.exchange import PrivateExchange

logger = logging.getLogger("covey")

_STREAMED_BY_DEFAULT = 10


class Gatherer:
    def __init__(self, asker: Asker, seed: int) -> None:
        self._ledger = Ledger(asker.folder, len(asker.fleet.names))
        self._asker = asker
        self._seed = seed
        self._is_open = isinstance(asker.fleet, OpenFleet)
        self._selection = Selection(asker)
        self._stalls = StallWatch(asker.timeline.held)
        self._stream: Stream | None = None
        self._loop = 0
        self._visits: Counter[str] = Counter()
        self._kinds: set[bool] = set()

    def gather(self, request: Request, moment: Moment) -> Gathered:
        asker = self._asker
        if isinstance(request.clients, Iterator):
            request = replace(request, clients=list(request.clients))
        drawn = self.draw(moment, request.clients, request.fraction, request.min_clients)
        if request.eligible or self._is_open:  # no coin is tossed for them
            clients = request.clients if request.is_named else len(drawn.members)
            request = replace(request.with_one_cap(), clients=clients, fraction=None)
        self._check_coins(request)
        question = request.question(moment, drawn)  # under central privacy, its cohort is drawn again in secret
        self._note_kind(request)

        # Outside a round there is no commit to skip by, so the outcome itself is journaled.
        key = None if moment.round else self._visit(f"{moment.loop}/{request.call.task}/{call_site()}")
        if key and (kept := asker.folder.journal.exchange(key)):
            return replay.load(kept)

        pool = drawn.members if request.is_named else None
        intake, goal = self._intake(request, pool) if self._is_open else None, len(drawn.members)
        self._check_supply(request, pool, goal, intake.seats(goal) if intake and intake.counts_seats else 0)
        if intake:
            question = replace(question, intake=intake)
        elif request.eligible:
            question = self._among_eligible(request, question, pool)
        with self._counting_failures(question):
            gathered, versions = self._carry_out(request, question)
        gathered = request.narrowed(gathered, question)
        self._stalls.check(request.call, moment, gathered.value)
        self._count(request, question, gathered)
        asker.timeline.accept(versions)
        if key:
            with writing(asker.folder.path):
                spool = replay.save(gathered, Spool(asker.folder.journal.spools))
            asker.timeline.remember(key, spool)
        return gathered

    def stream(self, request: Request, moment: Moment, pace: Pace) -> Gathered:
        request.check_for_stream()
        if not moment.round:
            raise UsageError("stream() goes inside a run.rounds() loop, since its tasks outlast the round")
        if (guard := self._asker.timeline.guard) and guard.is_replaying:
            raise ResumeRefused(f"{moment} was played again to resume the run, and has streamed more than it did then")
        fleet = self._asker.fleet
        named = cohort.named(fleet.names, request.clients) if isinstance(request.clients, Iterable) else None
        pool, count = named or range(len(fleet.names)), None if named else request.clients
        if count is None and request.fraction is None:
            present = fleet.expected if isinstance(fleet, OpenFleet) and not named else len(pool)
            count = min(_STREAMED_BY_DEFAULT, pace.concurrency, present)
        # Only its size and its minimum count.
        if named:
            drawn = cohort.choose(Roster(len(named)), moment, count, request.fraction, request.min_clients)
        else:
            drawn = self.draw(moment, count, request.fraction, request.min_clients)
        question, wanted = request.question(moment, drawn), len(drawn.members)
        self._note_kind(request)
        self._check_supply(request, named, wanted)
        if self._is_open:
            question = replace(question, intake=self._intake(request, named))
        private = self._charge(request, question) if request.privacy else None
        self._stream = self._stream or self._new_stream()
        if eligible := None if self._is_open else request.eligible:
            pool, _ = self._selection.choose(question, eligible, pool, pace.concurrency + wanted, self._stream.busy)
        with self._counting_failures(question):
            gathered = self._stream.gather(private.locally() if private else question, pool, pace)
        self._count(request, question, gathered, self._stream.overtaken)
        if eligible:
            self._selection.record(gathered.clients)
        return request.narrowed(private.released(gathered) if private else gathered, question)

    def draw(self, moment: Moment, clients: Any, fraction: float | None, min_clients: int | None) -> Cohort:
        """On an open fleet, a cohort that is not named only says how many are wanted."""
        fleet = self._asker.fleet
        if not isinstance(fleet, OpenFleet) or isinstance(clients, Iterable) or None not in (clients, fraction):
            return cohort.choose(fleet.names, moment, clients, fraction, min_clients)
        if fraction is None:
            goal = fleet.expected if clients is None else checks.whole_number("clients", clients, least=1)
        else:  # of those that there were when the round was first played
            goal = cohort.size(self._asker.once("population", lambda: len(fleet.names)), None, fraction)
        if fleet.is_closed and goal > fleet.expected:
            raise UsageError(f"a cohort of {goal} was asked for, but the run's sites are only {fleet.expected}")
        if goal > MAX_GOAL:
            raise UsageError(f"a round takes at most {MAX_GOAL:,} devices, and {goal:,} were asked for; set clients=")
        return cohort.with_minimum(list(range(goal)), min_clients, math.ceil(goal / 2))

    def may_play(self, loop: int, round: int) -> bool:
        if objection := self._ledger.objection_to_round(loop, round):
            logger.warning("the privacy budget is spent, so the loop ends before round %d: %s", round, objection)
            return False
        # Before any other exchange, which would tell the coordinator that a resumed run's flights are over.
        if loop != self._loop and Stream.is_under_way(self._asker):
            self._stream = self._new_stream()
        self._loop = loop
        return True

    def end_loop(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _carry_out(self, request: Request, question: Question) -> tuple[Gathered, dict[int, bytes]]:
        if request.privacy is None:
            return self._add_up(request, question)
        private = self._charge(request, question)
        if isinstance(request.privacy, CentralDP):
            gathered, versions = private.centrally(lambda asked, bound: self._add_up(request, asked, bound))
        else:
            gathered, versions = self._add_up(request, private.locally())
        return private.released(gathered), versions

    def _count(self, request: Request, question: Question, gathered: Gathered, overtaken: Iterable[int] = ()) -> None:
        """Under central privacy `gathered` names no clients, so nothing is counted."""
        task = question.call.task if _has_values(gathered) else ONLY_METRICS
        task = task if question.moment.round else OUTSIDE_ROUNDS
        excused = request.min_clients is not None or bool(request.eligible and request.eligible.min_examples)
        self._asker.participation.count(gathered.clients, gathered.failures, task=task, excused=excused)
        if not excused:
            self._asker.participation.expect(overtaken, task)

    @contextmanager
    def _counting_failures(self, question: Question) -> Iterator[None]:
        try:
            yield
        except RoundFailed as error:  # an app that goes on after this has chosen to do without those clients
            if question.disclosure is not Disclosure.NOTHING:
                self._asker.participation.count((), error.failures, excused=True)
            raise

    def _new_stream(self) -> Stream:
        return (OpenStream if self._is_open else ClosedStream)(self._asker, self._seed)

    def _intake(self, request: Request, invitees: list[int] | None) -> Intake:
        # Local privacy holds against the coordinator too, which may receive a report that comes too late to be used.
        counts_seats = isinstance(request.privacy, LocalDP) and bool(request.privacy.max_participations)
        turn, over_selection = self._asker.timeline.turn, float(request.over_selection)
        return Intake(turn, over_selection, invitees, request.eligible, counts_seats=counts_seats)

    def _check_supply(self, request: Request, pool: list[int] | None, goal: int, seats: int = 0) -> None:
        if request.eligible:
            timeline, population = self._asker.timeline, len(pool or self._asker.fleet.names)
            rounds = timeline.round - 1 + timeline.rounds_left if timeline.round else 1
            check_supply(request.eligible, max(population, goal), goal, rounds, seats)

    def _among_eligible(self, request: Request, question: Question, pool: list[int] | None) -> Question:
        assert request.eligible
        everyone, charged = range(len(self._asker.fleet.names)), self._ledger.participations if request.privacy else {}
        goal = len(question.cohort.members)
        members, objections = self._selection.choose(question, request.eligible, pool or everyone, goal, (), charged)
        minimum = max(request.min_clients or math.ceil(len(members) / 2), request.fewest)
        if len(members) < minimum:
            raise RoundFailed(
                f"{question.moment} failed: {len(members)} clients are eligible, and the minimum is {minimum}. "
                f"Ruled out: {objections}"
            )
        self._selection.record(members)
        return replace(question, cohort=Cohort(members, minimum))

    def _charge(self, request: Request, question: Question) -> "PrivateExchange":
        from covey.federated.privacy.exchange import PrivateExchange  # which needs `cryptography`

        private = PrivateExchange(self._asker, self._ledger, request, question)
        self._asker.timeline.metrics |= private.metrics
        return private

    def _add_up(
        self, request: Request, question: Question, bound: float | None = None
    ) -> tuple[Gathered, dict[int, bytes]]:
        if not request.secure:
            tally = self._asker.tally(question)
            return tally.gather(question.aggregate), tally.versions
        from covey.federated.secure.server import SecureExchange  # which needs `cryptography`

        options = request.secure if isinstance(request.secure, SecureAggregation) else SecureAggregation()
        return SecureExchange(self._asker, question, options, bound).gather()

    def _check_coins(self, request: Request) -> None:
        """A secure sum of one client fails, and a failure that depends on who was drawn would tell of it."""
        rate, count = request.rate, len(self._asker.fleet.names)
        if request.secure and request.privacy and 0 < rate < 1:
            chance = (1 - rate) ** count + count * rate * (1 - rate) ** (count - 1)
            if chance > request.privacy.delta:
                raise UsageError(
                    f"with CentralDP, fraction={rate:g} tosses a coin for each of {count} clients, and with a chance "
                    f"of {chance:.2g} draws too few for secure aggregation. Raise it, or give a count with clients="
                )

    def _note_kind(self, request: Request) -> None:
        if (private := request.privacy is not None) not in self._kinds:
            self._kinds.add(private)
            if len(self._kinds) == 2:
                logger.warning("this run gathers both with and without privacy=; epsilon covers only the former")

    def _visit(self, place: str) -> str:
        self._visits[place] += 1
        return f"{place}/{self._visits[place]}"


def _has_values(gathered: Gathered) -> bool:
    if isinstance(gathered.value, Results):
        return any(reply.update for reply in gathered.value.replies.values())
    return gathered.value is not None
