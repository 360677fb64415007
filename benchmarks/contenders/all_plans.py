"""Train one model on two ranks under every plan of a grid, and under `parallelize` at two budgets.

Each run has fresh processes, so that its peak memory is its own. The last line of output is JSON: for each budget, the
chosen plan's step time over that of the fastest that fits, and its peak over the budget.
"""

import itertools
import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.optim
from torch import nn

from covey.core import linux
from covey.elastic.parallel.applying.distributing import KEPT_BYTES, distribute
from covey.elastic.parallel.applying.first_values import FirstValues
from covey.elastic.parallel.deciding.facts import Choice
from covey.elastic.parallel.plan import parallelize

RANKS, DEPTH, FINALISTS = 2, 6, 3
# Each model's block, the shape of a sample, and a rank's samples in a step.
MODELS: dict[str, tuple[Any, tuple[int, ...], int]] = {
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True), (64, 64), 64),
    "perceptron": (lambda: nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)), (512,), 32),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()),
        (8, 64, 64),
        64,
    ),
}
block, shape, share = MODELS[sys.argv[1]]
folder, runs = Path(sys.argv[2]), itertools.count()


class PlanResult(NamedTuple):
    seconds: float
    peak: float


def loss_of(model: Any, size: int) -> Any:
    return model(torch.ones(size, *shape)).square().mean()


def optimizer_of(weights: Any) -> Any:
    return torch.optim.AdamW(weights, 1e-4)


def train(plan: Choice | int, steps: int, rank: int, store: Path) -> None:
    """Train under a given choice, or under what `parallelize` makes of a budget."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # or gloo's threads spin on each other's locks
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(DEPTH)))
    if isinstance(plan, Choice):
        linux.fix_mmap_threshold()
        blocks, device = list(range(DEPTH)), torch.device("cpu")
        optimizer, size = (
            distribute(model, optimizer_of, plan, blocks, FirstValues(model, 0), device)[0],
            plan.micro_batch,
        )
        if not plan.fixes_mmap_threshold:
            linux.keep_freed_memory(KEPT_BYTES)
    else:
        made = parallelize(
            model, optimizer=optimizer_of, trial=loss_of, memory=plan, batch_size=RANKS * share, precision="float32"
        )
        optimizer, size = made.optimizer, made.micro_batch
    times = []
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        for piece in torch.arange(share).tensor_split(-(-share // size)):
            (loss_of(model, len(piece)) * len(piece) / share).backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
    worst = torch.tensor([min(times[1:]), peak], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    store.with_suffix(f".{rank}").write_text(json.dumps(worst.tolist()))
    dist.barrier()


def measured(plan: Choice | int, steps: int) -> PlanResult:
    store, context = folder / str(next(runs)), multiprocessing.get_context("fork")
    ranks = [context.Process(target=train, args=(plan, steps, rank, store)) for rank in range(RANKS)]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join()
    result = PlanResult(*json.loads(store.with_suffix(".0").read_text()))
    print(f"{plan}: {result.seconds:.3f} s, {result.peak / 2**20:.0f}M", flush=True)
    return result


parts = ("ddp", "zero", "fsdp"), (0, DEPTH // 2, DEPTH), (share, share // 2, share // 4), (False, True)
grid = [
    Choice(sharding, RANKS if sharding == "fsdp" else 1, "float32", blocks, size, is_fixed)
    for sharding, blocks, size, is_fixed in itertools.product(*parts)
]
tried = {choice: measured(choice, 3) for choice in grid}
by_speed = sorted(tried, key=tried.__getitem__)
# The tight budget is halfway from the leanest plan to the plain one: DDP, with the whole batch at once.
least, plain = min(one.peak for one in tried.values()), tried[grid[0]].peak
figures = {}
for name, budget in {"tight": int((least + plain) / 2), "ample": int(2 * plain)}.items():
    # The best of many short timings has been lucky, so the first few are timed again, as the chosen plan is.
    again = (measured(choice, 7) for choice in by_speed if tried[choice].peak <= budget)
    fastest = min(itertools.islice((one for one in again if one.peak <= budget), FINALISTS))
    chosen = measured(budget, 7)
    figures[name] = {"time": chosen.seconds / fastest.seconds, "memory": chosen.peak / budget}
print(json.dumps(figures))
