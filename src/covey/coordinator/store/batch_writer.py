"""Writing behind: many requests' rows in one transaction, so that a thousand a second cost a few syncs.

Whoever changes memory leaves the rows here, and answers nobody until `flush` has returned.
"""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, cast

from sqlalchemy import Connection, Executable, Table

from covey.coordinator.store.database import Database
from covey.coordinator.store.tables import openings, seats, tallies


@dataclass
class _Batch:
    rows: defaultdict[Table, dict[tuple[Any, ...], dict[str, Any]]] = field(default_factory=lambda: defaultdict(dict))
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    dropped: list[str] = field(default_factory=list)


class BatchWriter:
    """Collects writes in memory until somebody calls `flush`."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._batches = [_Batch()]  # more than one while a write is under way, or has failed
        self._left = self._written = 0
        self._writing = asyncio.Lock()

    def put(self, table: Table, **row: Any) -> None:
        """Queue a row, which replaces any with the same primary key."""
        self._batch().rows[table][tuple(row[column.name] for column in table.primary_key)] = row

    def count(self, opening: str, what: str, times: int = 1) -> None:
        """Queue an addition to one of an opening's counts."""
        if times:
            self._batch().counts[opening, what] += times

    def drop(self, opening: str) -> None:
        """Queue the deletion of an opening and its seats."""
        self._batch().dropped.append(opening)

    async def flush(self) -> None:
        """Return once all that has been queued so far is committed."""
        wanted = self._left
        async with self._writing:
            if self._written < wanted:
                left, batches = self._left, self._batches[:]
                self._batches.append(_Batch())
                await self._db.run(_write, batches)
                self._written, self._batches = left, self._batches[len(batches) :]

    def _batch(self) -> _Batch:
        self._left += 1
        return self._batches[-1]


def _write(db: Connection, batches: list[_Batch]) -> None:
    for batch in batches:
        for table, rows in batch.rows.items():
            db.execute(_upsert(db.dialect.name, table), list(rows.values()))
        counts = [{"opening": id, "what": what, "times": times} for (id, what), times in batch.counts.items()]
        if counts:
            db.execute(_upsert(db.dialect.name, tallies), counts)
        if batch.dropped:
            db.execute(seats.delete().where(seats.c.opening.in_(batch.dropped)))
            db.execute(openings.delete().where(openings.c.id.in_(batch.dropped)))


@cache
def _upsert(dialect: str, table: Table) -> Executable:
    # SQLite and PostgreSQL spell it alike. The dialect that is not in use stays out of the start-up.
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    changes: dict[str, Any] = {
        column.name: insert.excluded[column.name] for column in table.c if not column.primary_key
    }
    if table is tallies:
        changes["times"] += tallies.c.times
    return cast(Executable, insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes))
