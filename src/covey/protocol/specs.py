"""What a job is to do. The client and the coordinator check it with these same models."""

import hashlib
import json
import re
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_validator,
)

from covey.core.process.hardware import Accelerator
from covey.core.text.nesting import MAX_LEVELS, is_too_deep
from covey.protocol.fields import Amount, Bytes, Digest, FileName, Name, Strict, Text, Words, shaped
from covey.protocol.parameters import JobParameters
from covey.protocol.runtimes import Image, Runtime
from covey.protocol.states import JobKind, ReplicaRole
from covey.protocol.training import MAX_WORKERS_ON_A_NODE, LaunchOptions

MAX_NODES_IN_A_JOB = 50_000
MAX_REPLICAS = 1024
_MAX_WORD_BYTES = 100_000  # Linux passes no argument or variable of more than 128 kB
_MAX_SPEC_BYTES = 1 << 20


def passable(text: str) -> str:
    """Return the text, or raise ValueError if it cannot be a program's argument or variable."""
    if "\0" in text or re.search("[\ud800-\udfff]", text) or len(text.encode()) > _MAX_WORD_BYTES:
        raise ValueError(f"a program can be given only UTF-8 text of up to {_MAX_WORD_BYTES:,} bytes, with no NUL")
    return text


def _digest_of(spec: BaseModel) -> str:
    said = spec.model_dump(mode="json", exclude={"signer", "signature"}, exclude_defaults=True)
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


Argument = Annotated[str, AfterValidator(passable)]
Arguments = Annotated[list[Argument], Field(max_length=10_000)]
Variable = Annotated[str, shaped(r"[A-Za-z_][A-Za-z0-9_]{0,199}", "a variable's name is letters, digits and _")]
Label = Annotated[str, shaped(r"(?a)\w[\w.-]{0,199}", "a name here is letters, digits, and . _ -")]
Url = Annotated[Words, shaped(r"[A-Za-z][^\0\n]*://[^\0\n]+", "it takes a URL, such as s3://bucket/folder")]
Folder = Annotated[Digest | Url, Field(description="The digest of an uploaded bundle, or a URL that the nodes open.")]

Masked = Annotated[bool, Field(description="Values have been replaced with ***, so it describes a job and cannot run.")]


class Bundle(BaseModel):
    """A federated app's uploaded code, with its runtime and its signature."""

    digest: Digest
    runtime: Runtime | None = None
    signer: Words | None = None
    signature: Words | None = None

    def signed(self) -> str:
        """What a signature covers. A runtime is code too."""
        return _digest_of(self) if self.runtime else self.digest


class FederatedSpec(Strict):
    """A federated job: an app, its clients and its settings."""

    kind: Literal[JobKind.FEDERATED] = JobKind.FEDERATED
    bundle: Bundle
    clients: (
        Annotated[int, Field(ge=1, le=MAX_NODES_IN_A_JOB)]
        | Annotated[list[Name], Field(min_length=1, max_length=MAX_NODES_IN_A_JOB)]
    )
    seed: Annotated[int, Field(ge=0, lt=2**128)] = 0
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    settings: Annotated[dict[Name, Text], Field(max_length=1000)] = {}
    server_files: Annotated[
        dict[Label, Digest], Field(max_length=100, description="By setting, bundles for the server function alone.")
    ] = {}
    on: Literal["nodes", "devices"] | None = Field(default=None, description="Nodes, unless only devices are enough.")
    masked: Masked = False

    @property
    def runtime(self) -> Runtime | None:
        """The runtime that the app runs in, if it names one."""
        return self.bundle.runtime

    def blobs(self) -> set[str]:
        """The digests of the uploads that the job needs."""
        return {self.bundle.digest, *self.server_files.values()}


class ReplicaPool(Strict):
    """Replicas that are alike, and what each of them needs."""

    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS), Amount] = 1
    cpu: Annotated[float, Field(ge=0.01, le=100_000), Amount] = 1
    memory: Bytes | None = None
    gpus: Annotated[int, Field(ge=0, le=1024), Amount] = 0
    accelerator: Accelerator | None = Field(default=None, description="Any, if left out.")

    @field_validator("memory")
    @classmethod
    def _enough(cls, memory: int | None) -> int | None:
        if memory is not None and memory < 8 << 20:
            raise ValueError(f'{memory:,} bytes are too few to run in; write the like of "512M" or "4G"')
        return memory

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.accelerator and not self.gpus:
            raise ValueError("accelerator needs gpus, to say how many")
        return self


