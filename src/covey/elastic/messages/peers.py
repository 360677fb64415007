"""The messages between the launchers of one job. All but a snapshot's transfer go to or from the leader.

A member says `Hello`, and then `MemberReady` before each start. The leader answers with `StartWorkers`, and ends a
start with `AbortWorkers` or `JobEnded`. Meanwhile `ProgressReport` and `Heartbeat` show that both sides are alive.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from covey.elastic.messages.codec import Message
from covey.elastic.messages.workers import LoopAndStep, PartTail, ShardAnswer, ShardRequest
from covey.elastic.progress import ProgressField
from covey.protocol.states import ExitCause
from covey.protocol.training import TrainingRecord


class SnapshotId(NamedTuple):
    """The name of a snapshot, which is the same on every node. The greatest is the one to go on from."""

    step: int
    generation: int = 0
    attempt: int = 0
    serial: int = 0
    checksum: str = ""  # of one that was found on disk


@dataclass(frozen=True)
class Holding:
    """What one member has of a snapshot: its common part and, if it is sharded, the parts of some ranks."""

    id: SnapshotId
    part_count: int
    parts: list[int]


@dataclass(frozen=True)
class ScriptCheckpoint:
    """A checkpoint that the script has written by itself."""

    path: str  # as the script would name it, so most often from the working folder
    modified: float  # in seconds since the epoch


@dataclass(frozen=True)
class MemberAddress:
    """One launcher of a generation, and where it listens for the others."""

    id: str
    node: str  # empty if the job has no coordinator
    host: str
    port: int


@dataclass(frozen=True)
class FinishedShards:
    """Which of one queue's `count` shards are done: all before `below`, and those in `done`."""

    count: int
    below: int
    done: list[int]


@dataclass(frozen=True)
class RankReading:
    """One worker's progress counters, and the state of its process."""

    rank: int
    counters: list[float]
    is_frozen: bool
    has_exited: bool

    def __post_init__(self) -> None:
        if len(self.counters) != len(ProgressField):
            raise ValueError(f"a worker has {len(ProgressField)} counters")


@dataclass(frozen=True)
class AttemptFailure:
    """Why one start of the workers has failed."""

    cause: ExitCause
    detail: str
    traceback: str = ""  # that no worker has printed
    is_raised: bool = False  # the script has raised an exception, and was not killed


@dataclass(frozen=True)
class Farewell(Message):
    """The last message on a connection that is closed on purpose."""


class Greeting(Message):
    """The first message on a connection between launchers."""


class ToLeader(Message):
    """A message from a member to the leader."""


class FromLeader(Message):
    """A message from the leader to a member."""


@dataclass(frozen=True)
class SnapshotRequest(Greeting):
    """Asks a launcher for a snapshot, or for the common part of a sharded one."""

    id: SnapshotId | None = None  # by default, its latest


@dataclass(frozen=True)
class MetricsRequest(Greeting):
    """Asks a launcher for its copy of `metrics.jsonl`."""

    member: str = ""  # the caller's id, which only those who have joined the job are told


@dataclass(frozen=True)
class MetricsPiece(Message):
    """A part of the answer to a `MetricsRequest`. An empty one is the last."""

    text: str


@dataclass(frozen=True)
class SnapshotOffer(Message):
    """The answer to a `SnapshotRequest`. The snapshot's bytes follow it."""

    id: SnapshotId
    size: int
    part_count: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.size < 2**62:
            raise ValueError("no snapshot has that size")


@dataclass(frozen=True)
class PartsRequest(Greeting):
    """Asks a launcher for these ranks' parts of a sharded snapshot, as far as it has them, or for its own ranks'."""

    id: SnapshotId
    ranks: list[int] | None = None
    # By the stamp of each earlier part that the caller has a copy of: how much room that has before its tail.
    copies: dict[str, int] | None = None


@dataclass(frozen=True)
class HandOverRequest(Greeting):
    """A launcher is about to exit, and asks to be told when its parts of this snapshot are no longer needed."""

    id: SnapshotId
    generation: int  # in which it last started workers
    wants_checkpoint: bool  # to be written first


class PartsAnswer(Message):
    """An answer to a `PartsRequest` or a `HandOverRequest`."""


@dataclass(frozen=True)
class PartsPending(PartsAnswer):
    """The real answer is yet to come."""


class OfferedTail(NamedTuple):
    """The tail of a part that is on offer. If it has a `base`, only its list of changes and their bytes are sent."""

    rank: int
    stamp: str
    tail: PartTail


