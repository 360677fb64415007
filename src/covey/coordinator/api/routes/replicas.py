"""The routes that a node calls for a replica. One that has been given up for lost gets 410, and changes nothing."""

from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, HTTPException

from covey.coordinator.api.gate import Agent, RequestContext
from covey.coordinator.api.routes.blobs import Download
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.job_files import job_secrets
from covey.coordinator.job_files.archive import TooManyFiles, as_outputs
from covey.coordinator.job_files.file_locks import LockHolder
from covey.coordinator.scheduling.assignments import ReplicaAssignment
from covey.core.errors import Damaged
from covey.core.storage import logfile
from covey.protocol import rank_output
from covey.protocol.fields import Digest, Offset
from covey.protocol.messages import Output
from covey.protocol.replicas import (
    Address,
    FileChanges,
    FileLock,
    Generation,
    LauncherReport,
    LaunchOrder,
    LogPiece,
    NodeStacks,
    Peer,
    ReplicaExit,
    ReplicaId,
)
from covey.protocol.specs import ElasticSpec
from covey.protocol.states import MAX_LOG_BYTES
from covey.protocol.stored_files import Writer

router = APIRouter(prefix="/v1/agent/replicas/{id}", tags=["agent"])


def launch_order(home: CoordinatorFolder, assignment: ReplicaAssignment, max_upload: int) -> LaunchOrder:
    """The order for a node to prepare a replica."""
    folder, replica = home.job(assignment.job), assignment.replica
    try:
        secrets, damage = folder.read_secrets(assignment.spec.secrets), None
        spec = job_secrets.real_spec(folder, assignment.spec)
    except Damaged as error:
        spec, secrets, damage = assignment.spec, {}, str(error)
    return LaunchOrder(
        id=assignment.id,
        job=assignment.job,
        spec=spec,
        secrets=secrets,
        rank=assignment.rank,
        attempt=replica.attempt,
        gpus=replica.gpus,
        port=replica.port if replica.findable else None,
        delay=replica.delay,
        grace=assignment.grace,
        memory=replica.memory,
        log_offset=_size(folder.log_of(assignment.name)),
        max_upload=max_upload,
        has_run=assignment.progress.ran > 0,
        resumes=len(assignment.progress.reopenings),
        damage=damage,
    )


@router.post("/ready")
async def ready(context: Agent, id: ReplicaId, address: Address) -> list[Peer] | None:
    """Say that a replica is prepared.

    It may start once this returns all the job's replicas; after a null, ask again.
    """
    scheduler = context.coordinator.scheduler
    scheduler.schedule.ready(_assignment(context, id), address, scheduler.now())
    await scheduler.save()
    assignment = _assignment(context, id)
    if not (assignment.peers() or assignment.halting):
        await context.coordinator.open_exchanges.notifiers[context.caller.name].wait(context.coordinator.timeouts.poll)
    return _assignment(context, id).peers()


@router.post("/report", status_code=204)
async def report(context: Agent, id: ReplicaId, report: LauncherReport) -> None:
    """Pass on a report of an elastic job's launcher: which generation it is done with, and how the job is doing."""
    scheduler = context.coordinator.scheduler
    scheduler.schedule.hear(_assignment(context, id), report, scheduler.now())
    await scheduler.save()


@router.get("/generation")
async def generation(context: Agent, id: ReplicaId, after: Offset = 0) -> Generation | None:
    """Wait for an elastic job's generation with a number above `after`. After a null, ask again."""

    def newer() -> Generation | None:
        elastic = _assignment(context, id).progress.company
        if elastic and elastic.generation and elastic.generation.number > after:
            return elastic.generation.model_copy(update={"record": elastic.record})
        return None

    if not newer():
        await context.coordinator.open_exchanges.notifiers[context.caller.name].wait(context.coordinator.timeouts.poll)
    return newer()


