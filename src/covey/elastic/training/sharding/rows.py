"""Rows that are keyed by id and spread over ranks, as a growing embedding's are, and what a `State` needs of them.

A table keeps its rows in a subclass of `KeyedRows`, and gives its state dict these entries, each at the top level:

- each `KeyedRows` itself. A State saves the rows that have changed, and restores by `clear` and `add`;
- one `Hyperparameters`, such as the learning rate. A forced resume keeps those that the script has changed;
- any counters and settings, as plain values that are the same on all ranks.

To load a state dict, the table passes each entry of the first kind to `KeyedRows.load`. So a State finds a table
wherever its state dict goes: under its own name, in a model, or in an object of the script's.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from covey.core.errors import UsageError

IDS = "ids"  # the column that all rows have, of int64
PIECE_BYTES = 4 << 20
_MANY = 8  # once more than one row in so many has changed, it is quicker to save all

Block: TypeAlias = Mapping[str, NDArray[Any]]  # some rows, as one array for each column

# Each is called with the rows of a table that has stepped.
update_watchers: list[Callable[["KeyedRows"], None]] = []


class RowColumn(NamedTuple):
    """What each row has in one column: NumPy's name for its type, and its shape."""

    dtype: str
    shape: tuple[int, ...] = ()


class RowSchema(NamedTuple):
    """What a set of rows is like. It is the same on all ranks, and a checkpoint that has another is refused."""

    columns: Mapping[str, RowColumn]
    freed: tuple[str, int] | None  # a column of scalars, and the value that a freed row has there
    terms: Mapping[str, Any]  # the arguments that decide the columns, as {"dim": 16}, by which a refusal explains
    key: tuple[str, ...] = (IDS,)  # the columns of scalars that tell rows apart, such as a feature's number and an id

    def record(self) -> np.dtype[Any]:
        """Return the type of one whole row, as it is saved."""
        return np.dtype([(name, column.dtype, column.shape) for name, column in self.columns.items()])

    def check_same(self, saved: "RowSchema", name: str) -> None:
        """Refuse saved rows that are of another kind."""
        for then, now in ((saved.terms, self.terms), (_shown(saved), _shown(self))):
            for key in (key for key in {**then, **now} if then.get(key) != now.get(key)):
                raise UsageError(
                    f"{name} has {key}={then.get(key)!r} in the checkpoint, and {key}={now.get(key)!r} in the script; "
                    "put that back, or start afresh with another --out"
                )


class Hyperparameters(dict[str, Any]):
    """A table's entry in a state dict for numbers such as its learning rate. It comes back as a plain dict."""


