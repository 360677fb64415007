"""Read MovieLens ratings or Criteo's click logs, a block at a time, as labels and raw ids.

MovieLens is by GroupLens: Harper and Konstan (2015), "The MovieLens Datasets: History and Context".
"""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import delimited
import numpy as np
from delimited import Block, DataError, Table

RATINGS = ("userId", "movieId", "rating", "timestamp")
MOVIES = ("movieId", "title", "genres")
COUNTS = tuple(f"I{number}" for number in range(1, 14))
CATEGORIES = tuple(f"C{number}" for number in range(1, 27))
CRITEO = ("label", *COUNTS, *CATEGORIES)
EXPECTED = (
    "expected UTF-8 text, plain or gzipped, with the columns userId, movieId, rating, timestamp (MovieLens) "
    "or label, I1..I13, C1..C26 (Criteo)"
)
EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"}
GENRE_FIELDS = 3
HEXADECIMAL = re.compile(r"[0-9a-f]{1,15}")
NONE = -1  # The id of an empty category.

Columns = dict[str, np.ndarray]
Place = tuple[int, int]  # The number of a file, and how many of its lines have been read.


class ClickFiles:
    """Files and folders of one kind. `fields` names the ids of a row, and `notes` says what was left out."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.notes: list[str] = []
        self._tables = [table for path in paths for table in tables_at(path.expanduser(), self.notes)]
        first = self._tables[0]
        for other in self._tables:
            if other.layout != first.layout:
                raise DataError(f"{first.path} and {other.path} mix MovieLens and Criteo data; name files of one kind")
        self._genres = genres(first.path.parent) if first.layout == RATINGS else {}
        self.fields = list(CRITEO[1:])
        if first.layout == RATINGS:
            self.fields = ["user", "movie", *(f"genre{place + 1}" for place in range(GENRE_FIELDS) if self._genres)]

    def blocks(self, place: Place = (0, 0)) -> Iterator[tuple[np.ndarray, Place]]:
        """Yield the rows from this place on, each as a label and an id for each field, with the place after them."""
        is_empty = place == (0, 0)
        for number, table in list(enumerate(self._tables))[place[0] :]:
            for block in table.blocks(after=place[1] if number == place[0] else 0):
                columns = ratings(block, self._genres) if table.layout == RATINGS else criteo(block)
                is_empty = False
                yield np.column_stack([columns[name] for name in ("label", *self.fields)]), (number, block.lines[-1])
        if is_empty:
            raise DataError(f"{self._tables[0].path} has a header but no rows")


def tables_at(path: Path, notes: list[str]) -> Iterator[Table]:
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith((".", "_")))
        # A MovieLens folder also holds tags and ready-made splits, which have the shape of ratings.
        files = named(path, r"ratings\.\w+|u\.data")[:1] or files
    tables = {file: delimited.find(file, [CRITEO, RATINGS]) for file in files}
    if not any(tables.values()):
        if path.is_dir():
            raise DataError(f"{path} has no file of ratings or clicks; {EXPECTED}")
        raise DataError(f"{path} {fault(path)}; {EXPECTED}")
    notes += [
        f"{file} was left out: it holds neither ratings nor labelled clicks" for file in files if not tables[file]
    ]
    return filter(None, tables.values())


def fault(path: Path) -> str:
    """Why this file is of neither kind."""
    start = next(filter(str.strip, delimited.lines(path)), "").rstrip("\n")
    if not start:
        return "is empty"
    if "\0" in start:
        return "is UTF-16 or not text"
    names = [delimited.tidy(name) for name in re.split(r"[\t,;|]", start)]
    for layout in (CRITEO, RATINGS[:3]):
        missing = [name for name in layout if delimited.tidy(name) not in names]
        if 0 < len(missing) < len(layout) / 2:
            return f"has no column {', '.join(missing)}"
    return f"starts with {start[:60]!r} ({len(names)} cells)"


def named(folder: Path, pattern: str) -> list[Path]:
    files = (file for file in folder.iterdir() if re.fullmatch(rf"({pattern})(\.gz)?", file.name.lower()))
    return sorted(filter(Path.is_file, files))


def ratings(block: Block, genres: dict[int, list[int]]) -> Columns:
    columns = {
        "label": block.column("rating", liked),
        "user": block.column("userId", identifier),
        "movie": block.column("movieId", identifier),
    }
    distinct, rows = np.unique(columns["movie"], return_inverse=True)
    found = np.array([genres.get(movie, [NONE] * GENRE_FIELDS) for movie in distinct.tolist()], np.int64)
    return columns | {f"genre{place + 1}": found[rows, place] for place in range(GENRE_FIELDS)}


def genres(folder: Path) -> dict[int, list[int]]:
    """Each movie's first few genres. There are none without a list of movies."""
    files = named(folder, r"movies\.(csv|tsv|dat)")
    if not files:
        return {}
    table = delimited.find(files[0], [MOVIES])
    if not table:
        raise DataError(f"{files[0]} is not UTF-8 text with the columns {', '.join(MOVIES)}; mend or remove it")
    known: dict[int, list[int]] = {}
    for block in table.blocks():
        fields = np.column_stack([block.column("genres", partial(genre, place)) for place in range(GENRE_FIELDS)])
        known.update(zip(block.column("movieId", identifier).tolist(), fields.tolist(), strict=True))
    return known


def criteo(block: Block) -> Columns:
    return {
        "label": block.column("label", clicked),
        **{name: block.column(name, magnitude) for name in COUNTS},
        **{name: block.column(name, category) for name in CATEGORIES},
    }


def number(cell: str) -> float:
    """With a decimal point or comma. NaN for all that is not a number."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def whole(cell: str) -> int:
    # 1,000 and 1.000 are each one in some countries and a thousand in others.
    value = number(cell)
    if cell[-4:-3] in (".", ",") or not value.is_integer():
        raise ValueError("a whole number, with no separator of thousands")
    return int(value)


def identifier(cell: str) -> int:
    if re.fullmatch(r"[-+]?[0-9]{1,19}", cell) and -(2**63) <= int(cell) < 2**63:
        return int(cell)
    # A spreadsheet writes a long number as 1.23457E+15, which is no longer the id.
    if "e" in cell.lower() or abs(whole(cell)) >= 2**53:
        raise ValueError("a whole number of up to 64 bits, with all its digits")
    return whole(cell)


def liked(cell: str) -> int:
    stars = number(cell)
    if not 0 <= stars <= 5:
        raise ValueError("a number from 0 to 5")
    return int(stars >= 4)


def clicked(cell: str) -> int:
    value = number(cell)
    if value not in (0, 1):
        raise ValueError("0 or 1")
    return int(value)


def magnitude(cell: str) -> int:
    """Counts have long tails, so those above 2 are grouped by the square of their logarithm. Empty is -4."""
    if cell.lower() in EMPTY:
        return -4
    count = whole(cell)
    return 2 + int(math.log(count) ** 2) if count > 2 else max(count, -3)


def category(cell: str) -> int:
    """Criteo's categories are hexadecimal numbers, and are their own ids. Any other word gets a negative one."""
    cell = unicodedata.normalize("NFC", cell.lower())
    if cell in EMPTY:
        return NONE
    if HEXADECIMAL.fullmatch(cell):
        return int(cell, 16)
    return NONE - 1 - (int.from_bytes(hashlib.blake2b(cell.encode(), digest_size=8).digest()) >> 2)


def genre(place: int, cell: str) -> int:
    names = cell.split("|")
    return category(names[place].strip()) if place < len(names) else NONE
