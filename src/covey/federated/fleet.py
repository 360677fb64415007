"""The Fleet seam: hand a call to clients, and get their results back.

`Fleet`, at the end of this module, is all that a run knows about its clients. What comes before it are the records
that cross the seam. The implementations are in `fleets/`, and all pass `tests/federated/fleets/test_contract.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from covey.core.values.arrays import Array
from covey.core.values.nested import Value, Where
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.sums import Summation
from covey.federated.position import RunPosition

# A round asks no more clients after so many failures for each result that it wants: the task is broken.
FAILURES_FOR_EACH = 20
TWO_WRITERS = "changed client.state while another of its tasks did so too; in a stream, let only one task write it"


class Cohort(NamedTuple):
    """The clients of one exchange, and how many of them must answer."""

    members: list[int]  # sorted. Under `Sampling.FIRST_COME` only their number counts
    minimum: int


class Sampling(Enum):
    """How a cohort's members are decided, which is what privacy accounting needs to know."""

    RANDOM = auto()  # the server draws them from all clients, and may do so in secret
    NAMED = auto()  # the app has listed them
    ELIGIBLE = auto()  # the server picks them among those that meet an `Eligibility`
    FIRST_COME = auto()  # whoever answers first. The fleet enforces the `Intake`, with its cap on participations


class Requirements(NamedTuple):
    """An `Eligibility` as plain data, for a fleet that enforces it itself."""

    min_examples: int
    min_separation: int
    max_participations: int | None
    collection: str | None
    within: float | None  # seconds
    screening: tuple[str, Value] | None  # the task that says whether a client takes part, and its arguments


@dataclass(frozen=True)
class Intake:
    """Who may take a call under `Sampling.FIRST_COME`. A fleet that calls the cohort's members has no use for it."""

    turn: int = 0  # the round, counted over all loops
    over_selection: float = 1
    invitees: Sequence[int] | None = None  # anybody, if None
    requirements: Requirements | None = None
    stage: int = 1  # of a secure exchange
    has_sequel: bool = False  # those who answer will be asked more, and should stay
    counts_seats: bool = False  # as participations, where otherwise only accepted reports do


@dataclass(frozen=True)
class ExchangeTerms:
    """The settings that all clients of one exchange share: the task, what its results must look like, the deadline."""

    task: str
    position: RunPosition
    cohort_size: int
    like: Layout | None
    summation: Summation | None
    wants_layout: bool
    deadline: float | None
    spool: Path
    timed: bool = True  # it runs the app's task, and is not just a later stage of a protocol
    by_hand: bool = False  # values come in the replies, for a caller that keeps them all in memory anyway
    is_secret: bool = False  # under central privacy: nobody is told who was asked, and no update outlasts the exchange


@dataclass(frozen=True)
class Exchange:
    """One call as a fleet sends it: its terms and arguments, and the clients with their states."""

    terms: ExchangeTerms
    arguments: Value  # (args, kwargs), and then the transform chain if there is one
    groups: Sequence[Sequence[int]]  # the sorted cohort, cut into the runs that are summed apart
    versions: Mapping[int, bytes]  # the client state to start from; opaque, and absent when empty
    minimum: int  # of good replies, without which the exchange fails
    commit_id: str  # names the run's last commit
    parcels: Mapping[int, bytes] = field(default_factory=dict)  # what goes to one client alone


class Flight(NamedTuple):
    """One client's task that was started without waiting for it. In a stream, it may outlast its round."""

    client: int
    exchange: Exchange  # its groups are empty
    launched: float  # in virtual time


class Subtotal(Protocol):
    """The partial sum, in cohort order, of those values of one group that have a certain layout.

    Outliers are not in it.
    """

    layout: Layout

    def take(self) -> tuple[Mapping[Where, Array], float]:
        """Hand over its arrays and its scale, which are valid until the next delivery."""


@dataclass(frozen=True)
class Delivery:
    """Some replies that have come back together, perhaps with their group's sum."""

    replies: Sequence[Reply]
    subtotal: Subtotal | None = None  # if given, the replies are the last of one group


class StreamRound(NamedTuple):
    """What one round of a stream wants from its feed."""

    number: int  # of the round's call in the stream
    exchange: Exchange  # without groups or versions. Its `cohort_size` is how many good results make the round
    intake: Intake
    pool: Sequence[int]  # the clients that may be called
    concurrency: int
    max_staleness: int


class RunRecords(Protocol):
    """What a fleet may read from the run, and write to its journal."""

    @property
    def commit_id(self) -> str:
        """The name of the run's last commit."""

    def versions(self, clients: Sequence[int] | None) -> dict[int, bytes]:
        """The versions of the states that these clients start from, or with None all that there are."""

    def groups(self, clients: Sequence[int]) -> Sequence[Sequence[int]]:
        """Cut sorted clients into the groups that are summed apart."""

    def once(self, purpose: Value, find: Callable[[], Value]) -> Value:
        """Seal what `find` returns, so that the same comes back if the round is played again."""

    def arrivals(self, position: RunPosition) -> Collection[int]:
        """The clients that `record_arrivals` was given at this position, in their order."""

    def record_arrivals(self, position: RunPosition, staleness: Mapping[int, int]) -> None:
        """Write to the journal that these clients of a stream have come back, in this order."""


