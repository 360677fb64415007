"""Carries out `run.gather` and `run.stream`, inside secure aggregation and privacy where the options ask for them."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.core.console.tracebacks import call_site
from covey.core.errors import UsageError
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.aggregate.spool import Spool
from covey.federated.eligibility import check_supply
from covey.federated.exchange import cohort
from covey.federated.exchange.privacy_options import CentralDP, LocalDP
from covey.federated.exchange.request import GatherRequest
from covey.federated.exchange.secure_options import SecureAggregation
from covey.federated.exchange.selection import CohortSelector, requirements_of
from covey.federated.exchange.sending import CallSender, CohortCall
from covey.federated.exchange.stalled import StallWatch
from covey.federated.exchange.stream import Stream, StreamOptions
from covey.federated.fleet import Cohort, Intake, Sampling
from covey.federated.journal import replay
from covey.federated.journal.participation import ONLY_METRICS, OUTSIDE_ROUNDS
from covey.federated.journal.run_folder import ResumeRefused, writing
from covey.federated.journal.timeline import Disclosure
from covey.federated.position import RunPosition
from covey.federated.privacy.ledger import PrivacyLedger
from covey.federated.sites import Roster

if TYPE_CHECKING:
    from covey.federated.privacy.exchange import PrivateExchange

logger = logging.getLogger("covey")

_STREAMED_BY_DEFAULT = 10


class Gatherer:
    """Takes each request of one run from its options to its outcome: cohort, privacy charge, exchange, bookkeeping."""

    def __init__(self, sender: CallSender, seed: int) -> None:
        self._ledger = PrivacyLedger(sender.folder, sender.fleet.names)
        sender.commits.privacy_spent = self._ledger.metrics
        self._sender = sender
        self._seed = seed
        self._selection = CohortSelector(sender)
        self._stalls = StallWatch(sender.commits.held)
        self._stream: Stream | None = None
        self._loop = 0
        self._visits: Counter[str] = Counter()

    def gather(self, request: GatherRequest, position: RunPosition) -> Gathered:
        """Run one synchronous exchange. Outside a round, a resumed run gets the journaled outcome instead."""
        sender = self._sender
        if isinstance(request.clients, Iterator):
            request = replace(request, clients=list(request.clients))
        drawn = self.draw(position, request.clients, request.fraction, request.min_clients)
        sampling = sender.fleet.sampling(request.is_named, bool(request.eligible))
        if sampling in (Sampling.ELIGIBLE, Sampling.FIRST_COME):  # no coin is tossed for them
            clients = request.clients if request.is_named else len(drawn.members)
            request = replace(request.with_one_cap(), clients=clients, fraction=None)
        self._check_coins(request)
        call = request.cohort_call(position, drawn)  # under central privacy, its cohort is drawn again in secret

        # Outside a round there is no commit to skip by, so the outcome itself is journaled.
        key = None if position.round else self._visit(f"{position.loop}/{request.call.task}/{call_site()}")
        kept = sender.folder.journal.exchange(key) if key else None
        if kept:
            if not request.privacy:  # format 2 kept no record of it
                self._record_unprotected(call, drawn.members if request.is_named else None)
            return replay.load(kept)

        pool = drawn.members if request.is_named else None
        intake, goal = self._intake(request, pool), len(drawn.members)
        self._check_supply(request, pool, goal, sender.fleet.seats(goal, intake) if intake.counts_seats else 0)
        call = replace(call, sampling=sampling, intake=intake)
        if sampling is Sampling.ELIGIBLE:
            call = self._among_eligible(request, call, pool)
        if not request.privacy:
            self._record_unprotected(call, _known_members(call))
        with self._counting_failures(call):
            gathered, versions = self._carry_out(request, call)
        gathered = request.narrowed(gathered, call)
        self._stalls.check(request.call, position, gathered.value)
        self._count(request, call, gathered)
        sender.commits.accept(versions)
        if key:
            with writing(sender.folder.path):
                spool = replay.save(gathered, Spool(sender.folder.journal.spools))
            sender.commits.remember(key, spool)
        return gathered

    def stream(self, request: GatherRequest, position: RunPosition, options: StreamOptions) -> Gathered:
        """Run one round of the loop's stream, which starts with the first such round."""
        request.check_for_stream()
        if not position.round:
            raise UsageError("stream() goes inside a run.rounds() loop, since its tasks outlast the round")
        guard = self._sender.commits.guard
        if guard and guard.is_replaying:
            raise ResumeRefused(
                f"{position} was played again to resume the run, and has streamed more than it did then"
            )
        fleet = self._sender.fleet
        named = cohort.named(fleet.names, request.clients) if isinstance(request.clients, Iterable) else None
        pool, count = named or range(len(fleet.names)), None if named else request.clients
        if count is None and request.fraction is None:
            present = len(named) if named else fleet.expected
            count = min(_STREAMED_BY_DEFAULT, options.concurrency, present)
        # Only its size and its minimum count.
        if named:
            drawn = cohort.choose(Roster(len(named)), position, count, request.fraction, request.min_clients)
        else:
            drawn = self.draw(position, count, request.fraction, request.min_clients)
        call, wanted = request.cohort_call(position, drawn), len(drawn.members)
        self._check_supply(request, named, wanted)
        sampling = fleet.sampling(request.is_named, bool(request.eligible))
        call = replace(call, sampling=sampling, intake=self._intake(request, named))
        if request.privacy:
            private = self._charge(request, call, named, is_streamed=True)
        else:
            private = None
            self._record_unprotected(call, named)
        self._stream = self._stream or Stream(self._sender, self._seed)
        feed = self._stream.feed
        eligible = request.eligible if sampling is Sampling.ELIGIBLE else None
        if eligible:
            pool, _ = self._selection.choose(call, eligible, pool, options.concurrency + wanted, feed.busy)
        with self._counting_failures(call):
            gathered = self._stream.gather(private.locally() if private else call, pool, options)
        self._count(request, call, gathered, feed.overtaken)
        if eligible:
            self._selection.record(gathered.clients)
        return request.narrowed(private.released(gathered) if private else gathered, call)

    def draw(self, position: RunPosition, clients: Any, fraction: float | None, min_clients: int | None) -> Cohort:
        """The cohort that these options of `gather` ask for, as the fleet forms it."""
        return self._sender.fleet.draw(self._sender, position, clients, fraction, min_clients)

    def may_play(self, loop: int, round: int) -> bool:
        """Whether the privacy budget covers this round. If so, a stream that a crash has cut off is resumed."""
        resumes_stream = loop != self._loop and Stream.is_under_way(self._sender)
        objection = self._ledger.objection_to_round(loop, round, resumes_stream)
        if objection:
            logger.warning("the privacy budget is spent, so the loop ends before round %d: %s", round, objection)
            return False
        # Before any other exchange, which would tell the coordinator that a resumed run's flights are over.
        if resumes_stream:
            self._ledger.pay_for_flights(loop, round)
            self._stream = Stream(self._sender, self._seed)
        self._loop = loop
        return True

    def end_loop(self) -> None:
        """Close the loop's stream, if it has one."""
        if self._stream:
            self._stream.feed.close()
        self._stream = None

    def _carry_out(self, request: GatherRequest, call: CohortCall) -> tuple[Gathered, dict[int, bytes]]:
        if request.privacy is None:
            return self._add_up(request, call)
        private = self._charge(request, call, _known_members(call))
        if isinstance(request.privacy, CentralDP):
            gathered, versions = private.centrally(lambda asked, bound: self._add_up(request, asked, bound))
        else:
            gathered, versions = private.ask_locally(lambda asked: self._add_up(request, asked))
        return private.released(gathered), versions

    def _count(
        self, request: GatherRequest, call: CohortCall, gathered: Gathered, overtaken: Iterable[int] = ()
    ) -> None:
        """Record who took part. Under central privacy `gathered` names no clients, so nothing is counted."""
        task = call.task if _has_values(gathered) else ONLY_METRICS
        task = task if call.position.round else OUTSIDE_ROUNDS
        excused = request.min_clients is not None or bool(request.eligible and request.eligible.min_examples)
        self._sender.participation.count(gathered.clients, gathered.failures, task=task, excused=excused)
        if not excused:
            self._sender.participation.expect(overtaken, task)

    @contextmanager
    def _counting_failures(self, call: CohortCall) -> Iterator[None]:
        try:
            yield
        except RoundFailed as error:  # an app that goes on after this has chosen to do without those clients
            if call.disclosure is not Disclosure.NOTHING:
                self._sender.participation.count((), error.failures, excused=True)
            raise

    def _intake(self, request: GatherRequest, invitees: list[int] | None) -> Intake:
        # Local privacy holds against the coordinator too, which may receive a report that comes too late to be used.
        counts_seats = isinstance(request.privacy, LocalDP) and bool(request.privacy.max_participations)
        turn, over_selection = self._sender.commits.turn, float(request.over_selection)
        requirements = requirements_of(request.eligible) if request.eligible else None
        return Intake(turn, over_selection, invitees, requirements, counts_seats=counts_seats)

    def _check_supply(self, request: GatherRequest, pool: list[int] | None, goal: int, seats: int = 0) -> None:
        if request.eligible:
            commits, population = self._sender.commits, len(pool or self._sender.fleet.names)
            rounds = commits.round - 1 + commits.rounds_left if commits.round else 1
            check_supply(request.eligible, max(population, goal), goal, rounds, seats)

    def _among_eligible(self, request: GatherRequest, call: CohortCall, pool: list[int] | None) -> CohortCall:
        assert request.eligible
        everyone, charged = range(len(self._sender.fleet.names)), self._ledger.participations if request.privacy else {}
        goal = len(call.cohort.members)
        members, objections = self._selection.choose(call, request.eligible, pool or everyone, goal, (), charged)
        minimum = max(request.min_clients or math.ceil(len(members) / 2), request.fewest)
        if len(members) < minimum:
            raise RoundFailed(
                f"{call.position} failed: {len(members)} clients are eligible, and the minimum is {minimum}. "
                f"Ruled out: {objections}"
            )
        self._selection.record(members)
        return replace(call, cohort=Cohort(members, minimum))

    def _charge(
        self, request: GatherRequest, call: CohortCall, clients: Sequence[int] | None, is_streamed: bool = False
    ) -> "PrivateExchange":
        """Charge the privacy ledger. `clients` are all that may be asked, or None if anyone may."""
        from covey.federated.privacy.exchange import PrivateExchange  # which needs `cryptography`

        private = PrivateExchange(self._sender, self._ledger, request, call, clients, is_streamed)
        self._sender.commits.metrics |= private.metrics
        return private

    def _record_unprotected(self, call: CohortCall, clients: Sequence[int] | None) -> None:
        coverage = self._ledger.coverage
        coverage.record(call.task, clients, is_private=False)
        if coverage.why_no_epsilon:
            self._sender.commits.metrics |= self._ledger.metrics()

    def _add_up(
        self, request: GatherRequest, call: CohortCall, bound: float | None = None
    ) -> tuple[Gathered, dict[int, bytes]]:
        if not request.secure:
            tally = self._sender.tally(call)
            return tally.gather(call.aggregate), tally.versions
        from covey.federated.secure.server import SecureExchange  # which needs `cryptography`

        options = request.secure if isinstance(request.secure, SecureAggregation) else SecureAggregation()
        return SecureExchange(self._sender, call, options, bound, request.min_clients).gather()

    def _check_coins(self, request: GatherRequest) -> None:
        """Refuse Poisson sampling that may draw too few clients for secure aggregation.

        A secure sum of one client fails, and a failure that depends on who was drawn would tell of it.
        """
        rate, count = request.rate, len(self._sender.fleet.names)
        if request.secure and request.privacy and 0 < rate < 1:
            chance = (1 - rate) ** count + count * rate * (1 - rate) ** (count - 1)
            if chance > request.privacy.delta:
                raise UsageError(
                    f"with CentralDP, fraction={rate:g} tosses a coin for each of {count} clients, and with a chance "
                    f"of {chance:.2g} draws too few for secure aggregation. Raise it, or give a count with clients="
                )

    def _visit(self, place: str) -> str:
        self._visits[place] += 1
        return f"{place}/{self._visits[place]}"


def _known_members(call: CohortCall) -> Sequence[int] | None:
    """The clients that a gather may ask, unless that is anyone."""
    if call.sampling in (Sampling.NAMED, Sampling.ELIGIBLE):
        return call.cohort.members
    return call.intake.invitees


def _has_values(gathered: Gathered) -> bool:
    if isinstance(gathered.value, Results):
        return any(reply.update for reply in gathered.value.replies.values())
    return gathered.value is not None
