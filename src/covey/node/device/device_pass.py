"""One pass, from the eligibility check-in to the upload."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from covey.core.examples import SelectorError
from covey.core.storage import files
from covey.core.storage.blobs import DamagedBlob
from covey.node.attestation.proof import Prover
from covey.node.device.diary import Diary, PendingResult
from covey.node.device.executor import DeviceExecutor, TaskFailed
from covey.node.device.monitor import PassMonitor
from covey.node.device.trace import STOPPED, PassTrace, PhaseFailed
from covey.node.owner import OwnerSettings
from covey.protocol.client.link import Rejected
from covey.protocol.client.transfers import upload
from covey.protocol.devices.messages import (
    CheckIn,
    CheckInAnswer,
    DeviceTask,
    EligibilityAnswer,
    Offer,
    Receipt,
    Retry,
    SeatAnswer,
    SeatRequest,
    TaskFailure,
)
from covey.protocol.devices.participation import Policy
from covey.protocol.instance import COPY_STATUS
from covey.protocol.messages import TaskReport
from covey.protocol.phases import PassPhase, PhaseOutcome
from covey.protocol.runtimes import stage_of
from covey.protocol.states import JobKind

A = TypeVar("A", bound=CheckInAnswer)

_DECLINE_SECONDS = 10.0  # until it looks again whether it is eligible for a round that is still open


@dataclass
class DeviceParts:
    """The objects that a device keeps from one pass to the next."""

    owner: OwnerSettings
    diary: Diary
    executor: DeviceExecutor
    prover: Prover
    declined: dict[str, float] = field(default_factory=dict)


class PassRunner:
    """Takes one pass through its phases: check in, prove eligibility, compute, and upload."""

    def __init__(self, parts: DeviceParts, trace: PassTrace, monitor: PassMonitor) -> None:
        self.retry: Retry | None = None  # the retry window in the coordinator's latest answer
        self.has_worked = False
        self._parts, self._trace, self._monitor = parts, trace, monitor

    def run(self) -> None:
        """Make the pass, or only deliver a result that an earlier one has left. A failed phase ends it quietly."""
        with suppress(PhaseFailed):
            result = self._parts.diary.pending_result()
            if result:
                self._trace.current.job, self._trace.current.opening = result.job, result.opening
                self._trace.current.round = result.round
                self._deliver(result)
            else:
                offer = self._check_eligibility()
                self._deliver(self._perform(offer))

    def _check_eligibility(self) -> Offer:
        parts, trace = self._parts, self._trace
        with trace.phase(PassPhase.ELIGIBILITY_CHECK_IN):
            offer, inputs = self._check_in(), None
            trace.current.job, trace.current.opening, trace.current.round = offer.job, offer.opening, offer.round
            is_trusted = not parts.owner.objection_to(JobKind.FEDERATED, offer.bundle)
            if not offer.eligibility:
                trace.add(PassPhase.ELIGIBILITY_CHECK_IN, PhaseOutcome.NOT_CONFIGURED)
            elif offer.screening and is_trusted:
                trace.add(PassPhase.ELIGIBILITY_CHECK_IN, PhaseOutcome.URIS_RECEIVED)
                inputs = parts.executor.fetch(offer, offer.screening, self._monitor)
                trace.add(PassPhase.ELIGIBILITY_CHECK_IN, PhaseOutcome.PLAN_RECEIVED)
        if offer.eligibility or not is_trusted:
            try:
                with trace.phase(PassPhase.ELIGIBILITY_COMPUTATION):
                    is_staged = not parts.owner.terms.objection_to_stage(stage_of(offer.bundle.runtime))
                    distrust = Policy.SIGNER if is_staged else Policy.RUNTIME
                    policy = self._barring_policy(offer) if is_trusted else distrust
                    if offer.screening and inputs and not policy:
                        self.has_worked = True
                        policy = _verdict(parts.executor.compute(offer, offer.screening, inputs, self._monitor))
                    if policy:
                        raise PhaseFailed(PhaseOutcome.NOT_ELIGIBLE, policy)
                    trace.add(PassPhase.ELIGIBILITY_COMPUTATION, PhaseOutcome.ELIGIBLE)
            except PhaseFailed as phase_failure:
                if phase_failure.outcome is not PhaseOutcome.INTERRUPTED:
                    parts.declined[offer.opening] = time.monotonic()
                raise
        return offer

    def _check_in(self) -> Offer:
        parts, passes = self._parts, self._parts.diary.unsent()
        parts.declined = {id: at for id, at in parts.declined.items() if time.monotonic() - at < _DECLINE_SECONDS}
        check_in = CheckIn(passes=passes, jobs=parts.executor.jobs(), declined=[*parts.declined][-100:])
        try:
            answer = self._read_answer(
                EligibilityAnswer, self._monitor.link.call("POST", "/v1/device/check-ins", check_in)
            )
        except Rejected as error:
            if error.status == 422:  # an older coordinator lacks some outcome, and must not shut us out for good
                parts.diary.mark_sent(passes)
            raise
        parts.diary.mark_sent(passes)
        for job in set(answer.ended_jobs).intersection(check_in.jobs):
            parts.diary.forget(job)
            parts.executor.forget(job)
        if not answer.offer:
            raise PhaseFailed(PhaseOutcome.TURNED_AWAY, answer.reason)
        return answer.offer

    def _barring_policy(self, offer: Offer) -> Policy | None:
        rules, collections = offer.eligibility, self._parts.owner.collections
        assert rules
        history = self._parts.diary.history(offer.job)
        policy = history.bar(rules.turn, rules.min_separation, rules.max_participations)
        if policy:
            return policy
        if rules.min_examples and (collections or rules.collection):
            try:
                count = collections and collections.count(rules.collection, rules.within, rules.min_examples)
            except SelectorError as error:
                self._trace.cause = str(error)
                raise PhaseFailed(PhaseOutcome.SELECTOR_ERROR) from None
            return Policy.MIN_EXAMPLES if (count or 0) < rules.min_examples else None
        return None

    def _perform(self, offer: Offer) -> PendingResult:
        parts, trace, work, phase = self._parts, self._trace, None, PassPhase.TASK_CHECK_IN
        try:
            with trace.phase(phase):
                answer = self._post(SeatAnswer, "/v1/device/assignments", SeatRequest(opening=offer.opening))
                work = answer.work
                if not work:
                    raise PhaseFailed(PhaseOutcome.TURNED_AWAY, answer.reason)
                self._monitor.keep_seat(work.id)
                trace.add(phase, PhaseOutcome.URIS_RECEIVED)
                inputs = parts.executor.fetch(offer, work, self._monitor)
                trace.add(phase, PhaseOutcome.PLAN_RECEIVED)
            self.has_worked, phase = True, PassPhase.COMPUTATION
            with trace.phase(phase):
                return self._record(offer, work, parts.executor.compute(offer, work, inputs, self._monitor))
        except (PhaseFailed, KeyboardInterrupt) as error:
            if work:
                with suppress(PhaseFailed):
                    self._report_failure(
                        work,
                        phase,
                        error if isinstance(error, PhaseFailed) else PhaseFailed(PhaseOutcome.INTERRUPTED, STOPPED),
                    )
            raise

    def _record(self, offer: Offer, work: DeviceTask, report: TaskReport) -> PendingResult:
        if report.value and report.value.blob:
            value = self._parts.executor.folder(offer.job).value
            files.sync(value, value.parent)
        report.log = self._parts.owner.shared_log(report.log)
        place = offer.model_dump(include={"job", "opening", "round"})
        result = PendingResult(
            task=work.id, has_sequel=work.has_sequel, report=report, is_secret=work.is_secret, **place
        )
        self._parts.diary.record(result, offer.eligibility.turn if offer.eligibility else None)
        return result

    def _deliver(self, result: PendingResult) -> None:
        """Report and upload a result. Unless the coordinator answers, it stays for the next pass."""
        self._monitor.is_reporting = True
        self._monitor.keep_seat(result.task)
        report = partial(self._post, Receipt, f"/v1/device/tasks/{result.task}/report", result.report)
        with self._trace.phase(PassPhase.RESULT_UPLOAD):
            try:
                if not report().accepted:
                    self._upload(result, report)
            except Rejected as error:
                if error.status not in (409, COPY_STATUS):  # 409: the upload has been swept away
                    self._parts.diary.settle(result, counts=error.status not in (410, 413, 422))
                    if error.status in (413, 422):  # it would be no different the next time
                        self._parts.declined[result.opening] = time.monotonic() + 3600
                raise
            self._parts.diary.settle(result, counts=True)
        if not result.has_sequel:
            self._trace.add(PassPhase.ROUND, PhaseOutcome.COMPLETED)

    def _upload(self, result: PendingResult, report: Callable[[], Receipt]) -> None:
        value, path = result.report.value, self._parts.executor.folder(result.job).value
        if not (value and value.blob and path.exists()):
            self._parts.diary.settle(result, counts=True)
            raise PhaseFailed(PhaseOutcome.IO_ERROR, "its result is no longer on its disk")
        try:
            upload(self._monitor.link, path, value.blob, self._monitor.stop)
        except DamagedBlob:
            self._parts.diary.settle(result, counts=True)
            raise PhaseFailed(PhaseOutcome.IO_ERROR, "its result is damaged on its disk") from None
        if not report().accepted:
            raise PhaseFailed(PhaseOutcome.IO_ERROR, "its upload has not arrived")

    def _report_failure(self, work: DeviceTask, phase: PassPhase, phase_failure: PhaseFailed) -> None:
        self._monitor.renew()
        # A full disk is not the task's fault, so the device may be given the task again.
        outcome = (
            PhaseOutcome.INTERRUPTED
            if phase_failure.is_disk_full and phase is PassPhase.COMPUTATION
            else phase_failure.outcome
        )
        failure = TaskFailure.model_validate({"phase": phase, "outcome": outcome, "detail": phase_failure.detail})
        if isinstance(phase_failure, TaskFailed) and self._parts.owner.shares_logs:
            failure.detail, failure.log = (
                phase_failure.report.failure,
                self._parts.owner.shared_log(phase_failure.report.log),
            )
        with self._trace.phase(PassPhase.FAILURE_UPLOAD):
            self._post(CheckInAnswer, f"/v1/device/tasks/{work.id}/failure", failure)

    def _post(self, kind: type[A], path: str, message: SeatRequest | TaskReport | TaskFailure) -> A:
        phase = PassPhase.ASSIGNMENT_AUTHORISATION if kind is SeatAnswer else PassPhase.REPORT_AUTHORISATION
        return self._read_answer(
            kind, self._parts.prover.post(self._monitor.link, path, message, partial(self._trace.add, phase))
        )

    def _read_answer(self, kind: type[A], said: object) -> A:
        answer = kind.model_validate(said)
        self.retry = answer.retry
        return answer


def _verdict(report: TaskReport) -> Policy | None:
    """An eligibility task that has passed returns no value."""
    return Policy.TASK if report.value and (report.value.inline or report.value.blob) else None
