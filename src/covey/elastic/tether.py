"""A worker's ties to its launcher."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from covey.core.arguments import Arguments
from covey.core.shared import SharedMemory
from covey.elastic.channel import Channel


class Dial(IntEnum):
    """What a worker shows on its board. All count from its own start, except STEP."""

    WATCHED = 0  # 1 while it is in a loop, where it owes progress
    BEATS = 1  # steps or shards done
    STEP = 2  # of the whole job
    SAMPLES = 3
    WORKED = 4  # seconds
    WAITED = 5  # of those, for other ranks


class Board:
    """Numbers that a worker writes and its launcher reads, with no system call."""

    def __init__(self, fd: int | None = None) -> None:
        self.memory = SharedMemory(fd)
        self.dials = self.memory.view(0, 8 * len(Dial)).cast("d")


class Invocation(NamedTuple):
    """How the job was started."""

    job: str
    arguments: Arguments
    force: bool


class Success(NamedTuple):
    """How a script exits with 0."""

    exit: SystemExit | None = None  # if it has called `sys.exit`
    is_abrupt: bool = False  # it has called `os._exit`, and so may still be in its loop


@dataclass
class Tether:
    line: Channel
    vault: Channel  # for buffers to save into, which a thread waits for
    board: Board
    snapshot: int | None  # the file to restore from
    between_failures: float | None  # seconds, as far as this job has seen
    invocation: Invocation
    is_stateful: bool = False
    on_success: Callable[[Success], None] | None = None  # called last of all, if the script exits with 0
    success: Success | None = None  # once the script has ended with 0
    pid: int = field(default_factory=os.getpid)  # the script's forks inherit all this

    def may_save_at_exit(self, place: list[int]) -> bool:
        """Wait until the other ranks have ended too. Return whether all did so with 0, and at this place."""
        self.line.send({"type": "ended", "place": place})
        return bool(self.line.receive()[0].get("save"))

    def note_stateful(self, on_success: Callable[[Success], None] | None = None) -> None:
        """Say that this worker shows its progress, and has nothing to do on SIGTERM once a peer has failed."""
        self.is_stateful = True
        self.on_success = on_success or self.on_success
        self.line.send({"type": "stateful"})

    def note_stop(self) -> None:
        """Say that this worker is about to exit because it was told to."""
        self.line.send({"type": "stopped"})


current: Tether | None = None  # None unless `covey launch` has started this process
