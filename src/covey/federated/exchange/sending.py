"""Sending one call to a cohort, and sealing the outcomes that must never be asked for twice."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from covey.core.values import codec
from covey.core.values.memory import ReusedMemory
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.gathered import RoundFailed
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.spool import Spool
from covey.federated.aggregate.sums import Summation
from covey.federated.exchange.fold import cut
from covey.federated.exchange.tally import Aggregate, Tally
from covey.federated.fleet import Cohort, Delivery, Exchange, ExchangeTerms, Fleet, Intake, Sampling
from covey.federated.journal.commits import CommitTracker
from covey.federated.journal.participation import Participation
from covey.federated.journal.run_folder import RunFolder, writing
from covey.federated.journal.timeline import Disclosure, TimelineWriter
from covey.federated.position import RunPosition
from covey.federated.task import Call
from covey.federated.transforms.chain import TransformChain

_NO_GROUPS = (1 << 62, 1, 1)


@dataclass(frozen=True)
class CohortCall:
    """A task's call together with all that one exchange adds to it: cohort, transforms, aggregate and deadline."""

    call: Call
    chain: TransformChain
    position: RunPosition
    cohort: Cohort
    like: Layout | None  # of the results, once they have been received
    aggregate: Aggregate
    deadline: float | None
    parcels: Mapping[int, bytes] = field(default_factory=dict)
    timed: bool = True
    quiet: bool = False  # failures cost nothing, so they are not worth a warning
    sampling: Sampling = Sampling.RANDOM
    intake: Intake = field(default_factory=Intake)
    disclosure: Disclosure = Disclosure.NOTHING
    is_secret: bool = False  # as in `ExchangeTerms`

    @property
    def task(self) -> str:
        """The name of the task."""
        return self.call.task

    @cached_property
    def arguments(self) -> Value:
        """What clients are sent: the task's arguments, with the transform chain if there is one."""
        return self.chain.around(self.call.args, self.call.kwargs)


