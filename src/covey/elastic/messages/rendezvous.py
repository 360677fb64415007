"""The messages between the commands of one job, one on each node, and the rendezvous that one of them hosts.

A node repeats its whole `NodeReport` at every heartbeat, so a rendezvous that is started again soon knows all it did.
"""

import re
from dataclasses import dataclass, field

from covey.elastic.messages.codec import Message
from covey.elastic.messages.peers import MemberAddress

_ID = re.compile(r"[0-9a-f]{0,32}")


@dataclass(frozen=True)
class JobTerms:
    """What the commands of one job have to agree on."""

    protocol: int
    rdzv_id: str
    min_nodes: int
    max_nodes: int


@dataclass(frozen=True)
class NumberedRun:
    """A run's folder, as one node finds it or as the job has chosen it."""

    number: int  # the N of `runs/NAME-N`, or 0 with `--out`
    run: str  # the run's id, which stays the same when it is resumed. Empty if the folder has none

    def __post_init__(self) -> None:
        if not (0 <= self.number < 10**18 and _ID.fullmatch(self.run)):
            raise ValueError("no run has such a folder")


@dataclass(frozen=True)
class JobIdentity:
    """The job that the nodes have formed. The host makes it up, and all nodes remember it."""

    id: str
    folder: NumberedRun
    home_key: str = ""  # the fingerprint of the one that all its nodes have, if they do
    began_at: float = 0.0  # in seconds since the epoch

    def __post_init__(self) -> None:
        if not _ID.fullmatch(self.id):
            raise ValueError("no job has such an id")


@dataclass(frozen=True)
class NodeEnding:
    """How a node's part has ended, unless it was stopped."""

    status: int  # that its command would exit with
    detail: str
    is_final: bool  # the job has ended, and not just this node


@dataclass(frozen=True)
class NodeReport(Message):
    """All that the rendezvous knows of one node."""

    id: str
    name: str
    terms: JobTerms
    rank: int | None  # from `--node-rank`
    folder: NumberedRun
    home_key: str = ""  # its fingerprint
    is_host: bool = False
    is_probe: bool = False  # a host asks whether the endpoint leads to itself, and is refused if not
    job: JobIdentity | None = None
    host: str = ""
    port: int = 0  # its launcher's, once that is warm
    generation: int = 0  # the latest that it has been offered
    done_with: int = 0
    attempts: int = 0  # how often the job has started its workers, as far as this node knows
    unfit: dict[str, str] = field(default_factory=dict)  # as in `LauncherStatus`
    ending: NodeEnding | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.port < 2**16 and 0 <= self.generation < 2**50 and (self.name + self.host).isprintable()):
            raise ValueError("no node reports that")


class FromRendezvous(Message):
    """A message from the rendezvous to a node."""


@dataclass(frozen=True)
class NodeAdmitted(FromRendezvous):
    """The node may prepare its launcher. With no `job`, it is the host, and is to begin one."""

    job: JobIdentity | None
    folders: list[NumberedRun]  # that the nodes have found, the host's first
    home_key: str  # as in `JobIdentity`, for a job that is to begin
    address: str  # at which the others reach this node


@dataclass(frozen=True)
class RendezvousStatus(FromRendezvous):
    """Shows that the rendezvous is alive."""

    present: int
    is_running: bool  # a generation is at work


@dataclass(frozen=True)
class GenerationPlanned(FromRendezvous):
    """The launchers that are to train together next, in the order of their ranks."""

    number: int
    members: list[MemberAddress]


@dataclass(frozen=True)
class ExitOrder(FromRendezvous):
    """The job is over, or this node is refused. Its command is to exit with this status."""

    status: int
    detail: str
