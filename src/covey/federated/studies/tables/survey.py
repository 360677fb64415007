"""What the server asks about a site's table, and what the site finds in its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from covey.federated.studies.analytics.suppression import MIN_CELL
from covey.federated.studies.tables.files.codes import find_code
from covey.federated.studies.tables.files.errors import library
from covey.federated.studies.tables.files.grid import Grid
from covey.federated.studies.tables.kinds import ColumnKind, judge

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class TableRequest:
    """The options of `Tables.agree` that tell sites how to read their tables. Column names are normalised by `tidy`."""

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
    min_cell: int = MIN_CELL

    @classmethod
    def of(cls, sent: Mapping[str, Any]) -> "TableRequest":
        """Rebuild a request from the dict in which it was sent."""
        fields: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in sent.items()}
        return cls(**fields)


class TableProfile(NamedTuple):
    """A site's description of its columns. Each field is keyed by the column's name."""

    kinds: dict[str, str]
    levels: dict[str, list[str]]
    objections: dict[str, str]  # each stops the run if its column is to be used as numbers


def profile_of(
    grid: Grid, frame: "DataFrame", names: list[str], mixed: dict[str, str], request: TableRequest
) -> TableProfile:
    """Classify a table's columns, and look for missing-value codes, in the rows that will be used."""
    frame = frame.dropna(subset=request.target) if request.target else frame
    profile = TableProfile({name: str(ColumnKind.EXCLUDED) for name in grid.names if name in request.exclude}, {}, {})
    for name in names:
        kind, levels = judge(name, frame[name], name in (*request.columns, *request.categories), request.min_cell)
        if name in mixed and kind is not ColumnKind.ID:
            kind = ColumnKind.MIXED
            profile.objections[name] = (
                f"{mixed[name]}. If the cell is right, name its column in categories= or exclude="
            )
        elif levels:
            profile.levels[name] = levels
        profile.kinds[name] = str(kind)
    numbers = {name: frame[name] for name in names if profile.kinds[name] == ColumnKind.NUMBERS}
    if request.target:
        numbers[request.target] = library("pandas").to_numeric(frame[request.target], errors="coerce").astype(float)
    for name, column in numbers.items():
        code = None if name in request.unchecked else find_code(column.to_numpy())
        if code is not None:
            rows = column.index[column == code]
            profile.objections[name] = _objection_to_code(grid, name, code, rows, request.min_cell)
    return profile


def _objection_to_code(grid: Grid, name: str, code: float, rows: Sequence[int], min_cell: int) -> str:
    """Word the error for a suspected code. It might be a true value, so it is quoted only if many rows hold it."""
    is_common = len(rows) >= min_cell
    what = f"{code:.15g}, as do other rows. That" if is_common else "a number such as -999 or 99. It"
    entry = f"{name}:{code:.15g}" if is_common else f"{name}:NUMBER"
    return (
        f"{grid.origin.at(grid.lines[rows[0]], name)} holds {what} looks like a code for a missing value; if so, "
        f"say that with --set missing={entry!r}, or empty those cells. If it is real, add --set unchecked={name!r}"
    )
