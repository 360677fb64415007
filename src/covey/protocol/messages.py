"""The bodies of the `/v1` API. Fields that a reader does not know are ignored, so that versions can mix."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from covey.protocol.fields import Count, Digest, Id, Name, Text, Words
from covey.protocol.phases import Outcome as Fault
from covey.protocol.pilots import Pledge
from covey.protocol.replicas import Capacity, Launch, ReplicaId
from covey.protocol.specs import Bundle, Spec
from covey.protocol.states import INLINE_BYTES, MAX_LEADER_MESSAGE_BYTES, Cause, Kind, Notice, Role, Stage, State
from covey.protocol.submission import Scheduling
from covey.protocol.training import Record


class Payload(BaseModel):
    """An encoded value: in base64 if it is small, or else a blob."""

    inline: Annotated[str, Field(max_length=2 * INLINE_BYTES)] | None = None
    blob: Digest | None = None


class ReplicaStatus(BaseModel):
    name: str
    node: str | None
    gpus: list[str]
    running: bool
    attempts: int
    cause: Cause | None = Field(description="Why it last ended.")
    peak_memory: int


class ClientLeftOut(BaseModel):
    """A client whose results a federated job has gone without."""

    name: str
    times: int
    reason: str = Field(description="Why, the last time.")


class Resumption(BaseModel):
    """How a federated job goes on with the run of earlier ones."""

    jobs: list[str] = Field(description="The run's earlier jobs, from the first.")
    nodes: list[str] = Field(description="The run's nodes, by index. Empty if others are to be chosen.")
    force: bool
    refused: bool = Field(default=False, description="The run was not the same, so the job has failed at its start.")


class Job(BaseModel):
    id: str
    name: str
    kind: Kind
    state: State
    reason: str | None
    submitter: str
    submitted: datetime
    started: datetime | None
    ended: datetime | None
    attempts: int
    nodes: list[str] = Field(description="By index or rank. Empty until the job starts, and on devices.")
    spec: Spec
    scheduling: Scheduling = Scheduling()
    replicas: list[ReplicaStatus] = []
    generation: int | None = Field(default=None, description="Of an elastic job: how often its nodes have changed.")
    training: Record | None = None
    resumption: Resumption | None = None
    left_out: list[ClientLeftOut] = Field(default=[], description="Those left out most often come first.")

    @property
    def run(self) -> str:
        """The id of the first job of its run, under which nodes keep `client.state`."""
        return self.resumption.jobs[0] if self.resumption else self.id


class Event(BaseModel):
    id: int
    time: datetime
    job: str | None
    type: str
    actor: str | None
    message: str


class Log(BaseModel):
    text: str
    offset: int = Field(description="Where the next request should start.")
    finished: bool = Field(description="The job has ended, and this is the last of its log.")


class Output(BaseModel):
    name: str
    size: int
    digest: Digest
    modified: int | None = Field(default=None, description="When it was written, in nanoseconds since the epoch.")
    executable: bool = False


class Upload(BaseModel):
    received: int
    complete: bool


class TokenRequest(BaseModel):
    role: Literal[Role.ADMIN, Role.SUBMITTER, Role.VIEWER, Role.NODE]
    name: Name | None = None


class Token(BaseModel):
    id: str
    name: str
    role: Role
    created: datetime
    revoked: datetime | None


class NewToken(Token):
    token: str


class Me(BaseModel):
    role: Role
    name: str
    version: str = Field(description="The coordinator's.")
    time: datetime = Field(description="Now, by the coordinator's clock.")


class Enrolment(BaseModel):
    name: Name
    credential_hash: Digest = Field(description="The node makes its own credential, so a repeat is harmless.")


class Terms(BaseModel):
    """What a node's owner lets it run."""

    accept: list[Kind] = [Kind.FEDERATED]
    trust: Annotated[list[Words], Field(max_length=100)] = []
    version: Words = ""
    capacity: Capacity | None = None
    runtimes: Stage | None = Field(default=None, description="It runs jobs only in runtimes of this stage, or later.")

    def objection_to_stage(self, stage: Stage | None) -> str | None:
        if self.runtimes and not (stage and stage.reaches(self.runtimes)):
            return f"runs jobs only in runtimes that have reached {self.runtimes}"
        return None


