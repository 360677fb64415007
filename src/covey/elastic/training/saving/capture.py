"""One rank's state at one moment, which a save turns into a snapshot."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from covey.core import linux
from covey.elastic.training import generators
from covey.elastic.training.saving import ranks
from covey.elastic.training.saving.resizing import ResizeRule
from covey.elastic.training.sharding.dtensors import local_of
from covey.elastic.training.sharding.optimizers import is_sharded, state_of
from covey.elastic.training.sharding.row_copies import PlainRows
from covey.elastic.training.sharding.rows import KeyedRows, rows_in
from covey.elastic.training.snapshot import SnapshotPlan
from covey.elastic.training.values import PlainValue

_MOST_OF_SPARE_MEMORY = 0.25


# What a capture holds beside the script's objects. No keyword can clash with these.
CURSOR, LOOP_END = "covey:cursor", "covey:loop-end"


@dataclass(frozen=True)
class StateContents:
    """What a script has given its State, by name."""

    objects: Mapping[str, Any]  # that have `state_dict` and `load_state_dict`, plain values among them
    generators: Mapping[str, Any]
    on_resize: Mapping[str, ResizeRule]

    @cached_property
    def is_sharded(self) -> bool:
        """Whether any of the objects is sharded, as the script has made them."""
        return any(is_sharded(state_of(one)) for one in self.objects.values())

    @cached_property
    def rows(self) -> list[KeyedRows]:
        """The keyed rows of the tables that are among the objects, or inside them. A plain value has only copies."""
        states = [state_of(one) for one in self.objects.values() if not isinstance(one, PlainValue)]
        return list(dict.fromkeys(rows_in(states)))

    def capture(self, cursor: Any = None, at_loop_end: Any = None) -> "CapturedState":
        """Capture the state as it is now, with a bookmark's cursor and the `small_entries` of an earlier capture."""
        states = {name: state_of(one) for name, one in self.objects.items()}
        plain = frozenset(name for name, one in self.objects.items() if isinstance(one, PlainValue))
        return CapturedState(
            states | {CURSOR: cursor, LOOP_END: at_loop_end}, generators.capture(self.generators), plain
        )


@dataclass(frozen=True)
class CapturedState:
    """One rank's state dicts and generators. The dicts point at the live tensors, unless it has been `set_aside`."""

    states: dict[str, Any]
    generators: bytes
    plain: frozenset[str] = frozenset()  # the names of the plain values
    checksums: ranks.Checksums | None = None  # of one that was set aside without a copy

    def small_entries(self) -> dict[str, Any]:
        """Copy what a script changes between two loops: plain values, generators, and entries that have no tensor."""
        parts: dict[str, Any] = {}
        for name, state in self.states.items():
            if name in self.plain and not is_sharded(state):
                parts[name] = {"whole": state}
            elif isinstance(state, dict) and name not in (CURSOR, LOOP_END):
                small = {key: value for key, value in state.items() if not (_tensors_in(value) or is_sharded(value))}
                parts[name] = {"entries": small}
        return {"parts": copied(parts), "generators": self.generators}

    def version(self) -> object:
        """Return something that changes when the state does, and that is far quicker to get than a checksum."""
        tensors = [tensor for tensor in _tensors_in(self.states) if not tensor.is_inference()]
        versions = [(tensor._version, local_of(tensor)._version) for tensor in tensors]
        return SnapshotPlan(self.small_entries()).checksum(), versions, [rows.version for rows in rows_in(self.states)]

    def set_aside(self) -> "CapturedState":
        """Make it fit to be saved later, whatever the script does to its objects until then.

        Where there is no room for a copy, checksums can at least tell whether it is still as it was.
        """
        plan = SnapshotPlan(self.states)
        size = sum(tensor.nbytes for tensor in plan.local_tensors())
        size += sum(rows.saved_bytes() for rows in plan.rows.values())
        wanted = size * int(os.environ["LOCAL_WORLD_SIZE"])
        if wanted < _MOST_OF_SPARE_MEMORY * linux.spare_memory():
            with suppress(MemoryError, torch.cuda.OutOfMemoryError):
                copies = {rows: PlainRows.copy_of(rows) for rows in plan.rows.values()}
                return replace(self, states=copied(self.states, copies))
        return replace(self, checksums=ranks.checksums_of(self.states, with_shards=True))

    def has_changed(self) -> bool:
        """Whether the script has changed what was set aside without a copy."""
        return self.checksums is not None and self.checksums != ranks.checksums_of(self.states, with_shards=True)


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def copied(value: Any, rows: Mapping[KeyedRows, KeyedRows] | None = None) -> Any:
    """Copy a state, given the copies of its keyed rows.

    `copy.deepcopy` refuses a tensor that has a gradient's history, such as a loss.
    """
    if rows and isinstance(value, KeyedRows):
        return rows[value]
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = copied(item, rows)
        return mapping
    if isinstance(value, list):
        return [copied(item, rows) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(copied(item, rows) for item in value)
    return value.copy() if isinstance(value, np.ndarray | set) else value
