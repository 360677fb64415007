"""The bodies of the `/v1` API. A reader ignores the fields that it does not know."""

from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import hide_urls
from covey.protocol.fields import Count, Digest, Id, Name, Text, Words
from covey.protocol.masked_specs import masked_spec, secrets_of_spec
from covey.protocol.parameters import JobParameters
from covey.protocol.phases import PhaseOutcome
from covey.protocol.pilots import PilotBinding
from covey.protocol.replicas import Capacity, LaunchOrder, ReplicaId
from covey.protocol.specs import Bundle, ReplicatedSpec, Spec
from covey.protocol.states import (
    INLINE_BYTES,
    MAX_LEADER_MESSAGE_BYTES,
    ExitCause,
    JobKind,
    JobState,
    Notice,
    PromotionStage,
    Role,
)
from covey.protocol.submission import Scheduling
from covey.protocol.training import TrainingRecord


class Payload(BaseModel):
    """An encoded value: in base64 if it is small, or else a blob."""

    inline: Annotated[str, Field(max_length=2 * INLINE_BYTES)] | None = None
    blob: Digest | None = None


class ReplicaStatus(BaseModel):
    """One replica, as a job's description shows it."""

    name: str
    node: str | None
    gpus: list[str]
    running: bool
    attempts: int
    cause: ExitCause | None = Field(description="Why it last ended.")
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


