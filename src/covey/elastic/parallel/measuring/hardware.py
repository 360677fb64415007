"""Finding the device and the nodes, and measuring how fast memory and the network are."""

import itertools
import mmap
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from covey.core.errors import UsageError
from covey.elastic.parallel.deciding.facts import NetworkSpeed, RankHardware
from covey.elastic.training.world import Collectives

_PROBE_BYTES = 4 << 20


def device_for(model: Any) -> Any:
    """Return where the model is to train: on its own GPU, on this rank's under NCCL, or else on the CPU."""
    devices = {weight.device for weight in model.parameters()}
    others = {device for device in devices if device.type not in ("cpu", "meta")}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise UsageError(
            f"parallelize trains on CPUs or one GPU a rank, and the model is on {sorted(map(str, others))}"
        )
    is_meta = any(device.type == "meta" for device in devices)
    wants_gpu = "nccl" in dist.get_backend_config() if dist.is_initialized() else is_meta
    if not others and wants_gpu and torch.cuda.is_available():
        others = {torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())}
    for device in others:
        torch.cuda.set_device(device)
        torch.cuda.init()
        return device
    return torch.device("cpu")


def has_fast_bfloat16(device: Any) -> bool:
    """Whether the device has instructions for bfloat16. Without them it is emulated, and slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_capability(device)[0] >= 8)
    with Path("/proc/cpuinfo").open() as about:
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(about.read(1 << 14).split())


def ranks_by_node(world: Collectives) -> list[list[int]]:
    """Return the ranks of each node. Every rank has to call this."""
    nodes = world.gathered(os.environ.get("GROUP_RANK", socket.gethostname()).encode())
    return [list(ranks) for _, ranks in itertools.groupby(range(world.size), nodes.__getitem__)]


def measure_hardware(world: Collectives, nodes: list[list[int]], device: Any) -> RankHardware:
    """Measure the slowest rank's speeds. Every rank has to call this."""
    is_gpu, on_node = device.type == "cuda", len(nodes[0]) if len(set(map(len, nodes))) == 1 else 1
    probe = torch.zeros(_PROBE_BYTES // 4, device=device)
    copy = _seconds(partial(torch.empty_like(probe).copy_, probe), device) / _PROBE_BYTES
    fault = 0 if is_gpu else _seconds(_touch_new_pages, device) / _PROBE_BYTES
    network = within = _network_speed(probe, None) if world.size > 1 else NetworkSpeed()
    if 1 < on_node < world.size:
        group, _ = dist.new_subgroups_by_enumeration(nodes)
        within = _network_speed(probe, group)
    copy, fault, *speeds = world.greatest([copy, fault, *network, *within])
    return RankHardware(world.size, on_node, is_gpu, NetworkSpeed(*speeds[:2]), NetworkSpeed(*speeds[2:]), copy, fault)


def _network_speed(probe: Any, group: Any) -> NetworkSpeed:
    small, large = (_seconds(partial(dist.all_reduce, one, group=group), probe.device) for one in (probe[:8], probe))
    return NetworkSpeed(min(small, large / 2), max(large - small, large / 2) / probe.nbytes)


def _touch_new_pages() -> None:
    with mmap.mmap(-1, _PROBE_BYTES, mmap.MAP_PRIVATE) as pages:
        pages[:: mmap.PAGESIZE] = bytes(_PROBE_BYTES // mmap.PAGESIZE)


def _seconds(work: Callable[[], object], device: Any) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return sorted(times)[1]
