"""What happened, and who did it. An event is written in the transaction that it tells of."""

from pydantic import TypeAdapter
from sqlalchemy import Connection, select

from covey.coordinator.store.tables import events, jobs, now
from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import hide_urls
from covey.protocol.masked_specs import AnySpec, secrets_of_spec
from covey.protocol.messages import Event
from covey.protocol.specs import Spec

_SPEC: TypeAdapter[AnySpec] = TypeAdapter(Spec)


def record(db: Connection, type: str, message: str, *, job: str | None = None, actor: str | None = None) -> None:
    """Add an event."""
    db.execute(events.insert().values(time=now(), job=job, type=type, actor=actor, message=storable(message)))


def listed(db: Connection, job: str | None, after: int, limit: int) -> list[Event]:
    """One job's events, or all, without secrets."""
    query = events.select().where(events.c.id > after).order_by(events.c.id).limit(limit)
    found = [Event(**row) for row in db.execute(query.where(events.c.job == job) if job else query).mappings()]
    # Jobs that were stored by Covey's first release have their secrets in the spec, and may have them in events.
    specs = db.execute(select(jobs.c.id, jobs.c.spec).where(jobs.c.id.in_({event.job for event in found})))
    redactors = {id: Redactor(secrets_of_spec(_SPEC.validate_python(spec))) for id, spec in specs}
    for event in found:
        event.message = hide_urls(redactors[event.job].whole(event.message) if event.job else event.message)
    return found


def storable(text: str) -> str:
    """The text with any NUL escaped, as PostgreSQL takes none."""
    return text.replace("\0", "\\0")
