"""The routes that a federated job's server process calls. Its token is its lease, and every request renews that."""

import hashlib

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import LeaseHolder, RequestContext
from covey.coordinator.api.routes import devices
from covey.coordinator.api.routes.jobs import Limit, Wait
from covey.coordinator.devices.dispatch import DeviceJob
from covey.coordinator.federated import secret_exchanges, server_processes
from covey.coordinator.federated.open_exchanges import OpenExchange
from covey.coordinator.job_files import job_secrets
from covey.coordinator.store import jobs, tasks
from covey.protocol.devices.messages import Funnel
from covey.protocol.devices.openings import OpeningRequest, OpeningReview, OpeningStatus
from covey.protocol.fields import Count, Id
from covey.protocol.messages import Answers, Awaited, ClientLeftOut, Ended, ExchangeRequest, JobInfo, RunEnding
from covey.protocol.specs import FederatedSpec

router = APIRouter(prefix="/v1/leader", tags=["leader"])


@router.post("/exchanges")
async def open_exchange(context: LeaseHolder, request: ExchangeRequest, wait: Wait = 0) -> Answers:
    """Hand out a call, and wait for the first answers. The same call again finds the answers already given."""
    coordinator, (active, server_process) = context.coordinator, _renew(context)
    job, call = active.job, request.call
    if not all(client < len(job.nodes) for client, _ in request.cohort):
        raise HTTPException(422, f"the job has only {len(job.nodes)} clients")
    content = request.model_dump_json(exclude={"call": {"keeps", "is_secret", *(() if call.parcels else ("parcels",))}})
    id = hashlib.sha256(f"{job.id} {content}".encode()).hexdigest()[:24]
    await coordinator.db.run(tasks.open_exchange, job.id, server_process.lease, id, request)
    _renew(context)  # the job may have been cancelled meanwhile

    had_blobs = coordinator.open_exchanges.blobs_of(job.id)
    coordinator.open_exchanges.drop_other_commits(job.id, {call.epoch, *call.keeps})
    if call.arguments.blob:
        server_process.written.add(call.arguments.blob)
    if had_blobs or active.commit_id is None:
        needed = {*job.spec.blobs(), call.arguments.blob or "", *coordinator.open_exchanges.blobs_of(job.id)}
        server_process.written &= needed
        coordinator.home.job(job.id).blobs.sweep(needed, as_spares=True)
    active.reach(call)
    return await _answers(context, coordinator.open_exchanges.post(job, id, call, dict(request.cohort)), 0, wait)


@router.get("/exchanges/{id}")
async def answers(context: LeaseHolder, id: Id, after: Count = 0, wait: Wait = 0) -> Answers:
    """Wait for an exchange's reports beyond the first `after`."""
    return await _answers(context, _exchange(context, id), after, wait)


@router.delete("/exchanges/{id}", status_code=204)
async def close_exchange(context: LeaseHolder, id: Id) -> None:
    """Give up on the clients that have not answered. Their nodes stop the task."""
    exchange = _exchange(context, id)
    await context.coordinator.db.run(tasks.close_exchange, context.caller.id, context.caller.hash, id)
    context.coordinator.open_exchanges.withdraw(exchange)


@router.delete("/updates", status_code=204)
async def erase_updates(context: LeaseHolder) -> None:
    """The job's secret exchanges so far are over, so delete the updates that clients have sent for them."""
    coordinator, (active, server_process) = context.coordinator, _renew(context)
    job, open_exchanges = active.job, coordinator.open_exchanges
    secret = [exchange for exchange in open_exchanges.exchanges_of(job.id).values() if exchange.call.is_secret]
    if secret:
        await coordinator.db.run(
            tasks.drop_exchanges, job.id, server_process.lease, [exchange.id for exchange in secret]
        )
        for exchange in secret:
            open_exchanges.remove(exchange)
    of_openings = set[str]()
    device_job = coordinator.dispatch.device_jobs.get(job.id)
    if device_job:
        device_job.population.erase_updates()
        await coordinator.dispatch.batch_writer.flush()  # before the blobs go
        of_openings.update(*(one.blobs() for one in device_job.population.openings.values()))
    coordinator.home.job(job.id).blobs.sweep(
        {*job.spec.blobs(), *server_process.written, *open_exchanges.blobs_of(job.id), *of_openings}
    )
    coordinator.inbox.erase_updates(job.id)


@router.post("/endings")
async def endings(context: LeaseHolder, awaited: Awaited, wait: Wait = 0) -> Ended:
    """Wait until one of these exchanges has all its answers."""
    exchanges, presence = [_exchange(context, id) for id in awaited.exchanges], context.coordinator.presence
    if all(exchange.unanswered for exchange in exchanges):
        await context.coordinator.open_exchanges.endings[context.caller.id].wait(wait)
    exchanges.sort(key=lambda exchange: exchange.last_report)
    waiting = [exchange for exchange in exchanges if exchange.unanswered]
    answered = [exchange for exchange in exchanges if not exchange.unanswered]
    return Ended(
        first=await _answers(context, answered[0], 0, 0) if answered else None,
        answered=[exchange.id for exchange in answered],
        absent=[one.id for one in waiting if all(presence.is_absent(one.job.nodes[at]) for at in one.unanswered)],
    )