class CallSender:
    """Sends a run's calls to its fleet, and seals outcomes in the journal. It is the fleet's `RunRecords`."""

    def __init__(self, fleet: Fleet, folder: RunFolder, commits: CommitTracker, grouping: Sequence[int]) -> None:
        self.fleet = fleet
        self.folder = folder
        self.commits = commits
        self.timeline = TimelineWriter(folder.path, fleet.names)
        self.participation = Participation(commits, fleet.names)
        self._grouping = grouping
        self._totals = ReusedMemory()
        self._secret_spools: list[Spool] = []
        self._sealed: list[str] | None = None  # the keys of the seals that `once_in_secret` has seen

    @cached_property
    def secret(self) -> bytes:
        """The run's secret, from which noise, masks and private cohorts derive. The first use writes it to disk."""
        with writing(self.folder.path):
            return self.folder.journal.secret()

    @property
    def commit_id(self) -> str:
        """The name of the run's last commit."""
        return self.commits.commit_id

    def versions(self, clients: Sequence[int] | None) -> dict[int, bytes]:
        """The versions of the states that these clients start from, or with None all that there are."""
        return self.commits.versions(clients)

    def groups(self, clients: Sequence[int]) -> Sequence[Sequence[int]]:
        """Cut sorted clients into the groups that are summed apart."""
        return cut(clients, self._grouping)

    def arrivals(self, position: RunPosition) -> Collection[int]:
        """The clients of a stream that had come back at this position before a crash, in their order."""
        return self.folder.journal.arrivals(position)

    def record_arrivals(self, position: RunPosition, staleness: Mapping[int, int]) -> None:
        """Write to the journal that these clients of a stream have come back, in this order."""
        with writing(self.folder.path):
            self.folder.journal.arrive(position, staleness)

    def terms(self, call: CohortCall, spool: Spool) -> ExchangeTerms:
        """The terms of an exchange for this call, whose results wait in `spool`."""
        summation = call.aggregate if isinstance(call.aggregate, Summation) else None
        wants_layout = call.like is not None or not isinstance(call.aggregate, Collect)
        task, position, like = call.task, call.position, call.like
        size, deadline = len(call.cohort.members), call.deadline
        terms = ExchangeTerms(task, position, size, like, summation, wants_layout, deadline, spool.path, call.timed)
        return replace(terms, is_secret=True) if call.is_secret else terms

    def exchange(self, call: CohortCall, spool: Spool) -> Exchange:
        """The call as a fleet takes it. The fleet adds the groups and the versions, which depend on who takes part."""
        terms, minimum = self.terms(call, spool), call.cohort.minimum
        return Exchange(terms, call.arguments, (), {}, minimum, self.commit_id, call.parcels)

    def tally(self, call: CohortCall) -> Tally:
        """Send the call, and return the tally of its replies. The tasks may start only when that gathers."""
        spool = Spool(self.folder.journal.spools)
        if call.is_secret:
            self._secret_spools.append(spool)
        exchange = self.exchange(call, spool)
        exchange, deliveries = self.fleet.send(self, exchange, call.cohort.members, call.intake)
        return self._tally(call, exchange, deliveries, spool)

    def tally_of(self, call: CohortCall, replies: Sequence[Reply], spool: Spool) -> Tally:
        """The tally of a stream's replies, which are here already. The good ones are summed in one group."""
        groups = cut(sorted(reply.client for reply in replies if not reply.failure), _NO_GROUPS)
        exchange = replace(self.exchange(call, spool), groups=groups)
        return self._tally(call, exchange, (Delivery([reply]) for reply in replies), spool)

    def _tally(
        self, call: CohortCall, exchange: Exchange, deliveries: Generator[Delivery, None, None], spool: Spool
    ) -> Tally:
        def record(replies: Collection[Reply]) -> None:
            if call.is_secret:
                self.timeline.record_in_secret(str(call.position), replies)
            # A later stage of a protocol is worth a line only if it has lost somebody.
            elif call.timed or any(reply.failure for reply in replies):
                task = call.task if call.timed else f"{call.task}, a later stage"
                self.timeline.record(call.position[1:], task, replies, call.disclosure)

        return Tally(self.fleet, exchange, deliveries, spool, self._totals, record, call.quiet)

    def key(self, *purpose: Value) -> str:
        """A journal key for something that happens between the last commit and the next."""
        return codec.digest((self.commits.commit_id, purpose)).hex()

    def once(self, purpose: Value, find: Callable[[], Value]) -> Value:
        """Seal what `find` gives before anything can act on it. If the round is played again, that comes back."""
        journal, key = self.folder.journal, self.key(purpose)
        if self._sealed is not None:
            self._sealed.append(key)
        sealed = journal.sealed(key)
        if sealed:
            found, self.fleet.now = sealed
            return found
        found = find()
        with writing(self.folder.path):
            journal.seal(key, (found, self.fleet.now))
        return found

    def once_in_secret(self, purpose: Value, find: Callable[[], Value]) -> Value:
        """As `once`, for secret exchanges. When they are over, only what `find` has made of them is left on disk."""
        self._sealed = keys = list[str]()
        try:
            found = self.once(purpose, find)
        except RoundFailed as error:
            self._erase_updates()
            raise RoundFailed(str(error)) from None  # without its `failures`, which name clients
        finally:
            self._sealed = None
        self._erase_updates()
        for key in keys[1:]:  # the stages of secure aggregation, the last of which is the sum without noise
            self.folder.journal.unseal(key)
        return found

    def _erase_updates(self) -> None:
        while self._secret_spools:
            self._secret_spools.pop().delete()
        with writing(self.folder.path):
            self.folder.journal.erase_held_results()
        self.fleet.erase_updates()

    def is_sealed(self, purpose: Value) -> bool:
        """Whether `once` has an outcome for this purpose since the last commit."""
        return self.folder.journal.is_sealed(self.key(purpose))

    def forget(self, purpose: Value) -> None:
        """Drop what `once` has sealed for this purpose, so that it is found anew."""
        self.folder.journal.unseal(self.key(purpose))
