"""What a job's leader calls. Its token is its lease, and every request renews that."""

import hashlib

from fastapi import APIRouter, HTTPException

from covey.coordinator import leaders
from covey.coordinator.board import OpenExchange
from covey.coordinator.devices.dispatch import Campaign
from covey.coordinator.gate import Leader, Visit
from covey.coordinator.routes import devices
from covey.coordinator.routes.jobs import Limit, Wait
from covey.coordinator.store import jobs, tasks
from covey.protocol.devices import Funnel
from covey.protocol.fields import Count, Id
from covey.protocol.messages import Answers, Awaited, ClientLeftOut, Ended, ExchangeRequest, Job, Outcome
from covey.protocol.openings import OpeningRequest, OpeningStatus, Review

router = APIRouter(prefix="/v1/leader", tags=["leader"])


@router.post("/exchanges")
async def open_exchange(visit: Leader, request: ExchangeRequest, wait: Wait = 0) -> Answers:
    """Hand out a call, and wait for the first answers. The same call again finds the answers already given."""
    coordinator, (active, leader) = visit.coordinator, _renew(visit)
    job, call = active.job, request.call
    if not all(client < len(job.nodes) for client, _ in request.cohort):
        raise HTTPException(422, f"the job has only {len(job.nodes)} clients")
    content = request.model_dump_json(exclude={"call": {"keeps"} if call.parcels else {"keeps", "parcels"}})
    id = hashlib.sha256(f"{job.id} {content}".encode()).hexdigest()[:24]
    await coordinator.db.run(tasks.open_exchange, job.id, leader.lease, id, request)
    _renew(visit)  # the job may have been cancelled meanwhile

    had_blobs = coordinator.board.blobs_of(job.id)
    coordinator.board.keep_epochs(job.id, {call.epoch, *call.keeps})
    if call.arguments.blob:
        leader.written.add(call.arguments.blob)
    if had_blobs or active.epoch is None:
        needed = {*job.spec.blobs(), call.arguments.blob or "", *coordinator.board.blobs_of(job.id)}
        leader.written &= needed
        coordinator.home.job(job.id).blobs.sweep(needed, as_spares=True)
    active.reach(call)
    return await _answers(visit, coordinator.board.post(job, id, call, dict(request.cohort)), 0, wait)


@router.get("/exchanges/{id}")
async def answers(visit: Leader, id: Id, after: Count = 0, wait: Wait = 0) -> Answers:
    return await _answers(visit, _exchange(visit, id), after, wait)


@router.delete("/exchanges/{id}", status_code=204)
async def close_exchange(visit: Leader, id: Id) -> None:
    """Give up on the clients that have not answered. Their nodes stop the task."""
    exchange = _exchange(visit, id)
    await visit.coordinator.db.run(tasks.close_exchange, visit.caller.id, visit.caller.hash, id)
    visit.coordinator.board.withdraw(exchange)


@router.post("/endings")
async def endings(visit: Leader, awaited: Awaited, wait: Wait = 0) -> Ended:
    """Wait until one of these exchanges has all its answers."""
    exchanges, presence = [_exchange(visit, id) for id in awaited.exchanges], visit.coordinator.presence
    if all(exchange.unanswered for exchange in exchanges):
        await visit.coordinator.board.endings[visit.caller.id].wait(wait)
    exchanges.sort(key=lambda exchange: exchange.last_report)
    waiting = [exchange for exchange in exchanges if exchange.unanswered]
    answered = [exchange for exchange in exchanges if not exchange.unanswered]
    return Ended(
        first=await _answers(visit, answered[0], 0, 0) if answered else None,
        answered=[exchange.id for exchange in answered],
        absent=[one.id for one in waiting if all(presence.is_absent(one.job.nodes[at]) for at in one.unanswered)],
    )


