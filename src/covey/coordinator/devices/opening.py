"""One call that is put out to devices, and the seats of those that have taken it."""

import bisect
from dataclasses import dataclass, field

from covey.protocol.messages import Report
from covey.protocol.openings import OpeningTerms

_FEWEST_OFFERS = 16
_OFFER_SECONDS = 0.5  # short, since a device that finds itself not eligible says so only at its next check-in


@dataclass(slots=True)
class Seat:
    client: int
    ticket: str  # secret, and so the key to the task's downloads
    state: str | None
    sequence: int | None = None  # of its report, among all the job's
    report: Report | None = None
    refused: bool = False

    @property
    def is_good(self) -> bool:
        return bool(self.report and not self.report.failure and not self.refused)


@dataclass
class Opening:
    id: str
    number: int
    terms: OpeningTerms
    closed: int | None = None  # the last report that it can use
    stirred: float = 0
    seats: dict[int, Seat] = field(default_factory=dict)
    reports: list[Seat] = field(default_factory=list)  # in their order
    good: int = 0  # among those that no round has used yet
    working: dict[int, float] = field(default_factory=dict)  # when each was last heard
    offered: set[int] = field(default_factory=set)
    pending: dict[int, float] = field(default_factory=dict)  # recent offers that have not been taken up, oldest first
    applied: set[int] = field(default_factory=set)
    done: set[int] = field(default_factory=set)  # they have answered, or are not eligible

    def __post_init__(self) -> None:
        self.invitees = None if self.terms.invitees is None else set(self.terms.invitees)

    @property
    def round(self) -> int:
        return self.terms.call.moment[2]

    def __str__(self) -> str:
        return f"round {self.round}" if self.round else "the exchange"

    def takes_reports(self) -> bool:
        """In a stream, one that comes late is a later round's."""
        return bool(self.terms.flow) or (self.closed is None and self.good < self.terms.goal)

    def extend_offer(self, client: int, free_seats: int, now: float) -> bool:
        """No more are out than there are seats for, or a large fleet would attest only to be turned away."""
        self.pending.pop(client, None)
        while self.pending and now - self.pending[oldest := next(iter(self.pending))] > _OFFER_SECONDS:
            del self.pending[oldest]
        if len(self.pending) < max(free_seats, _FEWEST_OFFERS):
            self.pending[client] = now
        return client in self.pending

    def since(self, sequence: int) -> list[Seat]:
        return self.reports[bisect.bisect(self.reports, sequence, key=lambda seat: seat.sequence or 0) :]

    def arguments(self) -> set[str]:
        """The blobs that the leader has made for it."""
        screening = self.terms.screening.arguments if self.terms.screening else None
        return set(filter(None, [self.terms.call.arguments.blob, screening]))

    def blobs(self) -> set[str]:
        values = (seat.report.value for seat in self.reports if seat.report)
        return self.arguments() | {value.blob for value in values if value and value.blob}
