"""What a device calls. docs/device-protocol.md has the order."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request

from covey.coordinator.devices.dispatch import Post
from covey.coordinator.devices.population import OVER
from covey.coordinator.devices.registry import Device
from covey.coordinator.devices.tpm import Distrusted
from covey.coordinator.gate import Visit, allow
from covey.coordinator.routes.blobs import Download, TaskDownload
from covey.protocol import devices
from covey.protocol.devices import Answer, Application, CheckIn, Failure, Grant, Greeting, Receipt, Record, Seating
from covey.protocol.fields import Digest, Id
from covey.protocol.messages import Report
from covey.protocol.phases import Outcome, Phase, spell
from covey.protocol.states import Role

router = APIRouter(prefix="/v1/device", tags=["device"])
_as_device = allow(Role.DEVICE)


class _Call:
    def __init__(self, visit: Visit) -> None:
        self.caller, self.coordinator, self.dispatch = visit.caller, visit.coordinator, visit.coordinator.dispatch
        if not (device := self.dispatch.registry.by_hash.get(visit.caller.hash)):
            raise HTTPException(401, "this token has been revoked")
        self.device: Device = device

    def post(self, task: str) -> Post:
        """The seat, if it has reported or still may."""
        post = self.dispatch.find_post(self.device, task)
        if not (post and (post.seat.report or post.campaign.population.takes_report(post.opening, post.seat))):
            raise HTTPException(410, OVER)
        return post


async def _enrolled(request: Request) -> _Call:
    return _Call(await _as_device(request))


async def _attested(request: Request) -> _Call:
    call = await _enrolled(request)
    token, signature = (request.headers.get(name, "") for name in (devices.TOKEN_HEADER, devices.SIGNATURE_HEADER))
    call.coordinator.attestor.check(call.device, token, signature, request.scope["path"], await request.body())
    return call


Enrolled = Annotated[_Call, Depends(_enrolled)]
Attested = Annotated[_Call, Depends(_attested)]


@router.post("/check-ins")
async def check_in(call: Enrolled, check_in: CheckIn) -> Greeting:
    """The eligibility check-in: tell of past passes, and get an offer or a retry window."""
    if call.dispatch.registry.hear(call.device, check_in.passes):
        await call.dispatch.clerk.flush()
    return call.dispatch.greet(call.device, check_in)


@router.post("/assignments")
async def assignment(call: Attested, application: Application) -> Seating:
    """The task check-in."""
    seating = call.dispatch.assign(call.device, application.opening)
    if seating.work:
        await call.dispatch.clerk.flush()
    return seating


@router.post("/attestations")
async def attestation(call: Enrolled, record: Record) -> Grant:
    try:
        return call.coordinator.attestor.grant(call.device, record)
    except Distrusted as error:
        call.device.trouble = f"attestation failed: {error}"
        raise HTTPException(403, call.device.trouble) from None


@router.get("/downloads/{id}/{digest}", response_class=Download)
async def download(call: Enrolled, id: Id, digest: Digest) -> Download:
    """A seat opens its task's plan and checkpoint, and an offer those of its eligibility task."""
    if found := call.dispatch.find_opening(call.device, id):
        campaign, screening = found[0], found[1].terms.screening
        needed = (campaign.spec.bundle.digest, screening.arguments) if screening else ()
    else:
        campaign, opening, _ = call.post(id)
        needed = (campaign.spec.bundle.digest, str(opening.terms.call.arguments.blob))
    if digest not in needed:
        raise HTTPException(404, "this device's task does not need that blob")
    return TaskDownload(call.coordinator, campaign.id, digest, later=503)


@router.post("/tasks/{id}/pulse", status_code=204)
async def pulse(call: Enrolled, id: Id) -> None:
    """Keep the seat, or hear that the round is over."""
    campaign, opening, seat = call.post(id)
    campaign.population.pulse(opening, seat, call.coordinator.clock.now())
    call.device.seen = time.time()


@router.post("/tasks/{id}/report")
async def report(call: Attested, id: Id, report: Report) -> Receipt:
    """Once it is accepted, the result is on disk. A repeat is accepted again, and counts once."""
    coordinator, caller, blob = call.coordinator, call.caller, report.value.blob if report.value else None
    if report.failure:
        raise HTTPException(422, "a failure goes to /failure")
    if id != call.device.last_task:
        post = call.post(id)
        with coordinator.board.arriving(blob):
            if blob and not post.seat.report:
                if not (await coordinator.inbox.status(caller.id, blob)).complete:
                    return Receipt(accepted=False, upload=f"/v1/uploads/{blob}", retry=call.dispatch.retry(call.device))
                await coordinator.inbox.deliver(caller.id, blob, coordinator.home.job(post.campaign.id).blobs)
            _answer(call, post, report)
        if post.seat.report and post.seat.report.failure:
            raise HTTPException(410, "this task has been reported as failed")
        call.device.last_task = id
        call.dispatch.registry.save(call.device)
    await call.dispatch.clerk.flush()
    if blob:
        coordinator.inbox.discard(caller.id, blob)
    return Receipt(accepted=True, retry=call.dispatch.retry(call.device))


@router.post("/tasks/{id}/failure")
async def failure(call: Attested, id: Id, failure: Failure) -> Answer:
    """Free the seat. After an error of computation the device is not given this task again."""
    post, loss = call.post(id), spell(failure.phase, failure.outcome)
    if failure.phase is Phase.COMPUTATION and failure.outcome is not Outcome.INTERRUPTED:
        reason = failure.detail or f"failed in {loss}"
        _answer(call, post, Report(failure=reason, fault=failure.outcome, log=failure.log), loss)
    else:
        population = post.campaign.population
        population.release(population.members.listed[post.seat.client], loss, failure.detail)
    await call.dispatch.clerk.flush()
    return Answer(retry=call.dispatch.retry(call.device))


def _answer(call: _Call, post: Post, report: Report, loss: str = "") -> None:
    (campaign, opening, seat), coordinator = post, call.coordinator
    is_first, log, report.log = not seat.report, report.log, None
    if not campaign.population.answer(opening, seat, report, coordinator.clock.now(), loss):
        raise HTTPException(410, OVER)
    if is_first:
        coordinator.counters["reports"] += 1
        campaign.news.ring()
        if log:
            coordinator.home.job(campaign.id).append_log(call.device.name, log)
