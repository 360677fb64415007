"""What is wrong with a table, in words that may leave the site."""

import importlib
from typing import Any

from covey.core.errors import UsageError


class TableError(UsageError):
    """A table cannot be read. `reason` quotes no cell, so it may go to the server; the full message adds the cell."""

    def __init__(self, reason: str, cell: object = None) -> None:
        super().__init__(reason if cell is None else f"{reason}. The cell holds {str(cell)[:60]!r}")
        self.reason = reason


class MixedColumn(TableError):
    """A column of numbers has some text. Other sites' tables may yet show that it is a column of codes."""


def library(module: str) -> Any:
    """Import an optional library, or raise a `TableError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise TableError(f"reading this table needs {package}; install it with: pip install {package}") from None
