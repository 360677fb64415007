"""A file's cells, before and after its table has been found among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.federated.studies.tables.files.cells import Cell
from covey.federated.studies.tables.files.errors import TableError

# Each cell is a Python object while it is read, so these keep a table within about 2 GB.
MAX_CELLS = 10_000_000
MAX_BYTES = 256 << 20


class Row(NamedTuple):
    """One row of a file, with its line number from 1."""

    line: int
    cells: list[Cell]


@dataclass(frozen=True)
class CellSource:
    """Where cells come from, for messages and for what the format says about them."""

    name: str
    unit: str = "row"
    delimiter: str = ""  # of a text file

    def at(self, line: int, column: str | None = None) -> str:
        """Name a place for a message, as in "a.csv, line 3, column 'age'"."""
        return f"{self.name}, {self.unit} {line}" + ("" if column is None else f", column {column!r}")

    def check_size(self, cells: int) -> None:
        """Raise `TableError` if this many cells are too many to read."""
        if cells > MAX_CELLS:
            raise TableError(f"{self.name} has over {MAX_CELLS:,} cells; save only the columns and rows that you need")


@dataclass(frozen=True)
class Grid:
    """A table's unparsed cells by column, with its normalised names and the line that each row came from."""

    origin: CellSource
    names: list[str]
    columns: Sequence[Sequence[Cell]]
    lines: Sequence[int]
    skipped: list[int] = field(default_factory=list)  # the lines of totals and notes below the table