class KeyedRows(ABC):
    """One rank's rows. Row number `slot` is at `slot % block_rows` in the block `slot // block_rows`, and never moves.

    A subclass keeps `blocks` and `length` up to date, and calls `mark` for each row that it makes, changes or frees.
    """

    def __init__(self, schema: RowSchema, block_rows: int) -> None:
        self.schema, self.block_rows = schema, block_rows
        self.blocks: list[dict[str, NDArray[Any]]] = []  # the last may be short, if it has all rows below `length`
        self.length = 0  # the slots below this are in use, or freed
        self.is_whole = False  # it has all rows, however many ranks there are, and so has each other rank
        self.version = 0  # grows whenever rows change
        self.pending: int | None = None  # the number of the latest backward pass, while its gradients are unused
        self._backward_passes = 0
        self._changes: array[int] | None = None  # the marked slots. None if they are many, as before the first save
        self._is_changed = np.zeros(0, bool)  # whether each slot is among those
        self._length_taken = 0

    @abstractmethod
    def clear(self) -> None:
        """Drop all rows, so that `length` is 0, and all gradients."""

    @abstractmethod
    def add(self, piece: Block) -> None:
        """Copy in, and `mark`, some rows that this rank owns and does not have. Their arrays may be strided.

        Pieces come in any order, with no freed rows, and ranks get different numbers of them: use no collective.
        """

    def owners(self, ids: NDArray[np.int64], world: int) -> NDArray[np.int64]:
        """Return the rank that has each id's row among `world` ranks. A subclass may choose otherwise."""
        mixed = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0xD6E8FEB86659FD93)
        return ((mixed >> np.uint64(32)) * np.uint64(world) >> np.uint64(32)).view(np.int64)

    def owners_of(self, piece: Block, world: int) -> NDArray[np.int64]:
        """Return the rank that has each of these rows. Rows whose key is more than an id may choose by all of it."""
        return self.owners(np.ascontiguousarray(piece[IDS]), world)

    def mark(self, slots: NDArray[np.integer[Any]] | slice) -> None:
        """Note that these rows have been made, changed or freed. `length` has to cover them already."""
        self.version += 1
        if self._changes is None:
            return
        self._make_room()
        marked = np.arange(*slots.indices(self.length)) if isinstance(slots, slice) else slots
        fresh = marked[~self._is_changed.take(marked)]
        self._is_changed[fresh] = True
        self._changes.frombytes(fresh.astype(np.int64, copy=False).tobytes())
        if len(self._changes) > self.length // _MANY:
            self._changes = None

    def take_changes(self) -> NDArray[np.intp] | None:
        """Return the slots marked since the last call, in order, or None if they are many. Only a State calls this."""
        if self._length_taken < self.length:  # no save has had these, even if they are free
            version = self.version
            self.mark(slice(self._length_taken, self.length))
            self.version = version
        changes, self._changes, self._length_taken = self._changes, array("q"), self.length
        if changes is None:
            self._is_changed = np.zeros(0, bool)
            return None
        slots = np.sort(np.frombuffer(changes, np.int64))
        self._is_changed[slots] = False
        return slots[: slots.searchsorted(self.length)]

    def note_backward(self) -> None:
        """Note that the table has got gradients. No snapshot holds those, so saves wait until they are gone."""
        self._backward_passes += 1
        self.pending = self._backward_passes

    def note_zero_grad(self) -> None:
        """Note that the table has dropped its gradients."""
        self.pending = None

    def note_update(self) -> None:
        """Note that the table has stepped, which counts as an optimiser's step. Call it on one of its sets of rows."""
        self.pending = None
        for watcher in update_watchers:
            watcher(self)

    def load(self, saved: Any, name: str, rank: int = 0, world: int = 1) -> None:
        """Load this entry of a state dict: other `KeyedRows`, or whole columns as `elastic.load` gives them.

        A State has already restored the rows by then, and gives these same ones.
        """
        if saved is self:
            return
        if isinstance(saved, KeyedRows):
            self.schema.check_same(saved.schema, name)
            pieces = saved.pieces()
        else:
            whole = {key: np.asarray(column) for key, column in saved.items()}
            columns = {key: RowColumn(column.dtype.name, column.shape[1:]) for key, column in whole.items()}
            self.schema.check_same(self.schema._replace(columns=columns), name)
            pieces = self._cut(whole, len(whole[IDS]))
        self.clear()
        for piece in pieces:
            is_ours = self.owners_of(piece, world) == rank
            if is_ours.any():
                self.add({key: column[is_ours] for key, column in piece.items()})
        self.mark(slice(0, self.length))

    def saved_bytes(self) -> int:
        """Return the size of all this rank's rows in a save."""
        return self.length * self.schema.record().itemsize

    def pieces(self) -> Iterator[Block]:
        """Yield this rank's rows but for the freed, a few megabytes at a time."""
        freed = self.schema.freed
        for block, first in zip(self.blocks, range(0, self.length, self.block_rows), strict=False):
            for piece in self._cut(block, min(self.length - first, self.block_rows)):
                kept = piece[freed[0]] != freed[1] if freed else slice(None)
                yield {key: column[kept] for key, column in piece.items()}

    def _cut(self, block: Block, length: int) -> Iterator[Block]:
        most = max(PIECE_BYTES // self.schema.record().itemsize, 1)
        for start in range(0, length, most):
            yield {key: block[key][start : min(start + most, length)] for key in self.schema.columns}

    def _make_room(self) -> None:
        if len(self._is_changed) < self.length:
            flags = np.zeros(self.length + self.length // 4, bool)
            flags[: len(self._is_changed)] = self._is_changed
            self._is_changed = flags


def rows_in(value: Any) -> list[KeyedRows]:
    """Return the sets of rows in a state dict."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [rows for item in value for rows in rows_in(item)]
    return [value] if isinstance(value, KeyedRows) else []


def _shown(schema: RowSchema) -> dict[str, str]:
    return {name: f"{column.dtype}{list(column.shape)}" for name, column in schema.columns.items()}
