"""What a node calls for a replica that it holds. One that has been given up for lost gets 410, and changes nothing."""

from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, HTTPException

from covey.coordinator.archive import TooManyFiles, as_outputs
from covey.coordinator.file_locks import LockHolder
from covey.coordinator.gate import Agent, Visit
from covey.coordinator.home import Home
from covey.coordinator.routes.blobs import Download
from covey.coordinator.scheduling.roster import Posting
from covey.core import logfile
from covey.core.errors import Damaged
from covey.protocol.fields import Digest, Offset
from covey.protocol.messages import Output
from covey.protocol.replicas import (
    Address,
    Exit,
    FileChanges,
    FileLock,
    Generation,
    Launch,
    LauncherReport,
    LogPiece,
    Peer,
    ReplicaId,
)
from covey.protocol.states import MAX_LOG_BYTES, POLL_SECONDS
from covey.protocol.stored_files import Writer

router = APIRouter(prefix="/v1/agent/replicas/{id}", tags=["agent"])


def launch_order(home: Home, posting: Posting, max_upload: int) -> Launch:
    """The order for a node to prepare a replica."""
    folder, replica = home.job(posting.job), posting.replica
    try:
        secrets, damage = folder.read_secrets(posting.spec.secrets), None
    except Damaged as error:
        secrets, damage = {}, str(error)
    return Launch(
        id=posting.id,
        job=posting.job,
        spec=posting.spec,
        secrets=secrets,
        rank=posting.rank,
        attempt=replica.attempt,
        gpus=replica.gpus,
        port=replica.port if replica.findable else None,
        delay=replica.delay,
        grace=posting.grace,
        memory=replica.memory,
        log_offset=_size(folder.log_of(posting.name)),
        max_upload=max_upload,
        has_run=posting.progress.ran > 0,
        damage=damage,
    )


@router.post("/ready")
async def ready(visit: Agent, id: ReplicaId, address: Address) -> list[Peer] | None:
    """It may start once this gives all the job's replicas, by rank. Ask again after a null."""
    scheduler = visit.coordinator.scheduler
    scheduler.schedule.ready(_posting(visit, id), address, scheduler.now())
    await scheduler.save()
    if not ((posting := _posting(visit, id)).peers() or posting.halting):
        await visit.coordinator.board.bells[visit.caller.name].wait(POLL_SECONDS)
    return _posting(visit, id).peers()


@router.post("/report", status_code=204)
async def report(visit: Agent, id: ReplicaId, report: LauncherReport) -> None:
    """From an elastic job's launcher: where it stands, and how the job is doing."""
    scheduler = visit.coordinator.scheduler
    scheduler.schedule.hear(_posting(visit, id), report, scheduler.now())
    await scheduler.save()


@router.get("/generation")
async def generation(visit: Agent, id: ReplicaId, after: Offset = 0) -> Generation | None:
    """An elastic job's latest, if its number is above `after`. Ask again after a null."""

    def newer() -> Generation | None:
        company = _posting(visit, id).progress.company
        if company and company.generation and company.generation.number > after:
            return company.generation.model_copy(update={"record": company.record})
        return None

    if not newer():
        await visit.coordinator.board.bells[visit.caller.name].wait(POLL_SECONDS)
    return newer()


@router.post("/log", status_code=204)
async def log(visit: Agent, id: ReplicaId, piece: LogPiece) -> None:
    posting = _posting(visit, id)
    folder, data = visit.coordinator.home.job(posting.job), piece.text.encode(errors="replace")
    size = _size(path := folder.log_of(posting.name))
    if size < MAX_LOG_BYTES and (data := data[max(size - piece.offset, 0) :]):
        if size + len(data) >= MAX_LOG_BYTES:
            data += b"\n[the log has reached its limit of 1 GiB, and the rest is left out]\n"
        lines = data.removesuffix(b"\n").split(b"\n")
        marked = b"".join(b"[%s] %s\n" % (posting.name.encode(), line) for line in lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The whole job's log comes first, so that a crash in between repeats lines there rather than loses them.
        logfile.append_whole({folder.log: marked if len(posting.progress.replicas) > 1 else data, path: data})


@router.post("/exit", status_code=204)
async def exit(visit: Agent, id: ReplicaId, exit: Exit) -> None:
    """None of its processes is left, and its log and files have been delivered."""
    scheduler = visit.coordinator.scheduler
    scheduler.schedule.ended(_posting(visit, id), exit, scheduler.now())
    await scheduler.save()


@router.get("/blobs/{digest}", response_class=Download)
async def blob(visit: Agent, id: ReplicaId, digest: Digest) -> Download:
    """The job's code, one of its inputs, or one of its files."""
    coordinator, posting = visit.coordinator, _posting(visit, id)
    is_sent = digest in posting.spec.blobs()
    path = (coordinator.home.job(posting.job).blobs if is_sent else coordinator.archive.blobs(posting.job)).path(digest)
    if not path.exists():
        raise HTTPException(404, "this job has no such blob")
    return Download(path, media_type=Download.media_type)


@router.put("/blobs/{digest}", status_code=204)
async def hand_in(visit: Agent, id: ReplicaId, digest: Digest) -> None:
    """Move an upload among the job's blobs, ready to be given a name."""
    coordinator = visit.coordinator
    await coordinator.inbox.deliver(visit.caller.id, digest, coordinator.archive.blobs(_posting(visit, id).job))
    coordinator.inbox.discard(visit.caller.id, digest)


@router.get("/files")
async def files(visit: Agent, id: ReplicaId) -> list[Output]:
    """What the job has saved so far."""
    return as_outputs(await visit.coordinator.archive.index(_posting(visit, id).job))


@router.patch("/files", status_code=204)
async def change_files(visit: Agent, id: ReplicaId, message: FileChanges) -> None:
    """All at once, and durably."""
    changes = {name: one.change() for name, one in message.files.items()}
    try:
        await visit.coordinator.archive.change(
            _posting(visit, id).job, changes, Writer(message.replica, message.yields)
        )
    except TooManyFiles as error:
        raise HTTPException(413, str(error)) from None


@router.put("/file-locks")
async def lock_files(visit: Agent, id: ReplicaId, lock: FileLock) -> bool:
    """Whether it may now save these files to the job's `out` URL. Ask again after a false."""
    coordinator, holder = visit.coordinator, LockHolder(visit.caller.name, id, lock.holder)

    def is_live(other: LockHolder) -> bool:
        return other.replica in coordinator.scheduler.roster.of_node(other.node)

    return coordinator.archive.locks.take(_posting(visit, id).job, holder, lock.names, is_live)


def _posting(visit: Visit, id: str) -> Posting:
    if posting := visit.coordinator.scheduler.roster.of_node(visit.caller.name).get(id):
        return posting
    raise HTTPException(410, "this node is not to hold that replica")


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
