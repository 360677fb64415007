"""One pass, from the eligibility check-in to the upload."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from covey.core import files
from covey.core.blobs import DamagedBlob
from covey.core.examples import SelectorError
from covey.node.device.bench import Bench, Failed
from covey.node.device.diary import Diary, Parcel
from covey.node.device.proof import Prover
from covey.node.device.trace import STOPPED, Setback, Trace
from covey.node.device.watch import Watch
from covey.node.owner import Owner
from covey.protocol.devices import Answer, Application, CheckIn, Failure, Greeting, Offer, Receipt, Retry, Seating, Work
from covey.protocol.instance import COPY_STATUS
from covey.protocol.link import Rejected
from covey.protocol.messages import Report
from covey.protocol.participation import Policy
from covey.protocol.phases import Outcome, Phase
from covey.protocol.runtimes import stage_of
from covey.protocol.states import Kind
from covey.protocol.transfers import upload

A = TypeVar("A", bound=Answer)

_DECLINE_SECONDS = 10.0  # until it looks again whether it is eligible for a round that is still open


@dataclass
class Kit:
    """What lasts from pass to pass."""

    owner: Owner
    diary: Diary
    bench: Bench
    prover: Prover
    declined: dict[str, float] = field(default_factory=dict)


class Visit:
    def __init__(self, kit: Kit, trace: Trace, watch: Watch) -> None:
        self.retry: Retry | None = None  # the coordinator's last word
        self.has_worked = False
        self._kit, self._trace, self._watch = kit, trace, watch

    def run(self) -> None:
        with suppress(Setback):
            if parcel := self._kit.diary.parcel():
                self._trace.current.job, self._trace.current.opening = parcel.job, parcel.opening
                self._trace.current.round = parcel.round
                self._deliver(parcel)
            else:
                offer = self._qualify()
                self._deliver(self._perform(offer))

    def _qualify(self) -> Offer:
        kit, trace = self._kit, self._trace
        with trace.phase(Phase.ELIGIBILITY_CHECK_IN):
            offer, inputs = self._check_in(), None
            trace.current.job, trace.current.opening, trace.current.round = offer.job, offer.opening, offer.round
            is_trusted = not kit.owner.objection_to(Kind.FEDERATED, offer.bundle)
            if not offer.eligibility:
                trace.add(Phase.ELIGIBILITY_CHECK_IN, Outcome.NOT_CONFIGURED)
            elif offer.screening and is_trusted:
                trace.add(Phase.ELIGIBILITY_CHECK_IN, Outcome.URIS_RECEIVED)
                inputs = kit.bench.fetch(offer, offer.screening, self._watch)
                trace.add(Phase.ELIGIBILITY_CHECK_IN, Outcome.PLAN_RECEIVED)
        if offer.eligibility or not is_trusted:
            try:
                with trace.phase(Phase.ELIGIBILITY_COMPUTATION):
                    is_staged = not kit.owner.terms.objection_to_stage(stage_of(offer.bundle.runtime))
                    policy = self._bar(offer) if is_trusted else Policy.SIGNER if is_staged else Policy.RUNTIME
                    if offer.screening and inputs and not policy:
                        self.has_worked = True
                        policy = _verdict(kit.bench.compute(offer, offer.screening, inputs, self._watch))
                    if policy:
                        raise Setback(Outcome.NOT_ELIGIBLE, policy)
                    trace.add(Phase.ELIGIBILITY_COMPUTATION, Outcome.ELIGIBLE)
            except Setback as setback:
                if setback.outcome is not Outcome.INTERRUPTED:
                    kit.declined[offer.opening] = time.monotonic()
                raise
        return offer

    def _check_in(self) -> Offer:
        kit, passes = self._kit, self._kit.diary.unsent()
        kit.declined = {id: at for id, at in kit.declined.items() if time.monotonic() - at < _DECLINE_SECONDS}
        check_in = CheckIn(passes=passes, jobs=kit.bench.jobs(), declined=[*kit.declined][-100:])
        try:
            greeting = self._heed(Greeting, self._watch.link.call("POST", "/v1/device/check-ins", check_in))
        except Rejected as error:
            if error.status == 422:  # an older coordinator lacks some outcome, and must not shut us out for good
                kit.diary.mark_sent(passes)
            raise
        kit.diary.mark_sent(passes)
        for job in set(greeting.ended_jobs).intersection(check_in.jobs):
            kit.diary.forget(job)
            kit.bench.forget(job)
        if not greeting.offer:
            raise Setback(Outcome.TURNED_AWAY, greeting.reason)
        return greeting.offer

    def _bar(self, offer: Offer) -> Policy | None:
        demands, collections = offer.eligibility, self._kit.owner.collections
        assert demands
        history = self._kit.diary.history(offer.job)
        if policy := history.bar(demands.turn, demands.min_separation, demands.max_participations):
            return policy
        if demands.min_examples and (collections or demands.collection):
            try:
                count = collections and collections.count(demands.collection, demands.within, demands.min_examples)
            except SelectorError as error:
                self._trace.cause = str(error)
                raise Setback(Outcome.SELECTOR_ERROR) from None
            return Policy.MIN_EXAMPLES if (count or 0) < demands.min_examples else None
        return None

    def _perform(self, offer: Offer) -> Parcel:
        kit, trace, work, phase = self._kit, self._trace, None, Phase.TASK_CHECK_IN
        try:
            with trace.phase(phase):
                seating = self._post(Seating, "/v1/device/assignments", Application(opening=offer.opening))
                if not (work := seating.work):
                    raise Setback(Outcome.TURNED_AWAY, seating.reason)
                self._watch.keep_seat(work.id)
                trace.add(phase, Outcome.URIS_RECEIVED)
                inputs = kit.bench.fetch(offer, work, self._watch)
                trace.add(phase, Outcome.PLAN_RECEIVED)
            self.has_worked, phase = True, Phase.COMPUTATION
            with trace.phase(phase):
                return self._record(offer, work, kit.bench.compute(offer, work, inputs, self._watch))
        except (Setback, KeyboardInterrupt) as error:
            if work:
                with suppress(Setback):
                    self._confess(
                        work, phase, error if isinstance(error, Setback) else Setback(Outcome.INTERRUPTED, STOPPED)
                    )
            raise

    def _record(self, offer: Offer, work: Work, report: Report) -> Parcel:
        if report.value and report.value.blob:
            files.sync(value := self._kit.bench.folder(offer.job).value, value.parent)
        report.log = report.log if self._kit.owner.shares_logs else None
        place = offer.model_dump(include={"job", "opening", "round"})
        parcel = Parcel(task=work.id, has_sequel=work.has_sequel, report=report, **place)
        self._kit.diary.record(parcel, offer.eligibility.turn if offer.eligibility else None)
        return parcel

    def _deliver(self, parcel: Parcel) -> None:
        """Unless the coordinator answers, the parcel stays for the next pass."""
        self._watch.is_reporting = True
        self._watch.keep_seat(parcel.task)
        report = partial(self._post, Receipt, f"/v1/device/tasks/{parcel.task}/report", parcel.report)
        with self._trace.phase(Phase.RESULT_UPLOAD):
            try:
                if not report().accepted:
                    self._upload(parcel, report)
            except Rejected as error:
                if error.status not in (409, COPY_STATUS):  # 409: the upload has been swept away
                    self._kit.diary.settle(parcel, counts=error.status not in (410, 413, 422))
                    if error.status in (413, 422):  # it would be no different the next time
                        self._kit.declined[parcel.opening] = time.monotonic() + 3600
                raise
            self._kit.diary.settle(parcel, counts=True)
        if not parcel.has_sequel:
            self._trace.add(Phase.ROUND, Outcome.COMPLETED)

    def _upload(self, parcel: Parcel, report: Callable[[], Receipt]) -> None:
        value, path = parcel.report.value, self._kit.bench.folder(parcel.job).value
        if not (value and value.blob and path.exists()):
            self._kit.diary.settle(parcel, counts=True)
            raise Setback(Outcome.IO_ERROR, "its result is no longer on its disk")
        try:
            upload(self._watch.link, path, value.blob, self._watch.stop)
        except DamagedBlob:
            self._kit.diary.settle(parcel, counts=True)
            raise Setback(Outcome.IO_ERROR, "its result is damaged on its disk") from None
        if not report().accepted:
            raise Setback(Outcome.IO_ERROR, "its upload has not arrived")

    def _confess(self, work: Work, phase: Phase, setback: Setback) -> None:
        self._watch.renew()
        # A full disk is not the task's fault, so the device may be given the task again.
        outcome = Outcome.INTERRUPTED if setback.is_disk_full and phase is Phase.COMPUTATION else setback.outcome
        failure = Failure.model_validate({"phase": phase, "outcome": outcome, "detail": setback.detail})
        if isinstance(setback, Failed) and self._kit.owner.shares_logs:
            failure.detail, failure.log = setback.report.failure, setback.report.log
        with self._trace.phase(Phase.FAILURE_UPLOAD):
            self._post(Answer, f"/v1/device/tasks/{work.id}/failure", failure)

    def _post(self, kind: type[A], path: str, message: Application | Report | Failure) -> A:
        phase = Phase.ASSIGNMENT_AUTHORISATION if kind is Seating else Phase.REPORT_AUTHORISATION
        return self._heed(kind, self._kit.prover.post(self._watch.link, path, message, partial(self._trace.add, phase)))

    def _heed(self, kind: type[A], said: object) -> A:
        answer = kind.model_validate(said)
        self.retry = answer.retry
        return answer


def _verdict(report: Report) -> Policy | None:
    """An eligibility task that has passed returns no value."""
    return Policy.TASK if report.value and (report.value.inline or report.value.blob) else None
