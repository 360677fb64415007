"""Jobs of every kind, and their leases. A job that has ended changes no more, unless `reopen` resumes it."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from covey.coordinator.scheduling.progress import ElasticProgress, JobChange, JobProgress, Reopening, ReplicaPhase
from covey.coordinator.scheduling.reopening import reopened
from covey.coordinator.store import events
from covey.coordinator.store.database import Conflict
from covey.coordinator.store.tables import exchanges, jobs, now
from covey.protocol.messages import JobInfo, ReplicaStatus, Resumption
from covey.protocol.specs import ElasticSpec, ReplicatedSpec
from covey.protocol.states import UNFINISHED, JobKind, JobState
from covey.protocol.submission import Submission
from covey.protocol.training import TrainingRecord

_FEDERATED = jobs.c.kind == JobKind.FEDERATED
_HELD = sa.select(jobs.c.state).where(jobs.c.id == sa.bindparam("job"), jobs.c.lease == sa.bindparam("hash"))


def add(db: Connection, id: str, submission: Submission, by: str, resumption: Resumption | None = None) -> JobInfo:
    """Add a queued job. A repeat returns the same job, and another job with that id raises `Conflict`."""
    earlier = find(db, id)
    if earlier:
        if (earlier.submitter, earlier.spec, earlier.scheduling) != (by, submission.spec, submission.scheduling):
            raise Conflict(f"there is another job {id}")
        return earlier
    fields = submission.model_dump(mode="json", include={"name", "spec", "scheduling"})
    fields |= {"kind": submission.spec.kind, "submitter": by}
    if resumption:
        last = last_of_run(db, resumption.jobs[-1])
        if last and last.id != resumption.jobs[-1]:
            raise Conflict(f"job {last.id} has just resumed that run")
        fields["progress"] = JobProgress(resumption=resumption).model_dump(mode="json")
    db.execute(jobs.insert().values(id=id, state=JobState.QUEUED, submitted=now(), attempts=0, nodes=[], **fields))
    events.record(db, "submitted", submission.name, job=id, actor=by)
    if resumption:
        events.record(db, "resumed", f"by job {id}", job=resumption.jobs[-1], actor=by)
    return _get(db, id)


def reopen(db: Connection, id: str, request: str, submission: Submission, by: str) -> tuple[JobInfo, JobProgress]:
    """Queue an elastic job that has ended again, as the submission describes it. `request` is the submission's id."""
    job, moment = _get(db, id), now()
    assert job.ended
    assert isinstance(job.spec, ElasticSpec)
    assert isinstance(submission.spec, ElasticSpec)
    latest = db.execute(sa.select(sa.func.max(jobs.c.number))).scalar_one()
    reopening = Reopening(request=request, at=moment.timestamp(), behind=latest, attempts=job.attempts)
    pause = max((moment - job.ended).total_seconds(), 0)
    progress = reopened(progress_of(db, id), job.spec, submission.spec, reopening, pause)
    fields = submission.model_dump(mode="json", include={"name", "spec", "scheduling"})
    fields |= {"submitter": by, "progress": progress.model_dump(mode="json")}
    db.execute(jobs.update().where(jobs.c.id == id).values(state=JobState.QUEUED, reason=None, ended=None, **fields))
    events.record(db, "resumed", f"after it had ended as {job.state}", job=id, actor=by)
    return _get(db, id), progress


def progress_of(db: Connection, id: str) -> JobProgress:
    """The stored progress of a job."""
    return JobProgress(**db.execute(sa.select(jobs.c.progress).where(jobs.c.id == id)).scalar_one())


def resumable(db: Connection, out: str) -> JobInfo | None:
    """The latest job that has written to the URL `out`, if that is an elastic job."""
    wanted = jobs.c.spec["out"].as_string().in_([out.rstrip("/"), f"{out.rstrip('/')}/"])
    row = db.execute(jobs.select().where(wanted).order_by(jobs.c.number.desc()).limit(1)).mappings().first()
    job = _read(row) if row else None
    return job if job and isinstance(job.spec, ElasticSpec) else None


def find(db: Connection, id: str) -> JobInfo | None:
    """The job with this id, if there is one."""
    row = db.execute(jobs.select().where(jobs.c.id == id)).mappings().first()
    return _read(row) if row else None


def newest(
    db: Connection,
    limit: int,
    before: str | None = None,
    states: Collection[JobState] = (),
    kind: JobKind | None = None,
    search: str | None = None,
) -> list[JobInfo]:
    """The jobs that match, newest first. `search` is a part of a name, or an id."""
    query = jobs.select().order_by(jobs.c.number.desc()).limit(limit)
    if states:
        query = query.where(jobs.c.state.in_(states))
    if kind:
        query = query.where(jobs.c.kind == kind)
    if search:
        query = query.where(jobs.c.name.icontains(search, autoescape=True) | (jobs.c.id == search))
    if before:
        query = query.where(jobs.c.number < sa.select(jobs.c.number).where(jobs.c.id == before).scalar_subquery())
    return [_read(row) for row in db.execute(query).mappings()]


def latest_named(db: Connection, name: str, by: str) -> str | None:
    """The id of a submitter's latest federated job of that name."""
    query = sa.select(jobs.c.id).where(_FEDERATED, jobs.c.name == name, jobs.c.submitter == by)
    return db.execute(query.order_by(jobs.c.number.desc()).limit(1)).scalar()


