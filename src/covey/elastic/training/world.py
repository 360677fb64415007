"""The few collectives that Covey adds to a script's own."""

import collections
import itertools
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.elastic.training.snapshot import SnapshotPlan

_MEETING_SECONDS = 30.0
_SLACK_BYTES = 256
_SWAP_TAG = 0xC07E  # so that no message of the script's own is taken for ours
_PIECE_BYTES = 4 << 20  # the store takes 8 MiB at most


class Collectives:
    """Collective operations over all ranks, on the CPU. Every rank has to make the same calls in the same order."""

    meetings_begun = 0  # by this process
    messages_swapped = 0  # by it in the default group, which numbers them with its collectives

    def __init__(self) -> None:
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UsageError("call torch.distributed.init_process_group() before elastic.State()")
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.size: int = dist.get_world_size() if dist.is_initialized() else 1
        self._store = dist.distributed_c10d._get_default_store() if self.size > 1 else None
        # gloo's thread needs the GIL to let go of a collective's tensors, and whoever frees the group holds the GIL
        # while it waits for that thread. So the group and our last collectives are kept beyond the script's end.
        self._default_group, self._works = dist.group.WORLD, collections.deque[Any](maxlen=2)
        self._meetings = itertools.count()
        self._room = 0  # for what each rank sends. It is kept, so that gathering seldom takes two collectives
        # With NCCL, each would have to wait for the GPU's queue to drain.
        self._group = (
            dist.new_group(backend="gloo") if self.size > 1 and "gloo" not in dist.get_backend_config() else None
        )

    def check_same(self, what: str, terms: Mapping[str, Any]) -> None:
        """Refuse, on every rank, arguments that differ among them. Their collectives would get out of step."""
        by_rank = [json.loads(said) for said in self.gathered(json.dumps({"the call": what, **terms}).encode())]
        for rank, theirs in enumerate(by_rank):
            for name, value in theirs.items():
                if value != by_rank[0].get(name):
                    raise UsageError(
                        f"the ranks disagree in {by_rank[0]['the call']}: {name} is {by_rank[0].get(name)} on rank 0, "
                        f"and {value} on rank {rank}"
                    )

    def meet(self, call: str) -> None:
        """Wait until every rank has made this call of the script's, and say which have not if that takes long.

        This goes through the store, since a collective would be mixed up with the script's own on the other ranks.
        """
        if not self._store:
            return
        number = next(self._meetings)
        Collectives.meetings_begun += 1
        keys = [f"covey/meet/{number}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], "")
        began, has_said = time.monotonic(), False
        while not self._store.check(keys):
            waited = time.monotonic() - began
            if waited > _MEETING_SECONDS and not has_said:
                absent = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
                say(f"covey: rank {self.rank} waits in {call}, which every rank has to call, for rank {sample(absent)}")
                has_said = True
            time.sleep(min(waited / 10 + 1e-4, 0.1))
        if number:  # all have left the meeting before, or they would not be at this one
            self._store.delete_key(f"covey/meet/{number - 1}/{self.rank}")

    def over_store(self) -> "StoreCollectives":
        """Return the same operations over the ranks' store, for a last save after the script has ended."""
        return StoreCollectives(self._store, self.rank, self.size)

    def collected(self, plan: SnapshotPlan, receivers: Sequence[int]) -> list[Any]:
        """Every rank's snapshot, each as a tensor of bytes, on the ranks that are `receivers`. Others get none."""
        (size,) = self.greatest([plan.size])
        ours = torch.zeros(int(size), dtype=torch.uint8, device="cpu")
        plan.write(ours.numpy().data)
        parts = [torch.empty_like(ours) for _ in range(self.size if self.rank in receivers else 0)]
        for receiver in receivers:
            dist.gather(ours, parts if receiver == self.rank else None, receiver, self._group)
        return parts

    def fill_from(self, tensor: torch.Tensor, source: int) -> None:
        """Fill a tensor on every rank with what it holds on the rank `source`."""
        dist.broadcast(tensor, source, self._group)

    def greatest(self, values: Sequence[float]) -> list[float]:
        """Return the maximum of each value over all ranks."""
        if self.size == 1:
            return list(values)
        tensor: Any = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._await(dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True))
        return list(tensor.tolist())

    def broadcast(self, data: bytes, source: int) -> bytes:
        """Return the bytes of the rank `source`, which has some. The others give none."""
        if self.size == 1:
            return data
        (length,) = self.greatest([len(data)])
        whole = bytearray(data.ljust(int(length)))
        dist.broadcast(torch.frombuffer(whole, dtype=torch.uint8), source, self._group)
        return bytes(whole)

    def swap(self, given: Any, to: int, taken: Any, source: int) -> None:
        """Send a contiguous tensor to one rank while filling another from a second. Either tensor may be None."""
        Collectives.messages_swapped += 0 if self._group else (given is not None) + (taken is not None)
        sending = None if given is None else dist.isend(_as_bytes(given), to, self._group, _SWAP_TAG)
        if taken is not None:
            dist.recv(_as_bytes(taken), source, self._group, _SWAP_TAG)
        if sending:
            sending.wait()

    def exchanged(self, given: Any, sizes: list[int]) -> Any:
        """Cut a tensor of bytes into these sizes, and send each rank its piece. Return those for this rank, as one."""
        ours = torch.tensor(sizes, dtype=torch.int64, device="cpu")
        theirs = torch.empty_like(ours)
        self._await(dist.all_to_all_single(theirs, ours, group=self._group, async_op=True))
        taken = torch.empty(int(theirs.sum()), dtype=torch.uint8, device="cpu")
        self._await(dist.all_to_all_single(taken, given, theirs.tolist(), sizes, self._group, async_op=True))
        return taken

    def gathered_once(self, data: bytes) -> list[bytes]:
        """Gather bytes that may be many, without making room for as many in each gathering after this."""
        room = self._room
        by_rank = self.gathered(data)
        self._room = room
        return by_rank

    def gathered(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes, by rank. torch's own way would unpickle what other machines send."""
        if self.size == 1:
            return [data]
        padded = len(data).to_bytes(8) + data[: self._room].ljust(self._room)
        ours = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        parts = [torch.empty_like(ours) for _ in range(self.size)]
        self._await(dist.all_gather(parts, ours, self._group, async_op=True))
        wholes = [part.numpy().tobytes() for part in parts]
        lengths = [int.from_bytes(whole[:8]) for whole in wholes]
        if max(lengths) > self._room:
            self._room = max(lengths) + _SLACK_BYTES
            return self.gathered(data)
        return [whole[8 : 8 + length] for whole, length in zip(wholes, lengths, strict=True)]

    def _await(self, work: Any) -> None:
        work.wait()
        self._works.append(work)


def _as_bytes(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class StoreCollectives:
    """The collectives of `Collectives` over the ranks' store, for when the script may have destroyed its process group.

    A new group would not do: gloo can deadlock or abort if it is taken down just after a collective.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        self._calls = itertools.count()

    def greatest(self, values: Sequence[float]) -> list[float]:
        """Return the maximum of each value over all ranks."""
        by_rank = map(json.loads, self.gathered(json.dumps(values).encode()))
        return list(map(max, zip(*by_rank, strict=True)))

    def broadcast(self, data: bytes, source: int) -> bytes:
        """Return the bytes of the rank `source`. The others give none."""
        return self.gathered(data)[source]

    def gathered(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes, by rank."""
        return [data] if self.size == 1 else self._read(self._write(data))

    def collected(self, plan: SnapshotPlan, receivers: Sequence[int]) -> list[Any]:
        """Return every rank's snapshot, each as a tensor of bytes, on the `receivers`. Others get none."""
        ours = memoryview(bytearray(plan.size))
        plan.write(ours)
        key = self._write(ours)
        wholes = self._read(key) if self.rank in receivers else []
        return [torch.frombuffer(bytearray(whole), dtype=torch.uint8) for whole in wholes]

    def close(self) -> None:
        """Finish with the store. Rank 0 may be serving it, and so waits until the others have finished too."""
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
