"""Asking the user's coordinator, and printing its answers as tables or JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.core.console.reporting import reported
from covey.core.console.terminal import printable

if TYPE_CHECKING:
    from covey.protocol.client.link import Link

Server = Annotated[str | None, typer.Option(envvar="COVEY_SERVER", metavar="URL", help="The coordinator's address.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def connected(server: str | None) -> Iterator["Link"]:
    """Give a link to the coordinator. An error in the block is printed, and ends the command."""
    from covey.protocol.client.link import linked

    with reported(), linked(server) as link:
        yield link


def print_json(thing: Any) -> None:
    """Print indented JSON to standard output."""
    print(json.dumps(thing, indent=2))


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    """Print these columns of the rows, aligned. As JSON, the rows are printed whole."""
    if as_json:
        return print_json(rows)
    lines = [
        [column.upper() for column in columns],
        *([cell(column, row[column]) for column in columns] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())
    return None


def cell(name: str, value: Any) -> str:
    """A value as one line of a table. The column's name tells whether it is a time, which is shown as local time."""
    if value and name in ("submitted", "started", "ended", "joined", "created", "revoked", "time"):
        return datetime.fromisoformat(value).astimezone().strftime("%F %T")
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    return printable(text).replace("\n", " ") or "-"
