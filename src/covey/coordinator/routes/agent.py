"""What a node calls. It can see and answer only the tasks that are open for it."""

import logging

from fastapi import APIRouter, HTTPException

from covey.coordinator.gate import Agent
from covey.coordinator.resuming import oldest_resumable
from covey.coordinator.routes.blobs import Download, TaskDownload
from covey.coordinator.routes.replicas import launch_order
from covey.coordinator.store import access, jobs, tasks
from covey.protocol.fields import Digest, Id
from covey.protocol.messages import Orders, Poll, Report, Terms
from covey.protocol.states import POLL_SECONDS

router = APIRouter(prefix="/v1/agent", tags=["agent"])
logger = logging.getLogger("covey")


@router.post("/poll")
async def poll(visit: Agent, held: Poll) -> Orders:
    """Say what the node holds, and hear what to start and stop. With nothing to say, this waits a few seconds."""
    coordinator, node = visit.coordinator, visit.caller.name
    scheduler = coordinator.scheduler
    if coordinator.presence.hear(node, held.trouble, held.leaving):
        logger.info("node %s is online", node)
        scheduler.stir()
    await scheduler.heed(node, held.replicas)

    def differences() -> Orders:
        open_tasks, taken = coordinator.board.tasks_of(node), set(held.tasks)
        replicas = scheduler.roster.differences(node, held.replicas)
        return Orders(
            start=[task for id, task in open_tasks.items() if id not in taken],
            stop=sorted(taken - open_tasks.keys()),
            ended_jobs=[job for job in held.jobs if job not in scheduler.schedule.gangs],
            launch=[
                launch_order(coordinator.home, posting, coordinator.max_upload)
                for posting in replicas.launch
                if not held.leaving
            ],
            halt=replicas.halt,
            notices=scheduler.roster.notices(node, held.notices),
            disown=replicas.disown,
        )

    orders = differences()
    if not any(vars(orders).values()) and not held.leaving and await coordinator.board.bells[node].wait(POLL_SECONDS):
        if not coordinator.presence.has_been_heard(node):  # a private coordinator would not be there for its next call
            raise HTTPException(401, "this node has been revoked, or its job has ended", {"WWW-Authenticate": "Bearer"})
        return differences()
    return orders


@router.post("/tasks/{id}/report", status_code=204)
async def report(visit: Agent, id: Id, report: Report) -> None:
    """Once this is answered, the result is on disk. A repeat, or a report that comes too late, is ignored."""
    coordinator, caller = visit.coordinator, visit.caller
    blob = report.value.blob if report.value else None
    if task := coordinator.board.tasks_of(caller.name).get(id):
        exchange, folder = coordinator.board.exchange_for(task), coordinator.home.job(task.job)
        with coordinator.board.arriving(blob):
            if blob:
                await coordinator.inbox.deliver(caller.id, blob, folder.blobs)
            log, report.log = report.log, None
            is_first = await coordinator.db.run(tasks.answer, exchange.id, task.index, report)
            if is_first and log:
                folder.append_log(caller.name, log)
            if task.index in exchange.unanswered:
                coordinator.board.answer(exchange, task.index, report)
                coordinator.counters["reports"] += 1
    if blob:
        coordinator.inbox.discard(caller.id, blob)


@router.get("/tasks/{id}/blobs/{digest}", response_class=Download)
async def blob(visit: Agent, id: Id, digest: Digest) -> Download:
    """The bundle or the arguments of one of this node's open tasks."""
    task = visit.coordinator.board.tasks_of(visit.caller.name).get(id)
    if task is None or digest not in (task.bundle.digest, task.call.arguments.blob):
        raise HTTPException(404, "no open task of this node needs that blob")
    # After 404 a node turns to its other tasks, one of which may have replaced this one, and then polls for it again.
    return TaskDownload(visit.coordinator, task.job, digest, later=404)


@router.delete("/instance", status_code=204)
async def release(visit: Agent) -> None:
    """Say that this process stops, so that the node can start elsewhere without a wait."""
    visit.coordinator.instances.release(visit.caller.name)
    await visit.coordinator.dispatch.clerk.flush()


@router.post("/expired")
async def expired(visit: Agent, runs: list[str]) -> list[str]:
    """Which of these federated runs, each named by its first job, can no longer be resumed."""
    return sorted(set(runs) - await visit.coordinator.db.run(jobs.runs_since, oldest_resumable()))


@router.put("/terms", status_code=204)
async def set_terms(visit: Agent, terms: Terms) -> None:
    """Say what the node's owner lets it run. The node holds to that itself; this only spares it the asking."""
    await visit.coordinator.db.run(access.set_terms, visit.caller.name, terms)
    await visit.coordinator.reload_access([visit.caller.name])