def last_of_run(db: Connection, id: str) -> JobInfo | None:
    """The latest job that has resumed this one, directly or not, or else this one."""
    own = sa.select(jobs.c.number).where(jobs.c.id == id).scalar_subquery()
    later = sa.select(jobs.c.id, jobs.c.progress).where(_FEDERATED, jobs.c.number > own).order_by(jobs.c.number)
    successors = [row.id for row in db.execute(later) if id in _earlier_jobs(row.progress)]
    return find(db, successors[-1] if successors else id)


def runs_since(db: Connection, moment: datetime) -> set[str]:
    """The first job of each federated run that had not ended by then."""
    query = sa.select(jobs.c.id, jobs.c.progress).where(_FEDERATED, jobs.c.ended.is_(None) | (jobs.c.ended >= moment))
    return {[*_earlier_jobs(row.progress), row.id][0] for row in db.execute(query)}


def _earlier_jobs(progress: Mapping[str, Any]) -> list[str]:
    resumption = progress.get("resumption")
    return list(resumption["jobs"]) if resumption else []


def unfinished(db: Connection) -> list[tuple[JobInfo, JobProgress]]:
    """The jobs that have not ended, in the order in which they were submitted or last resumed."""

    def arrival(row: sa.RowMapping) -> tuple[int, float]:
        reopenings = row["progress"].get("reopenings")
        return (reopenings[-1]["behind"], reopenings[-1]["at"]) if reopenings else (row["number"], 0)

    rows = sorted(db.execute(jobs.select().where(jobs.c.state.in_(UNFINISHED))).mappings(), key=arrival)
    return [(_read(row), JobProgress(**row["progress"])) for row in rows]


def records(db: Connection, job: JobInfo, limit: int) -> list[TrainingRecord]:
    """The training records of an elastic job, and of the latest before it that had its name."""
    own = sa.select(jobs.c.number).where(jobs.c.id == job.id).scalar_subquery()
    query = jobs.select().where(jobs.c.kind == JobKind.ELASTIC, jobs.c.name == job.name, jobs.c.number <= own)
    rows = db.execute(query.order_by(jobs.c.number.desc()).limit(limit)).mappings()
    return [record for row in rows if (record := _read(row).training)]


def counts(db: Connection) -> dict[str, int]:
    """How many jobs are in each state."""
    return dict(db.execute(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)).all())


def lease(db: Connection, id: str, hash: str, nodes: list[str], why: str) -> JobInfo | None:
    """Give the job to a new server process, which takes it from any other. Its nodes are fixed by the first."""
    job = _get(db, id)
    if job.state not in UNFINISHED:
        return None
    first = {"state": JobState.STARTING, "nodes": nodes, "started": now()} if job.state is JobState.QUEUED else {}
    db.execute(jobs.update().where(jobs.c.id == id).values(lease=hash, attempts=job.attempts + 1, **first))
    events.record(db, "starting" if first else "restarted", why, job=id)
    return _get(db, id)


def check_lease(db: Connection, id: str, hash: str) -> None:
    """Raise `Conflict` unless this is the job's lease.

    Every write by a server process begins here. The first also marks the job as running.
    """
    state = db.execute(_HELD, {"job": id, "hash": hash}).scalar()
    if state is None:
        raise Conflict(f"the lease on job {id} is no longer yours")
    if state == JobState.STARTING:
        db.execute(jobs.update().where(jobs.c.id == id).values(state=JobState.RUNNING))
        events.record(db, JobState.RUNNING, "", job=id)


def end(db: Connection, id: str, state: JobState, reason: str | None, by: str | None = None) -> JobInfo:
    """End a job, unless it has ended already, and return it as it then is."""
    values = {"state": state, "reason": reason and events.storable(reason), "ended": now(), "lease": None}
    if db.execute(jobs.update().where(jobs.c.id == id, jobs.c.state.in_(UNFINISHED)).values(**values)).rowcount:
        db.execute(exchanges.delete().where(exchanges.c.job == id))
        events.record(db, state, reason or "", job=id, actor=by)
    return _get(db, id)


def apply(db: Connection, changes: Iterable[JobChange]) -> None:
    """Store the schedule's changes and their events."""
    for change in changes:
        values: dict[str, object] = {"progress": change.progress.model_dump(mode="json")}
        if change.progress.replicas:  # a federated job's state is written with its lease
            values |= {"attempts": change.attempts, "nodes": change.progress.nodes()}
            values["started"] = sa.func.coalesce(jobs.c.started, sa.literal(now(), jobs.c.started.type))
            values |= {"state": change.state} if change.state in UNFINISHED else {}
            values["reason"] = change.reason and events.storable(change.reason)
        if db.execute(
            jobs.update().where(jobs.c.id == change.job, jobs.c.state.in_(UNFINISHED)).values(values)
        ).rowcount:
            for type, message in change.events:
                events.record(db, type, message, job=change.job)
        if change.state not in UNFINISHED:
            end(db, change.job, change.state, change.reason, change.by)


def _read(row: sa.RowMapping) -> JobInfo:
    job = JobInfo(**row, resumption=row["progress"].get("resumption"), left_out=row["progress"].get("left_out", []))
    replicas = row["progress"].get("replicas")
    if isinstance(job.spec, ReplicatedSpec) and replicas:
        job.replicas = [
            ReplicaStatus(name=name, running=one["phase"] == ReplicaPhase.RUNNING, attempts=one["attempt"], **one)
            for name, one in zip(job.spec.replica_names(), replicas, strict=False)
        ]
    stored = row["progress"].get("company")
    if stored:
        elastic = ElasticProgress(**stored)
        job.generation, job.training = elastic.generation.number if elastic.generation else 0, elastic.record
    return job


def _get(db: Connection, id: str) -> JobInfo:
    job = find(db, id)
    assert job
    return job
