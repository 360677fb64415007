"""What can happen in a device's pass: its phases, in their order, and the outcomes that each may have."""

from collections.abc import Iterable
from enum import StrEnum


class PassPhase(StrEnum):
    """A step of a device's pass."""

    INITIALISATION = "initialisation"
    ELIGIBILITY_CHECK_IN = "eligibility_check_in"
    ELIGIBILITY_COMPUTATION = "eligibility_computation"
    TASK_CHECK_IN = "task_check_in"
    ASSIGNMENT_AUTHORISATION = "assignment_authorisation"
    COMPUTATION = "computation"
    RESULT_UPLOAD = "result_upload"
    FAILURE_UPLOAD = "failure_upload"
    REPORT_AUTHORISATION = "report_authorisation"
    ROUND = "round"


class PhaseOutcome(StrEnum):
    """What has happened in a phase. `OUTCOMES` says which go with which."""

    STARTED = "started"
    SUCCEEDED = "succeeded"
    FAILED_GOING_ON = "failed_going_on"
    FAILED_HALTED = "failed_halted"
    CONDITIONS_NOT_MET = "conditions_not_met"
    NOT_CONFIGURED = "not_configured"
    TURNED_AWAY = "turned_away"
    URIS_RECEIVED = "uris_received"
    PLAN_RECEIVED = "plan_received"
    IO_ERROR = "io_error"
    INVALID_PAYLOAD = "invalid_payload"
    INTERRUPTED = "interrupted"
    SERVER_ABORTED = "server_aborted"
    ELIGIBLE = "eligible"
    NOT_ELIGIBLE = "not_eligible"
    UNAUTHORISED = "unauthorised"
    RECORD_MADE = "attestation_record_made"
    AUTHORISED = "authorised"
    FRAMEWORK_ERROR = "framework_error"
    INVALID_ARGUMENT = "invalid_argument"
    SELECTOR_ERROR = "example_selector_error"
    COMPLETED = "completed"


_O = PhaseOutcome
_ALWAYS = {_O.STARTED, _O.SUCCEEDED}
_TRANSFER = {*_ALWAYS, _O.IO_ERROR, _O.INTERRUPTED, _O.SERVER_ABORTED}
_CHECK_IN = {*_TRANSFER, _O.TURNED_AWAY, _O.URIS_RECEIVED, _O.PLAN_RECEIVED, _O.INVALID_PAYLOAD}
_ERRORS = {_O.FRAMEWORK_ERROR, _O.IO_ERROR, _O.INVALID_ARGUMENT, _O.SELECTOR_ERROR, _O.FAILED_HALTED}
_COMPUTATION = {*_ALWAYS, *_ERRORS, _O.INTERRUPTED}
_AUTHORISATION = {*_ALWAYS, _O.UNAUTHORISED, _O.RECORD_MADE, _O.AUTHORISED}
OUTCOMES = {
    PassPhase.INITIALISATION: {*_ALWAYS, _O.FAILED_GOING_ON, _O.FAILED_HALTED, _O.CONDITIONS_NOT_MET},
    PassPhase.ELIGIBILITY_CHECK_IN: {*_CHECK_IN, _O.NOT_CONFIGURED},
    PassPhase.ELIGIBILITY_COMPUTATION: {*_COMPUTATION, _O.ELIGIBLE, _O.NOT_ELIGIBLE},
    PassPhase.TASK_CHECK_IN: _CHECK_IN,
    PassPhase.ASSIGNMENT_AUTHORISATION: _AUTHORISATION,
    PassPhase.COMPUTATION: _COMPUTATION,
    PassPhase.RESULT_UPLOAD: _TRANSFER,
    PassPhase.FAILURE_UPLOAD: _TRANSFER,
    PassPhase.REPORT_AUTHORISATION: _AUTHORISATION,
    PassPhase.ROUND: {_O.COMPLETED},
}
AUTHORISATIONS = (
    PassPhase.ASSIGNMENT_AUTHORISATION,
    PassPhase.REPORT_AUTHORISATION,
)  # each happens inside another phase
PROGRESS = {
    *_ALWAYS,
    *(_O.NOT_CONFIGURED, _O.URIS_RECEIVED, _O.PLAN_RECEIVED, _O.ELIGIBLE, _O.RECORD_MADE, _O.AUTHORISED, _O.COMPLETED),
}
FUNNEL_STEPS = ("offered", "eligible", "assigned", "reported", "accepted")  # how far devices get with a round


def first_setback(events: Iterable[tuple[PassPhase, PhaseOutcome]]) -> int | None:
    """The place of the event that kept a pass from contributing. A challenge, or a fault survived, did not."""
    harmless = {*PROGRESS, _O.FAILED_GOING_ON, _O.UNAUTHORISED}
    return next((at for at, (_, outcome) in enumerate(events) if outcome not in harmless), None)


def spell(phase: str, outcome: str, detail: str | None = None) -> str:
    """A phase and its outcome in words, such as `computation: I/O error`."""
    words = f"{phase}: {outcome}".replace("check_in", "check-in").replace("_", " ")
    return words.replace("io error", "I/O error").replace("uris", "URIs") + (f" ({detail})" if detail else "")