@router.post("/openings")
async def post_opening(visit: Leader, request: OpeningRequest) -> str:
    """Put a call out to devices, and give its id."""
    coordinator, (active, leader), campaign = visit.coordinator, _renew(visit), _campaign(visit)
    opening = campaign.population.post(request, coordinator.clock.now())
    await coordinator.dispatch.clerk.flush()  # before a dropped report's blob goes
    of_openings = (one.blobs() for one in campaign.population.openings.values())
    needed = campaign.spec.blobs().union(*of_openings, coordinator.board.blobs_of(campaign.id))
    leader.written = (leader.written | opening.arguments()) & needed
    coordinator.home.job(campaign.id).blobs.sweep(needed)
    active.reach(request.terms.call)
    return opening.id


@router.post("/openings/{id}")
async def review_opening(visit: Leader, id: Id, review: Review, wait: Wait = 0) -> OpeningStatus:
    """Say what has become of its reports so far, and wait for more."""
    coordinator, campaign = visit.coordinator, _campaign(visit)
    population, patience = campaign.population, coordinator.dispatch.longest_window()
    if not (opening := population.openings.get(id)):
        raise HTTPException(404, f"this job has no opening {id}")
    population.refuse(opening, review.refusals)
    if review.close:
        population.close(opening)
    status = population.status(opening, review.after, coordinator.clock.now(), patience)
    if not (status.reports or status.closed):
        await campaign.news.wait(wait)
        status = population.status(opening, review.after, coordinator.clock.now(), patience)
    await coordinator.dispatch.clerk.flush()  # a leader acts only on what a crash cannot take back
    return status


@router.get("/members")
async def members(visit: Leader, after: Count = 0) -> list[str]:
    """The names of a job's devices, by index."""
    names = [member.name for member in _campaign(visit).population.members.listed[after:]]
    await visit.coordinator.dispatch.clerk.flush()
    return names


@router.get("/funnels")
async def funnels(visit: Leader, offset: Count = 0, limit: Limit = 1000) -> list[Funnel]:
    """For the run's report."""
    return await devices.funnels(visit, _renew(visit)[0].job.id, offset, limit)


@router.put("/left-out", status_code=204)
async def left_out(visit: Leader, clients: list[ClientLeftOut]) -> None:
    """Say which clients the run has left out so far."""
    scheduler = visit.coordinator.scheduler
    if gang := scheduler.schedule.gangs.get(_renew(visit)[0].job.id):
        gang.name_left_out(clients)
        scheduler.stir()


@router.post("/begin")
async def begin(visit: Leader) -> Job:
    active, leader = _renew(visit)
    await visit.coordinator.db.run(jobs.check_lease, active.job.id, leader.lease)
    return active.job


@router.post("/heartbeat", status_code=204)
async def heartbeat(visit: Leader) -> None:
    _renew(visit)


@router.post("/outcome", status_code=204)
async def outcome(visit: Leader, outcome: Outcome) -> None:
    """It takes effect when the leader's processes are gone, so a job that has ended has none."""
    _renew(visit)[1].outcome = outcome


def _renew(visit: Visit) -> tuple[leaders.ActiveJob, leaders.Leader]:
    active = visit.coordinator.leaders.leases.get(visit.caller.hash)
    if not (active and active.leader and active.job.id in visit.coordinator.leaders.active):
        raise HTTPException(409, "the lease on this job is no longer yours")
    active.leader.renewed = visit.coordinator.clock.now()
    return active, active.leader


def _campaign(visit: Visit) -> Campaign:
    if campaign := visit.coordinator.dispatch.campaigns.get(_renew(visit)[0].job.id):
        return campaign
    raise HTTPException(404, "this job does not run on devices")


def _exchange(visit: Visit, id: str) -> OpenExchange:
    if exchange := visit.coordinator.board.exchanges_of(_renew(visit)[0].job.id).get(id):
        return exchange
    raise HTTPException(404, f"this job has no exchange {id}")


async def _answers(visit: Visit, exchange: OpenExchange, after: int, wait: float) -> Answers:
    if exchange.unanswered and len(exchange.reports) <= after:
        await exchange.news.wait(wait)
    nodes, presence = exchange.job.nodes, visit.coordinator.presence
    absent = [client for client in exchange.unanswered if presence.is_absent(nodes[client])]
    reports = exchange.reports[after:]
    seconds = [exchange.seconds.get(client) for client, _ in reports]
    return Answers(exchange=exchange.id, reports=reports, absent=absent, seconds=seconds)