@router.post("/log", status_code=204)
async def log(context: Agent, id: ReplicaId, piece: LogPiece) -> None:
    """Append to a replica's log, to its job's, and to those of an elastic job's ranks."""
    assignment = _assignment(context, id)
    folder, data = context.coordinator.home.job(assignment.job), piece.text.encode(errors="replace")
    path = folder.log_of(assignment.name)
    size = _size(path)
    data = data[max(size - piece.offset, 0) :]
    if size < MAX_LOG_BYTES and data:
        if size + len(data) >= MAX_LOG_BYTES:
            data += b"\n[the log has reached its limit of 1 GiB, and the rest is left out]\n"
        shown, of_ranks = data, {}
        if isinstance(assignment.spec, ElasticSpec):
            text, most = data.decode(errors="replace"), assignment.spec.most_workers()
            shown = rank_output.without_records(text).encode()
            of_ranks = {
                folder.log_of_rank(at): own.encode() for at, own in rank_output.by_rank(text).items() if at < most
            }
        lines = shown.removesuffix(b"\n").split(b"\n") if shown else []
        marked = b"".join(b"[%s] %s\n" % (assignment.name.encode(), line) for line in lines)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The whole job's log comes first, so that a crash in between repeats lines there rather than loses them.
        logfile.append_whole(
            {folder.log: marked if len(assignment.progress.replicas) > 1 else shown, **of_ranks, path: data}
        )


@router.post("/stacks", status_code=204)
async def stacks(context: Agent, id: ReplicaId, answer: NodeStacks) -> None:
    """Say where a launcher's workers are, to those who are waiting to hear it."""
    context.coordinator.stack_requests.hear(_assignment(context, id).id, answer.ranks or [])


@router.post("/exit", status_code=204)
async def exit(context: Agent, id: ReplicaId, exit: ReplicaExit) -> None:
    """Say that a replica has ended: none of its processes is left, and its log and files have been delivered."""
    scheduler = context.coordinator.scheduler
    scheduler.schedule.ended(_assignment(context, id), exit, scheduler.now())
    await scheduler.save()


@router.get("/blobs/{digest}", response_class=Download)
async def blob(context: Agent, id: ReplicaId, digest: Digest) -> Download:
    """Fetch the job's code, one of its inputs, or one of its files."""
    coordinator, assignment = context.coordinator, _assignment(context, id)
    is_sent = digest in assignment.spec.blobs()
    path = (coordinator.home.job(assignment.job).blobs if is_sent else coordinator.archive.blobs(assignment.job)).path(
        digest
    )
    if not path.exists():
        raise HTTPException(404, "this job has no such blob")
    return Download(path, media_type=Download.media_type)


@router.put("/blobs/{digest}", status_code=204)
async def hand_in(context: Agent, id: ReplicaId, digest: Digest) -> None:
    """Move an upload among the job's blobs, ready to be given a name."""
    coordinator = context.coordinator
    await coordinator.inbox.deliver(context.caller.id, digest, coordinator.archive.blobs(_assignment(context, id).job))
    coordinator.inbox.discard(context.caller.id, digest)


@router.get("/files")
async def files(context: Agent, id: ReplicaId) -> list[Output]:
    """List what the job has saved so far."""
    return as_outputs(await context.coordinator.archive.index(_assignment(context, id).job))


@router.patch("/files", status_code=204)
async def change_files(context: Agent, id: ReplicaId, message: FileChanges) -> None:
    """Add, replace and delete files of the job, all at once and durably."""
    changes = {name: one.change() for name, one in message.files.items()}
    try:
        await context.coordinator.archive.change(
            _assignment(context, id).job, changes, Writer(message.replica, message.yields)
        )
    except TooManyFiles as error:
        raise HTTPException(413, str(error)) from None


@router.put("/file-locks")
async def lock_files(context: Agent, id: ReplicaId, lock: FileLock) -> bool:
    """Ask whether a replica may now save these files to the job's `out` URL. After a false, ask again."""
    coordinator, holder = context.coordinator, LockHolder(context.caller.name, id, lock.holder)

    def is_live(other: LockHolder) -> bool:
        return other.replica in coordinator.scheduler.assignments.of_node(other.node)

    return coordinator.archive.locks.take(_assignment(context, id).job, holder, lock.names, is_live)


def _assignment(context: RequestContext, id: str) -> ReplicaAssignment:
    assignment = context.coordinator.scheduler.assignments.of_node(context.caller.name).get(id)
    if assignment:
        return assignment
    raise HTTPException(410, "this node is not to hold that replica")


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
