"""What the server asks about a site's table, and what the site finds in its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from covey.federated.tables.codes import find_code
from covey.federated.tables.errors import library
from covey.federated.tables.grid import Grid
from covey.federated.tables.kinds import FEWEST_ROWS, ColumnKind, judge

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Order:
    """What the server function has asked for. Names are tidy."""

    data: str | None
    target: str | None
    columns: tuple[str, ...]
    site: str | None
    decimal: str | None
    sheet: str | None
    exclude: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    @classmethod
    def of(cls, sent: Mapping[str, Any]) -> "Order":
        fields: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in sent.items()}
        return cls(**fields)


class Profile(NamedTuple):
    """What a site says about its columns, each by the column's name."""

    kinds: dict[str, str]
    levels: dict[str, list[str]]
    objections: dict[str, str]  # each stops the run if its column is to be used as numbers


def profile_of(grid: Grid, frame: "DataFrame", names: list[str], mixed: dict[str, str], order: Order) -> Profile:
    """Judge the columns by the rows that will be used."""
    frame = frame.dropna(subset=order.target) if order.target else frame
    profile = Profile({name: str(ColumnKind.EXCLUDED) for name in grid.names if name in order.exclude}, {}, {})
    for name in names:
        kind, levels = judge(name, frame[name], name in (*order.columns, *order.categories))
        if name in mixed and kind is not ColumnKind.ID:
            kind = ColumnKind.MIXED
            profile.objections[name] = (
                f"{mixed[name]}. If the cell is right, name its column in categories= or exclude="
            )
        elif levels:
            profile.levels[name] = levels
        profile.kinds[name] = str(kind)
    numbers = {name: frame[name] for name in names if profile.kinds[name] == ColumnKind.NUMBERS}
    if order.target:
        numbers[order.target] = library("pandas").to_numeric(frame[order.target], errors="coerce").astype(float)
    for name, column in numbers.items():
        if name not in order.unchecked and (code := find_code(column.to_numpy())) is not None:
            profile.objections[name] = _objection_to_code(grid, name, code, column.index[column == code])
    return profile


def _objection_to_code(grid: Grid, name: str, code: float, rows: Sequence[int]) -> str:
    """It might be a true value after all, so it is quoted only if many rows hold it."""
    is_common = len(rows) >= FEWEST_ROWS
    what = f"{code:.15g}, as do other rows. That" if is_common else "a number such as -999 or 99. It"
    entry = f"{name}:{code:.15g}" if is_common else f"{name}:NUMBER"
    return (
        f"{grid.origin.at(grid.lines[rows[0]], name)} holds {what} looks like a code for a missing value; if so, "
        f"say that with --set missing={entry!r}, or empty those cells. If it is real, add --set unchecked={name!r}"
    )
