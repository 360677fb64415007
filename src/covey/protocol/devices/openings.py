"""What a server process and the coordinator say to each other about an opening: a call that is put out to devices."""

from pydantic import BaseModel, Field

from covey.protocol.devices.messages import EligibilityLimits
from covey.protocol.fields import Count, Digest, Id, Offset, Words
from covey.protocol.messages import SharedCall, TaskReport


class Screening(BaseModel):
    """The task that a device runs to find out whether it is eligible."""

    task: Words
    arguments: Digest


class StreamCursor(BaseModel):
    """Where an opening stands in a stream of calls."""

    number: Count = Field(description="Of the call in its stream.")
    cursor: Offset = Field(description="Reports up to this one have been used.")


class OpeningTerms(BaseModel):
    """An opening's call, how many results it needs, and which devices may give them."""

    call: SharedCall
    goal: Count
    seats: Count = Field(description="How many may hold the task at once, or have answered it.")
    invitees: list[Count] | None = None
    stage: Count = 1
    has_sequel: bool = False
    flow: StreamCursor | None = None
    eligibility: EligibilityLimits | None = None
    counts_seats: bool = Field(default=False, description="A seat is a participation, whatever becomes of it.")
    screening: Screening | None = None


class OpeningRequest(BaseModel):
    """A server process's request to put a call out to devices."""

    terms: OpeningTerms
    versions: dict[Count, Id | None] = Field(description="The clients' states that differ from the last request's.")
    afresh: bool = Field(description="There was no last request.")


class OpeningReview(BaseModel):
    """A server process's request for an opening's new reports, with its verdict on the earlier ones."""

    after: Offset
    refusals: dict[Offset, Words] = Field(
        description="Reports that have failed the server process's checks, with the reason."
    )
    close: bool


class OpeningEntry(BaseModel):
    """One device's report in an opening."""

    sequence: int
    client: int
    number: int
    state: Id | None = Field(description="The version that it started from.")
    report: TaskReport


class OpeningStatus(BaseModel):
    """The answer to an `OpeningReview`: the new reports, and whether more can be expected."""

    reports: list[OpeningEntry]
    closed: bool
    working: int
    exhausted: bool = Field(description="Every device has answered, or is not eligible.")
    used_up: bool = Field(description="Every device has answered, or has had all its participations.")
    quiet: bool = Field(description="No device has come for longer than their windows explain.")
    population: int
    live: list[int] = Field(description="The calls of a stream from which more may come.")
