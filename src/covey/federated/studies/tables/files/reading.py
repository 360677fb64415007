"""`read_table`, and the steps from a file's cells to a DataFrame."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from covey.core.errors import sample
from covey.core.storage import places
from covey.core.values.arrays import Array
from covey.federated.studies.tables.files import codes
from covey.federated.studies.tables.files.cells import label, tidy
from covey.federated.studies.tables.files.columns import Column
from covey.federated.studies.tables.files.errors import MixedColumn, TableError, library
from covey.federated.studies.tables.files.formats import open_grid
from covey.federated.studies.tables.files.grid import Grid

if TYPE_CHECKING:
    from pandas import DataFrame, Series

logger = logging.getLogger("covey")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Iterable[str] | None = None,
    labels: Iterable[str] = (),
    decimal: str | None = None,
    sheet: str | None = None,
    missing: Iterable[str | float] = (),
) -> "DataFrame":
    """Read a CSV, TSV, Excel or Parquet file as people save them, or raise a `ValueError` that names the cause.

    Numbers come as float64 and all else as text. A column's name is in lower case, or spelt as you gave it.

    Args:
        path: The file. Its content decides how it is read, whatever its extension.
        columns: Read only these, in this order, and then any other `labels`. "smoker=yes" gives 1 where the column
            "smoker" holds "yes", and 0 where it holds anything else.
        labels: Columns of classes or names. They come as text in one spelling: " Yes" as "yes", and 1.0 as "1".
        decimal: "." or ",", for a file that leaves it in doubt.
        sheet: For a workbook that has several.
        missing: Codes that stand for a missing value: -999 for every column, or "age:99" for one.
    """
    labels = names_in(labels)
    grid = open_grid(places.expanded(path), sheet)
    spelt = {tidy(name): name for name in [*(grid.names if columns is None else names_in(columns)), *labels]}
    categories = _categories_among(spelt, grid)
    sources = {indicator(name, level): name for name, levels in categories.items() for level in levels}
    names = list(dict.fromkeys(sources.get(name, name) for name in spelt))
    as_labels = {*map(tidy, labels), *(categories.keys() - spelt.keys())}
    frame = frame_of(grid, names, as_labels, decimal, names_in(missing))
    if grid.skipped:
        logger.warning("%s", skipped_note(grid))
    return with_indicators(frame, categories)[list(spelt)].rename(columns=spelt)


def names_in(given: Iterable[str | float]) -> list[str]:
    """Turn an option that takes one name or several into a list of strings."""
    return [str(given)] if isinstance(given, str | int | float) else list(map(str, given))


def indicator(category: str, level: str) -> str:
    """The name of the column that says whether a row has this level."""
    return f"{category}={level}"


def with_indicators(frame: "DataFrame", categories: Mapping[str, Sequence[str]]) -> "DataFrame":
    """Add a column of 0 and 1 for each level. A row with another level has 0 in all, and an empty cell has NaN."""
    if not categories:
        return frame
    added: dict[str, Array] = {}
    for name, levels in categories.items():
        added |= dict(zip((indicator(name, level) for level in levels), _one_hot(frame[name], levels), strict=True))
    pandas = library("pandas")
    return pandas.concat([frame, pandas.DataFrame(added, frame.index)], axis=1)


def _one_hot(column: "Series", levels: Sequence[str]) -> list[Array]:
    places, values = column.factorize()  # an empty cell has the place -1, which picks the NaN below
    spelt = [label(value) for value in values]
    return [np.array([*(one == level for one in spelt), np.nan])[places] for level in map(label, levels)]


def _categories_among(names: Iterable[str], grid: Grid) -> dict[str, list[str]]:
    """The levels that names such as "smoker=yes" ask for, by their column."""
    categories: dict[str, list[str]] = {}
    for name in (name for name in names if name not in grid.names):
        fitting = [column for column in grid.names if name.startswith(indicator(column, ""))]
        if fitting:
            column = max(fitting, key=len)
            categories.setdefault(column, []).append(name.removeprefix(indicator(column, "")))
    return categories


def skipped_note(grid: Grid) -> str:
    """Word the warning about the totals and notes that were skipped below a table."""
    lines = sample(list(map(str, grid.skipped)))
    return f"{grid.origin.name}: left out as a total or a note below the table: {grid.origin.unit} {lines}"


def frame_of(
    grid: Grid,
    names: Sequence[str],
    labels: Collection[str],
    decimal: str | None,
    missing: Sequence[str],
    mixed: dict[str, str] | None = None,
) -> "DataFrame":
    """Parse the named columns of a grid into a DataFrame, and those in `labels` as labels.

    With `mixed`, a column that has text among numbers is read as text, and the objection to it is put there.
    """
    pandas = library("pandas")
    if decimal not in (None, ".", ","):
        raise TableError(f"decimal= takes a point or a comma, not {decimal!r}")
    cells = {name: codes.emptied(grid.columns[_position(grid, name)], codes.declared(missing, name)) for name in names}
    columns = {name: Column(grid, name, cells[name]) for name in names}
    proven = {mark for name, column in columns.items() if name not in labels for mark in column.proven_marks}
    read = {}
    for name, column in columns.items():
        usual = _usual_mark(grid, name, proven)
        try:
            values = column.labels() if name in labels else column.values(decimal, usual)
        except MixedColumn as error:
            if mixed is None:
                raise
            mixed[name], values = error.reason, column.texts()
        read[name] = pandas.Series(values, dtype=object if isinstance(values, list) else np.float64)
    _refuse_sums(grid, [column.to_numpy() for column in read.values() if column.dtype == np.float64])
    return pandas.DataFrame(read)


def _position(grid: Grid, name: str) -> int:
    if name not in grid.names:
        raise TableError(f"{grid.origin.name} has no column {name!r}; it has: {sample(grid.names, 20)}")
    if grid.names.count(name) > 1:
        raise TableError(f"{grid.origin.name} has more than one column {name!r}; rename or delete the others")
    return grid.names.index(name)


def _usual_mark(grid: Grid, name: str, proven: set[str]) -> str | None:
    """What the rest of the file says of a column whose own numbers could be read either way."""
    if proven:
        return next(iter(proven)) if len(proven) == 1 else None
    # Where commas part the cells, 1.234 is how every program writes decimals. A quoted 1,234 stays in doubt.
    cells = grid.columns[grid.names.index(name)]
    return "." if grid.origin.delimiter == "," and not any("," in str(cell) for cell in cells) else None


def _refuse_sums(grid: Grid, columns: list[Any]) -> None:
    """Refuse a last row of totals that has no label, or one in a language that we do not know."""
    telling = [column for column in columns if np.count_nonzero(np.nan_to_num(column[:-1])) > 2]
    filled = [column for column in telling if np.nan_to_num(column[-1])]
    with np.errstate(all="ignore"):
        sums = sum(bool(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-4, atol=0)) for column in filled)
    # One column can add up by chance, so then the row must have a gap too.
    if 2 * sums >= len(filled) and (sums > 1 or (sums and any(cells[-1] == "" for cells in grid.columns))):
        raise TableError(f"{grid.origin.at(grid.lines[-1])} holds the sums of the rows above it; delete that row")
