"""The routes that a device calls. docs/device-protocol.md gives their order."""

import re
import time
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import Field

from covey.coordinator.api.gate import RequestContext, allow
from covey.coordinator.api.routes.blobs import Download, TaskDownload
from covey.coordinator.devices.dispatch import SeatedDevice
from covey.coordinator.devices.outdated import OUTDATED, PLAN_SUFFIX
from covey.coordinator.devices.population import OVER
from covey.coordinator.devices.registry import EnrolledDevice
from covey.coordinator.devices.tpm import UntrustedEvidence
from covey.coordinator.federated.secret_exchanges import move_to_file
from covey.coordinator.job_files.job_secrets import masked_for
from covey.protocol.devices import messages
from covey.protocol.devices.messages import (
    AttestationRecord,
    CheckIn,
    CheckInAnswer,
    EligibilityAnswer,
    Grant,
    Receipt,
    SeatAnswer,
    SeatRequest,
    TaskFailure,
)
from covey.protocol.fields import Id
from covey.protocol.messages import TaskReport
from covey.protocol.phases import PassPhase, PhaseOutcome, spell
from covey.protocol.states import Role
from covey.protocol.versions import VERSION_HEADER

router = APIRouter(prefix="/v1/device", tags=["device"])
_as_device = allow(Role.DEVICE)
_OUTDATED_IN_A_LOG = 10
_BlobName = Annotated[str, Field(pattern=f"^[0-9a-f]{{64}}({re.escape(PLAN_SUFFIX)})?$")]


class _Call:
    def __init__(self, context: RequestContext) -> None:
        self.caller, self.coordinator, self.dispatch = context.caller, context.coordinator, context.coordinator.dispatch
        device = self.dispatch.registry.by_hash.get(context.caller.hash)
        if not device:
            raise HTTPException(401, "this token has been revoked")
        self.device: EnrolledDevice = device

    def seated(self, task: str) -> SeatedDevice:
        """The device's seat for a task. Answers 410 unless it has reported or still may."""
        seated = self.dispatch.find_seat(self.device, task)
        if not (
            seated and (seated.seat.report or seated.device_job.population.takes_report(seated.opening, seated.seat))
        ):
            raise HTTPException(410, OVER)
        return seated


async def _enrolled(request: Request) -> _Call:
    return _Call(await _as_device(request))


async def _attested(request: Request) -> _Call:
    call = await _enrolled(request)
    token, signature = (request.headers.get(name, "") for name in (messages.TOKEN_HEADER, messages.SIGNATURE_HEADER))
    call.coordinator.attestor.check(call.device, token, signature, request.scope["path"], await request.body())
    return call


Enrolled = Annotated[_Call, Depends(_enrolled)]
Attested = Annotated[_Call, Depends(_attested)]


@router.post("/check-ins")
async def check_in(call: Enrolled, check_in: CheckIn, request: Request) -> EligibilityAnswer:
    """The eligibility check-in: tell of past passes, and get an offer or a retry window."""
    if call.dispatch.is_outdated(call.device, check_in, VERSION_HEADER in request.headers):
        for device_job in call.dispatch.refuse_outdated(call.device):
            if len(device_job.outdated) <= _OUTDATED_IN_A_LOG:
                call.coordinator.home.job(device_job.id).append_log(call.device.name, f"is refused; {OUTDATED}")
        raise HTTPException(426, OUTDATED)  # as an error, since the device does not log being turned away
    if call.dispatch.registry.hear(call.device, check_in.passes):
        await call.dispatch.batch_writer.flush()
    return call.dispatch.check_in(call.device, check_in)


@router.post("/assignments")
async def assignment(call: Attested, application: SeatRequest) -> SeatAnswer:
    """The task check-in: ask for a seat in an opening, and get its task."""
    seating = call.dispatch.assign(call.device, application.opening)
    if seating.work:
        await call.dispatch.batch_writer.flush()
    return seating


@router.post("/attestations")
async def attestation(call: Enrolled, record: AttestationRecord) -> Grant:
    """Answer a challenge, and get the token that the other calls need."""
    try:
        return call.coordinator.attestor.grant(call.device, record)
    except UntrustedEvidence as error:
        call.device.trouble = f"attestation failed: {error}"
        raise HTTPException(403, call.device.trouble) from None


