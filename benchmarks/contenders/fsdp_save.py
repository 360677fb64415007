"""For `covey launch`: time a sharded save, `async_save` and a bare copy in turn, and print the seconds as JSON."""

import json
import mmap
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from covey import elastic

SAVES, LAYERS, WIDTH = 7, 64, 256
folder, size = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
layers = (torch.nn.Linear(WIDTH, size // 4 // LAYERS // WIDTH, bias=False) for _ in range(LAYERS))
model = fully_shard(torch.nn.Sequential(*(fully_shard(layer, mesh=mesh) for layer in layers)), mesh=mesh)
shards = [weight.to_local().detach().numpy().reshape(-1) for weight in model.parameters()]
shared = np.frombuffer(mmap.mmap(-1, sum(shard.nbytes for shard in shards)), np.float32).reshape(LAYERS, -1)
shared[:] = 0
seconds: dict[str, list[float]] = {"covey": [], "copy": [], "async_save": []}


def settle(step: int) -> float:
    """Wait as training would, until the last save is on the disk. Return the time at which all ranks go on."""
    while step and not list(folder.glob(f"out/checkpoints/step-{step:010}-*.safetensors")):
        time.sleep(0.05)
    time.sleep(0.5)
    dist.barrier()
    return time.monotonic()


def note(name: str, began: float) -> None:
    slowest = torch.tensor(time.monotonic() - began)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    seconds[name].append(slowest.item())


ended = 0.0
for step in elastic.State(model=model, save_every=1).steps(SAVES + 2):
    if step > 1:  # the first save comes before there was time to map a buffer
        note("covey", ended)
    began = settle(step)
    for row, shard in zip(shared, shards, strict=True):
        row[:] = shard
    note("copy", began)

    began = settle(step)
    writing = dcp.async_save({"model": model.state_dict()}, checkpoint_id=folder / "dcp")
    blocked = time.monotonic() - began
    writing.result()  # which has collectives of its own
    note("async_save", time.monotonic() - blocked)
    if not dist.get_rank():
        shutil.rmtree(folder / "dcp")
        os.sync()
    ended = settle(step)

if not dist.get_rank():
    print(json.dumps(seconds))
dist.destroy_process_group()
