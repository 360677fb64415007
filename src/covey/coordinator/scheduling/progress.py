"""How far a job has got. This is stored as JSON, so a field may be added, with a default, and none may change."""

from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel, Field

from covey.protocol.messages import ClientLeftOut, Resumption
from covey.protocol.replicas import Generation
from covey.protocol.states import Cause, Notice, State
from covey.protocol.training import Record


class Phase(StrEnum):
    UNPLACED = "unplaced"
    PLACED = "placed"  # its node is to prepare it
    READY = "ready"
    RUNNING = "running"
    FAILED = "failed"  # and keeps its place until it is known who is to blame
    ENDED = "ended"


LIVE = (Phase.PLACED, Phase.READY, Phase.RUNNING)


class Replica(BaseModel):
    phase: Phase = Phase.UNPLACED
    node: str | None = None
    gpus: list[str] = []
    attempt: int = 0
    delay: float = 0
    host: str = ""
    port: int = 0
    findable: bool = False  # its address is the one that it will listen on
    failures: int = 0
    shaken: bool = False  # a peer was lost while it ran, so its next failure may not be its own
    cause: Cause | None = None
    detail: str = ""
    is_unsaved: bool = False  # it has finished, but its outputs could not be saved
    notices: list[Notice] = []  # for this attempt
    exited: float = 0
    reported: float = 0
    peak_memory: int = 0
    memory: int | None = None  # a launcher's request, which may have grown beyond its spec's
    done_with: int | None = None  # the generation that a launcher has last left or passed up


def replica_id(job: str, rank: int, replica: Replica) -> str:
    return f"{job}-{rank}-{replica.attempt}"


class Company(BaseModel):
    """What an elastic job has besides."""

    generation: Generation | None = None
    record: Record = Field(default_factory=Record)
    memory: int | None = None
    left_out: list[str] = []  # nodes
    is_finishing: bool = False


class Verdict(BaseModel):
    """The state that a job takes once its replicas are gone."""

    state: State
    reason: str | None
    by: str | None = None
    blames_first: bool = False  # the reason is that of whichever replica turns out to have failed first
    halts_at: float | None = None  # until then, the replicas are left to finish by themselves


class Progress(BaseModel):
    replicas: list[Replica] = []  # by rank; none until the job is first placed
    verdict: Verdict | None = None
    ran: float = 0
    not_before: float = 0
    company: Company | None = None
    resumption: Resumption | None = None
    left_out: list[ClientLeftOut] = []
    digests: dict[str, str] = {}  # of a federated job's outputs, by its leader

    def nodes(self) -> list[str | None]:
        if self.company and self.company.generation:
            return [member.node for member in self.company.generation.members]
        return [replica.node for replica in self.replicas]


class Change(NamedTuple):
    """What has to be in the store before any node hears of it."""

    job: str
    state: State
    reason: str | None
    by: str | None
    attempts: int
    progress: Progress
    events: list[tuple[str, str]]