@router.get("/downloads/{id}/{digest}", response_class=Download)
async def download(call: Enrolled, id: Id, digest: _BlobName) -> Download:
    """Fetch a plan or a checkpoint: of the device's own task, or of an offer's eligibility task."""
    digest = digest.removesuffix(PLAN_SUFFIX)
    found = call.dispatch.find_opening(call.device, id)
    if found:
        device_job, screening = found[0], found[1].terms.screening
        needed = (device_job.spec.bundle.digest, screening.arguments) if screening else ()
    else:
        device_job, opening, _ = call.seated(id)
        needed = (device_job.spec.bundle.digest, str(opening.terms.call.arguments.blob))
    if digest not in needed:
        raise HTTPException(404, "this device's task does not need that blob")
    return TaskDownload(call.coordinator, device_job.id, digest, later=503)


@router.post("/tasks/{id}/pulse", status_code=204)
async def pulse(call: Enrolled, id: Id) -> None:
    """Keep the seat by saying that the task is under way, or hear that the round is over."""
    device_job, opening, seat = call.seated(id)
    device_job.population.pulse(opening, seat, call.coordinator.clock.now())
    call.device.seen = time.time()


@router.post("/tasks/{id}/report")
async def report(call: Attested, id: Id, report: TaskReport) -> Receipt:
    """Report a task's result.

    Once it is accepted, the result is on disk. A repeat is accepted again, and counts once.
    """
    coordinator, caller, blob = call.coordinator, call.caller, report.value.blob if report.value else None
    if report.failure:
        raise HTTPException(422, "a failure goes to /failure")
    if id != call.device.last_task:
        seated = call.seated(id)
        if seated.opening.terms.call.is_secret and not seated.seat.report:
            await move_to_file(report, coordinator.home.job(seated.device_job.id), coordinator.open_exchanges)
        with coordinator.open_exchanges.arriving(report.value.blob if report.value else None):
            if blob and not seated.seat.report:
                if not (await coordinator.inbox.status(caller.id, blob)).complete:
                    return Receipt(accepted=False, upload=f"/v1/uploads/{blob}", retry=call.dispatch.retry(call.device))
                await coordinator.inbox.deliver(caller.id, blob, coordinator.home.job(seated.device_job.id).blobs)
            _answer(call, seated, report)
        if seated.seat.report and seated.seat.report.failure:
            raise HTTPException(410, "this task has been reported as failed")
        call.device.last_task = id
        call.dispatch.registry.save(call.device)
    await call.dispatch.batch_writer.flush()
    if blob:
        coordinator.inbox.discard(caller.id, blob)
    return Receipt(accepted=True, retry=call.dispatch.retry(call.device))


@router.post("/tasks/{id}/failure")
async def failure(call: Attested, id: Id, failure: TaskFailure) -> CheckInAnswer:
    """Free the seat. After an error of computation the device is not given this task again."""
    seated, loss = call.seated(id), spell(failure.phase, failure.outcome)
    failure.detail = masked_for(call.coordinator.home.job(seated.device_job.id), failure.detail)
    if failure.phase is PassPhase.COMPUTATION and failure.outcome is not PhaseOutcome.INTERRUPTED:
        reason = failure.detail or f"failed in {loss}"
        _answer(call, seated, TaskReport(failure=reason, fault=failure.outcome, log=failure.log), loss)
    else:
        population = seated.device_job.population
        population.release(population.members.listed[seated.seat.client], loss, failure.detail)
    await call.dispatch.batch_writer.flush()
    return CheckInAnswer(retry=call.dispatch.retry(call.device))


def _answer(call: _Call, seated: SeatedDevice, report: TaskReport, loss: str = "") -> None:
    (device_job, opening, seat), coordinator = seated, call.coordinator
    is_first, log, report.log = not seat.report, report.log, None
    if not device_job.population.answer(opening, seat, report, coordinator.clock.now(), loss):
        raise HTTPException(410, OVER)
    if is_first:
        is_secret = opening.terms.call.is_secret
        coordinator.counters["reports"] += not is_secret
        device_job.news.notify_all()
        if log and not is_secret:
            folder = coordinator.home.job(device_job.id)
            folder.append_log(call.device.name, masked_for(folder, log) or "")
