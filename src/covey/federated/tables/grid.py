"""A file's cells, before and after its table has been found among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.federated.tables.cells import Cell
from covey.federated.tables.errors import TableError

# Each cell is a Python object while it is read, so these keep a table within about 2 GB.
MAX_CELLS = 10_000_000
MAX_BYTES = 256 << 20


class Row(NamedTuple):
    line: int
    cells: list[Cell]


@dataclass(frozen=True)
class Origin:
    """Where cells come from, for messages and for what the format says about them."""

    name: str
    unit: str = "row"
    delimiter: str = ""  # of a text file

    def at(self, line: int, column: str | None = None) -> str:
        return f"{self.name}, {self.unit} {line}" + ("" if column is None else f", column {column!r}")

    def check_size(self, cells: int) -> None:
        if cells > MAX_CELLS:
            raise TableError(f"{self.name} has over {MAX_CELLS:,} cells; save only the columns and rows that you need")


@dataclass(frozen=True)
class Grid:
    origin: Origin
    names: list[str]
    columns: Sequence[Sequence[Cell]]
    lines: Sequence[int]
    skipped: list[int] = field(default_factory=list)  # the lines of totals and notes below the table
