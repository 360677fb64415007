"""The exchanges of a job's uncommitted round, with a task for each client.

They are kept until the round commits, so a server process that starts again finds the reports that nodes
have been thanked for. Statements are built once, since these run many times in each round.
"""

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from covey.coordinator.store import jobs
from covey.coordinator.store.tables import exchanges, tasks
from covey.protocol.messages import ExchangeRequest, SharedCall, TaskReport

_OF_EXCHANGE = tasks.c.exchange == sa.bindparam("of")
_UNANSWERED = tasks.c.report.is_(None)
_DROP_OTHER_COMMITS = exchanges.delete().where(
    exchanges.c.job == sa.bindparam("of"), exchanges.c.epoch.not_in(sa.bindparam("live", expanding=True))
)
_ADD_EXCHANGE, _ADD_TASKS = exchanges.insert(), tasks.insert()
_CLIENTS = sa.select(tasks.c.client).where(_OF_EXCHANGE)
_ANSWER = tasks.update().where(_OF_EXCHANGE, tasks.c.client == sa.bindparam("by"), _UNANSWERED)


class StoredExchange(NamedTuple):
    """An exchange as the database has it. Clients go by their index."""

    id: str
    call: SharedCall
    unanswered: dict[int, str | None]  # each client's version of state
    reports: dict[int, TaskReport]


def open_exchange(db: Connection, job: str, lease: str, id: str, request: ExchangeRequest) -> None:
    """Add the tasks that are not there yet, and drop those of rounds that have since committed."""
    jobs.check_lease(db, job, lease)
    call = request.call
    db.execute(_DROP_OTHER_COMMITS, {"of": job, "live": [call.epoch, *call.keeps]})
    present, cohort = set(db.execute(_CLIENTS, {"of": id}).scalars()), dict(request.cohort)
    if cohort and not present:
        db.execute(_ADD_EXCHANGE, {"id": id, "job": job, "epoch": call.epoch, "call": call.model_dump_json()})
    rows = [{"exchange": id, "client": c, "state": state} for c, state in cohort.items() if c not in present]
    if rows:
        db.execute(_ADD_TASKS, rows)


def close_exchange(db: Connection, job: str, lease: str, id: str) -> None:
    """Withdraw the tasks that have not been answered."""
    jobs.check_lease(db, job, lease)
    db.execute(tasks.delete().where(_OF_EXCHANGE, _UNANSWERED), {"of": id})
    if not db.execute(_CLIENTS, {"of": id}).first():
        db.execute(exchanges.delete().where(exchanges.c.id == id))


def drop_exchanges(db: Connection, job: str, lease: str, ids: list[str]) -> None:
    """Delete exchanges with their tasks and reports."""
    jobs.check_lease(db, job, lease)
    db.execute(exchanges.delete().where(exchanges.c.id.in_(ids)))


def answer(db: Connection, exchange: str, client: int, report: TaskReport) -> bool:
    """Keep a task's first report. Return False for a repeat, or for a task that has been withdrawn."""
    return bool(db.execute(_ANSWER, {"of": exchange, "by": client, "report": report.model_dump_json()}).rowcount)


def of_job(db: Connection, job: str) -> list[StoredExchange]:
    """A job's exchanges, to take up after a restart."""
    found = {
        row.id: StoredExchange(row.id, SharedCall.model_validate_json(row.call), {}, {})
        for row in db.execute(exchanges.select().where(exchanges.c.job == job))
    }
    for row in db.execute(sa.select(tasks).join(exchanges).where(exchanges.c.job == job)):
        if row.report is None:
            found[row.exchange].unanswered[row.client] = row.state
        else:
            found[row.exchange].reports[row.client] = TaskReport.model_validate_json(row.report)
    return list(found.values())