class StreamFeed(ABC):
    """A fleet's side of one stream: it keeps clients at work, and hands each round the results that have come."""

    @property
    def busy(self) -> Collection[int]:
        """The clients that are known to be at work."""
        return ()

    @property
    def overtaken(self) -> Collection[int]:
        """The busy clients whose task is older than one that has come back."""
        return ()

    def give_up(self, before: int) -> list[int]:
        """Stop the tasks of calls with a number below `before`, and return their clients as far as they are known."""
        return []

    @abstractmethod
    def arrivals(self, round: StreamRound) -> Iterator[tuple[Reply, int]]:
        """Yield the round's replies, one at most for a client, each with the number of the call that it answers."""

    @abstractmethod
    def checkpoint(self) -> tuple[Collection[int], dict[str, Any]]:
        """The numbers of the calls that are still needed, and the JSON that `Fleet.feed` needs on resume."""

    @abstractmethod
    def close(self) -> None:
        """Give up the tasks that are left, as the loop has ended."""


class TaskExecutor(Protocol):
    """Runs the tasks of given clients: in this process, in a pool of workers, on Ray or on nodes."""

    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        """Deliver exactly one reply for each client of the cohort, in any order.

        A task whose worker is lost is run again, twice at most. Closing the generator abandons the rest.
        """

    def forget(self, versions: Iterable[bytes]) -> None:
        """Release these client states, from which no call will start again."""


class ClientCaller(TaskExecutor, Protocol):
    """Calls clients by their index, and either waits for them (`exchange`) or lets them work (`launch`)."""

    def launch(self, flights: Sequence[Flight], commit_id: str) -> None:
        """Start tasks without waiting for them. A client has one flight at most. `commit_id` names the last commit."""

    def recall(self, clients: Iterable[int]) -> None:
        """Give up these clients' flights."""

    def poll(self, clients: Sequence[int], seconds: float, patient: bool = False) -> list[int]:
        """Return some of these clients whose flights have ended, the earliest first. Wait up to `seconds` for one.

        A flight whose node is gone has ended, unless the caller is `patient`.
        """

    def land(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        """As `exchange`, for flights of one call that have ended."""


class Fleet(ABC):
    """The clients of a run: simulated ones, nodes or devices.

    The code above never asks which kind it has. Fleets differ in how they form a cohort and how they feed a stream,
    and the attributes here say what else a caller can count on.
    """

    names: Sequence[str]  # of the clients, by index
    expected: int  # how many clients the run was started for
    now: float | None = None  # seconds of virtual time; None where there is no such clock
    is_remote: bool  # tasks run on their owners' machines, even while nobody waits, and no result is taken on trust
    may_grow: bool = False  # clients may enrol during the run, and are then added to `names`

    @property
    def caller(self) -> ClientCaller | None:
        """For a program that addresses each client itself, as a Flower app does. None if clients cannot be called."""
        return None

    @abstractmethod
    def sampling(self, is_named: bool, has_eligibility: bool) -> Sampling:
        """How the members are decided of a cohort that the app has listed or not, with an `Eligibility` or not."""

    @abstractmethod
    def draw(
        self,
        run: RunRecords,
        position: RunPosition,
        clients: int | Iterable[str | int] | None,
        fraction: float | None,
        min_clients: int | None,
    ) -> Cohort:
        """Form the cohort that these options of `gather` ask for, or raise `UsageError`."""

    @abstractmethod
    def seats(self, goal: int, intake: Intake) -> int:
        """How many clients are given a task of which `goal` results are wanted."""

    @abstractmethod
    def send(
        self, run: RunRecords, exchange: Exchange, members: Sequence[int], intake: Intake
    ) -> tuple[Exchange, Generator[Delivery, None, None]]:
        """Send a call to a cohort. `exchange` has no groups or versions yet: they depend on who takes part.

        Return it with the groups in which to sum the replies, and the replies, one at most for a client. The tasks
        may start only when those are read.
        """

    @abstractmethod
    def feed(self, run: RunRecords, calls: Mapping[int, Exchange], saved: Mapping[str, Any]) -> StreamFeed:
        """Start a stream's feed, or resume it from what its last `checkpoint` has `saved`.

        `calls` are the stream's calls by number. The stream keeps that mapping up to date.
        """

    @abstractmethod
    def forget(self, versions: Iterable[bytes]) -> None:
        """Release these client states, from which no call will start again."""

    @abstractmethod
    def erase_updates(self) -> None:
        """Delete the updates of the secret exchanges so far, which are over, wherever they have waited."""

    def seconds_for(self, clients: Sequence[int], terms: ExchangeTerms) -> float:
        """The virtual time that an exchange with these clients would take."""
        return 0.0