class Script(Strict):
    """A custom job's program that is a file in a folder of code."""

    type: Literal["script"] = "script"
    code: Folder
    entry: FileName


class Package(Strict):
    """A custom job's program that is installed, and run as a module."""

    type: Literal["package"] = "package"
    code: Digest
    entry: FileName = Field(description="A wheel, a source archive, or the project's build file.")
    module: Annotated[str, shaped(r"[^\W\d]\w{0,199}(\.[^\W\d]\w{0,199}){0,20}", "write it like trainer.task")]


class ContainerProgram(Strict):
    """A custom job's program that is a container image."""

    type: Literal["container"] = "container"
    image: Image
    command: Arguments = []
    sagemaker: bool = False


class ReplicatedSpec(Strict):
    """A job whose processes run on nodes, as replicas."""

    requirements: Annotated[list[Words], Field(max_length=1000)] = []
    runtime: Runtime | None = None
    args: Arguments = []
    env: Annotated[dict[Variable, Argument], Field(max_length=1000)] = {}
    secrets: Annotated[list[Variable], Field(max_length=100, description="Their names.")] = []
    inputs: Annotated[dict[Label, Folder], Field(max_length=20)] = {}
    out: Url | None = Field(default=None, description="The coordinator keeps the outputs if this is left out.")
    resume: bool = Field(default=False, description="Go on from the files that another job has left in `out`.")
    parameters: JobParameters | None = Field(default=None, description="To record with the outputs, for a resume.")
    force: bool = Field(default=False, description="Resume although the job in `out` had other parameters.")
    earlier_files: Digest | None = Field(
        default=None, description="A bundle of another job's outputs, to go on from where there is no `out`."
    )
    signer: Words | None = None
    signature: Words | None = None
    masked: Masked = False

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        both = self.env.keys() & set(self.secrets)
        if both:
            raise ValueError(f"{min(both)} is both a variable and a secret")
        if self.earlier_files and self.out:
            raise ValueError("earlier_files does not go with out")
        if len(self.model_dump_json(exclude={"hyperparameters", "parameters"})) > _MAX_SPEC_BYTES:
            raise ValueError("the job's arguments and variables take more than 1 MB; put them in a file")
        return self

    @abstractmethod
    def needs(self) -> list[ReplicaPool]:
        """The pool of each replica, by rank."""

    @abstractmethod
    def replica_names(self) -> list[str]:
        """The name of each replica, by rank."""

    @abstractmethod
    def _own_folders(self) -> list[str | None]: ...

    def is_contained(self) -> bool:
        """Whether the replicas run in containers."""
        return bool(self.runtime and self.runtime.image)

    def blobs(self) -> set[str]:
        """The digests of the uploads that the job's nodes need."""
        return {folder for folder in (*self.inputs.values(), *self._own_folders()) if folder and "://" not in folder}

    def digest(self) -> str:
        """What a signature covers: all of it, since arguments and variables steer the code too."""
        return _digest_of(self)


