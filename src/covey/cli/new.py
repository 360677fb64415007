"""`covey new`, which starts an app from a template."""

from pathlib import Path
from typing import Annotated

import typer

from covey.core.console.reporting import reported
from covey.local.new_app import TEMPLATE_NAMES, next_commands, write_app


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    template: Annotated[
        str,
        typer.Option(
            metavar="NAME", help=f"One of: {', '.join(TEMPLATE_NAMES)}.", autocompletion=lambda: TEMPLATE_NAMES
        ),
    ] = "numpy",
) -> None:
    """Write a federated app that runs as it is.

    Example: covey new my-app --template pytorch
    """
    with reported():
        write_app(template, folder)
        print(f"Wrote {folder / 'app.py'}. Next:\n")
        for command in next_commands(folder):
            print(f"  {command}")
