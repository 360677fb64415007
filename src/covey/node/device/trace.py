"""Recording a pass's events as they happen, and which outcome each kind of error is."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError, Damaged
from covey.core.storage import files
from covey.node.attestation.tpm import TpmError
from covey.node.device.diary import Diary
from covey.node.device.monitor import PassMonitor
from covey.protocol.client.link import Garbled, Rejected
from covey.protocol.devices.messages import MAX_DETAIL, DeviceEvent, PassRecord
from covey.protocol.instance import COPY_STATUS
from covey.protocol.phases import AUTHORISATIONS, OUTCOMES, PROGRESS, PassPhase, PhaseOutcome

STOPPED = "it was told to stop"


class PhaseFailed(Exception):
    """Ends a phase. Its detail goes to the coordinator, and so holds nothing of the owner's."""

    def __init__(self, outcome: PhaseOutcome, detail: str | None = None) -> None:
        self.outcome, self.detail = outcome, detail
        self.is_disk_full = False


class PassTrace:
    """The events of the current pass."""

    def __init__(self, diary: Diary, monitor: PassMonitor) -> None:
        self.current = PassRecord.model_construct(id=secrets.token_hex(8), events=[])
        self.cause: str | None = None  # in full, for the owner's log
        self._diary, self._monitor = diary, monitor

    def add(self, phase: PassPhase, outcome: PhaseOutcome, detail: str | None = None) -> None:
        """Record an event. Its detail goes to the coordinator."""
        detail = detail and clipped(detail, MAX_DETAIL)
        self.current.events.append(DeviceEvent(phase=phase, outcome=outcome, time=round(time.time(), 3), detail=detail))
        if self.current.job:  # so that it is known how far a pass got that a crash has cut short
            self._diary.note("pass", self.current.model_dump(mode="json"))

    @contextmanager
    def phase(self, phase: PassPhase) -> Iterator[None]:
        """Record a phase's start and end. An error leaves as a `PhaseFailed`, unless the device itself has to stop."""
        self.add(phase, PhaseOutcome.STARTED)
        try:
            yield
        except KeyboardInterrupt:
            if PhaseOutcome.INTERRUPTED in OUTCOMES[phase]:
                self.add(phase, PhaseOutcome.INTERRUPTED, STOPPED)
            raise
        except (PhaseFailed, CoveyError, OSError, ValidationError) as error:
            phase_failure = error if isinstance(error, PhaseFailed) else self._phase_failure(phase, error)
            phase_failure.is_disk_full |= isinstance(error, files.DiskError) or files.is_disk_full(error)
            self.add(phase, phase_failure.outcome, phase_failure.detail)
            if isinstance(error, Rejected) and error.status in (401, COPY_STATUS) and not error.challenge:  # for good
                raise
            raise phase_failure from None
        self.add(phase, PhaseOutcome.SUCCEEDED)

    def _phase_failure(self, phase: PassPhase, error: Exception) -> PhaseFailed:
        def either(outcome: PhaseOutcome, otherwise: PhaseOutcome) -> PhaseOutcome:
            return outcome if outcome in OUTCOMES[phase] else otherwise

        interruption = self._monitor.interruption
        if interruption:
            outcome = PhaseOutcome.SERVER_ABORTED if interruption.is_round_over else PhaseOutcome.INTERRUPTED
            return PhaseFailed(either(outcome, PhaseOutcome.INTERRUPTED), interruption.detail)
        if isinstance(error, Rejected):
            outcome = PhaseOutcome.TURNED_AWAY if error.status in (401, 403) else PhaseOutcome.SERVER_ABORTED
            return PhaseFailed(either(outcome, PhaseOutcome.SERVER_ABORTED), str(error))
        self.cause = str(error).partition("\n")[0]
        if isinstance(error, Garbled | ValidationError):
            return PhaseFailed(either(PhaseOutcome.INVALID_PAYLOAD, PhaseOutcome.IO_ERROR))
        if isinstance(error, Damaged):
            return PhaseFailed(
                either(PhaseOutcome.INVALID_PAYLOAD, PhaseOutcome.IO_ERROR), "a blob of its task is damaged"
            )
        if isinstance(error, TpmError):
            return PhaseFailed(PhaseOutcome.IO_ERROR, "its TPM does not work")
        return PhaseFailed(PhaseOutcome.IO_ERROR, error.strerror if isinstance(error, OSError) else None)


def file_unfinished(diary: Diary) -> None:
    """Store the pass that a crash has cut short, if there is one, as interrupted."""
    noted = diary.noted("pass")
    if noted:
        trace = PassRecord(**noted)
        last = next(event for event in reversed(trace.events) if event.phase not in AUTHORISATIONS)
        if PhaseOutcome.INTERRUPTED in OUTCOMES[last.phase] and last.outcome in PROGRESS - {PhaseOutcome.SUCCEEDED}:
            cut = DeviceEvent(
                phase=last.phase, outcome=PhaseOutcome.INTERRUPTED, time=last.time, detail="it was killed"
            )
            trace.events.append(cut)
        diary.file(trace)
