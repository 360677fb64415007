"""Keyed rows that belong to no table: a copy that is to be saved later, and a placeholder for those in a snapshot."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from covey.elastic.training.sharding.rows import IDS, Block, KeyedRows, RowColumn, RowSchema

_BLOCK_ROWS = 1 << 16
_MOST_ROW_BYTES = 1 << 30
_TYPES = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


class PlainRows(KeyedRows):
    """Rows in the order in which they were added, with no way to find one by its id."""

    @classmethod
    def copy_of(cls, rows: KeyedRows) -> Self:
        """Copy the rows that are in use."""
        copy = cls(rows.schema, min(max(rows.length, 1), _BLOCK_ROWS))
        copy.is_whole = rows.is_whole
        for piece in rows.pieces():
            copy.add(piece)
        return copy

    def clear(self) -> None:
        """Drop all rows."""
        self.blocks, self.length = [], 0

    def add(self, piece: Block) -> None:
        """Put rows after the last."""
        first, end, columns = self.length, self.length + len(piece[IDS]), self.schema.columns
        while self.length < end:
            at = self.length % self.block_rows
            if not at:
                self.blocks.append(
                    {name: np.empty((self.block_rows, *one.shape), one.dtype) for name, one in columns.items()}
                )
            done, count = self.length - first, min(self.block_rows - at, end - self.length)
            for name, column in self.blocks[-1].items():
                column[at : at + count] = piece[name][done : done + count]
            self.length += count
        self.mark(slice(first, end))


@dataclass(frozen=True)
class DeferredRows:
    """Saved rows that have not been read. The ranks' parts have them under this name."""

    name: str
    schema: RowSchema

    def to_json(self) -> list[Any]:
        """Describe them for a snapshot's tree."""
        columns = [[name, *column] for name, column in self.schema.columns.items()]
        return [self.name, columns, self.schema.freed, dict(self.schema.terms), self.schema.key]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        """Read what `to_json` has returned. Anything else raises one of the errors that `reading` reports."""
        name, listed, freed, terms, key_columns = fields
        columns = {key: RowColumn(dtype, tuple(shape)) for key, dtype, shape in listed}
        if not (isinstance(name, str) and isinstance(terms, dict) and columns.get(IDS) == RowColumn("int64")):
            raise ValueError("some rows have no name or no ids")
        if not all(key and isinstance(key, str) and _is_possible(column) for key, column in columns.items()):
            raise ValueError(f"{name} has an impossible column")
        if IDS not in key_columns or any(columns[key].shape for key in key_columns):
            raise ValueError(f"{name} has an impossible key")
        if freed is not None:
            key, value = freed
            if columns[key].shape or not isinstance(value, int):
                raise ValueError(f"{name} has an impossible mark for freed rows")
            freed = (key, value)
        return cls(name, RowSchema(columns, freed, terms, tuple(key_columns)))


def _is_possible(column: RowColumn) -> bool:
    has_shape = all(type(length) is int and length >= 0 for length in column.shape)
    return column.dtype in _TYPES and has_shape and math.prod(filter(None, column.shape)) < _MOST_ROW_BYTES
