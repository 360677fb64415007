"""The messages between a node and the launcher that it runs. The node sends `LauncherSettings` before any of these."""

from dataclasses import dataclass

from covey.elastic.messages.codec import Message
from covey.elastic.messages.peers import MemberAddress
from covey.protocol.states import ExitCause
from covey.protocol.training import TrainingRecord


class FromNode(Message):
    """A message from a node to its launcher."""


@dataclass(frozen=True)
class GenerationFormed(FromNode):
    """The launchers that are to train together next, in the order of their ranks. The first leads."""

    number: int
    members: list[MemberAddress]
    certificate: str = ""  # with its private key, for TLS between the members
    record: TrainingRecord | None = None  # the coordinator's copy


@dataclass(frozen=True)
class StateCarried(FromNode):
    """Some member of this generation was in the one before, and may have the state to hand over."""

    generation: int


@dataclass(frozen=True)
class FilesRestored(FromNode):
    """The job's files are in place for this generation."""

    generation: int


@dataclass(frozen=True)
class StacksWanted(FromNode):
    """Asks where the launcher's workers are."""


class ToNode(Message):
    """A message from a launcher to its node."""


@dataclass(frozen=True)
class LauncherStatus(ToNode):
    """A launcher's report, which the node passes on to the coordinator as a `LauncherReport`."""

    port: int
    done_with: int  # the latest generation that it has left, or was no part of
    absent: list[str]  # the members that never reached it, when it led
    unfit: dict[str, str]  # the members that failed the node check, and why
    record: TrainingRecord


@dataclass(frozen=True)
class StacksTaken(ToNode):
    """The answer to `StacksWanted`."""

    stacks: list[tuple[int, str]]  # each worker's rank, and its Python stack


@dataclass(frozen=True)
class LaunchOutcome(ToNode):
    """How a launcher has ended."""

    cause: ExitCause
    detail: str
    is_final: bool  # the job has ended, and not just this launcher
    is_raised: bool = False  # as in `AttemptFailure`
