"""How far a job has got. This is stored as JSON, so a field may be added, with a default, and none may change."""

from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel, Field

from covey.protocol.messages import ClientLeftOut, Resumption
from covey.protocol.replicas import Generation
from covey.protocol.states import ExitCause, JobState, Notice
from covey.protocol.training import TrainingRecord


class ReplicaPhase(StrEnum):
    """Where a replica is, between its placing and its end."""

    UNPLACED = "unplaced"
    PLACED = "placed"  # its node is to prepare it
    READY = "ready"
    RUNNING = "running"
    FAILED = "failed"  # and keeps its place until it is known who is to blame
    ENDED = "ended"


LIVE = (ReplicaPhase.PLACED, ReplicaPhase.READY, ReplicaPhase.RUNNING)


class ReplicaProgress(BaseModel):
    """The stored state of one replica, over all its attempts."""

    phase: ReplicaPhase = ReplicaPhase.UNPLACED
    node: str | None = None
    gpus: list[str] = []
    attempt: int = 0
    delay: float = 0
    host: str = ""
    port: int = 0
    findable: bool = False  # its address is the one that it will listen on
    failures: int = 0
    shaken: bool = False  # a peer was lost while it ran, so its next failure may not be its own
    cause: ExitCause | None = None
    detail: str = ""
    is_unsaved: bool = False  # it has finished, but its outputs could not be saved
    notices: list[Notice] = []  # for this attempt
    exited: float = 0
    reported: float = 0
    peak_memory: int = 0
    memory: int | None = None  # a launcher's request, which may have grown beyond its spec's
    done_with: int | None = None  # the generation that a launcher has last left or passed up
    is_giving_way: bool = False  # a launcher that is to stop, so that another job gets its room


def replica_id(job: str, rank: int, replica: ReplicaProgress) -> str:
    """The id of a replica's present attempt."""
    return f"{job}-{rank}-{replica.attempt}"


class ElasticProgress(BaseModel):
    """The stored state that only an elastic job has."""

    generation: Generation | None = None
    record: TrainingRecord = Field(default_factory=TrainingRecord)
    memory: int | None = None
    left_out: list[str] = []  # nodes
    is_finishing: bool = False
    shrank_at: float | None = None  # when it last gave room back, for as long as that keeps it from growing


class FinalState(BaseModel):
    """The state that a job takes once its replicas are gone."""

    state: JobState
    reason: str | None
    by: str | None = None
    blames_first: bool = False  # the reason is that of whichever replica turns out to have failed first
    halts_at: float | None = None  # until then, the replicas are left to finish by themselves


class Reopening(BaseModel):
    """One resume of an elastic job that had ended."""

    request: str  # the submission's id, which makes a repeat harmless
    at: float
    behind: int  # the number of the latest job at the time, behind which it is in the queue
    attempts: int  # the job's, until then


class JobProgress(BaseModel):
    """The stored state of one job. `company` is the key under which an elastic job's own is stored."""

    replicas: list[ReplicaProgress] = []  # by rank; none until the job is first placed
    verdict: FinalState | None = None
    ran: float = 0
    not_before: float = 0
    company: ElasticProgress | None = None
    resumption: Resumption | None = None
    reopenings: list[Reopening] = []
    left_out: list[ClientLeftOut] = []
    digests: dict[str, str] = {}  # of a federated job's outputs, by its server process

    def nodes(self) -> list[str | None]:
        """The job's nodes, by rank."""
        if self.company and self.company.generation:
            return [member.node for member in self.company.generation.members]
        return [replica.node for replica in self.replicas]


class JobChange(NamedTuple):
    """A job's new state and events, which have to be in the database before any node hears of them."""

    job: str
    state: JobState
    reason: str | None
    by: str | None
    attempts: int
    progress: JobProgress
    events: list[tuple[str, str]]
