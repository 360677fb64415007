"""Submitting, watching and cancelling jobs."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query

from covey.coordinator import resuming
from covey.coordinator.archive import TooManyFiles
from covey.coordinator.gate import Submitter, Viewer, Visit
from covey.coordinator.routes.runtimes import vouch_for
from covey.coordinator.store import events, jobs
from covey.coordinator.store.database import Conflict
from covey.core.errors import UsageError
from covey.protocol.advice import RUNS_CONSIDERED, suggestions
from covey.protocol.fields import Id, Name, Offset
from covey.protocol.messages import Event, Job
from covey.protocol.specs import FederatedSpec, ReplicatedSpec
from covey.protocol.states import UNFINISHED, Kind, Notice, State, new_id
from covey.protocol.stored_files import Writer
from covey.protocol.submission import Submission

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

Wait = Annotated[float, Query(ge=0, le=5)]
Limit = Annotated[int, Query(ge=1, le=1000)]
_CANCEL_SECONDS = 5.0


@router.post("", status_code=201)
async def submit(visit: Submitter, submission: Submission) -> Job:
    """Queue a job. Upload its bundles first. To resume one that is still going, unchanged, gives that job."""
    coordinator, caller = visit.coordinator, visit.caller
    id, resumption = submission.id or new_id(), None
    if not await coordinator.db.run(jobs.find, id):
        if last := await _to_resume(visit, submission):
            if last.state in UNFINISHED and last.spec == submission.spec:
                return coordinator.scheduler.explained(last)
            resumption = resuming.resumption_of(coordinator.home, last, submission)
        if (engine := submission.scheduling.engine) and engine not in coordinator.harbours:
            raise HTTPException(422, f"this coordinator was not started with --engine {engine}")
        _check_out_is_free(visit, submission)
        await vouch_for(visit, submission.spec.runtime)
        folder = coordinator.home.job(id)
        for digest in submission.spec.blobs():
            await coordinator.inbox.deliver(caller.id, digest, folder.blobs)
        if isinstance(submission.spec, ReplicatedSpec):
            await _take_earlier_files(visit, id, submission.spec)
        if submission.secrets:  # in a file, since a database keeps what is deleted, in its log and its backups
            secrets = {name: secret.get_secret_value() for name, secret in submission.secrets.items()}
            await asyncio.to_thread(folder.write_secrets, secrets)
    job = await coordinator.db.run(jobs.add, id, submission, caller.actor, resumption)
    await coordinator.scheduler.admit(job)
    return coordinator.scheduler.explained(job)


@router.get("")
async def list_jobs(
    visit: Viewer,
    limit: Limit = 100,
    before: Id | None = None,
    state: Annotated[list[State] | None, Query(description="Any of these.")] = None,
    kind: Kind | None = None,
    search: Annotated[Name | None, Query(description="Part of a name, or an id.")] = None,
) -> list[Job]:
    """Newest first. For the next page, give the last id as `before`."""
    found = await visit.coordinator.db.run(jobs.newest, limit, before, {*(state or ())}, kind, search)
    return list(map(visit.coordinator.scheduler.explained, found))


@router.get("/{id}")
async def show(visit: Viewer, id: Id, wait: Wait = 0) -> Job:
    """With `wait`, the answer is held back until the job has ended, for so many seconds at most."""
    await visit.coordinator.scheduler.await_end(id, wait)
    return visit.coordinator.scheduler.explained(await find_job(visit, id))


@router.post("/{id}/cancel")
async def cancel(visit: Submitter, id: Id) -> Job:
    """A job that has ended stays as it is. Another is `cancelled` once its processes are gone, which may be later."""
    await visit.coordinator.scheduler.cancel(id, visit.caller.actor)
    return await show(visit, id, _CANCEL_SECONDS)


@router.post("/{id}/signals/{name}", status_code=204)
async def send_signal(visit: Submitter, id: Id, name: Literal["SIGUSR1", "SIGUSR2"]) -> None:
    """Pass a signal on to the programs of those of the job's replicas that are running."""
    await find_job(visit, id)
    scheduler = visit.coordinator.scheduler
    if gang := scheduler.schedule.gangs.get(id):
        gang.notify(Notice(name), range(len(gang.replicas)))
        await scheduler.save()


@router.get("/{id}/events")
async def job_events(visit: Viewer, id: Id, after: Offset = 0, limit: Limit = 1000) -> list[Event]:
    await find_job(visit, id)
    return await visit.coordinator.db.run(events.listed, id, after, limit)


@router.get("/{id}/advice")
async def advice(visit: Viewer, id: Id) -> list[str]:
    """The resources that an elastic job should have, by its own record and those of earlier jobs of its name."""
    records = await visit.coordinator.db.run(jobs.records, await find_job(visit, id), RUNS_CONSIDERED)
    return suggestions(records, on_nodes=True)


def _check_out_is_free(visit: Visit, submission: Submission) -> None:
    """Refuse an `out` URL that a job which has not ended is to write to, and may not have written to yet."""
    spec, group = submission.spec, submission.scheduling.group
    if isinstance(spec, FederatedSpec) or not spec.out or spec.resume:
        return
    for gang in visit.coordinator.scheduler.schedule.gangs.values():
        theirs = "" if isinstance(gang.job.spec, FederatedSpec) else gang.job.spec.out or ""
        takes_turns = group and group == gang.rules.group
        if theirs.rstrip("/") == spec.out.rstrip("/") and gang.id != submission.id and not takes_turns:
            raise HTTPException(409, f"job {gang.id} writes to that `out` and has not ended; choose another --out")


async def _take_earlier_files(visit: Visit, id: str, spec: ReplicatedSpec) -> None:
    """Make the files that a job goes on from its own, as if an earlier attempt had saved them."""
    if not spec.earlier_files:
        return
    coordinator = visit.coordinator
    blobs = coordinator.home.job(id).blobs
    await coordinator.inbox.deliver(visit.caller.id, spec.earlier_files, blobs)
    bundle = blobs.path(spec.earlier_files)
    try:
        await coordinator.archive.begin_with(id, bundle, Writer(spec.replica_names()[0]))
    except (UsageError, TooManyFiles) as error:
        raise HTTPException(422, str(error)) from None
    finally:
        if spec.earlier_files not in spec.blobs():
            bundle.unlink(missing_ok=True)


async def _to_resume(visit: Visit, submission: Submission) -> Job | None:
    """The last job of the run that a submission asks to go on with."""
    if not submission.resume:
        return None
    db = visit.coordinator.db
    id = submission.resume.job or await db.run(jobs.latest_named, submission.name, visit.caller.actor)
    if not id:
        return None
    if last := await db.run(jobs.last_of_run, id):
        return last
    raise Conflict(f"this coordinator has no job {id} to resume; name the one that ran it, or choose another --out")


async def find_job(visit: Visit, id: str) -> Job:
    if job := await visit.coordinator.db.run(jobs.find, id):
        return job
    raise HTTPException(404, f"there is no job {id}; `covey jobs` lists them")
