"""When and where a job is to run, and the request that queues it."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    SecretStr,
    model_validator,
)

from covey.protocol.fields import Amount, FileName, Id, Name, Seconds, Strict, shaped
from covey.protocol.specs import ContainerProgram, CustomSpec, ElasticSpec, ReplicatedSpec, Spec, Variable, passable
from covey.protocol.states import GRACE_SECONDS, MAX_OUTPUT_FILES, EngineName, JobKind

SlurmName = Annotated[str, shaped(r"(?a)\w[\w.,+@-]{0,199}", "a name here is letters, digits, and . _ - + @ ,")]


def _near(moment: datetime) -> datetime:
    if not 1971 <= moment.year < 2200:
        raise ValueError("it takes a year from 1971 to 2199")
    return moment


class Scheduling(Strict):
    """When a job may run, for how long, and what follows a failure."""

    timeout: Seconds = Field(default=0, description="Running time over all attempts; 0 sets no limit.")
    restart_job_on_worker_restart: bool = False
    retries: Annotated[int, Field(ge=0, le=10_000), Amount] = 0
    disable_retries: bool = False
    max_wait_duration: Seconds = Field(default=0, description="Time in the queue; 0 waits for ever.")
    start_time: Annotated[AwareDatetime, AfterValidator(_near)] | None = None
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000), Amount] = 0
    strategy: Literal["standard", "spot"] = "standard"
    grace: Annotated[Seconds, Field(le=86400)] = Field(default=GRACE_SECONDS, description="From SIGTERM to SIGKILL.")
    group: Name | None = None
    cancel_in_progress: bool = False
    engine: EngineName | None = Field(default=None, description="The enrolled nodes, if left out.")
    partition: SlurmName | None = None
    account: SlurmName | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cancel_in_progress and not self.group:
            raise ValueError("cancel_in_progress needs a group")
        if self.engine is not EngineName.SLURM and (self.partition or self.account):
            raise ValueError(f"{'partition' if self.partition else 'account'} goes with the engine slurm")
        if self.engine and (self.priority or self.strategy == "spot"):
            odd = "priority" if self.priority else "strategy"
            raise ValueError(f"the engine {self.engine} cannot honour {odd}: its own queue decides who goes first")
        return self


# A federated job has no replicas, and an elastic one has max_restarts.
_QUEUEING = ("timeout", "max_wait_duration", "start_time", "priority", "group", "cancel_in_progress")
_SCHEDULING = {
    JobKind.FEDERATED: (_QUEUEING, "a federated"),
    JobKind.ELASTIC: ((*_QUEUEING, "strategy", "grace", "engine", "partition", "account"), "an elastic"),
}


class Resume(Strict):
    """Asks that a job go on from where an earlier one ended.

    A federated job goes on with that one's run, or starts a new run where there is none. An elastic job, which has to
    be named, is queued again under its own id.
    """

    job: Id | None = Field(default=None, description="Any job of that run. By default your latest of the same name.")
    force: bool = Field(default=False, description="Go on although the code, the settings or the clients differ.")
    outdated: Annotated[
        list[FileName],
        Field(max_length=MAX_OUTPUT_FILES, description="Files of an elastic job that its new code replaces."),
    ] = []


class Submission(Strict):
    """The request that queues a job."""

    id: Id | None = Field(default=None, description="Choose one to make a repeat of this request harmless.")
    name: Name
    spec: Spec
    scheduling: Scheduling = Scheduling()
    resume: Resume | None = None
    secrets: dict[Variable, SecretStr] = Field(
        default={}, description="The values. Only the job's own nodes are told them."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spec.masked:
            raise ValueError("this spec is from a job's description; put real values for its ***, and drop `masked`")
        applies, what = _SCHEDULING.get(self.spec.kind, (Scheduling.model_fields, ""))
        odd = self.scheduling.model_dump(exclude_defaults=True).keys() - set(applies)
        if odd:
            raise ValueError(f"{min(odd)} does not apply to {what} job")
        if self.resume and self.spec.kind == JobKind.CUSTOM:
            raise ValueError("resume is for federated and elastic jobs")
        if self.resume and isinstance(self.spec, ElasticSpec) and (self.spec.earlier_files or not self.resume.job):
            raise ValueError("to resume an elastic job, name it, and send no earlier_files")
        if self.scheduling.engine and isinstance(self.spec, ReplicatedSpec):
            _check_for_engine(self.scheduling.engine, self.spec)
        if self.secrets.keys() != set(getattr(self.spec, "secrets", ())):
            raise ValueError("give a value for each of the spec's secrets, and for no other")
        for secret in self.secrets.values():
            passable(secret.get_secret_value())
        return self


def _check_for_engine(engine: EngineName, spec: ReplicatedSpec) -> None:
    program = spec.program if isinstance(spec, CustomSpec) else None
    if isinstance(spec, CustomSpec) and spec.spread:
        raise ValueError(f"the engine {engine} cannot honour spread")
    if spec.runtime and (spec.runtime.image or "").startswith("sha256:"):
        raise ValueError(f"the engine {engine} cannot pull the runtime {spec.runtime.name}; build it with --registry")
    if engine is EngineName.SLURM and any(pool.accelerator for pool in spec.needs()):
        raise ValueError("the engine slurm cannot honour accelerator; choose the partition that has that kind")
    if engine is EngineName.KUBERNETES and isinstance(program, ContainerProgram) and not program.command:
        raise ValueError("the engine kubernetes needs an image's command")