class Node(Terms):
    name: str
    online: bool
    trouble: str | None
    joined: datetime
    token: str = Field(description="The id by which to revoke it.")
    pledge: Pledge | None = Field(default=None, description="If an engine has started it, for one job.")


class Call(BaseModel):
    """What all the tasks of one exchange share."""

    task: Words
    moment: tuple[int, Count, Count, Count] = Field(description="Seed, loop, round, call.")
    epoch: Id = Field(description="Names the run's last commit. Tasks of other epochs are over.")
    arguments: Payload
    keeps: list[Id] = Field([], description="Other epochs whose tasks go on, in an asynchronous run.")
    parcels: dict[Count, Annotated[str, Field(max_length=MAX_LEADER_MESSAGE_BYTES)]] = Field(
        default={}, description="What goes to one client alone, in base64. A node gets its own."
    )


class Assignment(BaseModel):
    id: Id
    job: Id
    run: Id | None = Field(default=None, description="The first job of the run, if this one resumes it.")
    kind: Kind
    bundle: Bundle
    threads: Count
    call: Call
    index: Count
    count: Count
    state: Id | None = Field(description="The version of the client's state to start from.")


class Poll(BaseModel):
    tasks: list[Id] = Field(description="Those that the node has taken and not yet reported.")
    jobs: list[Id] = Field(description="Those for which it holds a worker or state.")
    replicas: dict[ReplicaId, bool] = Field(
        default={}, description="Those that it holds, and whether it is halting each."
    )
    notices: dict[ReplicaId, int] = Field(default={}, description="How many each of those has heard, if any.")
    trouble: Words | None = None
    leaving: bool = Field(default=False, description="It is shutting down, and takes no more work.")


class Orders(BaseModel):
    start: list[Assignment]
    stop: list[Id]
    ended_jobs: list[Id]
    launch: list[Launch] = []
    halt: list[ReplicaId] = []
    notices: dict[ReplicaId, list[Notice]] = {}
    disown: list[ReplicaId] = Field([], description="Given up for lost: stop them, and send nothing more of them.")


class Report(BaseModel):
    """A failure, or else a summary (the weight and metrics, encoded as a value) and perhaps a value."""

    failure: Words | None = None
    traceback: Text | None = None
    summary: Annotated[str, Field(max_length=1 << 20)] | None = None
    value: Payload | None = None
    fault: Fault | None = Field(default=None, description="The kind of failure, as a worker tells its node.")
    state: Id | None = None
    log: Text | None = None


class ExchangeRequest(BaseModel):
    call: Call
    cohort: list[tuple[Count, Id | None]] = Field(description="Each client's index and version of state.")


class Answers(BaseModel):
    exchange: Id
    reports: list[tuple[int, Report]] = Field(description="By client, in order of arrival.")
    absent: list[int] = Field(description="Clients still to report, whose nodes have not come back in time.")
    seconds: list[float | None] = Field(description="How long each of `reports` was in coming, where that is known.")


class Awaited(BaseModel):
    exchanges: list[Id]


class Ended(BaseModel):
    answered: list[Id] = Field(description="The exchanges that wait for nobody, in the order of their last reports.")
    first: Answers | None = Field(description="The answers of the first of those, which spares a request.")
    absent: list[Id] = Field(description="Those that wait only for nodes that have not come back in time.")


class Outcome(BaseModel):
    state: Literal[State.SUCCEEDED, State.FAILED, State.RUNNING] = Field(description="`running`: try again later.")
    reason: Words | None = None
    refused: bool = Field(default=False, description="The job was to resume a run, and is not the same.")
    digests: dict[Name, Digest] = Field(default={}, description="Of the last files of a run that has succeeded.")
