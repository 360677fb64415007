"""Reading the fields that people write, and naming the one that is wrong."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from covey.core.errors import UsageError


def refuse_unknown(given: Collection[str], known: Collection[str], what: str) -> None:
    """Raise `UsageError` for a field that is not among `known`, and suggest the closest."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"it takes: {', '.join(known)}"
            raise UsageError(f"{what} has no field {name!r}; {advice}")


@contextmanager
def explained(where: str = "") -> Iterator[None]:
    """Turn pydantic's report into a line that names the field, and never repeats a value, which may be a secret."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = [
            str(part) for part in first["loc"] if part not in ("program", "script", "package", "container", "[key]")
        ]
        message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UsageError(": ".join(filter(None, [".".join(filter(None, [where, *place])), message]))) from None


def spelling(name: object) -> str:
    """A field's name in its one spelling: lower case, with underscores."""
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


def spelt(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """The table with `spelling` applied to its keys. Raises `UsageError` if two become one."""
    fields: dict[str, Any] = {}
    for name, value in table.items():
        if spelling(name) in fields:
            raise UsageError(f"{path} gives {spelling(name)} twice")
        fields[spelling(name)] = value
    return fields
