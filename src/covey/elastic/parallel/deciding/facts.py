"""All that the decision is made from, and the choice that it comes to. Sizes are in bytes, and times in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

SHARDINGS = ("ddp", "zero", "hybrid", "fsdp")
FULL, HALF = PRECISIONS = ("float32", "bfloat16")


class Growth(NamedTuple):
    """A quantity that grows in a line with the micro-batch."""

    fixed: float = 0
    per_sample: float = 0

    def at(self, size: float) -> float:
        """Return the quantity for a micro-batch of this size."""
        return self.fixed + self.per_sample * size


class BlockProfile(NamedTuple):
    """What one block does in a forward pass."""

    saved: Growth  # for the backward pass
    inputs: Growth  # which is all that it keeps if it is checkpointed
    share_of_time: float


@dataclass(frozen=True)
class PassProfile:
    """A forward pass at one precision."""

    blocks: tuple[BlockProfile, ...]
    saved_outside: Growth  # of the blocks
    largest: Growth  # of the activations
    seconds: Growth


@dataclass(frozen=True)
class ModelProfile:
    """The sizes of a model, of its activations and of its optimiser's state."""

    weights: int
    trained: tuple[int, ...]  # each weight that has a gradient
    blocks: tuple[int, ...]  # the weights of each
    passes: Mapping[str, PassProfile]  # by precision
    buffers: int = 0
    resident: int = 0  # of the weights, in a rank's memory while it plans. None are, if they are on the meta device
    state_ratio: float = 2  # the optimiser's state over the weights that it trains
    update_seconds: float = 0  # of the optimiser, for a byte of weights
    has_batch_norm: bool = False
    obstacles: Mapping[str, str] = field(default_factory=dict)  # why a sharding cannot be used
    correction: float = 1  # what a trial's passes took in memory, over the estimate


class NetworkSpeed(NamedTuple):
    """The time of an all-reduce."""

    latency: float = 0
    per_byte: float = 0


@dataclass(frozen=True)
class RankHardware:
    """The ranks, and how fast they are."""

    ranks: int
    ranks_on_node: int  # or 1, if the nodes differ in that
    is_gpu: bool
    network: NetworkSpeed
    within_node: NetworkSpeed
    copy_seconds: float  # for a byte
    fault_seconds: float  # for a byte that is new from the kernel


@dataclass(frozen=True)
class RankBudget:
    """What one rank may use."""

    limit: int
    in_use: int  # apart from the model: by Python, torch and the script's data
    with_snapshots: int | None = None  # the limit on that together with a State's snapshots, if they count
    snapshot_sharers: int = 1  # the ranks among which a node's copy of the unsharded state is counted
    snapshot_copies: int = 2  # of a rank's shards
    source: str = "memory="


@dataclass(frozen=True)
class Pins:
    """What the script has decided by itself, and its global batch if it has given that."""

    sharding: str | None = None
    precision: str | None = None
    checkpointing: bool | int | None = None
    micro_batch: int | None = None
    batch_size: int | None = None


@dataclass(frozen=True)
class Choice:
    """One way to train."""

    sharding: str
    shards: int  # among how many ranks each weight is split
    precision: str
    checkpointing: int  # how many blocks, from the first
    micro_batch: int
    fixes_mmap_threshold: bool
