"""The routes that a node calls. It can see and answer only the tasks that are open for it."""

import logging

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import Agent, RequestContext
from covey.coordinator.api.routes.blobs import Download, TaskDownload
from covey.coordinator.api.routes.replicas import launch_order
from covey.coordinator.federated.resuming import oldest_resumable
from covey.coordinator.federated.secret_exchanges import move_to_file
from covey.coordinator.job_files.job_secrets import masked_for
from covey.coordinator.store import access, jobs, tasks
from covey.protocol.fields import Digest, Id
from covey.protocol.messages import NodeTerms, Orders, Poll, TaskReport
from covey.protocol.versions import NODE_PROTOCOL, VERSION_HEADER

router = APIRouter(prefix="/v1/agent", tags=["agent"])
logger = logging.getLogger("covey")


@router.post("/poll")
async def poll(context: Agent, held: Poll) -> Orders:
    """Say what the node holds, and hear what to start and stop. With nothing to say, this waits a few seconds."""
    coordinator, node = context.coordinator, context.caller.name
    scheduler = coordinator.scheduler
    if context.mismatch:
        return _stop_or_refuse(context, held)
    if coordinator.presence.hear(node, held.trouble, held.leaving):
        logger.info("node %s is online", node)
        scheduler.wake()
    await scheduler.take_held_replicas(node, held.replicas)

    def differences() -> Orders:
        open_tasks, taken = coordinator.open_exchanges.tasks_of(node), set(held.tasks)
        replicas = scheduler.assignments.differences(node, held.replicas)
        return Orders(
            start=[task for id, task in open_tasks.items() if id not in taken],
            stop=sorted(taken - open_tasks.keys()),
            ended_jobs=[job for job in held.jobs if job not in scheduler.schedule.gangs],
            launch=[
                launch_order(coordinator.home, assignment, coordinator.max_upload)
                for assignment in replicas.launch
                if not held.leaving
            ],
            halt=replicas.halt,
            notices=scheduler.assignments.notices(node, held.notices),
            disown=replicas.disown,
        )

    orders = differences()
    if (
        not any(vars(orders).values())
        and not held.leaving
        and await coordinator.open_exchanges.notifiers[node].wait(coordinator.timeouts.poll)
    ):
        if not coordinator.presence.has_been_heard(node):  # a private coordinator would not be there for its next call
            raise HTTPException(401, "this node has been revoked, or its job has ended", {"WWW-Authenticate": "Bearer"})
        return differences()
    return orders


def _stop_or_refuse(context: RequestContext, held: Poll) -> Orders:
    """Have a node of the first release stop all its work, and then refuse it. Later ones stop when they are refused.

    Its replicas are disowned, not halted, since we could not read what they would deliver.
    """
    if "notices" in held.model_fields_set:  # which the first release never sends, so this node's work is sound
        raise HTTPException(503, f"this node's {VERSION_HEADER} header has not arrived; have your proxy pass it on")
    ended = [job for job in held.jobs if job not in context.coordinator.scheduler.schedule.gangs]
    if held.tasks or held.replicas or ended:
        return Orders(start=[], stop=held.tasks, ended_jobs=ended, disown=list(held.replicas))
    context.coordinator.presence.note_stopped(context.caller.name, held.jobs)
    raise HTTPException(503, context.mismatch)


@router.post("/tasks/{id}/report", status_code=204)
async def report(context: Agent, id: Id, report: TaskReport) -> None:
    """Report a task's result.

    Once this is answered, the result is on disk. A repeat, or a report that comes too late, is ignored.
    """
    coordinator, caller = context.coordinator, context.caller
    blob = report.value.blob if report.value else None
    task = coordinator.open_exchanges.tasks_of(caller.name).get(id)
    if task:
        exchange, folder = coordinator.open_exchanges.exchange_for(task), coordinator.home.job(task.job)
        for field in ("failure", "traceback", "log"):
            setattr(report, field, masked_for(folder, getattr(report, field)))
        is_secret = task.call.is_secret
        if is_secret:
            await move_to_file(report, folder, coordinator.open_exchanges)
        with coordinator.open_exchanges.arriving(report.value.blob if report.value else None):
            if blob:
                await coordinator.inbox.deliver(caller.id, blob, folder.blobs)
            log, report.log = report.log, None
            is_first = await coordinator.db.run(tasks.answer, exchange.id, task.index, report)
            if is_first and log and not is_secret:
                folder.append_log(caller.name, log)
            if task.index in exchange.unanswered:
                coordinator.open_exchanges.answer(exchange, task.index, report)
                coordinator.counters["reports"] += not is_secret
    if blob:
        coordinator.inbox.discard(caller.id, blob)


@router.get("/tasks/{id}/blobs/{digest}", response_class=Download)
async def blob(context: Agent, id: Id, digest: Digest) -> Download:
    """Fetch the bundle or the arguments of one of this node's open tasks."""
    task = context.coordinator.open_exchanges.tasks_of(context.caller.name).get(id)
    if task is None or digest not in (task.bundle.digest, task.call.arguments.blob):
        raise HTTPException(404, "no open task of this node needs that blob")
    # After 404 a node turns to its other tasks, one of which may have replaced this one, and then polls for it again.
    return TaskDownload(context.coordinator, task.job, digest, later=404)


@router.delete("/instance", status_code=204)
async def release(context: Agent) -> None:
    """Say that this process stops, so that the node can start elsewhere without a wait."""
    context.coordinator.instances.release(context.caller.name)
    await context.coordinator.dispatch.batch_writer.flush()


@router.post("/expired")
async def expired(context: Agent, runs: list[str]) -> list[str]:
    """Which of these federated runs, each named by its first job, can no longer be resumed."""
    return sorted(set(runs) - await context.coordinator.db.run(jobs.runs_since, oldest_resumable()))


@router.put("/terms")
async def set_terms(context: Agent, terms: NodeTerms) -> int:
    """Say what the node's owner lets it run. The node holds to that itself; this only spares it the asking.

    The answer is the coordinator's node protocol.
    """
    await context.coordinator.db.run(access.set_terms, context.caller.name, terms)
    await context.coordinator.reload_access([context.caller.name])
    return NODE_PROTOCOL
