"""The bodies of the device protocol, which docs/device-protocol.md describes."""

import hashlib
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Base64Bytes, BaseModel, Field, model_validator

from covey.protocol.fields import Count, Digest, Id, Text, Words
from covey.protocol.messages import Enrolment
from covey.protocol.phases import OUTCOMES, PassPhase, PhaseOutcome, first_setback, spell
from covey.protocol.specs import Bundle

MAX_PASSES = 100  # in one check-in
MAX_DETAIL = 200
LONGEST_WINDOW_SECONDS = 86400.0
PULSE_SECONDS = 3.0
TOKEN_HEADER, SIGNATURE_HEADER = "Covey-Attestation", "Covey-Signature"

Uri = Annotated[str, Field(pattern="^/v1/[0-9a-z/.-]{1,300}$", description="A path on the coordinator.")]
Window = Annotated[float, Field(ge=0, le=2 * LONGEST_WINDOW_SECONDS)]
Evidence = Annotated[Base64Bytes, Field(max_length=16 << 10)]
Pcr = Annotated[int, Field(ge=0, le=23)]


def signed_for_record(nonce: str) -> bytes:
    """The bytes that a device signs to answer a challenge."""
    return f"covey attestation 1\n{nonce}".encode()


def quoted_for_record(nonce: str, key: str) -> bytes:
    """What a TPM's quote is over, which binds it to the challenge and to the device's own key."""
    return hashlib.sha256(bytes.fromhex(nonce + key)).digest()


def signed_for_request(token: str, path: str, body: bytes) -> bytes:
    """The bytes that a device signs to prove a request its own."""
    return f"covey request 1\n{token}\n{path}\n".encode() + body


class DeviceEnrolment(Enrolment):
    """A device's request to join."""

    key: Digest = Field(description="The device's Ed25519 public key, in hex.")


