"""Handing a file to the library that reads its format, which its first bytes tell and its extension may not."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from covey.core.errors import sample
from covey.federated.studies.tables.files.cells import Cell, cell_of, marks, tidy
from covey.federated.studies.tables.files.errors import TableError, library
from covey.federated.studies.tables.files.grid import MAX_BYTES, CellSource, Grid, Row
from covey.federated.studies.tables.files.outline import are_row_names, find_table

_SAVE = "save it as CSV UTF-8, .xlsx or Parquet"
_MARKUP = ("<?xml", "<html", "<!DOCTYPE", '{"', "[{")


def open_grid(path: Path, sheet: str | None) -> Grid:
    """Read a text, Excel or Parquet file into its header and columns. `sheet` picks one of a workbook's sheets."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TableError(f"cannot read {path}: {error.strerror}; check its path and permissions") from None
    if len(content) > MAX_BYTES:
        raise TableError(f"{path} is larger than {MAX_BYTES >> 20} MB; save only the columns and rows that you need")
    if content.startswith(b"PK\x03\x04"):
        return _workbook(content, path, sheet)
    if content.startswith(b"PAR1\x15"):
        return _parquet(content, path)
    return _text(content, path)


def grid_of_frame(frame: Any, name: str) -> Grid:
    """Convert a DataFrame to a grid, which messages call `name`."""
    columns = [column.astype(object).where(column.notna(), None) for _, column in frame.items()]
    cells = [list(map(cell_of, column.tolist())) for column in columns]
    return Grid(CellSource(name), list(map(tidy, frame.columns)), cells, range(1, len(frame) + 1))


def _text(content: bytes, path: Path) -> Grid:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"{path}, line {line} is not UTF-8 text; save the file as UTF-8 (CSV UTF-8). Unpack a compressed file, "
            "and save an old .xls workbook, or one with a password, as .xlsx without one"
        ) from None
    if "\0" in text or text.startswith(_MARKUP):
        raise TableError(f"{path} holds binary data, JSON, XML or a web page, not a table; {_SAVE}")
    declared = re.match(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE)
    text = text[declared.end() :] if declared else text
    origin = CellSource(str(path), "line", declared[1] if declared else _delimiter(text[: 1 << 20]))

    def records() -> Iterator[Row]:
        reader, line = _reader(text, origin.delimiter, strict=True), 1
        try:
            for record in reader:
                yield Row(line, [cell.strip() for cell in record])
                line = reader.line_num + 1
        except csv.Error:
            raise TableError(
                f"{origin.at(line)} has a quote that does not close at the end of its cell, or a cell of over "
                f"{csv.field_size_limit():,} characters; mend that cell"
            ) from None

    rows = _filled(origin, records())
    if re.match(r'"[^\n]*\n"', text) and _lacks_first_name(rows):
        rows[0].cells.insert(0, "")
    return find_table(origin, rows)


def _lacks_first_name(rows: list[Row]) -> bool:
    """R's `write.table` quotes its header and its row names, and gives the header no cell for those."""
    header, body = rows[:1], rows[1:]
    if not body or any(len(row.cells) != len(header[0].cells) + 1 or row.cells[-1] == "" for row in body):
        return False
    return are_row_names([row.cells[0] for row in body])


def _reader(text: str, delimiter: str, strict: bool) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _delimiter(start: str) -> str:
    """Pick the delimiter that gives most rows of one length, and most numbers. Decimal commas mislead `csv.Sniffer`."""

    def merit(delimiter: str) -> int:
        records: list[list[str]] = []
        with suppress(csv.Error):
            records.extend(record for record in islice(_reader(start, delimiter, False), 200) if len(record) > 1)
        numbers = sum(bool(marks(cell.strip())) for record in records for cell in record)
        return max(Counter(map(len, records)).values(), default=0) + numbers

    return max("\t;|,", key=merit)  # the comma loses a tie, since it also occurs within cells


def _workbook(content: bytes, path: Path, wanted: str | None) -> Grid:
    openpyxl = library("openpyxl")
    with _damage(path, "an .xlsx workbook"), warnings.catch_warnings(action="ignore"):  # of styles that it drops
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 4 * MAX_BYTES:
            raise TableError(f"{path} unpacks to over {4 * MAX_BYTES >> 20:,} MB; save only the sheet that you need")
        with closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book:
            sheet = _sheet(book.worksheets, path, wanted)
            origin = CellSource(f"{path}, sheet {sheet.title!r}")
            rows = _filled(origin, _sheet_rows(sheet))
    return find_table(origin, rows)


def _sheet(sheets: list[Any], path: Path, wanted: str | None) -> Any:
    if wanted:
        found = [sheet for sheet in sheets if tidy(sheet.title) == tidy(wanted)]
    else:
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        found = [sheet for sheet in shown if any(map(_has_cells, _sheet_rows(sheet)))] or sheets[:1]
        # A sheet without a single number is a cover or a page of notes.
        found = [sheet for sheet in found if any(any(map(marks, row.cells)) for row in _sheet_rows(sheet))] or found
    if len(found) == 1:
        return found[0]
    problem = "has several sheets" if found else f"has no sheet {wanted!r}"
    titles = sample([repr(sheet.title) for sheet in found or sheets])
    raise TableError(f"{path} {problem}; name one of {titles} with sheet=NAME")


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs declare a wrong size, and the rest would be cut off
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield Row(line, list(map(cell_of, values)))


def _parquet(content: bytes, path: Path) -> Grid:
    parquet, origin = library("pyarrow.parquet"), CellSource(str(path))
    with _damage(path, "a Parquet file"):
        file = parquet.ParquetFile(io.BytesIO(content))
        origin.check_size(file.metadata.num_rows * file.metadata.num_columns)
        table = file.read(use_threads=False)
        kept = [at for at, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
        columns: list[list[Cell]] = [list(map(cell_of, table.column(at).to_pylist())) for at in kept]
    return Grid(origin, [tidy(table.column_names[at]) for at in kept], columns, range(1, len(table) + 1))


@contextmanager
def _damage(path: Path, kind: str) -> Iterator[None]:
    """The libraries raise a dozen kinds of exception for a broken file, and their messages may quote it."""
    try:
        yield
    except (TableError, MemoryError):
        raise
    except Exception as error:
        raise TableError(f"{path} is damaged, or is not {kind} ({type(error).__name__}); {_SAVE}") from None


def _filled(origin: CellSource, rows: Iterable[Row]) -> list[Row]:
    kept, cells = [], 0
    for row in filter(_has_cells, rows):
        cells += len(row.cells)
        origin.check_size(cells)
        kept.append(row)
    return kept


def _has_cells(row: Row) -> bool:
    """Dashes alone are a rule under the header, or a row of units that names none."""
    return any(not isinstance(cell, str) or cell.strip("-") for cell in row.cells)
