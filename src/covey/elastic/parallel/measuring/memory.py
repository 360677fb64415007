"""How much memory a rank uses, and how much it may."""

import gc
import os
import resource
from pathlib import Path
from typing import Any

import torch

from covey.core import linux
from covey.core.process.memory_limit import NO_MEMORY
from covey.elastic import launcher_connection
from covey.elastic.parallel.deciding.facts import RankBudget

_USABLE = 0.9  # of what is free. The rest is for the launcher, for loaders' processes, and for NCCL
_THREADS_BYTES = 48 << 20  # stacks that are yet to come, which a limit on the address space counts in full


def memory_in_use(device: Any) -> int:
    """Return the bytes of this rank's tensors on a GPU, or all of its resident memory."""
    if device.type == "cuda":
        return int(torch.cuda.memory_allocated(device))
    return _pages()[1]


def release_memory(device: Any) -> None:
    """Give back what has been freed, so that it hides no growth."""
    gc.collect(1)
    linux.release_freed_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed. On a CPU, torch says so only in the text of a RuntimeError."""
    return bool(NO_MEMORY.search(f"{type(error).__name__}: {error}")) or "bad_alloc" in str(error)


def find_budget(memory: int | None, device: Any, model_bytes: int, on_node: int, nodes: int) -> RankBudget:
    """Return this rank's budget: `memory` or else its share, and no more than its own limits allow.

    `model_bytes` is what the model has on the device now, and `on_node` is the number of ranks on this node.
    """
    release_memory(device)
    launcher, used = launcher_connection.current, memory_in_use(device)
    in_use = max(used - model_bytes, 0)
    if device.type == "cuda":
        sharers = -(-on_node // torch.cuda.device_count()) if torch.cuda.device_count() > 1 else 1
        free = used + int(_USABLE * torch.cuda.mem_get_info(device)[0] / sharers)
        return RankBudget(memory, in_use) if memory else RankBudget(free, in_use, source="the GPU's")
    limits = {"memory=": memory or 0}
    if not memory:
        limits = {"its share of the machine": used + int(_USABLE * linux.spare_memory() / on_node)}
        if launcher and launcher.node_memory:
            limits["its share of the job's --memory"] = int(_USABLE * launcher.node_memory / on_node)
    with_snapshots = min(limits.values()) if launcher else None  # a process's own limit on data leaves them out
    size, _, _, _, _, data, _ = _pages()
    for name, kind, counted in (("RLIMIT_DATA", resource.RLIMIT_DATA, data), ("RLIMIT_AS", resource.RLIMIT_AS, size)):
        most = resource.getrlimit(kind)[0]
        if most != resource.RLIM_INFINITY:
            limits[f"what {name} leaves"] = max(used + most - counted - _THREADS_BYTES, 0)
    source = min(limits, key=limits.__getitem__)
    if memory:
        return RankBudget(limits[source], in_use, with_snapshots, source=source)
    return RankBudget(limits[source], in_use, with_snapshots, on_node, 4 if nodes > 1 else 2, source)


def _pages() -> list[int]:
    return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in Path("/proc/self/statm").read_bytes().split()]
