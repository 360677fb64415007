"""The few collectives that Covey adds to a script's own."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from covey.core.errors import UsageError
from covey.elastic.training.snapshot import Draft

_SLACK_BYTES = 256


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

    @contextmanager
    def regrouped(self) -> Iterator[None]:
        """Form a new process group for a last save, since a script that has ended may have destroyed its own."""
        if self.size == 1:
            yield
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        store = dist.PrefixStore("covey-last-save", self._store)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        self._group = None
        yield
        dist.barrier()  # rank 0 may be keeping the store
        dist.destroy_process_group()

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
