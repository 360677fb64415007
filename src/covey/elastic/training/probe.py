"""The node check's test: products and an all-gather whose results are known."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from covey.core.errors import CoveyError

_TIMEOUT = timedelta(seconds=30)
_REPEATS = 3


def probe() -> float:
    """Run the test, and raise if a result is wrong. Return the seconds of the work, without any wait for a partner."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
    # Small whole numbers, whose products are exact in any order and at any precision.
    side, generator = 4096 if on_gpu else 512, torch.Generator().manual_seed(0)
    left, right = (torch.randint(-2, 3, (side, side), generator=generator) for _ in range(2))
    expected = (left * right.sum(1)).sum(1)  # each row's sum, in integers
    left, right = left.to(device, torch.float32), right.to(device, torch.float32)
    parts, seconds = [left @ right for _ in range(dist.get_world_size())], 0.0
    for _ in range(_REPEATS):
        began = time.monotonic()
        product = left @ right
        if not torch.equal(product.long().sum(1).cpu(), expected):
            raise CoveyError("a wrong matrix product")
        seconds += time.monotonic() - began
        dist.barrier()
        began = time.monotonic()
        dist.all_gather(parts, product)
        if not all(torch.equal(part, product) for part in parts):
            raise CoveyError("wrong numbers from an all-gather")
        seconds += time.monotonic() - began
    dist.barrier()
    return seconds
