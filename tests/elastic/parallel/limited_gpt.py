"""Train a GPT of 100 MB with the manual's loop: `alone`, or with a real limit under torch's `ddp` or a `plan`."""

import json
import re
import resource
import sys
from pathlib import Path

import models
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp

from covey import elastic
from covey.core import linux


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def optimizer(weights):
    return torch.optim.AdamW(weights, 2e-4, eps=1e-6)


way, room = sys.argv[1], 380 << 20
dist.init_process_group("gloo")
memory = torch.tensor(status("VmRSS") + room)
dist.all_reduce(memory, dist.ReduceOp.MAX)
if way != "alone":
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + room + (48 << 20), resource.RLIM_INFINITY))
torch.manual_seed(0)
model, data = models.Gpt(256, 32), models.texts(8)
if way == "ddp":
    linux.fix_mmap_threshold()
    model = torch.nn.parallel.DistributedDataParallel(model)
if way == "plan":
    plan = elastic.parallelize(
        model,
        optimizer=optimizer,
        trial=lambda model, size: models.text_loss(model, models.texts(size)),
        memory=int(memory),
        precision="float32",
        batch_size=8,
    )
    optimizer, size = plan.optimizer, plan.micro_batch
else:
    optimizer, size = optimizer(model.parameters()), 8 if way == "alone" else 1

losses = []
for batch in elastic.State(model=model, optimizer=optimizer).batches(data, 8, epochs=3):
    optimizer.zero_grad()
    total = torch.zeros(())
    for piece in batch.split(size):
        loss = models.text_loss(model, piece.data) * piece.scale
        loss.backward()
        total += loss.detach() / dist.get_world_size()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    dist.all_reduce(total)
    losses.append(total.item())
report = {"losses": losses, "peak": status("VmHWM"), "memory": int(memory)}
Path(f"{way}-{dist.get_rank()}.json").write_text(json.dumps(report | {"sharding": way == "plan" and plan.sharding}))
dist.destroy_process_group()
