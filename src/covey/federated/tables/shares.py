"""Which rows are a client's: its own file, or its share of one file or of the sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from covey.core import places
from covey.core.arrays import Array
from covey.federated import partition
from covey.federated.client import Client
from covey.federated.tables.errors import TableError
from covey.federated.tables.fingerprints import digest_of
from covey.federated.tables.formats import grid_of_frame, open_grid
from covey.federated.tables.grid import Grid
from covey.federated.tables.reading import frame_of, skipped_note
from covey.federated.tables.survey import Order, Profile, profile_of

if TYPE_CHECKING:
    from pandas import DataFrame

Sample: TypeAlias = Callable[[], "DataFrame"]

OWN, SPLIT, SAMPLE = "own", "split", "sample"
SITE = "site"  # the one name of a site column that a table need not have


class Share(NamedTuple):
    """A client's rows. All but `frame` is about the whole file, of which they may be a part."""

    frame: "DataFrame"
    note: str | None
    profile: Profile
    digest: bytes
    is_random: bool  # the rows were dealt out by chance, so the clients cannot differ in their units


def source_of(client: Client, order: Order) -> str:
    return OWN if client.config.get("data") not in (None, "") else SPLIT if order.data else SAMPLE


def share_of(client: Client, order: Order, sample: Sample | None) -> Share:
    is_own = source_of(client, order) == OWN
    if is_own:
        settings = {name: client.config.get(name) for name in ("data", "decimal", "sheet")}
        own: dict[str, Any] = {name: str(value) for name, value in settings.items() if value not in (None, "")}
        order = replace(order, **own)
    loaded = _load(order, _version(order.data), None if order.data else sample, None if is_own else client.count)
    if isinstance(loaded, TableError):
        raise TableError(loaded.reason)
    whole, rows = loaded
    return whole if rows is None else whole._replace(frame=whole.frame.iloc[rows[client.index]])


def _version(data: str | None) -> tuple[object, ...]:
    """A notebook's process outlives the file's edits."""
    try:
        status = places.expanded(data or "").stat()
    except OSError:
        return ()
    return (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size) if data else ()


@lru_cache(maxsize=64)
def _load(
    order: Order, version: object, sample: Sample | None, count: int | None
) -> tuple[Share, Sequence[Array] | None] | TableError:
    """Once in each worker, also when it fails."""
    try:
        if order.data:
            grid = open_grid(places.expanded(order.data), order.sheet)
        elif sample:
            grid = grid_of_frame(sample(), "the sample")
        else:
            raise TableError("no table was given; start each node with --config data=FILE, or run with --set data=FILE")
        site = order.site if count and (order.site != SITE or SITE in grid.names) else None
        roles = [name for name in (order.target, site) if name]
        names = [name for name in order.columns or grid.names if name not in (*order.exclude, order.site, order.target)]
        mixed: dict[str, str] = {}
        frame = frame_of(
            grid, [*dict.fromkeys(names + roles)], [*roles, *order.categories], order.decimal, order.missing, mixed
        )
        rows = None if count is None else _by_site(grid, frame[site], count) if site else _at_random(len(frame), count)
    except TableError as error:
        return TableError(error.reason)  # without the traceback, which would keep every cell alive
    profile = profile_of(grid, frame, names, mixed, order)
    note = skipped_note(grid) if grid.skipped else None
    return Share(frame, note, profile, digest_of(frame), is_random=bool(count and not site)), rows


def _by_site(grid: Grid, sites: Any, count: int) -> Sequence[Array]:
    if (unknown := sites.isna().to_numpy()).any():
        raise TableError(
            f"{grid.origin.at(grid.lines[unknown.argmax()], sites.name)} names no site; fill it in, "
            "or split at random with --set site=none"
        )
    if not (distinct := sites.nunique()):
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
