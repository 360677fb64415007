"""Reading a checkpoint in one process, outside any job."""

import copy
import math
import os
from pathlib import Path
from typing import Any

import torch

from covey.core.errors import Damaged, UsageError
from covey.core.storage import files
from covey.elastic.header import reading
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder, checksum_in, is_whole
from covey.elastic.training.resharding.reader import ShardReader, Wanted
from covey.elastic.training.resharding.row_reader import whole_columns
from covey.elastic.training.saving import ranks
from covey.elastic.training.saving.restoring import RANKS
from covey.elastic.training.sharding.dtensors import shard_of
from covey.elastic.training.sharding.row_copies import DeferredRows
from covey.elastic.training.snapshot import DeferredTensor, Snapshot
from covey.protocol.states import CHECKPOINTS


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the state dicts and plain values of a checkpoint, by the names that `State` was given.

    `path` is a checkpoint, or a run's folder, of which the newest undamaged checkpoint is read. Tensors come back whole
    and on the CPU, however they were sharded. Of values that differed among the ranks, these are rank 0's. A table's
    rows come back as a dict with a tensor for each column, in the order of their ids.
    """
    place = Path(path).expanduser()
    with files.using(place), os.fdopen(_opened(place), "rb") as file:
        snapshot = Snapshot(file.fileno())
        held = {number: (snapshot.fd, start) for number, (start, _) in enumerate(snapshot.parts)}
        by_rank = snapshot.nested(RANKS)
        wanted: list[Wanted] = []
        states = {}
        with reading():
            for name in (name for name in snapshot.names() if not name.startswith("covey:")):
                state = snapshot.read(name, "cpu")
                if by_rank and name in by_rank[0].names():
                    state = ranks.with_part(state, by_rank[0].read(name, "cpu"))
                states[name] = _with_memory(state, wanted, snapshot)
        ShardReader(snapshot, held, None, takes_any_copy=True).fill(wanted)
    return states


def _opened(place: Path) -> int:
    if place.is_dir():
        folder = place / CHECKPOINTS if (place / CHECKPOINTS).is_dir() else place
        found = CheckpointFolder(folder, 1).open_newest(-1)
        if not found:
            raise UsageError(f"{place} holds no checkpoint of elastic.State; `covey pull` fetches a job's")
        return found[1]
    if not place.exists():
        raise UsageError(f"there is no {place}; elastic.load takes a run's folder, or a checkpoint in it")
    fd, checksum = os.open(place, os.O_RDONLY), checksum_in(place.name)
    if checksum and not is_whole(fd, checksum):
        os.close(fd)
        raise Damaged(f"{place} does not match its checksum: it is damaged")
    return fd


def _with_memory(state: Any, wanted: list[Wanted], snapshot: Snapshot) -> Any:
    """Put a whole tensor in place of each sharded one, and note in `wanted` that it is yet to be filled."""
    if isinstance(state, DeferredRows):
        return whole_columns(state, snapshot.fd, [start for start, _ in snapshot.parts])
    if isinstance(state, DeferredTensor):
        if math.prod(state.shape) > os.fstat(snapshot.fd).st_size:
            raise ValueError(f"{state.name} is larger than the file")
        tensor = torch.empty(state.shape, dtype=getattr(torch, state.dtype), device="cpu")
        wanted.append((state, shard_of(tensor, state.name)))
        return tensor
    if isinstance(state, dict):
        mapping = copy.copy(state)  # which keeps a module's metadata
        for key, item in state.items():
            mapping[key] = _with_memory(item, wanted, snapshot)
        return mapping
    if type(state) in (list, tuple):
        return type(state)(_with_memory(item, wanted, snapshot) for item in state)
    return state
