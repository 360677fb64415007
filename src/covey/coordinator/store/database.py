"""Opening the database, migrating it, and running transactions off the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy import Connection, exc

from covey.coordinator.store import migrations
from covey.core.errors import CoveyError, Damaged, UsageError
from covey.core.storage import files, private_files, sqlite

P = ParamSpec("P")
T = TypeVar("T")

RESTORE = "restore the coordinator's folder and database from one backup, or start anew with another --dir"


class StoreUnavailable(CoveyError):
    """The database is down or its disk is full. Nothing was written, and trying again may work."""


class Conflict(CoveyError):
    """The request does not fit what is stored."""


class Database:
    """The coordinator's database. Transactions run one at a time, on one thread, so none sees another half done."""

    def __init__(self, url: str, *, is_expected: bool = False) -> None:
        """Raises `Damaged`, with nothing written. `is_expected` says that an empty database cannot be a new one."""
        self.on_damage: Callable[[Damaged], None] = lambda _: None  # for damage that shows while it is in use
        self._engine = _engine(url)
        self._thread = ThreadPoolExecutor(1, "store")
        self._file = Path(self._engine.url.database or "") if self._engine.dialect.name == "sqlite" else None
        self._count: sqlite.CountFile | None = None
        try:
            if self._file:
                sqlite.check(self._file, is_expected=is_expected, advice=RESTORE)
                with files.using(self._file):
                    private_files.private_file(self._file)
            self.run_now(_migrate, is_expected)
            if self._file:
                self._count = sqlite.CountFile(self._file)
                self.run_now(lambda connection: sqlite.track(_driver(connection)))
                sa.event.listen(self._engine, "connect", lambda connection, _: sqlite.track(connection))
        except (StoreUnavailable, exc.DatabaseError, sqlite3.Error) as error:
            cause = self._cause(getattr(error, "orig", error))
            raise UsageError(f"cannot open the database {self._engine.url}: {cause}") from None

    async def run(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `query` with a connection, in one transaction, on the database's own thread."""
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, lambda: self.run_now(query, *args, **kwargs)
        )

    def run_now(self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `run`, but on the calling thread.

        Raises `StoreUnavailable` if the database is down or its disk is full.
        """
        try:
            with self._engine.connect() as connection:
                changes = self._count and _driver(connection).total_changes
                with connection.begin():
                    result = query(connection, *args, **kwargs)
                if self._count and _driver(connection).total_changes != changes:
                    self._count.record(_driver(connection))
                return result
        except (exc.OperationalError, exc.InterfaceError) as error:
            raise StoreUnavailable(f"the coordinator's database failed: {self._cause(error.orig)}") from None
        except exc.DatabaseError as error:
            if not sqlite.is_damage(error.orig):
                raise
            damage = Damaged(f"{self._file} is damaged; {RESTORE}")
            self.on_damage(damage)
            raise damage from None

    def close(self) -> None:
        """Wait for the queries under way, and close the connections."""
        self._thread.shutdown()
        self._engine.dispose()

    def _cause(self, error: BaseException | None) -> str:
        is_full = files.is_disk_full(error, self._file and self._file.parent)
        return "the disk is full" if is_full else str(error).strip()


def _engine(url: str) -> sa.Engine:
    try:
        parsed = sa.make_url(url)
    except (exc.ArgumentError, ValueError):
        parsed = sa.URL.create("unknown")
    if parsed.get_backend_name() in ("postgres", "postgresql"):
        try:
            return sa.create_engine(parsed.set(drivername="postgresql+psycopg"))
        except ImportError:
            raise UsageError("PostgreSQL needs Covey's extra: pip install '.[postgres]' in Covey's folder") from None
    if parsed.drivername != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise UsageError("--database takes postgresql://USER:PASSWORD@HOST/NAME, or sqlite:///PATH")
    engine = sa.create_engine(parsed)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "wal_autocheckpoint = 256"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _driver(connection: Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.dbapi_connection)


def _migrate(connection: Connection, is_expected: bool) -> None:
    is_sqlite = connection.dialect.name == "sqlite"
    if is_sqlite:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver would commit each CREATE on its own
    before = migrations.revision_of(connection)
    if is_expected and before is None:
        raise Damaged(
            f"the database {connection.engine.url} is empty, but the coordinator's folder has been in use, "
            f"so it is the wrong one or is damaged. Name the right one with --database, or {RESTORE}"
        )
    if before is None:
        migrations.create(connection)
    elif before != migrations.REVISION:
        migrations.upgrade(connection)
    if is_sqlite and (before != migrations.REVISION or not sqlite.has_checksum(_driver(connection))):
        sqlite.start_checksum(_driver(connection))
