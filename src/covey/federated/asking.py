"""Putting one question to a cohort, and keeping the answers that must never be asked for twice."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from covey.core import codec
from covey.core.memory import ReusedMemory
from covey.core.values import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.fold import cut
from covey.federated.aggregate.sums import Summation
from covey.federated.attendance import Attendance, Disclosure
from covey.federated.cohort import Cohort
from covey.federated.fleet import Delivery, Exchange, Fleet, Reply, Terms
from covey.federated.folder import RunFolder, writing
from covey.federated.intake import Intake, OpenFleet
from covey.federated.layout import Layout
from covey.federated.moment import Moment
from covey.federated.participation import Participation
from covey.federated.spool import Spool
from covey.federated.tally import Aggregate, Tally
from covey.federated.task import Call
from covey.federated.timeline import Timeline
from covey.federated.wrapping import Wrapping


@dataclass(frozen=True)
class Question:
    call: Call
    wrapping: Wrapping
    moment: Moment
    cohort: Cohort
    like: Layout | None  # of the results, once they have been received
    aggregate: Aggregate
    deadline: float | None
    parcels: Mapping[int, bytes] = field(default_factory=dict)
    timed: bool = True
    quiet: bool = False  # failures cost nothing, so they are not worth a warning
    intake: Intake | None = None  # on an open fleet, where the cohort only says how many are wanted
    disclosure: Disclosure = Disclosure.NOTHING

    @cached_property
    def arguments(self) -> Value:
        return self.wrapping.around(self.call.args, self.call.kwargs)


class Asker:
    def __init__(
        self, fleet: Fleet | OpenFleet, folder: RunFolder, timeline: Timeline, grouping: Sequence[int]
    ) -> None:
        self.fleet = fleet
        self.folder = folder
        self.timeline = timeline
        self.attendance = Attendance(folder.path, fleet.names)
        self.participation = Participation(timeline, fleet.names)
        self._grouping = grouping
        self._totals = ReusedMemory()

    @cached_property
    def secret(self) -> bytes:
        with writing(self.folder.path):
            return self.folder.journal.secret()

    def terms(self, question: Question, spool: Spool) -> Terms:
        summation = question.aggregate if isinstance(question.aggregate, Summation) else None
        wants_layout = question.like is not None or not isinstance(question.aggregate, Collect)
        task, moment, like = question.call.task, question.moment, question.like
        size, deadline = len(question.cohort.members), question.deadline
        return Terms(task, moment, size, like, summation, wants_layout, deadline, spool.path, question.timed)

    def exchange(self, question: Question, spool: Spool) -> Exchange:
        members, minimum = question.cohort
        groups = () if question.intake else cut(members, self._grouping)
        terms, versions = self.terms(question, spool), self.timeline.versions(None if question.intake else members)
        return Exchange(terms, question.arguments, groups, versions, minimum, self.timeline.epoch, question.parcels)

    def tally(self, question: Question) -> Tally:
        """A closed fleet is sent nothing until the tally gathers."""
        spool = Spool(self.folder.journal.spools)
        exchange = self.exchange(question, spool)
        if isinstance(self.fleet, OpenFleet):
            assert question.intake
            replies = [arrival.reply for arrival in self.fleet.recruit(exchange, question.intake).arrivals]
            return self.tally_of(question, replies, spool, self._grouping)
        return self._tally(question, exchange, self.fleet.exchange(exchange), spool)

    def tally_of(self, question: Question, replies: Sequence[Reply], spool: Spool, grouping: Sequence[int]) -> Tally:
        """For replies that are here already. They are added up as if just the good ones had been asked."""
        groups = cut(sorted(reply.client for reply in replies if not reply.failure), grouping)
        terms, minimum = self.terms(question, spool), question.cohort.minimum
        exchange = Exchange(terms, question.arguments, groups, {}, minimum, self.timeline.epoch)
        return self._tally(question, exchange, (Delivery([reply]) for reply in replies), spool)

    def _tally(
        self, question: Question, exchange: Exchange, deliveries: Generator[Delivery, None, None], spool: Spool
    ) -> Tally:
        def witness(replies: Collection[Reply]) -> None:
            # A later stage of a protocol is worth a line only if it has lost somebody.
            if question.timed or any(reply.failure for reply in replies):
                task = question.call.task if question.timed else f"{question.call.task}, a later stage"
                self.attendance.record(question.moment[1:], task, replies, question.disclosure)

        return Tally(self.fleet, exchange, deliveries, spool, self._totals, witness, question.quiet)

    def key(self, *purpose: Value) -> str:
        """Names something that happens between the last commit and the next."""
        return codec.digest((self.timeline.epoch, purpose)).hex()

    def once(self, purpose: Value, find: Callable[[], Value]) -> Value:
        """Seal what `find` gives before anything can act on it. If the round is played again, that comes back."""
        journal, key = self.folder.journal, self.key(purpose)
        if sealed := journal.sealed(key):
            found, self.fleet.now = sealed
            return found
        found = find()
        with writing(self.folder.path):
            journal.seal(key, (found, self.fleet.now))
        return found

    def forget(self, purpose: Value) -> None:
        self.folder.journal.unseal(self.key(purpose))
