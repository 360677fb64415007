"""The schema as it is now. Changing it takes a migration, and a test holds the two together."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import JSON, BigInteger, Boolean, Column, DateTime, ForeignKey, Integer, MetaData, String, Table, Text
from sqlalchemy.types import TypeDecorator


class UtcDateTime(TypeDecorator[datetime]):
    """A column of times, always in UTC. SQLite would lose the zone, and PostgreSQL would give its own."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Any) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def now() -> datetime:
    """The present time in UTC."""
    return datetime.now(UTC)


metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")

tokens = Table(
    "tokens",
    metadata,
    Column("id", String, primary_key=True),
    Column("hash", String, nullable=False, unique=True),
    Column("role", String, nullable=False),
    Column("name", String, nullable=False),
    Column("created", UtcDateTime, nullable=False),
    Column("revoked", UtcDateTime),
)

nodes = Table(
    "nodes",
    metadata,
    Column("name", String, primary_key=True),
    Column("token", ForeignKey("tokens.id"), nullable=False),
    Column("terms", JSON, nullable=False),
    Column("joined", UtcDateTime, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("name", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("state", String, nullable=False, index=True),
    Column("reason", Text),
    Column("spec", JSON, nullable=False),
    Column("nodes", JSON, nullable=False),
    Column("submitter", String, nullable=False),
    Column("submitted", UtcDateTime, nullable=False),
    Column("started", UtcDateTime),
    Column("ended", UtcDateTime),
    Column("attempts", Integer, nullable=False),
    Column("lease", String),  # the hash of the token with which the job's server process may write
    Column("scheduling", JSON, nullable=False, server_default="{}"),
    Column("progress", JSON, nullable=False, server_default="{}"),
)

exchanges = Table(
    "exchanges",
    metadata,
    Column("id", String, primary_key=True),
    Column("job", ForeignKey("jobs.id"), nullable=False, index=True),
    Column("epoch", String, nullable=False),
    Column("call", Text, nullable=False),
)

tasks = Table(
    "tasks",
    metadata,
    Column("exchange", ForeignKey("exchanges.id", ondelete="CASCADE"), primary_key=True),
    Column("client", Integer, primary_key=True),
    Column("state", String),  # the version of the client's state to start from
    Column("report", Text),
)

events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("time", UtcDateTime, nullable=False),
    Column("job", ForeignKey("jobs.id"), index=True),
    Column("type", String, nullable=False),
    Column("actor", String),
    Column("message", Text, nullable=False),
)

devices = Table(
    "devices",
    metadata,
    Column("name", String, primary_key=True),
    Column("token", ForeignKey("tokens.id"), nullable=False),
    Column("key", String, nullable=False),
    Column("joined", UtcDateTime, nullable=False),
    Column("endorsement", String),  # the hash of its TPM's key
    Column("passes", Integer, nullable=False),  # how many have ever been kept
    Column("last_pass", String),
    Column("last_task", String),  # the last that was accepted
)

# The rest are written behind, in any order, so they have no foreign keys.
instances = Table(
    "instances",
    metadata,
    Column("name", String, primary_key=True),  # of a node or device
    Column("token", String, nullable=False),
    Column("instance", String),  # the process that was last let in, unless it has said that it stops
)

passes = Table(
    "passes",
    metadata,
    Column("device", String, primary_key=True),
    Column("slot", Integer, primary_key=True),  # a device's latest take turns at a few
    Column("number", Integer, nullable=False),
    Column("trace", Text, nullable=False),
)

members = Table(
    "members",
    metadata,
    Column("job", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("client", Integer, nullable=False),
    Column("contributions", Integer, nullable=False),
    Column("participations", Integer, nullable=False),  # those that eligibility counts
    Column("last_turn", Integer),
    Column("remark", Text),
)

openings = Table(
    "openings",
    metadata,
    Column("id", String, primary_key=True),
    Column("job", String, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("terms", Text, nullable=False),
    Column("closed", BigInteger),
)

seats = Table(
    "seats",
    metadata,
    Column("opening", String, primary_key=True),
    Column("client", Integer, primary_key=True),
    Column("ticket", String, nullable=False),
    Column("state", String),
    Column("sequence", BigInteger),
    Column("report", Text),
    Column("refused", Boolean, nullable=False),
)

funnels = Table(
    "funnels",
    metadata,
    Column("job", String, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("opening", String, nullable=False),
    Column("heading", Text, nullable=False),
)

tallies = Table(
    "tallies",
    metadata,
    Column("opening", String, primary_key=True),
    Column("what", String, primary_key=True),
    Column("times", Integer, nullable=False),
)
