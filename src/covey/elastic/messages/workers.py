"""The messages between a launcher and the processes that it starts: the warm parent, and the workers forked from it."""

import struct
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from covey.elastic.messages.codec import Message
from covey.protocol.states import ExitCause

# These variables change from worker to worker or from start to start, so the warm parent cannot have them.
PER_WORKER = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "ROLE_RANK"),
    *("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "PL_TRAINER_NUM_NODES", "LT_NUM_NODES"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"),
)

# A buffer ends with a stamp, which changes before anything else in it does. So a reader can tell that it was in time.
STAMP_BYTES = 8
STRETCH = struct.Struct("<qq")  # of a part's tail that a save has written: its offset there, and its size

LoopAndStep: TypeAlias = tuple[int, int]  # which of the script's loops, and how many steps the job has completed


@dataclass(frozen=True)
class WarmParentSetup(Message):
    """The launcher's first message to the warm parent. The script and its arguments are on the command line."""

    job: str
    run_as: Literal["script", "module", "program"]
    cold_start: bool
    skip: list[str]  # modules that each worker has to import for itself
    grace: float
    force: bool
    counts_optimiser_steps: bool
    barrier_socket: str = ""  # at which workers wait for other nodes' files, if the job shares any


@dataclass(frozen=True)
class BarrierPassed(Message):
    """A worker has passed a barrier of all ranks. It says so on a connection of its own."""

    attempt: int
    local_rank: int


@dataclass(frozen=True)
class ForkRequest(Message):
    """Asks the warm parent for a new process. The files for that process come with the message."""


class FromWarmParent(Message):
    """The warm parent's answer to `WarmParentSetup`."""


@dataclass(frozen=True)
class UnsharedImport(FromWarmParent):
    """Importing this module did something that forks must not share, so the warm parent has exited."""

    module: str
    reason: str


@dataclass(frozen=True)
class ImportsDone(FromWarmParent):
    """The warm parent is ready to fork."""

    is_warm: bool  # it has imported torch.distributed
    ended_at: str | None  # the line of the script that has kept it from doing so


class ToWorker(Message):
    """A message from the launcher to a forked process."""


@dataclass(frozen=True)
class BecomeWorker(ToWorker):
    """Run the script, or the node check's probe. The snapshot to restore, if any, comes with the message."""

    is_probe: bool
    variables: dict[str, str]  # the values of PER_WORKER
    between_failures: float | None
    # If the ranks are to pass the snapshot among themselves: its size, or 0 on a node that lacks it.
    relayed_size: int | None = None
    held_parts: int | None = None  # how many `PartHeld` follow, or None if the snapshot's own file has all of it
    exchanges_parts: bool = True  # this launcher can copy sharded snapshots to others
    plans: list[str] = field(default_factory=list)  # these two as in `TrainingRecord`
    failed_plans: list[int] = field(default_factory=list)
    node_memory: int | None = None  # the job's `--memory`


@dataclass(frozen=True)
class RedirectOutput(ToWorker):
    """Put the first files that come with the message in place of these descriptors. `BecomeWorker` follows.

    The other files are the pipes' far ends. With those open, a script can print as it saves, should the launcher die.
    """

    streams: list[int]


@dataclass(frozen=True)
class PartHeld(ToWorker):
    """A rank's part of the sharded snapshot to restore. It is at `start` in the file that comes with the message."""

    rank: int
    start: int


@dataclass(frozen=True)
class BecomeStore(ToWorker):
    """Serve the ranks' TCPStore on the listening socket that comes with the message."""

    port: int


@dataclass(frozen=True)
class ShardAnswer(ToWorker):
    """The answer to a `ShardRequest`. With no field set, it says that no shard is left."""

    shard: int | None = None
    error: str | None = None
    must_stop: bool = False


@dataclass(frozen=True)
class LastSaveAnswer(ToWorker):
    """The answer to a `LastSaveRequest`."""

    may_save: bool


@dataclass(frozen=True)
class BufferAnswer(ToWorker):
    """The answer to a `BufferRequest`. The buffer's file comes with the message, unless there is an error."""

    slot: int = 0
    error: str | None = None


class FromWorker(Message):
    """A message from a forked process to the launcher."""


@dataclass(frozen=True)
class ForkStarted(FromWorker):
    """The first message of each forked process."""

    pid: int


@dataclass(frozen=True)
class ScriptIsStateful(FromWorker):
    """The script has a State or takes shards, and so shows its progress."""


@dataclass(frozen=True)
class PlanMade(FromWorker):
    """The plan of the script's call of `elastic.parallelize` with this number, for the job to remember."""

    number: int
    text: str


@dataclass(frozen=True)
class BufferRequest(FromWorker):
    """Asks for a buffer to save a snapshot into."""

    size: int
    slack: int  # bytes to add if a new one has to be allocated
    saves: int = 0  # how many the ranks have made since they started, which the launcher may not have heard of yet


class PartTail(NamedTuple):
    """The end of a part, in which most bytes stay as they are from one save to the next."""

    size: int
    base: str = ""  # the stamp that the buffer had before this save, in hex, if the changes since then are listed
    listed: int = 0  # the size of that list of `STRETCH`es, which comes right after the part


@dataclass(frozen=True)
class SnapshotSaved(FromWorker):
    """The buffer that was granted last holds all that this rank has to save of a snapshot."""

    step: int
    size: int  # of the snapshot or of its common part, which only a node's first rank saves
    is_urgent: bool  # it should go to the disk as soon as that is free
    part: tuple[int, int] | None = None  # the start and the size of the rank's own, if the snapshot is sharded
    tail: PartTail | None = None


@dataclass(frozen=True)
class MetricsLogged(FromWorker):
    """The next piece of some lines for `metrics.jsonl`. It may end in the middle of one."""

    text: str
    is_leftover: bool  # a rank other than 0 has logged them after the last save, so only its launcher gets them


@dataclass(frozen=True)
class SnapshotRelayed(FromWorker):
    """The buffer that was granted last holds the snapshot that the workers start from, which another rank has sent."""

    size: int
    part_count: int = 0  # if it is sharded, and so only its common part has come


@dataclass(frozen=True)
class ShardRequest(FromWorker):
    """Reports a shard as done, and asks for the next."""

    queue: int  # which call of `elastic.shards`
    count: int
    done: int | None
    wants_more: bool  # otherwise no answer comes


@dataclass(frozen=True)
class LastSaveRequest(FromWorker):
    """The script has left its loop early and ended with 0. It asks whether to save before it exits."""

    position: LoopAndStep


@dataclass(frozen=True)
class ProbePassed(FromWorker):
    """The node check's probe has got the right results."""

    seconds: float


@dataclass(frozen=True)
class ScriptStopped(FromWorker):
    """The script is about to exit because it was told to."""


@dataclass(frozen=True)
class ScriptRaised(FromWorker):
    """The script has ended with an exception, which the worker has classified."""

    cause: ExitCause  # SETUP, MEMORY or EXCEPTION
    headline: str
    is_echo: bool  # it most likely follows from another rank's failure
    traceback: str  # of an echo, which is shown only if no better cause turns up


@dataclass(frozen=True)
class MemoryPeaked(FromWorker):
    """The most memory that the worker has used. The kernel forgets that when it exits."""

    size: int


@dataclass(frozen=True)
class ScriptExiting(FromWorker):
    """The script has called `sys.exit` with a status other than 0."""

    status: int
