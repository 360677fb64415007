"""The schema of the first release. Revisions 1 and 2 were never released, and cannot be opened."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

    def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
        return [sa.Column(name, kind, nullable=False) for name in names]

    op.create_table(
        "tokens",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("hash", sa.String, nullable=False, unique=True),
        *required(sa.String, "role", "name"),
        *required(sa.DateTime, "created"),
        sa.Column("revoked", sa.DateTime),
    )
    op.create_table(
        "nodes",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("token", sa.String, sa.ForeignKey("tokens.id"), nullable=False),
        *required(sa.JSON, "terms"),
        *required(sa.DateTime, "joined"),
    )
    op.create_table(
        "jobs",
        sa.Column("number", serial, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("state", sa.String, nullable=False, index=True),
        *required(sa.String, "name", "kind", "submitter"),
        *required(sa.JSON, "spec", "nodes"),
        *required(sa.Integer, "attempts"),
        *required(sa.DateTime, "submitted"),
        sa.Column("started", sa.DateTime),
        sa.Column("ended", sa.DateTime),
        sa.Column("reason", sa.Text),
        sa.Column("lease", sa.String),
        sa.Column("scheduling", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("progress", sa.JSON, nullable=False, server_default="{}"),
    )
    op.create_table(
        "exchanges",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("job", sa.String, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        *required(sa.String, "epoch"),
        *required(sa.Text, "call"),
    )
    op.create_table(
        "tasks",
        sa.Column("exchange", sa.String, sa.ForeignKey("exchanges.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("client", sa.Integer, primary_key=True),
        sa.Column("state", sa.String),
        sa.Column("report", sa.Text),
    )
    op.create_table(
        "events",
        sa.Column("id", serial, primary_key=True),
        sa.Column("job", sa.String, sa.ForeignKey("jobs.id"), index=True),
        *required(sa.DateTime, "time"),
        *required(sa.String, "type"),
        *required(sa.Text, "message"),
        sa.Column("actor", sa.String),
    )
    op.create_table(
        "devices",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("token", sa.String, sa.ForeignKey("tokens.id"), nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("joined", sa.DateTime, nullable=False),
        sa.Column("endorsement", sa.String),
        sa.Column("passes", sa.Integer, nullable=False),
        sa.Column("last_pass", sa.String),
        sa.Column("last_task", sa.String),
    )
    op.create_table(
        "passes",
        sa.Column("device", sa.String, primary_key=True),
        sa.Column("slot", sa.Integer, primary_key=True),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("trace", sa.Text, nullable=False),
    )
    op.create_table(
        "members",
        sa.Column("job", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("client", sa.Integer, nullable=False),
        sa.Column("contributions", sa.Integer, nullable=False),
        sa.Column("participations", sa.Integer, nullable=False),
        sa.Column("last_turn", sa.Integer),
        sa.Column("remark", sa.Text),
    )
    op.create_table(
        "openings",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("job", sa.String, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("terms", sa.Text, nullable=False),
        sa.Column("closed", sa.BigInteger),
    )
    op.create_table(
        "seats",
        sa.Column("opening", sa.String, primary_key=True),
        sa.Column("client", sa.Integer, primary_key=True),
        sa.Column("ticket", sa.String, nullable=False),
        sa.Column("state", sa.String),
        sa.Column("sequence", sa.BigInteger),
        sa.Column("report", sa.Text),
        sa.Column("refused", sa.Boolean, nullable=False),
    )
    op.create_table(
        "funnels",
        sa.Column("job", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("opening", sa.String, nullable=False),
        sa.Column("heading", sa.Text, nullable=False),
    )
    op.create_table(
        "tallies",
        sa.Column("opening", sa.String, primary_key=True),
        sa.Column("what", sa.String, primary_key=True),
        sa.Column("times", sa.Integer, nullable=False),
    )
