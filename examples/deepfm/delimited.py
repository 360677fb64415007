"""Find a table of a known layout in a text file, as its publisher ships it or as a spreadsheet saved it again."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

Layout = tuple[str, ...]  # The names of the columns, in the order of a file that has no header.
SEPARATORS = "\t,;| "
BLOCK_ROWS = 20_000


class DataError(Exception):
    """A file is missing or is not what it should be."""


@dataclass
class Block:
    """Successive rows of a file. Text takes many times the memory of numbers, so only one block is held."""

    path: Path
    names: list[str]
    lines: list[int]
    cells: list[str]

    def column(self, name: str, parse: Callable[[str], int]) -> np.ndarray:
        """Parse each distinct cell once. A ValueError from `parse` says what it expected."""
        cells = self.cells[self.names.index(tidy(name)) :: len(self.names)]
        values = dict.fromkeys(cells, 0)
        for cell in values:
            try:
                values[cell] = parse(cell.strip())
            except ValueError as error:
                line = self.lines[cells.index(cell)]
                raise DataError(f"{self.path}, line {line}: {name} is {cell[:40]!r}, expected {error}") from None
        return np.fromiter(map(values.__getitem__, cells), np.int64, len(cells))


@dataclass
class Table:
    path: Path
    layout: Layout
    separator: str
    names: list[str]
    start: int  # How many lines stand above the first row.

    def blocks(self, after: int = 0) -> Iterator[Block]:
        """The rows below the line with this number. The lines above are passed over without being parsed."""
        start = max(self.start, after)
        rows = csv.reader(islice(lines(self.path), start, None), delimiter=self.separator, skipinitialspace=True)
        block, width = Block(self.path, self.names, [], []), len(self.names)
        try:
            for row in rows:
                line = start + rows.line_num
                if len(row) != width or not row[0].isdigit():
                    # Files that were joined with `cat` repeat their header.
                    if not "".join(row).strip() or list(map(tidy, row[:2])) == self.names[:2]:
                        continue
                    if len(row) < width or any(row[width:]):
                        raise DataError(f"{self.path}, line {line}: expected {width} cells, found {len(row)}")
                    del row[width:]
                if len(block.lines) == BLOCK_ROWS:
                    yield block
                    block = Block(self.path, self.names, [], [])
                block.lines.append(line)
                block.cells += row
        except csv.Error as error:
            raise DataError(f"{self.path}, line {start + rows.line_num}: {error}; is a quote left open?") from None
        if block.lines:
            yield block


def find(path: Path, layouts: Sequence[Layout]) -> Table | None:
    """Look near the top of the file for a layout's header, or else for a row of its width."""
    head = list(islice(lines(path), 50))
    if "\0" in "".join(head[:1]):  # UTF-16, or no text at all
        return None
    for separator in SEPARATORS:
        rows = [next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)) for line in head]
        for number, row in enumerate(rows):
            names = list(map(tidy, row))
            for layout in layouts:
                wanted = [tidy(name) for name in layout if name != "timestamp"]
                if all(names.count(name) == 1 for name in wanted):
                    while not names[-1]:
                        names.pop()
                    return Table(path, layout, separator, names, number + 1)
        # Only titles are passed over: a header that we do not know may give its columns in any order.
        number, row = next(
            ((n, row) for n, row in enumerate(rows) if has_number(row) or sum(map(bool, row)) > 2), (0, [])
        )
        for layout in layouts:
            if len(row) >= len(layout) and not any(row[len(layout) :]) and has_number(row):
                return Table(path, layout, separator, list(map(tidy, layout)), number)
    return None


def has_number(row: list[str]) -> bool:
    return len(row) > 2 and any(re.fullmatch(r"[\d.]+", cell.strip()) for cell in row[:3])


def lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"  # Browsers may unpack a download and leave its name.
        # Bytes that are not UTF-8 stay apart, so words in any 8-bit encoding remain distinct.
        with (gzip.open if packed else open)(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as text:
            for line in text:
                yield line.replace("::", "\t")
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def tidy(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower().replace("itemid", "movieid")
