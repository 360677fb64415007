"""Submitting, watching and cancelling jobs."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query

from covey.coordinator.api.gate import RequestContext, Submitter, Viewer
from covey.coordinator.api.routes.runtimes import check_runtime_stage
from covey.coordinator.federated import resuming
from covey.coordinator.job_files import job_secrets
from covey.coordinator.job_files.archive import TooManyFiles
from covey.coordinator.scheduling.progress import ReplicaPhase
from covey.coordinator.stack_requests import MAX_ASKED
from covey.coordinator.store import events, jobs
from covey.coordinator.store.database import Conflict
from covey.core.errors import UsageError, sample
from covey.protocol.advice import RUNS_CONSIDERED, suggestions
from covey.protocol.fields import Id, Name, Offset, Words
from covey.protocol.masked_specs import masked_spec
from covey.protocol.messages import Event, JobInfo
from covey.protocol.replicas import NodeStacks
from covey.protocol.specs import ElasticSpec, FederatedSpec, ReplicatedSpec
from covey.protocol.states import UNFINISHED, JobKind, JobState, Notice, new_id
from covey.protocol.stored_files import Writer
from covey.protocol.submission import Submission

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
lookup = APIRouter(prefix="/v1", tags=["jobs"])

_STACKS_SECONDS = 10.0  # for the nodes to answer

Wait = Annotated[float, Query(ge=0, le=5)]
Limit = Annotated[int, Query(ge=1, le=1000)]

# The fields of an elastic job's spec that say only how it was begun or resumed.
_OF_ONE_SUBMISSION: dict[str, Any] = {
    **dict.fromkeys(("resume", "force", "parameters", "earlier_files", "checkpoints", "signature"), True),
    "options": {"force"},
}


@router.post("", status_code=201)
async def submit(context: Submitter, submission: Submission) -> JobInfo:
    """Queue a job, whose bundles have been uploaded. Resuming a job that still runs, unchanged, returns that job."""
    coordinator, caller = context.coordinator, context.caller
    id, resumption = submission.id or new_id(), None
    try:
        masked = await asyncio.to_thread(job_secrets.masked_submission, submission)
    except UsageError as error:
        raise HTTPException(422, str(error)) from None
    if submission.resume and isinstance(submission.spec, ElasticSpec):
        return coordinator.scheduler.explained(await _resume_elastic(context, id, submission, masked))
    if not await coordinator.db.run(jobs.find, id):
        last = await _to_resume(context, submission)
        if last:
            if last.state in UNFINISHED and _has_spec(context, last, submission):
                return coordinator.scheduler.explained(last)
            resumption = resuming.resumption_of(coordinator.home, last, submission)
        await _prepare(context, id, submission, masked)
    job = await coordinator.db.run(jobs.add, id, masked, caller.actor, resumption)
    await coordinator.scheduler.admit(job)
    return coordinator.scheduler.explained(job)


@lookup.get("/resumable")
async def resumable(context: Submitter, out: Words) -> JobInfo | None:
    """Find the elastic job that `covey launch --resume` means by this masked `out` URL."""
    return await context.coordinator.db.run(jobs.resumable, out)


@router.get("")
async def list_jobs(
    context: Viewer,
    limit: Limit = 100,
    before: Id | None = None,
    state: Annotated[list[JobState] | None, Query(description="Any of these.")] = None,
    kind: JobKind | None = None,
    search: Annotated[Name | None, Query(description="Part of a name, or an id.")] = None,
) -> list[JobInfo]:
    """List jobs, newest first. For the next page, give the last id as `before`."""
    found = await context.coordinator.db.run(jobs.newest, limit, before, {*(state or ())}, kind, search)
    return list(map(context.coordinator.scheduler.explained, found))


@router.get("/{id}")
async def show(context: Viewer, id: Id, wait: Wait = 0) -> JobInfo:
    """Describe a job. With `wait`, the answer is held back until the job has ended, for so many seconds at most."""
    await context.coordinator.scheduler.await_end(id, wait)
    return context.coordinator.scheduler.explained(await find_job(context, id))


@router.post("/{id}/cancel")
async def cancel(context: Submitter, id: Id) -> JobInfo:
    """Cancel a job. It is `cancelled` once its processes are gone, which may be later. One that has ended stays so."""
    await context.coordinator.scheduler.cancel(id, context.caller.actor)
    return await show(context, id, context.coordinator.timeouts.cancel)


@router.post("/{id}/signals/{name}", status_code=204)
async def send_signal(context: Submitter, id: Id, name: Literal["SIGUSR1", "SIGUSR2"]) -> None:
    """Pass a signal on to the programs of those of the job's replicas that are running."""
    await find_job(context, id)
    scheduler = context.coordinator.scheduler
    gang = scheduler.schedule.gangs.get(id)
    if gang:
        gang.notify(Notice(name), range(len(gang.replicas)))
        await scheduler.save()


