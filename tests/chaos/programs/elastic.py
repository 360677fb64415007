"""Least squares under DDP or FSDP2. Its state has how often, and at which step, it has trained on each sample."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard
from trail import leave_strays, note

from covey import elastic

began, folder = time.monotonic(), sys.argv[1]
epochs, batch_size, rate, momentum = int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), float(sys.argv[5])
is_sharded = sys.argv[6] == "sharded"
data = load_file(Path(folder, "data.safetensors"))
x, y = data["x"], data["y"]

dist.init_process_group("gloo")
leads = dist.get_rank() == 0
net, tally = torch.nn.Linear(x.shape[1], y.shape[1], bias=False, dtype=x.dtype), torch.nn.Module()
torch.nn.init.zeros_(net.weight)
tally.register_buffer("counts", torch.zeros(epochs, len(x), dtype=torch.int64))
tally.register_buffer("steps", torch.zeros(epochs, len(x), dtype=torch.int64))
model = fully_shard(net) if is_sharded else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), rate, momentum)
state = elastic.State(model=model, optimizer=optimizer, tally=tally, save_every=5)
if leads:
    note(folder, "rank 0", "start", state.step, at=began)
leave_strays(folder)

for batch in state.batches(len(x), batch_size=batch_size, epochs=epochs):
    share, seen = torch.as_tensor(batch.indices), torch.zeros(len(x), dtype=torch.int64)
    optimizer.zero_grad()
    (torch.nn.functional.mse_loss(model(x[share]), y[share]) * batch.scale).backward()
    optimizer.step()
    seen[share] += batch.scale > 0
    dist.all_reduce(seen)
    tally.counts[batch.epoch] += seen
    tally.steps[batch.epoch] += seen * batch.step
    if leads:
        note(folder, "rank 0", "step", batch.step)
    time.sleep(0.15)

weight = net.state_dict()["weight"]
result = {"weight": weight.full_tensor().contiguous() if is_sharded else weight}
if leads:
    note(folder, "rank 0", "done", state.step)
    save_file(result | tally.state_dict(), Path(os.environ["AIP_MODEL_DIR"], "result.safetensors"))
dist.destroy_process_group()
