"""Fetching what a job leaves: its log and its files."""

import asyncio
import codecs
import os
from contextlib import suppress

from fastapi import APIRouter, HTTPException

from covey.coordinator.archive import as_outputs, describe
from covey.coordinator.gate import Viewer, Visit
from covey.coordinator.routes.blobs import Download
from covey.coordinator.routes.jobs import find_job
from covey.core.errors import sample
from covey.protocol.fields import Count, Digest, Id, Name, Offset
from covey.protocol.messages import Job, Log, Output
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import UNFINISHED, Role
from covey.protocol.stored_files import is_working_file

router = APIRouter(prefix="/v1/jobs/{id}", tags=["jobs"])

_LOG_PAGE_BYTES = 1 << 20


@router.get("/log")
async def log(visit: Viewer, id: Id, offset: Offset = 0, replica: Name | None = None, tail: Count | None = None) -> Log:
    """The output of the replicas, or of the server function and of tasks on nodes that share it.

    With `tail`, all but the last so many bytes are skipped.
    """
    job, folder = await find_job(visit, id), visit.coordinator.home.job(id)
    if replica and replica not in (names := [] if isinstance(job.spec, FederatedSpec) else job.spec.replica_names()):
        raise HTTPException(404, f"job {id} has no replica {replica!r}; it has {sample(names) or 'none'}")
    data = b""
    with suppress(FileNotFoundError), (folder.log_of(replica) if replica else folder.log).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        offset = offset if tail is None else max(offset, size - tail)
        file.seek(min(offset, size))
        data = file.read(_LOG_PAGE_BYTES)
    finished = job.state not in UNFINISHED and len(data) < _LOG_PAGE_BYTES
    text, used = codecs.utf_8_decode(data, "replace", finished)  # never cuts a character in two
    return Log(text=text, offset=offset + used, finished=finished)


@router.get("/outputs")
async def outputs(visit: Viewer, id: Id) -> list[Output]:
    """With the checksums that they were written with. Those from the job's working folder are not for viewers."""
    job, archive = await find_job(visit, id), visit.coordinator.archive
    if _is_recorded(visit, job):
        found = await archive.index(id)
    else:
        found = await asyncio.to_thread(lambda: describe(visit.coordinator.home.job(id).outputs()))
    return [output for output in as_outputs(found) if _may_see(visit, job, output.name)]


@router.get("/outputs/{name:path}", response_class=Download)
async def output(visit: Viewer, id: Id, name: str, digest: Digest | None = None) -> Download:
    """With many files, it is quicker to say which `digest` the list gave."""
    job, archive = await find_job(visit, id), visit.coordinator.archive
    if not _may_see(visit, job, name):
        raise HTTPException(403, "the files from a job's working folder need the role submitter or admin")
    if isinstance(job.spec, FederatedSpec):
        path = visit.coordinator.home.job(id).output(name)
    else:
        file = await archive.find(id, name, digest)
        path = archive.blobs(id).path(file.digest) if file else None
    if not (path and path.exists()):
        raise HTTPException(404, f"job {id} has no output {name!r}")
    answer = Download(path, media_type=Download.media_type)
    answer.digest = digest if _is_recorded(visit, job) else None
    return answer


def _is_recorded(visit: Visit, job: Job) -> bool:
    """Whether the index lists the job's outputs. A federated job's are recorded only once it has ended."""
    has_ended = job.state not in UNFINISHED and visit.coordinator.archive.has_index(job.id)
    return has_ended or not isinstance(job.spec, FederatedSpec)


def _may_see(visit: Visit, job: Job, name: str) -> bool:
    """A server function starts in the run's folder, so the sub-folders there may hold data that it has fetched."""
    is_private = "/" in name if isinstance(job.spec, FederatedSpec) else is_working_file(name)
    return visit.caller.role is not Role.VIEWER or not is_private
