"""Reading a column's cells as numbers, text or labels, and refusing those that could be read in two ways."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from covey.core.values.arrays import Array
from covey.federated.studies.tables.files.cells import MISSING, MISSING_AMONG_NUMBERS, Cell, label, marks, number, tidy
from covey.federated.studies.tables.files.errors import MixedColumn, TableError
from covey.federated.studies.tables.files.grid import Grid

_TRUTHS = {"false": 0.0, "true": 1.0}
# Such as "PC 17599", "V45" and "85123A", but not "12 kg" or "<0.5".
_CODE = re.compile(r"[A-Z][^a-z]*\d[^a-z]*|[A-Za-z]+[-_/ ]?\d{3,}\w*|\d{4,}-?[A-Z]{1,2}\d*")
_FEWEST_CODES = 3
_MOST_GRADES = 12
_FEWEST_OF_A_GRADE = 5


class Column:
    """One column's cells, which can be read as numbers, text or labels."""

    def __init__(self, grid: Grid, name: str, cells: Sequence[Cell]) -> None:
        self._grid = grid
        self._name = name
        self._cells = cells
        self._numbers: dict[Cell, str] = {}  # each with the decimal marks that fit it
        self._words: dict[Cell, str] = {}  # all other cells, each with its tidy spelling
        for cell in set(cells):
            fitting = marks(cell)
            if fitting:
                self._numbers[cell] = fitting
            else:
                self._words[cell] = tidy(cell)
        self._strays = {cell for cell, word in self._words.items() if word not in MISSING_AMONG_NUMBERS}

    @property
    def proven_marks(self) -> set[str]:
        """The decimal marks that its numbers leave no doubt of. Text with a number here and there proves nothing."""
        return set() if self._strays else set(self._numbers.values()) - {".,"}

    def labels(self) -> list[str | None]:
        """Return the cells as normalised labels, with None where one is missing."""
        missing = MISSING_AMONG_NUMBERS if self._numbers and not self._strays else MISSING
        spelt = {cell: None if self._words.get(cell) in missing else label(cell) for cell in set(self._cells)}
        return [spelt[cell] for cell in self._cells]

    def values(self, decimal: str | None, usual: str | None) -> Array | list[str | None]:
        """Return numbers if it holds those, and else text. `decimal` is the user's mark, and `usual` the file's."""
        if not self._strays:
            return self._parsed(decimal, usual)
        if not self._numbers and all(self._words[cell] in _TRUTHS for cell in self._strays):
            return np.array([_TRUTHS.get(self._words[cell], np.nan) for cell in self._cells])
        strays = [cell for cell in self._cells if cell in self._strays]
        is_mostly_numbers = sum(cell in self._numbers for cell in self._cells) >= len(strays)
        if is_mostly_numbers and not self._holds_codes() and not self._holds_grades(len(strays)):
            raise self._error(
                self._strays.__contains__,
                "has text among numbers; correct or empty that cell, declare its text with missing=, "
                "or name the columns that you need with columns=",
                MixedColumn,
            )
        return self.texts()

    def texts(self) -> list[str | None]:
        """The cells as they are written."""
        return [None if self._words.get(cell) in MISSING else str(cell) for cell in self._cells]

    def _holds_codes(self) -> bool:
        """Whether its numbers are codes that happen to have no letter, as tickets and diagnoses do."""
        codes = sum(bool(_CODE.fullmatch(str(cell))) for cell in self._strays)
        return codes >= max(_FEWEST_CODES, len(self._strays) / 2)

    def _holds_grades(self, stray_rows: int) -> bool:
        """Whether it has a few values, such as 0, 1, 2 and "3+", and its text is too common to be a slip."""
        are_whole = all(label(cell).isdecimal() for cell in self._numbers)
        is_short = len(self._numbers) + len(self._strays) <= _MOST_GRADES
        return are_whole and is_short and stray_rows >= _FEWEST_OF_A_GRADE

    def _parsed(self, decimal: str | None, usual: str | None) -> Array:
        proven = self.proven_marks
        mark = decimal or (next(self._numbers[c] for c in self._cells if self._is_proof(c)) if proven else usual)
        if mark and proven - {mark}:
            raise self._error(
                lambda cell: mark not in self._numbers.get(cell, mark),
                f"does not have the decimal mark {mark!r}, as {'decimal= says' if decimal else 'those above it do'}; "
                "write all numbers alike",
            )
        if not mark and any(map(self._is_ambiguous, self._numbers)):
            raise self._error(
                self._is_ambiguous,
                "has a mark before three digits, which may set off decimals or thousands; "
                "say which is the decimal mark with decimal=. or decimal=,",
            )
        read = {cell: number(cell, mark or ".") for cell in self._numbers}
        parsed = np.array([read.get(cell, np.nan) for cell in self._cells], np.float64)
        if np.isinf(parsed).any():
            raise self._error(lambda cell: np.isinf(read.get(cell, 0)), "is infinite; correct or empty that cell")
        return parsed

    def _is_proof(self, cell: Cell) -> bool:
        return self._numbers.get(cell) in (".", ",")

    def _is_ambiguous(self, cell: Cell) -> bool:
        return isinstance(cell, str) and cell in self._numbers and ("." in cell or "," in cell)

    def _error(self, is_wrong: Callable[[Cell], bool], problem: str, kind: type[TableError] = TableError) -> TableError:
        line, cell = next(pair for pair in zip(self._grid.lines, self._cells, strict=True) if is_wrong(pair[1]))
        return kind(f"{self._grid.origin.at(line, self._name)} {problem}", cell)