@router.post("/{id}/stacks")
async def stacks(context: Submitter, id: Id) -> list[NodeStacks]:
    """Find out where each worker of a running elastic job is. Only the caller sees the answer, and it is not kept."""
    job, coordinator = await find_job(context, id), context.coordinator
    if job.kind != JobKind.ELASTIC:
        raise Conflict(f"only an elastic job has stacks to show, and job {id} is {job.kind}")
    scheduler, gang = coordinator.scheduler, coordinator.scheduler.schedule.gangs.get(id)
    running = [one for one in scheduler.assignments.of_job(id) if one.replica.phase is ReplicaPhase.RUNNING]
    if not (gang and running):
        raise Conflict(f"job {id} has no workers running; its state is {job.state}")
    if any(one.replica.notices.count(Notice.STACKS_WANTED) >= MAX_ASKED for one in running):
        raise Conflict(f"a node of job {id} has been asked for its stacks {MAX_ASKED:,} times, which is the most")
    with coordinator.stack_requests.opened([one.id for one in running]) as request:
        gang.notify(Notice.STACKS_WANTED, [one.rank for one in running])
        await scheduler.save()
        await request.wait(_STACKS_SECONDS)
    return [NodeStacks(node=one.replica.node or "", ranks=request.answers.get(one.id)) for one in running]


@router.get("/{id}/events")
async def job_events(context: Viewer, id: Id, after: Offset = 0, limit: Limit = 1000) -> list[Event]:
    """List a job's events, oldest first."""
    await find_job(context, id)
    return await context.coordinator.db.run(events.listed, id, after, limit)


@router.get("/{id}/advice")
async def advice(context: Viewer, id: Id) -> list[str]:
    """The resources that an elastic job should have, by its own record and those of earlier jobs of its name."""
    records = await context.coordinator.db.run(jobs.records, await find_job(context, id), RUNS_CONSIDERED)
    return suggestions(records, on_nodes=True)


async def _prepare(context: RequestContext, id: str, submission: Submission, masked: Submission) -> None:
    """Check that a job can run here, and put its uploads and secrets in its folder."""
    coordinator, engine = context.coordinator, submission.scheduling.engine
    if engine and engine not in coordinator.provisioners:
        raise HTTPException(422, f"this coordinator was not started with --engine {engine}")
    _check_out_is_free(context, masked)
    await check_runtime_stage(context, submission.spec.runtime)
    folder = coordinator.home.job(id)
    for digest in submission.spec.blobs():
        await coordinator.inbox.deliver(context.caller.id, digest, folder.blobs)
    if isinstance(submission.spec, ReplicatedSpec):
        await _take_earlier_files(context, id, submission.spec)
    await asyncio.to_thread(job_secrets.keep, folder, submission, masked.spec)


async def _resume_elastic(context: RequestContext, request: str, submission: Submission, masked: Submission) -> JobInfo:
    """Queue an elastic job again, under its id and with its files. One that still runs, unchanged, is left alone."""
    assert submission.resume
    assert isinstance(masked.spec, ElasticSpec)
    coordinator, scheduler, id = context.coordinator, context.coordinator.scheduler, submission.resume.job or ""
    if _is_ending(context, id):
        await scheduler.await_end(id, coordinator.timeouts.cancel)
    async with scheduler.resuming:
        job, progress = await find_job(context, id), await coordinator.db.run(jobs.progress_of, id)
        if not isinstance(job.spec, ElasticSpec):
            raise Conflict(f"job {id} is not an elastic job. To start anew, leave out --resume")
        if any(reopening.request == request for reopening in progress.reopenings):
            return job
        if job.state in UNFINISHED:
            _check_is_running_as_asked(context, job, submission)
            return job
        if (masked_spec(job.spec).out or "").rstrip("/") != (masked.spec.out or "").rstrip("/"):
            raise Conflict(f"the files of job {id} are elsewhere; resume it with the --out that it had")
        await scheduler.await_cleared(id)
        await _prepare(context, id, submission, masked)
        await coordinator.archive.drop(id, submission.resume.outdated)
        job, progress = await coordinator.db.run(jobs.reopen, id, request, masked, context.caller.actor)
        await scheduler.readmit(job, progress)
        return job


