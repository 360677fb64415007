"""The Engine seam: ask another scheduler for room, see what has become of it, and give it back.

What runs there is always a pilot, a node that takes one job's replicas. So timeouts, retries, logs and outputs
have one implementation, wherever a job is placed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from covey.core.errors import UsageError
from covey.protocol.pilots import Ticket
from covey.protocol.submission import Scheduling

PILOT_BYTES = 200 << 20  # on top of the memory that a replica asks for
LEAVING_SECONDS = 60  # on top of its grace period, to deliver what it has saved


class EngineRefusal(UsageError):
    """The scheduler has refused a claim, and would do so again. A failure that may pass is `Unavailable`."""


@dataclass(frozen=True)
class Claim:
    """A request for room for a job's pilots: one Slurm job, or one pod."""

    ticket: Ticket
    rules: Scheduling
    seconds: float | None  # that are left of the job's timeout
    image: str | None
    is_runtime: bool = False  # whether the image is a runtime's, and so runs as our user

    @property
    def name(self) -> str:
        """The name by which `Engine.look` and `Engine.cancel` know it."""
        return self.ticket.pledge.claim


class ClaimState(Enum):
    """Whether a claim is waiting or running, or else how it has ended."""

    WAITING = auto()
    RUNNING = auto()
    LOST = auto()  # through no fault of the job's
    CRASHED = auto()  # the pilot itself has failed
    OUT_OF_MEMORY = auto()
    TIMED_OUT = auto()
    CANCELLED = auto()
    IMPOSSIBLE = auto()  # it can never start, as when its image does not exist


class ClaimStatus(NamedTuple):
    """A claim's state, as the scheduler reports it."""

    state: ClaimState
    detail: str  # a whole sentence. For a running claim, it is what to say if that vanishes
    remains: bool = True  # something of it is still there to be cancelled

    @property
    def is_alive(self) -> bool:
        """Whether the claim is waiting or running."""
        return self.state in (ClaimState.WAITING, ClaimState.RUNNING)


class Engine(ABC):
    """Another scheduler, on which pilots are started.

    It sees only the claims of its `owner`. Every method blocks, and may raise `Unavailable`.
    """

    shares_claims: ClassVar[bool]  # whether one claim can hold several pilots, which then start together

    def __init__(self, owner: str) -> None:
        self._prefix = f"covey-{owner}-"

    def check_ready(self) -> None:  # noqa: B027
        """Raise `UsageError` unless it has what `start` needs."""

    @abstractmethod
    def own_host(self) -> str:
        """The host name or address at which the scheduler's machines are likely to reach this one."""

    @abstractmethod
    def start(self, claim: Claim) -> None:
        """Submit a claim. After `Unavailable` it may have started or not; `look` tells."""

    @abstractmethod
    def look(self) -> dict[str, ClaimStatus]:
        """The status of each claim that the scheduler knows of, by name."""

    @abstractmethod
    def cancel(self, claim: str) -> None:
        """Begin to remove a claim and all that belongs to it. An unknown claim is no error."""
