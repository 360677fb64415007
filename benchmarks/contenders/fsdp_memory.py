"""For `covey launch`: print as JSON the most that any rank's memory has grown in a restore and in saves, in shares.

That counts the launcher's buffers that the rank maps, and the optimiser's moments that a restore makes.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from covey import elastic

LAYERS, WIDTH, COPIES = 64, 256, 3  # the weights, and Adam's two moments
size = int(sys.argv[1])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
layers = (torch.nn.Linear(WIDTH, size // COPIES // 4 // LAYERS // WIDTH, bias=False) for _ in range(LAYERS))
model = fully_shard(torch.nn.Sequential(*(fully_shard(layer, mesh=mesh) for layer in layers)), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
share = COPIES * sum(weight.to_local().nbytes for weight in model.parameters())


def peak() -> int:
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def reset_peak() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that has been freed would hide a growth
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


before = reset_peak()
state = elastic.State(model=model, optimizer=optimizer, save_every=1)
restore = peak() - before
for step in state.steps(4):
    if not step:
        for weight in model.parameters():  # one at a time, so that no freed gradients are left to hide a growth
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            weight.grad = None
        before = reset_peak()
    else:
        optimizer.step()

growths = torch.tensor([restore, peak() - before]) / share
dist.all_reduce(growths, dist.ReduceOp.MAX)
if not dist.get_rank():
    print(json.dumps(dict(zip(("restore", "saves"), growths.tolist(), strict=True))))
dist.destroy_process_group()
