"""A script that trains one model under each sharding that a file names, a few steps at each start of the workers."""

import json
import os
from pathlib import Path

import mortal
import torch
import torch.distributed as dist
import torch.distributed.tensor.parallel as tp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from covey import elastic


class Net(nn.Module):
    """No size but `up`'s 10 divides by 2, and none by 4."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(7, 7, bias=False), nn.Linear(7, 7, bias=False)
        self.last.weight = self.first.weight
        self.up, self.down, self.norm, self.out = nn.Linear(7, 10), nn.Linear(10, 7), nn.LayerNorm(7), nn.Linear(7, 1)

    def forward(self, x):
        x = self.first(x)
        return self.out(self.last(self.norm(x + self.down(self.up(x).tanh()))))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


dist.init_process_group("gloo")
rank, world, attempt = dist.get_rank(), dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
plan = json.loads(Path("plan.json").read_text())
layout, until = plan[attempt]
torch.manual_seed(0)
x = torch.randn(40, 12, 7)
y = x[..., :1] - x[..., 1:2]
model = net = Net()
share, shares = rank, world
if layout in ("tp", "2d"):
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
    tp.parallelize_module(net, mesh["tp"], {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()})
    share, shares = (rank // 2, world // 2) if layout == "2d" else (0, 1)
    if layout == "2d":
        fully_shard(net, mesh=mesh["dp"])
elif layout in ("fsdp", "hsdp"):
    shape, names = ((world,), ("shard",)) if layout == "fsdp" else ((2, world // 2), ("replicate", "shard"))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(net.up, mesh=mesh)
    fully_shard(net, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(net)
weights = list(net.parameters())[:: -1 if layout == "hsdp" else 1]
if layout == "zero":
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=0.03)
else:
    optimizer = torch.optim.Adam(weights, lr=0.03)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
average = torch.zeros_like(net.up.weight)

state = elastic.State(model=model, optimizer=optimizer, scheduler=scheduler, average=average, losses=[], save_every=2)
for step in state.steps(len(x)):
    if step == until and attempt + 1 < len(plan):
        dist.barrier()
        mortal.die_once(attempt)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x[step, share::shares]), y[step, share::shares])
    loss.backward()
    optimizer.step()
    scheduler.step()
    with torch.no_grad():
        average.lerp_(net.up.weight, 0.1)
        state.losses.append(nn.functional.mse_loss(model(x[0]), y[0]).item())  # which leaves FSDP's root unsharded
    if step + 1 == until and attempt + 1 == len(plan):
        break
tensors = {name: whole(tensor).tolist() for name, tensor in {**net.state_dict(), "average": average}.items()}
mortal.report(step=state.step, losses=state.losses, **tensors)
dist.destroy_process_group()
