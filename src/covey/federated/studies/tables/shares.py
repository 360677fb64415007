"""Finds a client's rows: its own file, or its share of one file or of the app's sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from covey.core.storage import places
from covey.core.values.arrays import Array
from covey.federated import partition
from covey.federated.client import Client
from covey.federated.studies.analytics.suppression import is_small
from covey.federated.studies.tables.files.errors import TableError
from covey.federated.studies.tables.files.formats import grid_of_frame, open_grid
from covey.federated.studies.tables.files.grid import Grid
from covey.federated.studies.tables.files.reading import frame_of, skipped_note
from covey.federated.studies.tables.fingerprints import digest_of
from covey.federated.studies.tables.survey import TableProfile, TableRequest, profile_of

if TYPE_CHECKING:
    from pandas import DataFrame

Sample: TypeAlias = Callable[[], "DataFrame"]

OWN, SPLIT, SAMPLE = "own", "split", "sample"
SITE = "site"  # the one name of a site column that a table need not have


class ClientRows(NamedTuple):
    """A client's rows. All but `frame` is about the whole file, of which they may be a part."""

    frame: "DataFrame"
    note: str | None
    profile: TableProfile
    class_rows: dict[str, int]  # how many hold each class
    digest: bytes
    is_random: bool  # the rows were dealt out by chance, so the clients cannot differ in their units

    def rare_classes(self, min_cell: int) -> dict[str, int]:
        """Return the classes that have too few rows in this file to be named, each with its number of rows."""
        return {name: rows for name, rows in self.class_rows.items() if is_small(rows, min_cell)}


def source_of(client: Client, request: TableRequest) -> str:
    """Return where a client's rows come from: its `OWN` file, a `SPLIT` of one file, or the app's `SAMPLE`."""
    return OWN if client.config.get("data") not in (None, "") else SPLIT if request.data else SAMPLE


def share_of(client: Client, request: TableRequest, sample: Sample | None) -> ClientRows:
    """Return a client's rows, or raise `TableError`. A worker reads each version of a file once."""
    is_own = source_of(client, request) == OWN
    if is_own:
        settings = {name: client.config.get(name) for name in ("data", "decimal", "sheet")}
        own: dict[str, Any] = {name: str(value) for name, value in settings.items() if value not in (None, "")}
        request = replace(request, **own)
    loaded = _load(request, _version(request.data), None if request.data else sample, None if is_own else client.count)
    if isinstance(loaded, TableError):
        raise TableError(loaded.reason)
    whole, rows = loaded
    return whole if rows is None else whole._replace(frame=whole.frame.iloc[rows[client.index]])


def _version(data: str | None) -> tuple[object, ...]:
    """Identify the file's present content, for the cache: a notebook's process outlives the file's edits."""
    try:
        status = places.expanded(data or "").stat()
    except OSError:
        return ()
    return (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size) if data else ()


@lru_cache(maxsize=64)
def _load(
    request: TableRequest, version: object, sample: Sample | None, count: int | None
) -> tuple[ClientRows, Sequence[Array] | None] | TableError:
    """Read and split a table, once in each worker. An error is returned, so that it is cached too."""
    try:
        if request.data:
            grid = open_grid(places.expanded(request.data), request.sheet)
        elif sample:
            grid = grid_of_frame(sample(), "the sample")
        else:
            raise TableError("no table was given; start each node with --config data=FILE, or run with --set data=FILE")
        site = request.site if count and (request.site != SITE or SITE in grid.names) else None
        roles = [name for name in (request.target, site) if name]
        names = [
            name
            for name in request.columns or grid.names
            if name not in (*request.exclude, request.site, request.target)
        ]
        mixed: dict[str, str] = {}
        frame = frame_of(
            grid,
            [*dict.fromkeys(names + roles)],
            [*roles, *request.categories],
            request.decimal,
            request.missing,
            mixed,
        )
        rows = None if count is None else _by_site(grid, frame[site], count) if site else _at_random(len(frame), count)
    except TableError as error:
        return TableError(error.reason)  # without the traceback, which would keep every cell alive
    profile = profile_of(grid, frame, names, mixed, request)
    note = skipped_note(grid) if grid.skipped else None
    class_rows = frame[request.target].value_counts().to_dict() if request.target else {}
    return ClientRows(frame, note, profile, class_rows, digest_of(frame), is_random=bool(count and not site)), rows


def _by_site(grid: Grid, sites: Any, count: int) -> Sequence[Array]:
    unknown = sites.isna().to_numpy()
    if unknown.any():
        raise TableError(
            f"{grid.origin.at(grid.lines[unknown.argmax()], sites.name)} names no site; fill it in, "
            "or split at random with --set site=none"
        )
    distinct = sites.nunique()
    if not distinct:
        return _at_random(0, count)
    if distinct != count:
        raise TableError(
            f"{grid.origin.name} has {distinct} sites in the column {sites.name!r}, and the run has {count} clients; "
            f"use --clients {distinct}, or split at random with --set site=none"
        )
    return partition.by_id(sites.tolist())


def _at_random(size: int, count: int) -> Sequence[Array]:
    """With fewer rows than clients, some hold none, as real sites may."""
    return partition.iid(size, count) if size >= count else np.array_split(np.arange(size), count)