@dataclass(frozen=True)
class PartsOffer(PartsAnswer):
    """The rank and the size of each part whose bytes follow."""

    sizes: list[tuple[int, int]]
    tails: list[OfferedTail] | None = None

    def __post_init__(self) -> None:
        if not all(0 < size < 2**50 for _, size in self.sizes):
            raise ValueError("no part has that size")
        sizes = dict(self.sizes)
        if not all(0 <= one.tail.listed <= one.tail.size < sizes.get(one.rank, 0) for one in self.tails or ()):
            raise ValueError("no part has that tail")


@dataclass(frozen=True)
class HandOverDone(PartsAnswer):
    """The caller may exit, unless the checkpoint could not be written."""

    error: str | None = None


@dataclass(frozen=True)
class Hello(Greeting, ToLeader):
    """A member joins a generation, and brings what it knows of the job."""

    generation: int
    id: str
    workers: int
    record: TrainingRecord
    queues: dict[str, FinishedShards]


@dataclass(frozen=True)
class MemberReady(ToLeader):
    """A member has no workers running, and can start new ones."""

    store_port: int
    holdings: list[Holding]
    is_warm: bool  # its warm parent has torch, and so can fork a store
    script_checkpoint: ScriptCheckpoint | None = None  # the newest here, if launchers do not copy such files


@dataclass(frozen=True)
class ProgressReport(ToLeader):
    """How a member's workers are doing. It is sent at every heartbeat, and once more as they end."""

    readings: list[RankReading]
    is_stateful: bool
    is_busy: bool
    peak_memory: int
    is_last: bool


@dataclass(frozen=True)
class RankShardRequest(ToLeader):
    """A worker's request for a shard, which its launcher passes on."""

    rank: int
    request: ShardRequest


@dataclass(frozen=True)
class RankMetrics(ToLeader):
    """Whole lines for `metrics.jsonl`, which a worker has sent to its launcher."""

    lines: str
    is_leftover: bool  # as in `MetricsLogged`. Only those are passed on, since the leader has the others


@dataclass(frozen=True)
class RankPlan(ToLeader):
    """A worker's `PlanMade`, which its launcher passes on."""

    number: int
    text: str


@dataclass(frozen=True)
class RankEnded(ToLeader):
    """A rank's script has ended with 0."""

    rank: int
    position: LoopAndStep | None  # that it waits to save, or None if it has exited


@dataclass(frozen=True)
class RankFailed(ToLeader):
    """A rank has failed. The failure's detail is worded to follow the rank's name."""

    rank: int
    failure: AttemptFailure
    is_echo: bool  # it most likely follows from another rank's failure


@dataclass(frozen=True)
class WorkersFinished(ToLeader):
    """All of a member's workers have exited with 0."""

    probe_seconds: float  # of the slowest, in a node check


@dataclass(frozen=True)
class Heartbeat(FromLeader):
    """Shows that the leader is alive, and gives the other members its copy of what is known of the job."""

    checks_activity: bool  # the workers have been quiet, so members are to find out whether they are busy
    record: TrainingRecord | None = None
    queues: dict[str, FinishedShards] = field(default_factory=dict)


@dataclass(frozen=True)
class StartWorkers(FromLeader):
    """Tells a member to start its workers, with which ranks, and from which snapshot."""

    generation: int
    attempt: int
    is_probe: bool  # they run the node check, and not the script
    nodes: int
    node_rank: int
    world: int
    first_rank: int
    store: tuple[str, int]  # the host and the port
    has_store: bool  # the first launcher serves the store, and not rank 0
    snapshot: SnapshotId | None
    holders: list[MemberAddress]  # of that snapshot
    between_failures: float | None
    script_checkpoint: ScriptCheckpoint | None = None  # that a member must see, unless it has written one itself
    plans: list[str] = field(default_factory=list)  # these two as in `TrainingRecord`
    failed_plans: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.snapshot and not self.holders:
            raise ValueError("nobody holds its snapshot")


@dataclass(frozen=True)
class AbortWorkers(FromLeader):
    """Tells a member to end its workers, and to get ready for another start."""

    dumps_stacks: bool


@dataclass(frozen=True)
class RankShardAnswer(FromLeader):
    """The answer to a `RankShardRequest`, for the member to pass on."""

    rank: int
    answer: ShardAnswer


@dataclass(frozen=True)
class LastSaveVerdict(FromLeader):
    """Whether the ranks that have left their loop early may save it as they exit."""

    may_save: bool


@dataclass(frozen=True)
class JobEnded(FromLeader):
    """The job has finished, or has failed for good."""

    failure: AttemptFailure | None
    record: TrainingRecord
