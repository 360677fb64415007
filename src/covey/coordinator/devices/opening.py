"""One call that is put out to devices, and the seats of those that have taken it."""

import bisect
from dataclasses import dataclass, field

from covey.protocol.devices.openings import OpeningTerms
from covey.protocol.messages import TaskReport

_FEWEST_OFFERS = 16
_OFFER_SECONDS = 0.5  # short, since a device that finds itself not eligible says so only at its next check-in


@dataclass(slots=True)
class Seat:
    """A device's place in an opening, from when it takes the task, and then its report."""

    client: int
    ticket: str  # secret, and so the key to the task's downloads
    state: str | None
    sequence: int | None = None  # of its report, among all the job's
    report: TaskReport | None = None
    refused: bool = False

    @property
    def is_good(self) -> bool:
        """Whether it has a result that the server process has not refused."""
        return bool(self.report and not self.report.failure and not self.refused)


@dataclass
class Opening:
    """One call that is put out to devices. Its collections of devices hold their indexes in the job."""

    id: str
    number: int
    terms: OpeningTerms
    closed: int | None = None  # the last report that it can use
    last_active: float = 0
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
        """The round that the call belongs to, or 0 outside a loop of rounds."""
        return self.terms.call.moment[2]

    def __str__(self) -> str:
        return f"round {self.round}" if self.round else "the exchange"

    def takes_reports(self) -> bool:
        """Whether a report would still be in time. In a stream it always is, as a later round can use it."""
        return bool(self.terms.flow) or (self.closed is None and self.good < self.terms.goal)

    def extend_offer(self, client: int, free_seats: int, now: float) -> bool:
        """Make a device an offer if there is room, and return whether there was.

        No more offers are out than there are seats for, or a large fleet would attest only to be turned away.
        """
        self.pending.pop(client, None)
        while self.pending:
            oldest = next(iter(self.pending))
            if now - self.pending[oldest] <= _OFFER_SECONDS:
                break
            del self.pending[oldest]
        if len(self.pending) < max(free_seats, _FEWEST_OFFERS):
            self.pending[client] = now
        return client in self.pending

    def since(self, sequence: int) -> list[Seat]:
        """The seats whose reports came after the one with this number."""
        return self.reports[bisect.bisect(self.reports, sequence, key=lambda seat: seat.sequence or 0) :]

    def arguments(self) -> set[str]:
        """The blobs that the server process has made for it."""
        screening = self.terms.screening.arguments if self.terms.screening else None
        return set(filter(None, [self.terms.call.arguments.blob, screening]))

    def blobs(self) -> set[str]:
        """The blobs of its arguments and of its reports."""
        values = (seat.report.value for seat in self.reports if seat.report)
        return self.arguments() | {value.blob for value in values if value and value.blob}
