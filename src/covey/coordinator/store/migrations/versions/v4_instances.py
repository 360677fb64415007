"""Which process is each node or device.

From here on an SQLite database also has the table of `core/storage/sqlite.py`.
"""

from alembic import op
from sqlalchemy import Column, String

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "instances",
        Column("name", String, primary_key=True),
        Column("token", String, nullable=False),
        Column("instance", String),
    )
