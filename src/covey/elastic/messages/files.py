"""The messages by which launchers give each other the files that the script has written.

In each round, every member sends `FilesListed`, and the leader answers with `FilesPlanned`. Unless the plan is empty,
the members then fetch what they lack from each other, say `FilesFetched`, and wait for `FilesShared`.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from covey.core.storage import files
from covey.elastic.messages.codec import Message
from covey.elastic.messages.peers import FromLeader, Greeting, ToLeader

AT_END = -1  # once all workers have finished, so that a file which one has deleted is no output of another node


class SharingRound(NamedTuple):
    """One occasion on which files are shared: before a start if `barrier` is 0, or at that barrier, or `AT_END`."""

    attempt: int
    barrier: int


class EntryKind(StrEnum):
    """What lies at a path."""

    FILE = "file"
    LINK = "link"
    FOLDER = "folder"
    DELETED = "deleted"


@dataclass(frozen=True)
class FileVersion:
    """What one launcher's workers have left at a path. `name` begins with the name of a shared folder."""

    name: str
    kind: EntryKind
    order: int  # above that of the version which it has replaced, whatever the nodes' clocks say
    writer: str  # the launcher's id
    modified: int = 0  # in nanoseconds since the epoch
    size: int = 0
    mode: int = 0
    link: str = ""
    is_open: bool = False  # for writing
    is_torn: bool = False  # a checkpoint whose writer has died half way
    is_state: bool | None = None  # whether training goes on from it. It is known only in a user's own folders

    def __post_init__(self) -> None:
        is_in_range = all(0 <= number < 2**63 for number in (self.modified, self.size)) and 0 <= self.mode <= 0o777
        if not (files.stays_inside(self.name) and "/" in self.name and is_in_range and "\0" not in self.link):
            raise ValueError("no file is like that")


@dataclass(frozen=True)
class ChosenVersion:
    """The version of a file that all members are to have, and the index of one that has it."""

    version: FileVersion
    holder: int


@dataclass(frozen=True)
class JournalSetup(Message):
    """Where workers note what they write, if the folders are the user's own, and so hold more than the job's files."""

    folders: dict[str, Path]  # the first that has a path gives it its name
    path: Path
    out: Path


@dataclass(frozen=True)
class JournalEntry(Message):
    """A line of that journal: a worker is about to change something. Outside the folders, a name is a full path."""

    attempt: int
    name: str
    is_made: bool  # so all that will be there is the job's work
    source: str = ""  # the name that a folder has had so far


@dataclass(frozen=True)
class CheckpointOpened(Message):
    """A worker is about to read a file that training may go on from. It waits for one byte, which lets it."""

    attempt: int
    rank: int
    name: str
    is_state: bool  # or else the job has written it in an earlier attempt


@dataclass(frozen=True)
class CheckpointQuery(Greeting):
    """Asks another launcher whether its node has such a file too."""

    member: str  # as in `MetricsRequest`
    name: str
    is_state: bool
    fingerprint: str
    writes: int  # how often the job has written it on the asker's node


@dataclass(frozen=True)
class CheckpointCompared(Message):
    """The answer to a `CheckpointQuery`."""

    verdict: Literal["same", "lacks", "differs"]


@dataclass(frozen=True)
class FileSharingSetup:
    """Which folders a node's launcher keeps the same as its peers'."""

    folders: dict[str, Path]  # by names that are the same on every node
    sent: dict[str, tuple[int, int, int]]  # the time, size and inode of each file that came with the job
    scratch: Path
    journal: JournalSetup | None = None


@dataclass(frozen=True)
class AgreedFile(Message):
    """A line of a launcher's record, for its node: all nodes have this version. A copy is another node's to save."""

    path: str
    modified: int
    size: int
    is_copy: bool


@dataclass(frozen=True)
class FilesListed(ToLeader):
    """What has changed on a member since it last said. A long list comes in pieces."""

    round: SharingRound
    versions: list[FileVersion]
    is_last: bool


@dataclass(frozen=True)
class FilesFetched(ToLeader):
    """A member has carried out a round's plan."""

    round: SharingRound


@dataclass(frozen=True)
class FilesPlanned(FromLeader):
    """The versions that not all members have yet. A long plan comes in pieces."""

    round: SharingRound
    chosen: list[ChosenVersion]
    is_last: bool


@dataclass(frozen=True)
class FilesShared(FromLeader):
    """All members have carried out a round's plan, so workers may go on."""

    round: SharingRound


@dataclass(frozen=True)
class FilesRequest(Greeting):
    """Opens a connection on which `FileWanted` and `FileAnswer` take turns."""


@dataclass(frozen=True)
class FileWanted(Message):
    """Asks for a file, unless it has `digest`, as the asker's own file of that name has."""

    version: FileVersion
    digest: str


@dataclass(frozen=True)
class FileAnswer(Message):
    """After "follows" come the file's bytes, and a second answer that says whether it has stayed the same meanwhile."""

    status: Literal["follows", "same", "changed"]
