"""The few collectives that Covey adds to a script's own."""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from covey.core.errors import UsageError
from covey.elastic.training.snapshot import Draft

_SLACK_BYTES = 256
_PIECE_BYTES = 4 << 20  # the store takes 8 MiB at most


class World:
    def __init__(self) -> None:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UsageError("call torch.distributed.init_process_group() before elastic.State()")
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.size: int = dist.get_world_size() if dist.is_initialized() else 1
        self._store = dist.distributed_c10d._get_default_store() if self.size > 1 else None
        self._room = 0  # for what each rank sends. It is kept, so that gathering seldom takes two collectives
        # With NCCL, each would have to wait for the GPU's queue to drain.
        self._group = (
            dist.new_group(backend="gloo") if self.size > 1 and "gloo" not in dist.get_backend_config() else None
        )

    def over_store(self) -> "StoreWorld":
        """The same ranks, for a last save after the script has ended."""
        return StoreWorld(self._store, self.rank, self.size)

    def collected(self, draft: Draft, receivers: Sequence[int]) -> list[Any]:
        """Every rank's snapshot, each as a tensor of bytes, on the ranks that are `receivers`. Others get none."""
        (size,) = self.greatest([draft.size])
        ours = torch.zeros(int(size), dtype=torch.uint8, device="cpu")
        draft.write(ours.numpy().data)
        parts = [torch.empty_like(ours) for _ in range(self.size if self.rank in receivers else 0)]
        for receiver in receivers:
            dist.gather(ours, parts if receiver == self.rank else None, receiver, self._group)
        return parts

    def greatest(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor: Any = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return list(tensor.tolist())

    def gathered(self, data: bytes) -> list[bytes]:
        """By rank. torch's own way would unpickle what other machines send."""
        if self.size == 1:
            return [data]
        padded = len(data).to_bytes(8) + data[: self._room].ljust(self._room)
        ours = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        dist.all_gather(parts, ours, self._group)
        wholes = [part.numpy().tobytes() for part in parts]
        lengths = [int.from_bytes(whole[:8]) for whole in wholes]
        if max(lengths) > self._room:
            self._room = max(lengths) + _SLACK_BYTES
            return self.gathered(data)
        return [whole[8 : 8 + length] for whole, length in zip(wholes, lengths, strict=True)]


class StoreWorld:
    """The collectives of `World` over the ranks' store, for when the script may have destroyed its process group.

    A new group would not do: gloo can deadlock or abort if it is taken down just after a collective.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        self._calls = itertools.count()

    def greatest(self, values: Sequence[float]) -> list[float]:
        by_rank = map(json.loads, self.gathered(json.dumps(values).encode()))
        return list(map(max, zip(*by_rank, strict=True)))

    def gathered(self, data: bytes) -> list[bytes]:
        return [data] if self.size == 1 else self._read(self._write(data))

    def collected(self, draft: Draft, receivers: Sequence[int]) -> list[Any]:
        draft.write(ours := memoryview(bytearray(draft.size)))
        key = self._write(ours)
        wholes = self._read(key) if self.rank in receivers else []
        return [torch.frombuffer(bytearray(whole), dtype=torch.uint8) for whole in wholes]

    def close(self) -> None:
        """Rank 0 may be keeping the store, so it stays until the others have no more use for it."""
        if self.rank:
            with suppress(RuntimeError):  # rank 0 may be gone before it has answered
                self._store.set(f"covey/done/{self.rank}", "")
        elif self.size > 1:
            self._store.wait([f"covey/done/{rank}" for rank in range(1, self.size)])

    def _write(self, data: bytes | memoryview) -> str:
        key, starts = f"covey/{next(self._calls)}", range(0, len(data), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{self.rank}/{number}", bytes(data[start : start + _PIECE_BYTES]))
        self._store.set(f"{key}/{self.rank}", str(len(starts)))
        return key

    def _read(self, key: str) -> list[bytes]:
        counts = [int(self._store.get(f"{key}/{rank}")) for rank in range(self.size)]
        return [
            b"".join(self._store.get(f"{key}/{rank}/{number}") for number in range(count))
            for rank, count in enumerate(counts)
        ]
