"""Enrolling devices, and reading what the batch writer has written of them."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from covey.coordinator.store import access, events
from covey.coordinator.store.tables import devices, funnels, members, now, openings, passes, seats, tallies, tokens
from covey.protocol.devices.messages import DeviceEnrolment, Funnel, PassRecord
from covey.protocol.phases import FUNNEL_STEPS
from covey.protocol.states import Role

_ENROLLED = sa.select(devices, tokens.c.hash).join(tokens).where(tokens.c.revoked.is_(None))


def enrol(db: Connection, enrolment: DeviceEnrolment, by: str) -> Row[Any]:
    """Add a device, and return its row with its credential's hash. A repeat changes nothing."""
    name = enrolment.name
    token = access.claim_name(db, name, enrolment.credential_hash, Role.DEVICE, by)
    if token:
        db.execute(devices.delete().where(devices.c.name == name))
        db.execute(passes.delete().where(passes.c.device == name))
        db.execute(
            devices.insert(), {"name": name, "token": token.id, "key": enrolment.key, "joined": now(), "passes": 0}
        )
        events.record(db, "device_joined", name, actor=by)
    return db.execute(_ENROLLED.where(devices.c.name == name)).one()


def enrolled(db: Connection) -> Sequence[Row[Any]]:
    """The rows of the devices that are not revoked, each with its credential's hash."""
    return db.execute(_ENROLLED).all()


def of_job(db: Connection, job: str) -> tuple[Sequence[Row[Any]], Sequence[Row[Any]], Sequence[Row[Any]]]:
    """A job's members, openings and seats, each in their order."""
    held = sa.select(seats).join(openings, openings.c.id == seats.c.opening).where(openings.c.job == job)
    return (
        db.execute(members.select().where(members.c.job == job).order_by(members.c.client)).all(),
        db.execute(openings.select().where(openings.c.job == job).order_by(openings.c.number)).all(),
        db.execute(held.order_by(seats.c.sequence)).all(),
    )


def sweep(db: Connection, running: Collection[str]) -> None:
    """Drop the openings that a crash has left behind their job."""
    db.execute(openings.delete().where(openings.c.job.not_in(running)))
    db.execute(seats.delete().where(seats.c.opening.not_in(sa.select(openings.c.id))))


def member(db: Connection, job: str, name: str) -> Row[Any] | None:
    """A device's row in a job, if it has one."""
    return db.execute(members.select().where(members.c.job == job, members.c.name == name)).first()


def passes_of(db: Connection, name: str) -> list[PassRecord]:
    """A device's latest passes, oldest first."""
    query = sa.select(passes.c.trace).where(passes.c.device == name).order_by(passes.c.number)
    return [PassRecord.model_validate_json(trace) for trace in db.execute(query).scalars()]


def funnels_of(db: Connection, job: str, offset: int, limit: int) -> list[Funnel]:
    """A page of a job's funnels, oldest first."""
    rows = db.execute(
        funnels.select().where(funnels.c.job == job).order_by(funnels.c.number).offset(offset).limit(limit)
    ).all()
    counts = defaultdict[str, dict[str, int]](dict)
    for opening, what, times in db.execute(tallies.select().where(tallies.c.opening.in_([r.opening for r in rows]))):
        counts[opening][what] = times
    return [
        Funnel(
            **json.loads(row.heading) | {step: counts[row.opening].get(step, 0) for step in FUNNEL_STEPS},
            lost={what: times for what, times in sorted(counts[row.opening].items()) if what not in FUNNEL_STEPS},
        )
        for row in rows
    ]
