"""One rank's part of a table: what happens to its rows in a look-up and in a step. It makes no collective calls."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.core.errors import UsageError
from covey.elastic.embedding.admission import SightingCounter
from covey.elastic.embedding.columns import TableBudget
from covey.elastic.embedding.eviction import ExpiryQueue
from covey.elastic.embedding.index import ABSENT
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.settings import TableSettings
from covey.elastic.embedding.store import FEATURES, RowStore
from covey.elastic.training.sharding.rows import IDS, RowColumn, RowSchema

WEIGHT, LAST_SEEN = "weight", "last_seen"
_PIECE_VALUES = 1 << 15  # an update works on so many at a time, which stay in the processor's cache
_PIECE_ROWS = 1 << 18


class TableShard:
    """The rows that one rank owns, with their optimiser's state. All keys that it is given are distinct."""

    def __init__(self, settings: TableSettings, memory: int | None) -> None:
        self._settings, budget = settings, TableBudget(memory)
        self.rows = RowStore(_schema(settings), budget)
        self.stores = {"rows": self.rows}
        self._sightings = None
        if settings.admit_after > 1:
            self._sightings = SightingCounter(settings.admit_after, settings.candidates, budget)
            self.stores["sightings"] = self._sightings.rows
        self._found: tuple[RowKeys, Array, int] | None = None  # the latest keys, their slots, and the store's layout
        self._trainer: int | None = None  # the process that has trained it
        self.resume({"steps": 0, "updates": 0})

    def counters(self) -> dict[str, int]:
        """How many steps are complete, and how many of those had gradients."""
        return {"steps": self.steps, "updates": self._updates}

    def resume(self, counters: Mapping[str, Any]) -> None:
        """Go on from these counters, once the stores have been loaded."""
        self.steps, self._updates = int(counters["steps"]), int(counters["updates"])
        self._expiries = None
        if self._settings.evict_after:
            self._expiries = ExpiryQueue(self.rows.columns[LAST_SEEN].array, self._settings.evict_after)
            slots = self.rows.slots()
            for start in range(0, len(slots), _PIECE_ROWS):
                self._expiries.add(slots[start : start + _PIECE_ROWS], self.steps)

    def check_process(self) -> None:
        """Refuse to be used in a fork, which has none of the rows."""
        if self._trainer not in (None, os.getpid()):
            raise UsageError(
                "a GrowingEmbedding cannot be used in a fork of the process that trains it, such as a DataLoader's; "
                "look the ids up in the training loop, or export the table and load it"
            )

    def look_up(self, keys: RowKeys, *, is_training: bool) -> Array:
        """The keys' rows, with zeros for those that have none. In training, the keys count as seen."""
        slots = self._find(keys)
        if is_training:
            self._note_training()
            if not self._sightings:
                self._make(keys, slots, np.flatnonzero(slots == ABSENT))
            if self._expiries:
                seen = slots[slots != ABSENT]
                self.rows.columns[LAST_SEEN].array[seen] = self.steps + 1
                self.rows.mark(seen)
        self._found = keys, slots, self.rows.layout
        weight = self.rows.columns[WEIGHT].take(slots)
        weight[np.flatnonzero(slots == ABSENT)] = 0
        return weight

    def update(self, keys: RowKeys, gradient: Array, lr: float) -> None:
        """Apply the optimiser to those of the keys that have rows. The gradient may be overwritten."""
        slots, optimizer = self._find(keys), self._settings.optimizer
        present = np.flatnonzero(slots != ABSENT)
        if len(present) < len(slots):
            slots, gradient = slots[present], gradient.take(present, axis=0)
        self._updates += 1
        columns = [self.rows.columns[name] for name in (WEIGHT, *optimizer.STATE)]
        most = max(_PIECE_VALUES // self._settings.dim, 1)
        for start in range(0, len(slots), most):
            piece = slots[start : start + most]
            copies = [column.take(piece) for column in columns]
            optimizer.update(copies[0], copies[1:], gradient[start : start + most], lr, self._updates)
            for column, copy in zip(columns, copies, strict=True):
                column.put(piece, copy)
        self.rows.mark(slots)

    def admit(self, keys: RowKeys, counts: Array) -> None:
        """Count a step's sightings, and make the rows of the keys that have had enough."""
        assert self._sightings
        slots = self._find(keys)
        absent = np.flatnonzero(slots == ABSENT)
        self._make(keys, slots, absent[self._sightings.admitted(keys[absent], counts[absent])])

    def end_step(self) -> None:
        """Count the step, and evict the rows that have gone unseen for too long."""
        self.steps += 1
        self._found = None
        for slots in self._expiries.expired(self.steps) if self._expiries else ():
            self.rows.remove(slots)

    def _find(self, keys: RowKeys) -> Array:
        if self._found:  # a step's keys are usually those of its look-up
            known, slots, layout = self._found
            if layout == self.rows.layout and keys.equals(known):
                return slots
        return self.rows.find(keys)

    def _make(self, keys: RowKeys, slots: Array, places: Array) -> None:
        """Make rows for the keys at these places, and enter them in `slots`."""
        if not len(places):
            return
        new, settings = keys[places], self._settings
        weight = new.first_values(settings.dim, settings.seed, settings.init_std)
        slots[places] = self.rows.insert(new, {WEIGHT: weight, LAST_SEEN: np.array([self.steps + 1])})
        if self._expiries:
            self._expiries.add(slots[places], self.steps)

    def _note_training(self) -> None:
        if self._trainer is None:
            self._trainer = os.getpid()
            for store in self.stores.values():
                store.keep_from_forks()


def _schema(settings: TableSettings) -> RowSchema:
    vector = RowColumn("float32", (settings.dim,))
    columns = {IDS: RowColumn("int64"), **dict.fromkeys((WEIGHT, *settings.optimizer.STATE), vector)}
    if settings.features:
        columns[FEATURES] = RowColumn("int16")
    if settings.evict_after:
        columns[LAST_SEEN] = RowColumn("int32")
    terms = {
        "dim": settings.dim,
        "optimizer": settings.optimizer.NAME,
        "features": settings.features and list(settings.features),
        "evict_after": settings.evict_after and "a number",
    }
    key = (FEATURES, IDS) if settings.features else (IDS,)
    return RowSchema(columns, (LAST_SEEN, -1) if settings.evict_after else None, terms, key)
