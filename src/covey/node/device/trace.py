"""A pass's events as they happen, and which outcome each kind of trouble is."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from covey.core import files
from covey.core.errors import CoveyError, Damaged
from covey.core.terminal import clipped
from covey.node.device.diary import Diary
from covey.node.device.tpm import TpmError
from covey.node.device.watch import OVER, Watch
from covey.protocol.devices import MAX_DETAIL, DeviceEvent, Pass
from covey.protocol.instance import COPY_STATUS
from covey.protocol.link import Garbled, Rejected
from covey.protocol.phases import AUTHORISATIONS, OUTCOMES, PROGRESS, Outcome, Phase

STOPPED = "it was told to stop"


class Setback(Exception):
    """Ends a phase. Its detail goes to the coordinator, and so holds nothing of the owner's."""

    def __init__(self, outcome: Outcome, detail: str | None = None) -> None:
        self.outcome, self.detail = outcome, detail
        self.is_disk_full = False


class Trace:
    def __init__(self, diary: Diary, watch: Watch) -> None:
        self.current = Pass.model_construct(id=secrets.token_hex(8), events=[])
        self.cause: str | None = None  # in full, for the owner's log
        self._diary, self._watch = diary, watch

    def add(self, phase: Phase, outcome: Outcome, detail: str | None = None) -> None:
        detail = detail and clipped(detail, MAX_DETAIL)
        self.current.events.append(DeviceEvent(phase=phase, outcome=outcome, time=round(time.time(), 3), detail=detail))
        if self.current.job:  # so that it is known how far a pass got that a crash has cut short
            self._diary.note("pass", self.current.model_dump(mode="json"))

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Whatever goes wrong is recorded, and leaves as a `Setback`, unless the device itself has to stop."""
        self.add(phase, Outcome.STARTED)
        try:
            yield
        except KeyboardInterrupt:
            if Outcome.INTERRUPTED in OUTCOMES[phase]:
                self.add(phase, Outcome.INTERRUPTED, STOPPED)
            raise
        except (Setback, CoveyError, OSError, ValidationError) as error:
            setback = error if isinstance(error, Setback) else self._setback(phase, error)
            setback.is_disk_full |= isinstance(error, files.DiskError) or files.is_disk_full(error)
            self.add(phase, setback.outcome, setback.detail)
            if isinstance(error, Rejected) and error.status in (401, COPY_STATUS) and not error.challenge:  # for good
                raise
            raise setback from None
        self.add(phase, Outcome.SUCCEEDED)

    def _setback(self, phase: Phase, error: Exception) -> Setback:
        def either(outcome: Outcome, otherwise: Outcome) -> Outcome:
            return outcome if outcome in OUTCOMES[phase] else otherwise

        if why := self._watch.why:
            return Setback(
                either(Outcome.SERVER_ABORTED, Outcome.INTERRUPTED) if why == OVER else Outcome.INTERRUPTED, why
            )
        if isinstance(error, Rejected):
            outcome = Outcome.TURNED_AWAY if error.status in (401, 403) else Outcome.SERVER_ABORTED
            return Setback(either(outcome, Outcome.SERVER_ABORTED), str(error))
        self.cause = str(error).partition("\n")[0]
        if isinstance(error, Garbled | ValidationError):
            return Setback(either(Outcome.INVALID_PAYLOAD, Outcome.IO_ERROR))
        if isinstance(error, Damaged):
            return Setback(either(Outcome.INVALID_PAYLOAD, Outcome.IO_ERROR), "a blob of its task is damaged")
        if isinstance(error, TpmError):
            return Setback(Outcome.IO_ERROR, "its TPM does not work")
        return Setback(Outcome.IO_ERROR, error.strerror if isinstance(error, OSError) else None)


def file_unfinished(diary: Diary) -> None:
    if noted := diary.noted("pass"):
        trace = Pass(**noted)
        last = next(event for event in reversed(trace.events) if event.phase not in AUTHORISATIONS)
        if Outcome.INTERRUPTED in OUTCOMES[last.phase] and last.outcome in PROGRESS - {Outcome.SUCCEEDED}:
            cut = DeviceEvent(phase=last.phase, outcome=Outcome.INTERRUPTED, time=last.time, detail="it was killed")
            trace.events.append(cut)
        diary.file(trace)
