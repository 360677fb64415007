"""Fetching what a job leaves: its log and its files."""

import asyncio
import codecs
import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import BinaryIO

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import RequestContext, Viewer
from covey.coordinator.api.routes.blobs import Download
from covey.coordinator.api.routes.jobs import find_job
from covey.coordinator.job_files import job_secrets
from covey.coordinator.job_files.archive import as_outputs, describe
from covey.coordinator.store import jobs
from covey.core.errors import counted, sample
from covey.core.secrets.redaction import Redactor
from covey.protocol import rank_output
from covey.protocol.fields import Count, Digest, Id, Name, Offset
from covey.protocol.job_files import metrics_files
from covey.protocol.masked_specs import masked_spec
from covey.protocol.messages import JobInfo, Log, Output, PullDetails
from covey.protocol.specs import ElasticSpec, FederatedSpec
from covey.protocol.states import METRICS, REPORT, TIMELINE, UNFINISHED, Role
from covey.protocol.stored_files import is_working_file

router = APIRouter(prefix="/v1/jobs/{id}", tags=["jobs"])

_LOG_PAGE_BYTES = 1 << 20


@router.get("/log")
async def log(
    context: Viewer,
    id: Id,
    offset: Offset = 0,
    replica: Name | None = None,
    tail: Count | None = None,
    rank: Count | None = None,
) -> Log:
    """The output of the replicas, or of the server function and of tasks on nodes that share it.

    With `tail`, all but the last so many bytes are skipped. With `rank`, it is all that one rank of an elastic job has
    printed, over all restarts and nodes.
    """
    job, folder = await find_job(context, id), context.coordinator.home.job(id)
    names = job.spec.replica_names() if replica and not isinstance(job.spec, FederatedSpec) else []
    if replica and replica not in names:
        raise HTTPException(404, f"job {id} has no replica {replica!r}; it has {sample(names) or 'none'}")
    data, path = b"", folder.log_of(replica) if replica else folder.log
    if rank is not None:
        _check_rank(job, rank, replica)
        path = folder.log_of_rank(rank)
    with suppress(FileNotFoundError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        offset = offset if tail is None else max(offset, size - tail)
        data = _page(file, min(offset, size), Redactor(job_secrets.stored_in_the_clear(folder, job.spec)))
    finished = job.state not in UNFINISHED and len(data) < _LOG_PAGE_BYTES
    has_records = bool(replica) and isinstance(job.spec, ElasticSpec)
    if has_records and len(data) == _LOG_PAGE_BYTES:
        data = data[: data.rfind(b"\n") + 1] or data
    text, used = codecs.utf_8_decode(data, "replace", finished)  # never cuts a character in two
    return Log(text=rank_output.without_records(text) if has_records else text, offset=offset + used, finished=finished)


@router.get("/pull")
async def pull_details(context: Viewer, id: Id) -> PullDetails:
    """Give what `covey pull` needs and the job's description leaves out."""
    job, caller = await find_job(context, id), context.caller
    if isinstance(job.spec, FederatedSpec):
        return PullDetails(out=None, parameters=None)
    out = masked_spec(job.spec).out
    is_yours = caller.actor == job.submitter
    if caller.role is Role.ADMIN or is_yours:
        out = job_secrets.real_out(context.coordinator.home.job(id), job.spec)
    reopenings = (await context.coordinator.db.run(jobs.progress_of, id)).reopenings
    return PullDetails(
        out=out,
        parameters=None if caller.role is Role.VIEWER else job.spec.parameters,
        is_yours=is_yours,
        resumed=datetime.fromtimestamp(reopenings[-1].at, UTC) if reopenings else None,
    )


@router.get("/outputs")
async def outputs(context: Viewer, id: Id) -> list[Output]:
    """List a job's files, with the checksums that they were written with. Viewers see none of its working folder."""
    job, archive = await find_job(context, id), context.coordinator.archive
    if _is_recorded(context, job):
        found = await archive.index(id)
    else:
        found = await asyncio.to_thread(lambda: describe(context.coordinator.home.job(id).outputs()))
    return [output for output in as_outputs(found) if _may_see(context, job, output.name)]


@router.get("/outputs/{name:path}", response_class=Download)
async def output(context: Viewer, id: Id, name: str, digest: Digest | None = None) -> Download:
    """Fetch one of a job's files. With many files, it is quicker to say which `digest` the list gave."""
    job, archive = await find_job(context, id), context.coordinator.archive
    if not _may_see(context, job, name):
        raise HTTPException(403, "this file may hold private data, and needs the role submitter or admin")
    if isinstance(job.spec, FederatedSpec):
        path = context.coordinator.home.job(id).output(name)
    else:
        if name == METRICS and isinstance(job.spec, ElasticSpec):
            index = await archive.index(id)
            name = metrics_files.newest_among(sorted(index, key=lambda one: -(index[one].modified or 0))) or name
        file = await archive.find(id, name, digest)
        path = archive.blobs(id).path(file.digest) if file else None
    if not (path and path.exists()):
        raise HTTPException(404, f"job {id} has no output {name!r}")
    answer = Download(path, media_type=Download.media_type)
    answer.digest = digest if _is_recorded(context, job) else None
    return answer


def _check_rank(job: JobInfo, rank: int, replica: str | None) -> None:
    if not isinstance(job.spec, ElasticSpec):
        raise HTTPException(404, f"only an elastic job has a log for each rank, and job {job.id} is {job.kind}")
    if replica:
        raise HTTPException(422, "name a rank or a replica, not both")
    if rank >= job.spec.most_workers():
        most = counted(job.spec.most_workers(), "rank")
        raise HTTPException(404, f"job {job.id} has no rank {rank}; it has at most {most}, counted from 0")


def _page(log: BinaryIO, offset: int, redactor: Redactor) -> bytes:
    """Read a page of a log, masked. Only the first release's logs need that: later ones are masked when written."""
    before = offset - log.seek(max(offset - redactor.longest, 0))
    return redactor.blanked(log.read(before + _LOG_PAGE_BYTES + redactor.longest))[before : before + _LOG_PAGE_BYTES]


def _is_recorded(context: RequestContext, job: JobInfo) -> bool:
    """Whether the index lists the job's outputs. A federated job's are recorded only once it has ended."""
    has_ended = job.state not in UNFINISHED and context.coordinator.archive.has_index(job.id)
    return has_ended or not isinstance(job.spec, FederatedSpec)


def _may_see(context: RequestContext, job: JobInfo, name: str) -> bool:
    """A server function starts in the run's folder, so the sub-folders there may hold data that it has fetched.

    The first release wrote secret settings into a run's report and timeline.
    """
    if context.caller.role is not Role.VIEWER:
        return True
    if not isinstance(job.spec, FederatedSpec):
        return not is_working_file(name)
    if name in (REPORT, TIMELINE):
        return not job_secrets.stored_in_the_clear(context.coordinator.home.job(job.id), job.spec)
    return "/" not in name
