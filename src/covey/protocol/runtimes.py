"""A runtime as a job names it, and the entries of its history."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field

from covey.protocol.fields import Count, Digest, Strict, Words, shaped
from covey.protocol.states import Check, PromotionStage

MAX_PACKAGES = 2000
REVISION = "{revision}"

RuntimeName = Annotated[
    str,
    shaped(r"(?=.{1,60}$)[a-z0-9]+([._-][a-z0-9]+)*", "a runtime's name is lower-case letters and digits, with . _ -"),
]
OciDigest = Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
Image = Annotated[str, shaped(r"(?a)\w[\w.:/@\[\]-]{0,499}", "write it like registry.example.org/trainer:1.0")]
Python = Annotated[str, shaped(r"3\.(1[1-9]|[2-9]\d)", 'write it like "3.12"; Covey needs 3.11 or newer')]
Pin = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*==[0-9a-z.!+]+( --hash=sha256:[0-9a-f]{64}){1,20}$")]
Template = Annotated[str, shaped(r"(?a)(?![.-])([\w.-]|\{revision\}){1,100}", "a tag is letters, digits and . _ -")]


class Runtime(Strict):
    """One build of a runtime: all that a node needs to have exactly the same one."""

    name: RuntimeName
    digest: OciDigest
    image: Image | None = Field(default=None, description="By its digest. A virtual environment has none.")
    python: Python
    cuda: Words | None = None
    lock: Annotated[list[Pin], Field(max_length=MAX_PACKAGES)]
    stage: PromotionStage = PromotionStage.DEV

    def __str__(self) -> str:
        return f"{self.name}@{self.digest[:19]}"

    def pins(self) -> list[str]:
        """The locked packages as `NAME==VERSION`, without their hashes."""
        return [line.partition(" ")[0] for line in self.lock]

    def versions(self) -> dict[str, str]:
        """The version of each locked package, by name."""
        return {name: version for pin in self.pins() for name, _, version in [pin.partition("==")]}


def stage_of(runtime: Runtime | None) -> PromotionStage | None:
    """The stage of a job's runtime, or None for a job without one."""
    return runtime.stage if runtime else None


class _Entry(BaseModel):
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC), description="The ledger sets it.")
    actor: Words = Field(default="", description="And this.")


class Build(_Entry):
    """The entry for a runtime that has been built."""

    type: Literal["build"] = "build"
    runtime: Runtime
    recipe: Digest = Field(description="Of the fields that decide what it holds.")
    registry: Image | None = None
    labels: Annotated[dict[Words, Words], Field(max_length=100)]
    checks: list[Check] = Field(description="Those that promotion requires.")
    tags: Annotated[list[Template], Field(max_length=20)]

    @property
    def digest(self) -> str:
        """The digest of what was built."""
        return self.runtime.digest

    def __str__(self) -> str:
        form = "an image" if self.runtime.image else "an environment"
        return f"built as {form} of {len(self.runtime.lock)} packages, to pass {', '.join(self.checks) or 'no check'}"

    def repeats(self, other: "Build | None") -> bool:
        """Whether `other` is the same entry, but for its time and actor."""
        return other is not None and other == self.model_copy(update={"time": other.time, "actor": other.actor})


class CheckVerdict(StrEnum):
    """How a check has come out."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class CheckResult(_Entry):
    """The entry for a check that has been run on a build."""

    type: Literal["result"] = "result"
    digest: OciDigest
    check: Check
    key: Digest = Field(description="Of the check's code and settings.")
    verdict: CheckVerdict
    detail: Words
    seconds: Annotated[float, Field(ge=0, lt=1e9)] = 0
    until: AwareDatetime | None = Field(default=None, description="From then on it counts as not run.")

    def __str__(self) -> str:
        return f"{self.check} {self.verdict}: {self.detail}"


class Promotion(_Entry):
    """The entry for a build that has been promoted to a stage."""

    type: Literal["promotion"] = "promotion"
    digest: OciDigest
    stage: Literal[PromotionStage.GAMMA, PromotionStage.PRODUCTION]
    revision: Count = 1
    tags: Annotated[list[Template], Field(max_length=20, description="Before the revision is filled in.")] = []
    waived: list[Check | Literal[PromotionStage.GAMMA]] = []
    reason: Words | None = None

    def names(self, *, fixed: bool) -> list[str]:
        """The tags that never move, or else the others."""
        return [tag.replace(REVISION, str(self.revision)) for tag in self.tags if (REVISION in tag) == fixed]

    def __str__(self) -> str:
        waivers = f", waiving {', '.join(self.waived)}" if self.waived else ""
        return f"promoted to {self.stage}{waivers}" + f": {self.reason}" * bool(self.reason)


class Rollback(_Entry):
    """The entry for a build that has been withdrawn from a stage."""

    type: Literal["rollback"] = "rollback"
    digest: OciDigest = Field(description="The stage's latest, which is withdrawn from it.")
    stage: Literal[PromotionStage.GAMMA, PromotionStage.PRODUCTION]
    reason: Words | None = None

    def __str__(self) -> str:
        return f"withdrawn from {self.stage}" + f": {self.reason}" * bool(self.reason)


Entry = Annotated[Build | CheckResult | Promotion | Rollback, Field(discriminator="type")]


class BuildStatus(BaseModel):
    """What a runtime's entries add up to, for one of its builds."""

    digest: OciDigest
    built: AwareDatetime
    actor: str
    python: str
    stages: list[PromotionStage] = Field(description="Those that name this build now.")
    checks: dict[Check, CheckResult | None] = Field(
        description="Those that count for promotion. Null: not run, or not lately."
    )
    waivers: list[Promotion] = Field(description="Its standing promotions that waived something.")