class CustomSpec(ReplicatedSpec):
    """A custom job: any program, run as one or more replicas."""

    kind: Literal[JobKind.CUSTOM] = JobKind.CUSTOM
    program: Annotated[Script | Package | ContainerProgram, Field(discriminator="type")]
    hyperparameters: Annotated[dict[Label, JsonValue], Field(max_length=1000)] = {}
    spellings: Annotated[
        dict[Label, Argument], Field(max_length=1000, description="Of hyperparameters, as they were typed: 1e-3.")
    ] = {}
    directory: Argument | None = Field(
        default=None, description="Where a script or package starts; beside its code if not."
    )
    pools: dict[ReplicaRole, ReplicaPool] = {ReplicaRole.PRIMARY: ReplicaPool()}
    awaits_workers: bool = Field(default=False, description="It succeeds only if its workers do, as on SageMaker.")
    spread: bool = Field(default=False, description="Each replica on a node of its own.")
    needs_engine: bool = Field(default=False, description="The program itself uses podman or Docker.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if ReplicaRole.PRIMARY not in self.pools or self.pools[ReplicaRole.PRIMARY].replicas != 1:
            raise ValueError("a job has exactly one primary; put the other replicas in the pool 'worker'")
        if sum(pool.replicas for pool in self.pools.values()) > MAX_REPLICAS:
            raise ValueError(f"a job has at most {MAX_REPLICAS:,} replicas")
        if self.runtime and isinstance(self.program, ContainerProgram):
            raise ValueError("a runtime does not go with an image")
        if self.spread and len({pool.model_copy(update={"replicas": 1}) for pool in self.pools.values()}) > 1:
            raise ValueError("only replicas that are alike can be spread")
        if is_too_deep(self.hyperparameters):
            raise ValueError(f"the hyperparameters are nested more than {MAX_LEVELS} deep")
        for value in self.hyperparameters.values():
            passable(str(value))
        try:
            hyperparameters = json.dumps(self.hyperparameters, allow_nan=False)
        except ValueError:
            raise ValueError(
                'hyperparameters are JSON, which has no infinity or NaN; write it as text, "inf"'
            ) from None
        if len(hyperparameters) > 20_000:
            raise ValueError("the hyperparameters take more than 20 kB; put them in a file among the inputs")
        passable(json.dumps(self.hyperparameters, ensure_ascii=False))  # `str` escapes the text within a list
        return self

    def is_contained(self) -> bool:
        return super().is_contained() or isinstance(self.program, ContainerProgram)

    def parts(self) -> list[ReplicaRole]:
        """The role of each replica, by rank."""
        return [part for part in ReplicaRole if part in self.pools for _ in range(self.pools[part].replicas)]

    def replica_names(self) -> list[str]:
        counts = [
            (part, self.pools[part].replicas)
            for part in ReplicaRole
            if part in self.pools and part is not ReplicaRole.PRIMARY
        ]
        return ["primary", *(f"{part}-{index}" for part, count in counts for index in range(count))]

    def needs(self) -> list[ReplicaPool]:
        return [self.pools[part] for part in self.parts()]

    def _own_folders(self) -> list[str | None]:
        return [] if isinstance(self.program, ContainerProgram) else [self.program.code]


class ElasticSpec(ReplicatedSpec):
    """An elastic training job. Its replicas are launchers, one on each node."""

    kind: Literal[JobKind.ELASTIC] = JobKind.ELASTIC
    code: Folder | None = None
    entry: Annotated[Argument, Field(min_length=1, description="A script in `code`, a module or a program.")]
    options: LaunchOptions = LaunchOptions()
    min_nodes: Annotated[int, Field(ge=1, le=MAX_REPLICAS), Amount] = 1
    max_nodes: Annotated[int, Field(ge=1, le=MAX_REPLICAS), Amount] = 1
    node: ReplicaPool = Field(default=ReplicaPool(), description="What it needs on each.")
    checkpoints: Folder | None = Field(default=None, description="Another run's, to go on from.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_nodes > self.max_nodes or self.node.replicas != 1:
            raise ValueError("an elastic job has from min_nodes to max_nodes nodes, and one replica on each")
        if self.options.nproc_per_node == "gpu" and not self.node.gpus:
            raise ValueError("--nproc-per-node gpu needs --gpus, to say how many to take on each node")
        return self

    def needs(self) -> list[ReplicaPool]:
        return [self.node] * self.max_nodes

    def replica_names(self) -> list[str]:
        return [f"launcher-{rank}" for rank in range(self.max_nodes)]

    def most_workers(self) -> int:
        """How many ranks the job may come to have."""
        each = self.options.nproc_per_node
        return self.max_nodes * (each if isinstance(each, int) else MAX_WORKERS_ON_A_NODE)

    def _own_folders(self) -> list[str | None]:
        return [self.code, self.checkpoints]


def _kind_of(spec: Any) -> Any:
    return spec.get("kind", JobKind.FEDERATED) if isinstance(spec, dict) else getattr(spec, "kind", None)


Spec = Annotated[
    Annotated[FederatedSpec, Tag(JobKind.FEDERATED)]
    | Annotated[CustomSpec, Tag(JobKind.CUSTOM)]
    | Annotated[ElasticSpec, Tag(JobKind.ELASTIC)],
    Discriminator(_kind_of),
]