@router.post("/openings")
async def post_opening(context: LeaseHolder, request: OpeningRequest) -> str:
    """Put a call out to devices, and give its id."""
    coordinator, (active, server_process), device_job = context.coordinator, _renew(context), _device_job(context)
    if request.terms.call.is_secret:
        secret_exchanges.mark_job(coordinator.home.job(device_job.id))
    opening = device_job.population.post(request, coordinator.clock.now())
    await coordinator.dispatch.batch_writer.flush()  # before a dropped report's blob goes
    of_openings = (one.blobs() for one in device_job.population.openings.values())
    needed = device_job.spec.blobs().union(*of_openings, coordinator.open_exchanges.blobs_of(device_job.id))
    server_process.written = (server_process.written | opening.arguments()) & needed
    coordinator.home.job(device_job.id).blobs.sweep(needed)
    active.reach(request.terms.call)
    return opening.id


@router.post("/openings/{id}")
async def review_opening(context: LeaseHolder, id: Id, review: OpeningReview, wait: Wait = 0) -> OpeningStatus:
    """Refuse reports of an opening or close it, and wait for more reports."""
    coordinator, device_job = context.coordinator, _device_job(context)
    population, patience = device_job.population, coordinator.dispatch.longest_window()
    opening = population.openings.get(id)
    if not opening:
        raise HTTPException(404, f"this job has no opening {id}")
    population.refuse(opening, review.refusals)
    if review.close:
        population.close(opening)
    status = population.status(opening, review.after, coordinator.clock.now(), patience)
    if not (status.reports or status.closed):
        await device_job.news.wait(wait)
        status = population.status(opening, review.after, coordinator.clock.now(), patience)
    await coordinator.dispatch.batch_writer.flush()  # a server process acts only on what a crash cannot take back
    return status


@router.get("/members")
async def members(context: LeaseHolder, after: Count = 0) -> list[str]:
    """List the names of the job's devices, by index."""
    names = [member.name for member in _device_job(context).population.members.listed[after:]]
    await context.coordinator.dispatch.batch_writer.flush()
    return names


@router.get("/funnels")
async def funnels(context: LeaseHolder, offset: Count = 0, limit: Limit = 1000) -> list[Funnel]:
    """List the job's funnels, for the run's report."""
    return await devices.funnels(context, _renew(context)[0].job.id, offset, limit)


@router.put("/left-out", status_code=204)
async def left_out(context: LeaseHolder, clients: list[ClientLeftOut]) -> None:
    """Say which clients the run has left out so far."""
    scheduler = context.coordinator.scheduler
    gang = scheduler.schedule.gangs.get(_renew(context)[0].job.id)
    if gang:
        gang.name_left_out(clients)
        scheduler.wake()


@router.post("/begin")
async def begin(context: LeaseHolder) -> JobInfo:
    """Mark the job as running, and return its description."""
    active, server_process = _renew(context)
    await context.coordinator.db.run(jobs.check_lease, active.job.id, server_process.lease)
    return active.job


@router.get("/settings")
async def settings(context: LeaseHolder) -> dict[str, str]:
    """Give the job's settings, with the real values of those that its description has masked."""
    job = _renew(context)[0].job
    spec = job_secrets.real_spec(context.coordinator.home.job(job.id), job.spec)
    assert isinstance(spec, FederatedSpec)
    return spec.settings


@router.put("/secrets", status_code=204)
async def secrets(context: LeaseHolder, secrets: list[str]) -> None:
    """Say which of the settings' values are secret, so that they are masked in what clients report."""
    job = _renew(context)[0].job
    job_secrets.keep_settings_secrets(context.coordinator.home.job(job.id), job.spec, secrets)


@router.post("/heartbeat", status_code=204)
async def heartbeat(context: LeaseHolder) -> None:
    """Renew the lease, and do nothing else."""
    _renew(context)


@router.post("/outcome", status_code=204)
async def outcome(context: LeaseHolder, outcome: RunEnding) -> None:
    """Say how the run has ended. It takes effect once the job's processes are gone, so an ended job has none."""
    _renew(context)[1].outcome = outcome


def _renew(context: RequestContext) -> tuple[server_processes.ActiveJob, server_processes.ServerProcess]:
    active = context.coordinator.server_processes.leases.get(context.caller.hash)
    if not (active and active.server_process and active.job.id in context.coordinator.server_processes.active):
        raise HTTPException(409, "the lease on this job is no longer yours")
    active.server_process.renewed = context.coordinator.clock.now()
    return active, active.server_process


def _device_job(context: RequestContext) -> DeviceJob:
    device_job = context.coordinator.dispatch.device_jobs.get(_renew(context)[0].job.id)
    if device_job:
        return device_job
    raise HTTPException(404, "this job does not run on devices")


def _exchange(context: RequestContext, id: str) -> OpenExchange:
    exchange = context.coordinator.open_exchanges.exchanges_of(_renew(context)[0].job.id).get(id)
    if exchange:
        return exchange
    raise HTTPException(404, f"this job has no exchange {id}")


async def _answers(context: RequestContext, exchange: OpenExchange, after: int, wait: float) -> Answers:
    if exchange.unanswered and len(exchange.reports) <= after:
        await exchange.news.wait(wait)
    nodes, presence = exchange.job.nodes, context.coordinator.presence
    absent = [client for client in exchange.unanswered if presence.is_absent(nodes[client])]
    reports = exchange.reports[after:]
    seconds = [exchange.seconds.get(client) for client, _ in reports]
    return Answers(exchange=exchange.id, reports=reports, absent=absent, seconds=seconds)