class JobInfo(BaseModel):
    """A job's description. It has `***` for the values of the job's variables, and for its secrets."""

    id: str
    name: str
    kind: JobKind
    state: JobState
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
    training: TrainingRecord | None = None
    resumption: Resumption | None = None
    misfit: str | None = Field(default=None, description="What a queued job needs, if no known node has that.")
    left_out: list[ClientLeftOut] = Field(default=[], description="Those left out most often come first.")

    @property
    def run(self) -> str:
        """The id of the first job of its run, under which nodes keep `client.state`."""
        return self.resumption.jobs[0] if self.resumption else self.id

    @model_serializer(mode="wrap")
    def _without_secrets(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Every route's answer comes through here. A return type would replace the model's schema.

        Jobs that were stored by Covey's first release have their secrets in the spec, and may have them in their texts.
        """
        redactor, spec = Redactor(secrets_of_spec(self.spec)), masked_spec(self.spec)

        def mask(text: str) -> str:
            return hide_urls(redactor.whole(text))

        shown: dict[str, Any] = {
            "spec": spec.model_copy(update={"parameters": None}) if isinstance(spec, ReplicatedSpec) else spec,
            "reason": self.reason and mask(self.reason),
            "left_out": [client.model_copy(update={"reason": mask(client.reason)}) for client in self.left_out],
            "training": self.training and replace(self.training, causes=list(map(mask, self.training.causes))),
        }
        return serialize(self.model_copy(update=shown))


class PullDetails(BaseModel):
    """What it takes to fetch a job's outputs and to resume from them, as far as the caller may know it."""

    out: str | None = Field(description="With its password for the job's submitter and for admins.")
    parameters: JobParameters | None = Field(description="Not for viewers, as a value can be guessed from its digest.")
    is_yours: bool = Field(default=False, description="It was submitted with the caller's token.")
    resumed: datetime | None = Field(default=None, description="When it was last resumed under its id.")


class Event(BaseModel):
    """Something that happened to a job, a token or a node, and who did it."""

    id: int
    time: datetime
    job: str | None
    type: str
    actor: str | None
    message: str


class Log(BaseModel):
    """A page of a job's log."""

    text: str
    offset: int = Field(description="Where the next request should start.")
    finished: bool = Field(description="The job has ended, and this is the last of its log.")


class Output(BaseModel):
    """One of a job's files, as the API lists it."""

    name: str
    size: int
    digest: Digest
    modified: int | None = Field(default=None, description="When it was written, in nanoseconds since the epoch.")
    executable: bool = False


class Upload(BaseModel):
    """How many bytes of an upload the coordinator has."""

    received: int
    complete: bool


class TokenRequest(BaseModel):
    """An admin's request for a new token."""

    role: Literal[Role.ADMIN, Role.SUBMITTER, Role.VIEWER, Role.NODE]
    name: Name | None = None


class Token(BaseModel):
    """A token, without its secret."""

    id: str
    name: str
    role: Role
    created: datetime
    revoked: datetime | None


class NewToken(Token):
    """A token that has just been made, with its secret."""

    token: str


class Me(BaseModel):
    """Who the caller is, and what the coordinator says of itself."""

    role: Role
    name: str
    version: str = Field(description="The coordinator's.")
    protocol: int = Field(description="The coordinator's node protocol.")
    time: datetime = Field(description="Now, by the coordinator's clock.")


class Enrolment(BaseModel):
    """A node's request to join."""

    name: Name
    credential_hash: Digest = Field(description="The node makes its own credential, so a repeat is harmless.")


class NodeTerms(BaseModel):
    """What a node's owner lets it run."""

    accept: list[JobKind] = [JobKind.FEDERATED]
    trust: Annotated[list[Words], Field(max_length=100)] = []
    version: Words = ""
    capacity: Capacity | None = None
    runtimes: PromotionStage | None = Field(
        default=None, description="It runs jobs only in runtimes of this stage, or later."
    )

    def objection_to_stage(self, stage: PromotionStage | None) -> str | None:
        """Why the node will not run a job whose runtime has this stage, as words that follow its name."""
        if self.runtimes and not (stage and stage.reaches(self.runtimes)):
            return f"runs jobs only in runtimes that have reached {self.runtimes}"
        return None


class Node(NodeTerms):
    """A node, as the API lists it."""

    name: str
    online: bool
    trouble: str | None
    joined: datetime
    token: str = Field(description="The id by which to revoke it.")
    pledge: PilotBinding | None = Field(default=None, description="If an engine has started it, for one job.")


class SharedCall(BaseModel):
    """What all the tasks of one exchange share."""

    task: Words
    moment: tuple[int, Count, Count, Count] = Field(description="Seed, loop, round, call.")
    epoch: Id = Field(description="The id of the run's last commit. Tasks of other commits are over.")
    arguments: Payload
    keeps: list[Id] = Field([], description="Other commits whose tasks go on, in an asynchronous run.")
    parcels: dict[Count, Annotated[str, Field(max_length=MAX_LEADER_MESSAGE_BYTES)]] = Field(
        default={}, description="What goes to one client alone, in base64. A node gets its own."
    )
    is_secret: bool = Field(
        default=False, description="Under central privacy: no viewer hears who is asked, and no update is kept."
    )


class Assignment(BaseModel):
    """One federated task for one node."""

    id: Id
    job: Id
    run: Id | None = Field(default=None, description="The first job of the run, if this one resumes it.")
    kind: JobKind
    bundle: Bundle
    threads: Count
    call: SharedCall
    index: Count
    count: Count
    state: Id | None = Field(description="The version of the client's state to start from.")


class Poll(BaseModel):
    """A node's regular request for orders, which says what it holds."""

    tasks: list[Id] = Field(description="Those that the node has taken and not yet reported.")
    jobs: list[Id] = Field(description="Those for which it holds a worker or state.")
    replicas: dict[ReplicaId, bool] = Field(
        default={}, description="Those that it holds, and whether it is halting each."
    )
    notices: dict[ReplicaId, int] = Field(default={}, description="How many each of those has heard, if any.")
    trouble: Words | None = None
    leaving: bool = Field(default=False, description="It is shutting down, and takes no more work.")


class Orders(BaseModel):
    """The answer to a `Poll`: the tasks and the replicas to start and to stop."""

    start: list[Assignment]
    stop: list[Id]
    ended_jobs: list[Id]
    launch: list[LaunchOrder] = []
    halt: list[ReplicaId] = []
    notices: dict[ReplicaId, list[Notice]] = {}
    disown: list[ReplicaId] = Field([], description="Given up for lost: stop them, and send nothing more of them.")


class TaskReport(BaseModel):
    """A task's result: a failure, or else a summary (the weight and metrics, encoded) and perhaps a value."""

    failure: Words | None = None
    traceback: Text | None = None
    summary: Annotated[str, Field(max_length=1 << 20)] | None = None
    value: Payload | None = None
    fault: PhaseOutcome | None = Field(default=None, description="The kind of failure, as a worker tells its node.")
    state: Id | None = None
    log: Text | None = None


class ExchangeRequest(BaseModel):
    """A server process's request to hand a call to a cohort of nodes."""

    call: SharedCall
    cohort: list[tuple[Count, Id | None]] = Field(description="Each client's index and version of state.")


class Answers(BaseModel):
    """The reports that have arrived in an exchange."""

    exchange: Id
    reports: list[tuple[int, TaskReport]] = Field(description="By client, in order of arrival.")
    absent: list[int] = Field(description="Clients still to report, whose nodes have not come back in time.")
    seconds: list[float | None] = Field(description="How long each of `reports` was in coming, where that is known.")


class Awaited(BaseModel):
    """The exchanges that a server process waits for, until any of them is complete."""

    exchanges: list[Id]


class Ended(BaseModel):
    """The answer to `Awaited`."""

    answered: list[Id] = Field(description="The exchanges that wait for nobody, in the order of their last reports.")
    first: Answers | None = Field(description="The answers of the first of those, which spares a request.")
    absent: list[Id] = Field(description="Those that wait only for nodes that have not come back in time.")


class RunEnding(BaseModel):
    """A server process's word on how its run has ended."""

    state: Literal[JobState.SUCCEEDED, JobState.FAILED, JobState.RUNNING] = Field(
        description="`running`: try again later."
    )
    reason: Words | None = None
    refused: bool = Field(default=False, description="The job was to resume a run, and is not the same.")
    digests: dict[Name, Digest] = Field(default={}, description="Of the last files of a run that has succeeded.")
