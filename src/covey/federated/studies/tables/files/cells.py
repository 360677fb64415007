"""How people spell names, numbers, labels and missing values."""

import re
import unicodedata
from decimal import Decimal
from typing import TypeAlias

Cell: TypeAlias = str | int | float  # "" when it is empty

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n", "?", "#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!"}
)
# Among words these can be answers: a test that came out "-", a complication of "none".
MISSING_AMONG_NUMBERS = MISSING | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "none", "missing", "unknown"}

_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{LEFT-TO-RIGHT MARK}"))


def _notation(decimal: str, thousands: str) -> tuple[re.Pattern[str], dict[int, str | None]]:
    group = f"[{thousands}{_SPACERS}]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the last as in India
    pattern = rf"[-+\N{{MINUS SIGN}}]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d{{1,3}})?"
    plain = {**dict.fromkeys(thousands + _SPACERS), decimal: ".", "\N{MINUS SIGN}": "-"}
    return re.compile(pattern, re.ASCII), {ord(old): new for old, new in plain.items()}


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}


def tidy(text: object) -> str:
    """Normalise a name or a word: lower case, single spaces, composed accents, and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", str(text)).translate(_INVISIBLE).lower().split())


def marks(cell: Cell) -> str:
    """Return the decimal marks under which a cell is a number: ".", ",", both or neither."""
    if not isinstance(cell, str):
        return ".,"
    return ("." if _NOTATIONS["."][0].fullmatch(cell) else "") + ("," if _NOTATIONS[","][0].fullmatch(cell) else "")


def number(cell: Cell, decimal: str) -> float:
    """Parse a cell that is a number under this decimal mark."""
    is_plain = not isinstance(cell, str) or (decimal == "." and cell.lstrip("-").replace(".", "").isdecimal())
    return float(cell if is_plain else str(cell).translate(_NOTATIONS[decimal][1]))  # translating is slow


def label(cell: Cell) -> str:
    """Normalise a cell as a class or a level: 1, 1.0, "01" and "1,0" are one label, and so are "Yes" and " yes"."""
    text = tidy(cell)
    if not re.fullmatch(r"[-+]?[0-9]{1,25}(?:[.,][0-9]*)?", text):
        return text
    return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}"


def cell_of(value: object) -> Cell:
    """Convert a value from a typed format to a cell. Dates and all else that is not a number become text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return "" if value != value else float(value) if isinstance(value, Decimal) else value
    return "" if value is None else str(value).strip()
