"""Creating the database's schema, or bringing an older one up to date.

To change the schema, edit `tables.py`, add an Alembic script to `versions/`, and raise `REVISION`. Alembic is slow to
import, so it is used only for a database that is out of date. Tests hold its scripts and `tables.py` together.
"""

from pathlib import Path

import sqlalchemy as sa

from covey.coordinator.store import tables
from covey.core.errors import UsageError

REVISION = "4"
_UNRELEASED = ("1", "2")

# As Alembic makes it.
_VERSION = sa.Table(
    "alembic_version",
    sa.MetaData(),
    sa.Column("version_num", sa.String(32), nullable=False),
    sa.PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def revision_of(connection: sa.Connection) -> str | None:
    """The database's revision, or None if it is empty."""
    if not sa.inspect(connection).has_table(_VERSION.name):
        return None
    return connection.execute(sa.select(_VERSION.c.version_num)).scalar()


def create(connection: sa.Connection) -> None:
    """Give an empty database the present schema."""
    tables.metadata.create_all(connection, checkfirst=False)
    _VERSION.create(connection, checkfirst=True)
    connection.execute(_VERSION.insert().values(version_num=REVISION))


def upgrade(connection: sa.Connection) -> None:
    """Run the scripts that the database has not had. Raises `UsageError` if it is too old or too new for them."""
    from alembic import command, config, util

    url = connection.engine.url
    if revision_of(connection) in _UNRELEASED:
        raise UsageError(
            f"the database {url} is from before Covey's first release, and cannot be opened by this one; "
            "start anew with another --dir"
        )
    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    try:
        command.upgrade(settings, "head")
    except util.CommandError:
        raise UsageError(f"the database {url} needs a newer Covey than this one") from None
