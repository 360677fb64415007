"""The enrolled devices, in memory, so that a check-in with nothing to tell costs no query."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Row

from covey.coordinator.store import tables
from covey.coordinator.store.batch_writer import BatchWriter
from covey.protocol.devices.messages import PassRecord
from covey.protocol.phases import PassPhase, PhaseOutcome, spell

KEPT_PASSES = 32
_BEFORE_A_SEAT = (PassPhase.ELIGIBILITY_CHECK_IN, PassPhase.ELIGIBILITY_COMPUTATION)


@dataclass(slots=True)
class EnrolledDevice:
    """A device's row in the database, and what is known of it only in memory."""

    name: str
    token: str
    key: str
    joined: datetime
    endorsement: str | None
    passes: int
    last_pass: str | None
    last_task: str | None
    hash: str
    # What a restart forgets.
    seen: float | None = None
    answer: str | None = None  # why its last check-in was turned away
    trouble: str | None = None
    was_offered: bool = False  # its last check-in was answered with an offer
    refused_until: float = 0  # by the coordinator's clock, if it has been found outdated
    challenge: tuple[str, float] | None = None
    last_loss: tuple[str, str] | None = None


class DeviceRegistry:
    """The devices that are not revoked, by name and by the hash of their credential."""

    def __init__(self, batch_writer: BatchWriter) -> None:
        self.by_name: dict[str, EnrolledDevice] = {}
        self.by_hash: dict[str, EnrolledDevice] = {}
        self._by_endorsement: dict[str, EnrolledDevice] = {}
        self._batch_writer = batch_writer

    def add(self, row: Row[Any]) -> None:
        """Take in a device's row, unless it is known already."""
        if row.hash not in self.by_hash:
            device = self.by_name[row.name] = self.by_hash[row.hash] = EnrolledDevice(**row._mapping)
            if device.endorsement:
                self._by_endorsement[device.endorsement] = device

    def remove(self, name: str, token: str) -> None:
        """Forget a device whose token has been revoked."""
        device = self.by_name.get(name)
        if device and device.token == token:
            del self.by_name[name], self.by_hash[device.hash]
            self._by_endorsement.pop(device.endorsement or "", None)

    def objection_to_tpm(self, device: EnrolledDevice, endorsement: str) -> str | None:
        """Why a device may not use this TPM, if so. One TPM is one device, or a new name would buy a history."""
        if self._by_endorsement.get(endorsement, device) is not device:
            return "its TPM belongs to another device, which an admin must revoke first"
        if device.endorsement not in (None, endorsement):
            return "it has attested with another TPM before"
        return None

    def pin(self, device: EnrolledDevice, endorsement: str) -> None:
        """Tie a device to the first TPM that it has proved to have."""
        if not device.endorsement:
            device.endorsement, self._by_endorsement[endorsement] = endorsement, device
            self.save(device)

    def hear(self, device: EnrolledDevice, passes: Sequence[PassRecord]) -> bool:
        """Store the passes that a device has not told of before. Return whether it has sent any that was not idle."""
        told = [one for one in passes if not one.is_idle()]
        ids = [one.id for one in told]
        for one in told[ids.index(device.last_pass) + 1 :] if device.last_pass in ids else told:
            device.passes, device.last_pass = device.passes + 1, one.id
            place = {"device": device.name, "slot": device.passes % KEPT_PASSES, "number": device.passes}
            self._batch_writer.put(tables.passes, **place, trace=one.model_dump_json(exclude_none=True))
            self._count_loss(device, one)
        if told:
            self.save(device)
        return bool(told)

    def save(self, device: EnrolledDevice) -> None:
        """Queue a device's row for writing."""
        if self.by_name.get(device.name) is device:  # or it has been revoked meanwhile
            self._batch_writer.put(tables.devices, **{name: getattr(device, name) for name in _COLUMNS})

    def _count_loss(self, device: EnrolledDevice, one: PassRecord) -> None:
        """Once a device has a seat, the coordinator sees for itself what becomes of it."""
        ending = one.ending()
        if one.opening and ending.phase in _BEFORE_A_SEAT and ending.outcome is not PhaseOutcome.SUCCEEDED:
            is_barred = ending.outcome is PhaseOutcome.NOT_ELIGIBLE and (ending.detail or "").isidentifier()
            what = f"not eligible ({ending.detail})" if is_barred else spell(ending.phase, ending.outcome)
            loss = (one.opening, sys.intern(what))
            if device.last_loss != loss:
                device.last_loss = loss
                self._batch_writer.count(*loss)


_COLUMNS = tables.devices.c.keys()
