"""Uploads, which can be resumed, and what downloads have in common."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from covey.coordinator.api.connection import whole_stream
from covey.coordinator.api.gate import Uploader, too_large
from covey.coordinator.coordinator import Coordinator
from covey.coordinator.devices.population import OVER
from covey.core.storage.blobs import DamagedBlob, digest_of, is_digest
from covey.protocol.client.transfers import VERIFY_HEADER
from covey.protocol.fields import Digest, Offset
from covey.protocol.messages import Upload
from covey.protocol.states import JobState, Role

router = APIRouter(prefix="/v1/uploads", tags=["uploads"])
logger = logging.getLogger("covey")

_NOT_YET = "the job's server process has yet to write that blob again"


class Download(FileResponse):
    """A response that sends a file. It honours `Range`, and is never shown as a page, whatever the file's name.

    A caller that has got the wrong bytes asks again with `VERIFY_HEADER`, and hears if our copy is damaged. A blob is
    checked against its name. For any other file, set `digest` to the one that it was written with.
    """

    digest: str | None = None
    chunk_size = 512 << 10
    media_type = "application/octet-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The file is opened before the answer begins, since a running job may delete it at any moment."""
        try:
            fd = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise HTTPException(404, "this file has just been replaced or deleted") from None
        try:
            stored, self.path = Path(self.path), f"/dev/fd/{fd}"
            if VERIFY_HEADER in Headers(scope=scope):
                await self._verify(stored)
            await super().__call__(scope, receive, send)
        finally:
            os.close(fd)

    async def _verify(self, stored: Path) -> None:
        digest = self.digest or stored.name
        if is_digest(digest) and (await asyncio.to_thread(digest_of, Path(self.path)))[0] != digest:
            logger.warning("%s is damaged: it no longer has the SHA-256 that it was stored with", stored)
            raise DamagedBlob(f"the coordinator's copy of {stored.name} is damaged")


class TaskDownload(Download):
    """A response that sends the code or the arguments of a federated job's task.

    The job's server process can make the arguments again, and does when it starts. The code has no other copy here.
    `later` is the status that tells the caller to come back for arguments that have yet to be made again.
    """

    def __init__(self, coordinator: Coordinator, job: str, digest: str, later: int) -> None:
        self._coordinator, self._job, self._later = coordinator, job, later
        path = coordinator.home.job(job).blobs.path(digest)
        if not path.exists():
            self._fail_job_if_bundle(path, "missing")
            self._have_made_again(digest, "missing")
            raise HTTPException(later, _NOT_YET)
        super().__init__(path, media_type=self.media_type)

    async def _verify(self, stored: Path) -> None:
        try:
            await super()._verify(stored)
        except DamagedBlob:
            self._fail_job_if_bundle(stored, "damaged")
            if self._job not in self._coordinator.server_processes.active:
                raise
            if stored.exists() and stored.samefile(self.path):  # or another node has found it first
                stored.unlink()
                self._have_made_again(stored.name, "damaged")
            raise HTTPException(self._later, _NOT_YET) from None

    def _have_made_again(self, digest: str, fault: str) -> None:
        """Restart the server process that has made these arguments. A later one will make what it needs anyway."""
        active = self._coordinator.server_processes.active.get(self._job)
        if active and active.server_process and digest in active.server_process.written:
            active.server_process.written.clear()
            line = f"the blob {digest} was {fault}; the server function resumes, to make it again"
            self._coordinator.home.job(self._job).append_log("coordinator", line)
            active.server_process.process.stop()

    def _fail_job_if_bundle(self, path: Path, fault: str) -> None:
        scheduler = self._coordinator.scheduler
        gang = scheduler.schedule.gangs.get(self._job)
        if gang and path.name in gang.job.spec.blobs():
            reason = f"the app's bundle {path} is {fault}; submit the job again"
            gang.conclude(JobState.FAILED, reason)
            scheduler.wake()
            raise HTTPException(503, reason)  # the caller's task ends with the job


@router.get("/{digest}")
async def upload_status(context: Uploader, digest: Digest) -> Upload:
    """How much of your upload with this SHA-256 has arrived."""
    await context.coordinator.inbox.drop_if_damaged(context.caller.id, digest)
    return await context.coordinator.inbox.status(context.caller.id, digest)


@router.put("/{digest}", status_code=204)
async def upload(context: Uploader, request: Request, digest: Digest, offset: Offset = 0) -> None:
    """Send the rest of a blob, from `offset`. It waits an hour for a job or a report to name it."""
    coordinator, caller = context.coordinator, context.caller
    spares = None
    if caller.role is Role.AGENT:
        task = next(iter(coordinator.open_exchanges.tasks_of(caller.name).values()), None)
        if task:
            spares = coordinator.home.job(task.job).blobs
        elif not coordinator.scheduler.assignments.of_node(caller.name):
            raise HTTPException(409, "this node has no task to upload for")
    if caller.role is Role.DEVICE and not coordinator.dispatch.has_seat(caller.name):
        raise HTTPException(410, OVER)

    tasks = coordinator.open_exchanges.tasks_of(caller.name).values() if caller.role is Role.AGENT else ()
    secret_jobs = {task.job for task in tasks if task.call.is_secret}
    if caller.role is Role.DEVICE:
        secret_jobs = coordinator.dispatch.secret_jobs_of(caller.name)

    async def pieces() -> AsyncIterator[bytes]:
        size = offset  # the gate has seen only this request's share
        async for piece in whole_stream(request):
            size += len(piece)
            if size > coordinator.max_upload:
                raise too_large(coordinator.max_upload)
            coordinator.counters["uploaded_bytes"] += 0 if secret_jobs else len(piece)
            yield piece

    with coordinator.inbox.receiving_update(secret_jobs, caller.id, digest):
        await coordinator.inbox.receive(caller.id, digest, offset, pieces(), spares)
