"""What a node and the coordinator say to each other about the replicas of custom and elastic jobs."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from covey.core.process.hardware import Accelerator
from covey.protocol.fields import Count, Digest, FileName, Id, Offset, Seconds, Text, Words
from covey.protocol.specs import MAX_REPLICAS, CustomSpec, ElasticSpec
from covey.protocol.states import ExitCause, ReplicaRole
from covey.protocol.stored_files import FileUpdate, StoredFile
from covey.protocol.training import MAX_WORKERS_ON_A_NODE, TrainingRecord

ReplicaId = Annotated[str, Field(pattern="^[0-9a-z-]{5,90}$", description="JOB-RANK-ATTEMPT: one start of a replica.")]
MAX_CHANGES = 2000  # to a job's files, in one message


class Capacity(BaseModel):
    """What a node offers to replicas."""

    cpu: Annotated[float, Field(ge=0, le=100_000)]
    memory: Offset
    gpus: Annotated[list[Words], Field(max_length=1024)] = []
    accelerator: Accelerator | None = None
    containers: Words | None = Field(default=None, description="Its container engine.")


class LaunchOrder(BaseModel):
    """The order to prepare a replica. It starts once all of its job's are ready."""

    id: ReplicaId
    job: Id
    spec: Annotated[CustomSpec | ElasticSpec, Field(discriminator="kind")]
    secrets: dict[str, str]
    rank: Count
    attempt: Count
    gpus: list[str]
    port: int | None = Field(description="Where its peers expect it, if they do.")
    delay: Seconds
    grace: Seconds
    log_offset: Offset
    memory: Offset | None = Field(default=None, description="In place of the spec's.")
    max_upload: Offset = Field(description="The largest file that the coordinator takes.")
    has_run: bool = Field(default=False, description="An earlier attempt of the job has got as far as running.")
    resumes: Count = Field(default=0, description="How often the job has ended, and been resumed under its id.")
    damage: Words | None = Field(default=None, description="What is damaged, so that it cannot start.")


class Address(BaseModel):
    """Where a replica listens."""

    host: Annotated[str, Field(pattern="^[A-Za-z0-9_.:%-]{1,255}$")]
    port: Annotated[int, Field(ge=1, le=65535)]


class Peer(Address):
    """One replica, as the others of its job are told of it."""

    part: ReplicaRole
    node: str


class LogPiece(BaseModel):
    """A part of a replica's log."""

    offset: Offset = Field(description="In bytes, in the replica's log. What is there already is not written again.")
    text: Text


class ReplicaExit(BaseModel):
    """How a replica has ended."""

    cause: ExitCause
    detail: Words = Field("", description="To follow the replica's name in a sentence.")
    age: Seconds = Field(default=0, description="How long ago it exited: its outputs are delivered first.")
    peak_memory: Offset = 0
    is_final: bool = Field(default=False, description="This is how the whole job has ended.")
    is_raised: bool = Field(default=False, description="An elastic job's script has raised it, and was not killed.")
    is_unsaved: bool = Field(default=False, description="It has finished, but its outputs could not be saved.")


class LauncherAddress(Address):
    """Where one of an elastic job's launchers listens."""

    id: ReplicaId
    node: str


class Generation(BaseModel):
    """The launchers that train together, in the order of their ranks. The first leads."""

    number: Count
    members: list[LauncherAddress]
    key: str = Field(description="From which their nodes make the certificate that they know each other by.")
    is_carried: bool = Field(description="One of them was in the generation before, and has its state.")
    record: TrainingRecord | None = None


class LauncherReport(BaseModel):
    """What an elastic job's launcher tells the coordinator."""

    port: Annotated[int, Field(ge=1, le=65535)]
    done_with: Count = Field(description="The latest generation that it has left, or was no part of.")
    absent: Annotated[list[ReplicaId], Field(max_length=MAX_REPLICAS, description="Those that never reached it.")] = []
    unfit: Annotated[dict[ReplicaId, Words], Field(max_length=MAX_REPLICAS, description="By the node check.")] = {}
    record: TrainingRecord


class RankStack(BaseModel):
    """Where one of an elastic job's workers is."""

    rank: Count
    stack: Text = Field(description="The files, lines and functions of its main thread, or why they are unknown.")


class NodeStacks(BaseModel):
    """Where the workers on one node are."""

    node: str = ""
    ranks: Annotated[list[RankStack], Field(max_length=MAX_WORKERS_ON_A_NODE)] | None = Field(
        description="Null if the node has not answered."
    )


class FileChange(BaseModel):
    """A file that a replica has written or deleted."""

    digest: Digest | None = Field(description="Null deletes it.")
    modified: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    is_executable: bool = False
    restored: Digest | None = Field(default=None, description="The version that the replica began with.")

    @classmethod
    def of(cls, change: FileUpdate) -> Self:
        """The message for a change."""
        file = change.file
        status: dict[str, Any] = {"modified": file.modified, "is_executable": file.is_executable} if file else {}
        return cls(digest=file.digest if file else None, restored=change.restored, **status)

    def change(self) -> FileUpdate:
        """The change, less the file's size, which its blob has."""
        file = StoredFile(self.digest, 0, self.modified, self.is_executable) if self.digest else None
        return FileUpdate(file, self.restored)


class FileChanges(BaseModel):
    """Changes to a job's files, which are made all at once."""

    files: Annotated[dict[FileName, FileChange], Field(max_length=MAX_CHANGES)]
    replica: Annotated[str, Field(pattern="^[a-z_]{1,20}(-[0-9]{1,4})?$", description="In whose name.")] = "primary"
    yields: bool = Field(default=False, description="The files may be half written, and replace no other replica's.")


class FileLock(BaseModel):
    """The files that one of a replica's writers is about to save to the job's `out` URL."""

    holder: Words
    names: Annotated[list[FileName], Field(max_length=MAX_CHANGES, description="None, once they are saved.")]
