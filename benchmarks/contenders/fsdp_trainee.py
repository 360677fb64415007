"""An FSDP2 script for `covey launch` or, with --plain, for torchrun. Rank 0 logs each step as a line of JSON."""

import argparse
import itertools
import json
import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from covey import elastic

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--plain", action="store_true")
parser.add_argument("--save-every", type=int, default=0, help="steps, for --plain")
args = parser.parse_args()
LENGTH, BATCH = 4096, 256

dist.init_process_group("gloo")
rank, world, attempt = dist.get_rank(), dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
(args.folder / f"{rank}.pid").write_text(str(os.getpid()))
torch.manual_seed(0)
x = torch.randn(LENGTH, 256)
y = x[:, :10].argmax(1)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
mesh = init_device_mesh("cpu", (world,))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
log = (args.folder / "steps.jsonl").open("a", buffering=1)


def train(step: int, indices: list[int], scale: float) -> None:
    began = time.monotonic()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x[indices]), y[indices])
    (loss * scale).backward()
    optimizer.step()
    if not rank:
        print(json.dumps([attempt, step, began, time.monotonic(), loss.item()]), file=log)


def with_state() -> None:
    for batch in elastic.State(model=model, optimizer=optimizer).batches(LENGTH, BATCH, epochs=10**9):
        train(batch.step, batch.indices, batch.scale)


def state_dicts() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def by_hand() -> None:
    """A checkpoint is complete once it has its metadata, which is written last."""
    order = torch.randperm(LENGTH).view(-1, BATCH)
    first = max((int(path.parent.name) for path in args.folder.glob("dcp/*/.metadata")), default=0)
    if first:
        saved = state_dicts()
        dcp.load(saved, checkpoint_id=args.folder / f"dcp/{first}")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in itertools.count(first):
        train(step, order[step % len(order), rank::world].tolist(), 1)
        if args.save_every and not (step + 1) % args.save_every:
            dcp.save(state_dicts(), checkpoint_id=args.folder / f"dcp/{step + 1}")
            if not rank:
                shutil.rmtree(args.folder / f"dcp/{step + 1 - args.save_every}", ignore_errors=True)


by_hand() if args.plain else with_state()