def _is_ending(context: RequestContext, id: str) -> bool:
    gang = context.coordinator.scheduler.schedule.gangs.get(id)
    return not gang or bool(gang.progress.verdict and gang.progress.verdict.state not in UNFINISHED)


def _check_is_running_as_asked(context: RequestContext, job: JobInfo, submission: Submission) -> None:
    """Following a job that differs from the one asked for would pass for a resume with the changes."""
    if _is_ending(context, job.id):
        raise HTTPException(503, f"job {job.id} is still stopping")
    spec = job_secrets.real_spec(context.coordinator.home.job(job.id), job.spec)
    theirs = spec.model_dump(exclude=_OF_ONE_SUBMISSION) | job.scheduling.model_dump(exclude={"start_time"})
    asked = submission.spec.model_dump(exclude=_OF_ONE_SUBMISSION) | submission.scheduling.model_dump()
    changed = [name for name, value in theirs.items() if asked[name] != value]
    if changed:
        raise Conflict(
            f"job {job.id} is still {job.state}, and differs from this command in {sample(changed)}. "
            f"`covey logs -f {job.id}` follows it; to resume it with the changes, first run `covey cancel {job.id}`"
        )


def _has_spec(context: RequestContext, job: JobInfo, submission: Submission) -> bool:
    return job_secrets.real_spec(context.coordinator.home.job(job.id), job.spec) == submission.spec


def _check_out_is_free(context: RequestContext, submission: Submission) -> None:
    """Refuse an `out` URL that a job which has not ended is to write to, and may not have written to yet."""
    spec, group = submission.spec, submission.scheduling.group
    if isinstance(spec, FederatedSpec) or not spec.out or spec.resume:
        return
    for gang in context.coordinator.scheduler.schedule.gangs.values():
        theirs = "" if isinstance(gang.job.spec, FederatedSpec) else gang.job.spec.out or ""
        takes_turns = group and group == gang.rules.group
        if theirs.rstrip("/") == spec.out.rstrip("/") and gang.id != submission.id and not takes_turns:
            raise HTTPException(409, f"job {gang.id} writes to that `out` and has not ended; choose another --out")


async def _take_earlier_files(context: RequestContext, id: str, spec: ReplicatedSpec) -> None:
    """Make the files that a job goes on from its own, as if an earlier attempt had saved them."""
    if not spec.earlier_files:
        return
    coordinator = context.coordinator
    blobs = coordinator.home.job(id).blobs
    await coordinator.inbox.deliver(context.caller.id, spec.earlier_files, blobs)
    bundle = blobs.path(spec.earlier_files)
    try:
        await coordinator.archive.begin_with(id, bundle, Writer(spec.replica_names()[0]))
    except (UsageError, TooManyFiles) as error:
        raise HTTPException(422, str(error)) from None
    finally:
        if spec.earlier_files not in spec.blobs():
            bundle.unlink(missing_ok=True)


async def _to_resume(context: RequestContext, submission: Submission) -> JobInfo | None:
    """The last job of the run that a submission asks to go on with."""
    if not submission.resume:
        return None
    db = context.coordinator.db
    id = submission.resume.job or await db.run(jobs.latest_named, submission.name, context.caller.actor)
    if not id:
        return None
    last = await db.run(jobs.last_of_run, id)
    if last:
        return last
    raise Conflict(f"this coordinator has no job {id} to resume; name the one that ran it, or choose another --out")


async def find_job(context: RequestContext, id: str) -> JobInfo:
    """Read a job from the database, or answer 404."""
    job = await context.coordinator.db.run(jobs.find, id)
    if job:
        return job
    raise HTTPException(404, f"there is no job {id}; `covey jobs` lists them")
