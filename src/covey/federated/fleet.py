"""The Fleet seam: hand a call to clients, get their results back. `Run` knows nothing else about them."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from covey.core.arrays import Array
from covey.core.values import Value, Where
from covey.federated.aggregate.sums import Summation
from covey.federated.layout import Layout
from covey.federated.moment import Moment

# A round asks no more clients after so many failures for each result that it wants: the task is broken.
FAILURES_FOR_EACH = 20


@dataclass(frozen=True)
class Terms:
    """What holds for every client of one exchange."""

    task: str
    moment: Moment
    cohort_size: int
    like: Layout | None
    summation: Summation | None
    wants_layout: bool
    deadline: float | None
    spool: Path
    timed: bool = True  # it runs the app's task, and is not just a later stage of a protocol
    by_hand: bool = False  # values come in the replies, for a caller that keeps them all in memory anyway


@dataclass(frozen=True)
class Exchange:
    terms: Terms
    arguments: Value  # (args, kwargs), and then the wrapping if there is one
    groups: Sequence[Sequence[int]]  # the sorted cohort, cut into the runs that are summed apart
    versions: Mapping[int, bytes]  # the client state to start from; opaque, and absent when empty
    minimum: int  # of good replies, without which the exchange fails
    epoch: str  # names the run's last commit
    parcels: Mapping[int, bytes] = field(default_factory=dict)  # what goes to one client alone


class Flight(NamedTuple):
    """One client's task in a stream, which may outlast the round that launched it."""

    client: int
    exchange: Exchange  # its groups are empty
    launched: float  # in virtual time


class Reply(NamedTuple):
    """One client's answer, already checked. It has a `failure`, or else the fields below that."""

    client: int
    failure: str | None = None
    traceback: str | None = None
    weight: float = 0
    metrics: dict[str, Any] = {}  # noqa: RUF012
    layout: Layout | None = None  # given where the terms want one and have no `like`
    update: str | None = None  # the value's file in the spool, unless it is None or in a subtotal
    version: bytes | None = None  # the client's new state, if that changed
    outlier: bool = False  # its weight or values are too extreme for a partial
    foreseen: bool = False  # its failure is one that a simulation was asked for, so it is no news
    value: Value = None  # in place of `update`, where the terms ask for that, or a small value is to be added up
    seconds: float | None = None  # that the client took, to succeed or to fail. It is only ever shown
    is_fatal: bool = False  # its failure ends the run
    checksum: int | None = None  # of the update's file, if that came from another machine: see `spool.check`


class Subtotal(Protocol):
    """The partial, added in cohort order, of those values of one group that have a certain layout.

    Outliers are not in it.
    """

    layout: Layout

    def take(self) -> tuple[Mapping[Where, Array], float]:
        """Give up its arrays and its scale, which are good until the next delivery."""


@dataclass(frozen=True)
class Delivery:
    replies: Sequence[Reply]
    subtotal: Subtotal | None = None  # if given, the replies are the last of one group


class Workforce(Protocol):
    def exchange(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        """Deliver exactly one reply for each client of the cohort, in any order.

        A task whose worker is lost is run again, twice at most. Closing the generator abandons the rest.
        """

    def forget(self, versions: Iterable[bytes]) -> None:
        """No call will start from these client states again."""


class Fleet(Workforce, Protocol):
    """Clients that can be asked."""

    now: float | None  # seconds of virtual time; None where there is no such clock

    @property
    def names(self) -> Sequence[str]: ...

    def launch(self, flights: Sequence[Flight], epoch: str) -> None:
        """Start tasks without waiting for them. A client has one flight at most. `epoch` names the last commit."""

    def recall(self, clients: Iterable[int]) -> None:
        """Give these flights up."""

    def first_back(self, clients: Sequence[int], patient: bool) -> int:
        """Wait until one of these flights has ended. One whose node is gone has, unless we are `patient`."""

    def land(self, exchange: Exchange) -> Generator[Delivery, None, None]:
        """As `exchange`, for flights of one call that are back."""
