"""Finding the table among a sheet's rows: titles above it, totals and notes below, and margins beside it."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from covey.federated.studies.tables.files.cells import MISSING_AMONG_NUMBERS, Cell, marks, tidy
from covey.federated.studies.tables.files.errors import TableError
from covey.federated.studies.tables.files.grid import CellSource, Grid, Row

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|mean|average|summe|gesamt|totaal|totale|somme)( ?\(.*\))?:?")
_ROWS_FOR_HEADER = 200


def find_table(origin: CellSource, rows: list[Row]) -> Grid:
    """Find the header and the data among a sheet's non-empty rows. Raise `TableError` if they do not fit together."""
    if not rows:
        raise TableError(f"{origin.name} is empty; even a site without rows needs the header that names the columns")
    start = _header(origin, rows[:_ROWS_FOR_HEADER])
    header, body = rows[start], rows[start + 1 :]
    skipped: list[int] = []
    named = _used(header)
    while body and len(named) > 1 and (_is_total(body) or _is_note(body, header)):
        skipped.insert(0, body.pop().line)
    width = named[-1] + 1
    for row in body:
        _check_row(origin, row, width)
        row.cells.extend([""] * (width - len(row.cells)))
    lines = [row.line for row in body]
    for at in sorted(set(range(width)) - set(named)):
        cells = [row.cells[at] for row in body]
        used = _used(Row(0, cells))
        if used and not (at == 0 and are_row_names(cells)):
            raise TableError(
                f"{origin.at(lines[used[0]])} has a value in column {at + 1}, which the header in {origin.unit} "
                f"{header.line} does not name; name that column, or delete it"
            )
    columns = [[row.cells[at] for row in body] for at in named]
    return Grid(origin, [tidy(header.cells[at]) for at in named], columns, lines, skipped)


def _header(origin: CellSource, rows: list[Row]) -> int:
    """The first row of names that spans the table. A title spans less."""
    # A wide row has more say, so that it outvotes the titles and notes around a short table.
    filled = [[] if at + 1 < len(rows) and _is_caption(row) else _used(row) for at, row in enumerate(rows)]
    votes: Counter[int] = Counter()
    for used in filled:
        votes.update(dict.fromkeys(used, len(used) ** 2))
    span = {at for at, count in votes.items() if 2 * count > max(votes.values())}
    shares = [len(span.intersection(used)) / len(span) for used in filled]
    widest = shares.index(max(shares))
    # Names that span most of it, right above, are a header with a gap, unless the widest row has names too.
    for at in range(widest, -1, -1):
        if (shares[at] > 0.5 or (shares[at] == 0.5 and rows[at].cells[0] == "")) and _are_names(rows[at]):
            return at
    raise TableError(
        f"{origin.at(rows[widest].line)} has numbers where the header should be; put a row of names above the data, "
        "with a letter in each. If it is there, see that it has the same separator as the data"
    )


def _are_names(row: Row) -> bool:
    """Numbers name columns only as a series beside a word, as years do."""
    numbers = [str(cell) for cell in row.cells if marks(cell)]
    if not numbers:
        return True
    is_whole = 1 < len(numbers) < len(_used(row)) and all(number.isdecimal() and len(number) < 5 for number in numbers)
    is_series = is_whole and all(int(a) + 1 == int(b) for a, b in pairwise(numbers))
    return is_series and (len(numbers) > 3 or int(numbers[0]) >= 1900)


def _is_total(body: list[Row]) -> bool:
    """Whether the last row is a total. A word that also occurs further up is a value, such as a rating of "average"."""
    at = _used(body[-1])[0]
    word = tidy(body[-1].cells[at])
    if not _TOTAL.fullmatch(word):
        return False
    return all(at >= len(row.cells) or tidy(row.cells[at]) != word for row in body[:-1])


def _is_note(body: list[Row], header: Row) -> bool:
    """Whether the last row is a note below the table, and not a row of data in which little is known."""
    last, above = body[-1], body[-2] if len(body) > 1 else header
    first, *others = _used(last)
    text = last.cells[first]
    if not isinstance(text, str) or marks(text) or tidy(text) in MISSING_AMONG_NUMBERS or first > _used(header)[0]:
        return False
    if others:
        return _is_caption(last)
    stands_apart = last.line > above.line + 1 or " " in text or text[0] in "#*"
    return stands_apart or any(first < len(row.cells) and marks(row.cells[first]) for row in body[:1])


def _is_caption(row: Row) -> bool:
    """Whether a row is a caption with its value, such as "Exported by:" and a name."""
    first, *others = (str(row.cells[at]) for at in _used(row))
    return len(others) == 1 and first.endswith(":") and not others[0].endswith(":")


def _check_row(origin: CellSource, row: Row, width: int) -> None:
    if origin.delimiter and len(row.cells) < width:
        raise TableError(
            f"{origin.at(row.line)} has {len(row.cells)} of the header's {width} cells; give it one for each column, "
            "even if empty, or delete it"
        )
    if any(cell != "" for cell in row.cells[width:]):
        hint = f", or put quotes around a cell that holds {origin.delimiter!r}" if origin.delimiter else ""
        raise TableError(
            f"{origin.at(row.line)} has more cells than the header, which has {width}; name or delete the rest{hint}"
        )
    first = row.cells[0]
    if isinstance(first, str) and first.lower() in ("subtotal", "sub-total", "grand total"):
        raise TableError(f"{origin.at(row.line)} is a total among the data; delete all such rows")


def are_row_names(cells: Sequence[Cell]) -> bool:
    """Whether cells are row numbers or names, which pandas and R write as an unnamed first column, and not data."""
    numbers = [cell for cell in cells if marks(cell)]
    is_measured = len(numbers) == len(cells) and not all(str(cell).isdecimal() for cell in numbers)
    # R numbers the copies of row 7 as 7.1, 7.2 and so on.
    whole = set(map(str, cells)) if is_measured else set()
    are_copies = all(str(cell).partition(".")[0] in whole for cell in numbers) if is_measured else True
    return len(set(cells)) == len(cells) and "" not in cells and are_copies


def _used(row: Row) -> list[int]:
    return [at for at, cell in enumerate(row.cells) if cell != ""]
