"""A worker's connection to its launcher, which `State` and `shards` find in `current`."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.core.secrets.arguments import Arguments
from covey.elastic.channel import Channel
from covey.elastic.messages.workers import (
    LastSaveAnswer,
    LastSaveRequest,
    LoopAndStep,
    ScriptIsStateful,
    ScriptStopped,
    ToWorker,
)
from covey.elastic.progress import ProgressCounters

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which Linux dates files


class Invocation(NamedTuple):
    """How the job was started: its id, the script's arguments, and whether `--force` was given."""

    job: str
    arguments: Arguments
    force: bool


class ExitKind(NamedTuple):
    """The way in which a script has exited with 0. The defaults mean that it has reached its end."""

    exit: SystemExit | None = None  # if it has called `sys.exit`
    is_abrupt: bool = False  # it has called `os._exit`, and so may still be in its loop


@dataclass
class LauncherConnection:
    """All that a worker has from its launcher, and the ways to tell the launcher something."""

    channel: Channel
    buffer_channel: Channel  # for buffers to save into, which a thread waits for
    progress: ProgressCounters
    snapshot: int | None  # the file to restore from
    between_failures: float | None  # seconds, as far as this job has seen
    invocation: Invocation
    relayed_size: int | None = None  # as in `BecomeWorker`
    # The parts of a sharded snapshot that this node holds, each a file and an offset. None if its own file has all.
    parts: dict[int, tuple[int, int]] | None = None
    exchanges_parts: bool = True  # as in `BecomeWorker`
    plans: list[str] = field(default_factory=list)  # these three as in `BecomeWorker`
    failed_plans: list[int] = field(default_factory=list)
    node_memory: int | None = None
    no_room_to_save: str = ""  # why a State is refused, if a plan has left no room for its snapshots
    is_stateful: bool = False
    on_success: Callable[[ExitKind], None] | None = None  # called last of all, if the script exits with 0
    success: ExitKind | None = None  # once the script has ended with 0
    pid: int = field(default_factory=os.getpid)  # the script's forks inherit all this
    began: float = field(default_factory=lambda: time.clock_gettime(_FILE_CLOCK))  # just before the script

    def may_save_at_exit(self, position: LoopAndStep) -> bool:
        """Wait until the other ranks have ended too. Return whether all did so with 0, and at this position."""
        self.channel.send(LastSaveRequest(position))
        answer, _ = self.channel.receive(ToWorker)
        return isinstance(answer, LastSaveAnswer) and answer.may_save

    def note_stateful(self, on_success: Callable[[ExitKind], None] | None = None) -> None:
        """Say that this worker shows its progress, and has nothing to do on SIGTERM once a peer has failed."""
        self.is_stateful = True
        self.on_success = on_success or self.on_success
        self.channel.send(ScriptIsStateful())

    def note_stop(self) -> None:
        """Say that this worker is about to exit because it was told to."""
        self.channel.send(ScriptStopped())


current: LauncherConnection | None = None  # None unless `covey launch` has started this process