class DeviceEvent(BaseModel):
    """One thing that happened in a device's pass."""

    phase: PassPhase
    outcome: PhaseOutcome
    time: Annotated[float, Field(ge=0, lt=1e11, description="Unix time, by the device's clock.")]
    detail: Annotated[str, Field(max_length=MAX_DETAIL)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.outcome not in OUTCOMES[self.phase]:
            raise ValueError(f"{self.phase} has no outcome {self.outcome}")
        return self

    def __str__(self) -> str:
        return spell(self.phase, self.outcome, self.detail)


class PassRecord(BaseModel):
    """The record of a pass: one go of a device through the phases, as far as it got."""

    id: Id
    job: Id | None = None
    opening: Id | None = None
    round: Count | None = None
    times: Count = Field(default=1, description="How many in a row went just like this.")
    events: Annotated[list[DeviceEvent], Field(min_length=1, max_length=64)]

    def ending(self) -> DeviceEvent:
        """The event that kept the pass from contributing, or else its last event."""
        at = first_setback((event.phase, event.outcome) for event in self.events)
        return self.events[-1 if at is None else at]

    def is_idle(self) -> bool:
        """Whether all went well, and there was nothing to do."""
        outcomes = {event.outcome for event in self.events} - {PhaseOutcome.STARTED, PhaseOutcome.SUCCEEDED}
        return self.job is None and outcomes == {PhaseOutcome.TURNED_AWAY}


class CheckIn(BaseModel):
    """What a device tells the coordinator when it asks for work."""

    passes: Annotated[list[PassRecord], Field(max_length=MAX_PASSES)] = []
    jobs: Annotated[list[Id], Field(max_length=1000, description="Those for which it keeps anything.")] = []
    declined: Annotated[list[Id], Field(max_length=100, description="Openings that it is not eligible for.")] = []


class Retry(BaseModel):
    """When a device should check in again."""

    after: Window = Field(description="Seconds until the next check-in.")
    spread: Window = Field(description="The seconds over which the whole fleet's check-ins are spread.")
    stay: bool = Field(default=False, description="The round will need this device again.")


class Resource(BaseModel):
    """A blob for a device to download."""

    uri: Uri
    digest: Digest


class EligibilityLimits(BaseModel):
    """The limits of an `Eligibility`, without its task."""

    turn: Count = Field(description="The round, counted over all the job's loops.")
    min_examples: Count = 0
    min_separation: Count = 1
    max_participations: Count | None = None
    collection: Words | None = None
    within: float | None = None


class DeviceTask(BaseModel):
    """A task for one device. `plan` is the app's bundle, and `checkpoint` the task's arguments."""

    id: Id
    task: Words
    moment: tuple[int, Count, Count, Count] = Field(description="Seed, loop, round, call.")
    epoch: Id
    keeps: list[Id]
    index: Count
    count: Count
    threads: Count
    state: Id | None
    plan: Resource
    checkpoint: Resource
    parcel: str | None = None
    has_sequel: bool = False
    is_secret: bool = Field(default=False, description="Under central privacy: keep no copy of a delivered result.")


class Offer(BaseModel):
    """An invitation to apply for a seat in an opening, with what the device must check first."""

    opening: Id
    job: Id
    round: Count
    bundle: Bundle
    eligibility: EligibilityLimits | None
    screening: DeviceTask | None


class CheckInAnswer(BaseModel):
    """What every answer to a device has."""

    retry: Retry
    reason: Words | None = Field(default=None, description="Why the device is turned away.")


class EligibilityAnswer(CheckInAnswer):
    """The answer to a check-in."""

    offer: Offer | None = None
    ended_jobs: list[Id] = []


class SeatRequest(BaseModel):
    """A device's request for a seat in the opening that it was offered."""

    opening: Id


class SeatAnswer(CheckInAnswer):
    """The answer to a `SeatRequest`: a task, or the reason for none."""

    work: DeviceTask | None = None


class Receipt(CheckInAnswer):
    """The answer to a device's report."""

    accepted: bool
    upload: Uri | None = Field(default=None, description="Put the value there, and then report again.")


class TaskFailure(BaseModel):
    """A device's word that it has not finished its task."""

    phase: Literal[PassPhase.TASK_CHECK_IN, PassPhase.COMPUTATION]
    outcome: PhaseOutcome
    detail: Words | None = None
    log: Text | None = None


class Challenge(BaseModel):
    """What a device must sign, and whether its TPM must quote it too."""

    nonce: Digest
    tpm: bool = False
    pcrs: list[Pcr] = []


class TpmEvidence(BaseModel):
    """What a device's TPM gives to answer a challenge."""

    certificate: Evidence = Field(description="Of the RSA endorsement key, in DER.")
    key: Evidence = Field(description="The attestation key, as a TPM2B_PUBLIC.")
    quote: Evidence = Field(description="A TPMS_ATTEST.")
    signature: Evidence = Field(description="Of the quote, in DER.")
    pcrs: dict[Pcr, Digest]


class AttestationRecord(BaseModel):
    """A device's answer to a challenge."""

    nonce: Digest
    signature: Annotated[str, Field(pattern="^[0-9a-f]{128}$")]
    tpm: TpmEvidence | None = None


class Grant(BaseModel):
    """The token that a device gets for answering a challenge."""

    token: Annotated[str, Field(pattern="^[0-9a-f.]{1,300}$")]
    credential: Evidence | None = Field(default=None, description="The end of the token, which only the TPM can read.")


class DeviceStatus(BaseModel):
    """A device, as the API lists it."""

    name: str
    joined: datetime
    token: str = Field(description="The id by which to revoke it.")
    seen: datetime | None = Field(description="Its last check-in since the coordinator started.")
    online: bool = Field(description="It keeps to its retry windows.")
    trouble: str | None


class Funnel(BaseModel):
    """How far devices got with one opening."""

    time: datetime
    loop: int
    round: int
    task: str
    stage: int
    goal: int
    offered: int = 0
    eligible: int = 0
    assigned: int = 0
    reported: int = 0
    accepted: int = 0
    lost: dict[str, int] = {}


class DeviceInJob(BaseModel):
    """One device in one job."""

    name: str
    why: list[str] = Field(description="What the coordinator and the device have last said of its part.")
    contributions: int
    seen: datetime | None
    passes: list[PassRecord] = Field(description="The latest, oldest first.")
