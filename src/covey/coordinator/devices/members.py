"""The devices of one job: each one's index, and the history by which its limits are enforced."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from covey.coordinator.store import events, tables
from covey.coordinator.store.batch_writer import BatchWriter
from covey.protocol.devices.messages import EligibilityLimits
from covey.protocol.devices.participation import ParticipationHistory, Policy

_NEW = ParticipationHistory()


@dataclass(slots=True)
class Participant:
    """One device in one job."""

    index: int
    name: str
    contributions: int = 0
    history: ParticipationHistory = _NEW

    def bar(self, demands: EligibilityLimits | None) -> Policy | None:
        """The limit that keeps it out of a round, if any does."""
        return self.history.bar(demands.turn, demands.min_separation, demands.max_participations) if demands else None

    def take_part(self, demands: EligibilityLimits | None) -> None:
        """Count a participation against its limits."""
        self.history = self.history.after(demands.turn) if demands else self.history


class Participants:
    """The devices of one job. They are known by name, so one that enrols anew keeps its history."""

    def __init__(self, job: str, batch_writer: BatchWriter, stored: Iterable[Row[Any]]) -> None:
        self.listed = [
            Participant(r.client, r.name, r.contributions, ParticipationHistory(r.participations, r.last_turn))
            for r in stored
        ]
        self.by_name = {member.name: member for member in self.listed}
        self._job, self._batch_writer = job, batch_writer

    def admit(self, name: str) -> Participant:
        """The entry for a name, which gets the next index if it is new."""
        if name not in self.by_name:
            member = Participant(len(self.listed), name)
            self.listed.append(member)
            self.by_name[name] = member
            self.save(member, None)
        return self.by_name[name]

    def save(self, member: Participant, remark: str | None) -> None:
        """Queue an entry for writing. `remark` says what last became of the device, for `covey events`."""
        row = {"job": self._job, "name": member.name, "client": member.index, "contributions": member.contributions}
        self._batch_writer.put(
            tables.members, **row, **member.history._asdict(), remark=remark and events.storable(remark)
        )
