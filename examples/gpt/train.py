"""Train a small GPT on the bytes of a text, sharded with FSDP2. It goes on after any failure, at any world size.

    covey launch --nproc-per-node 3 --max-restarts 10 --out runs/gpt examples/gpt/train.py --text book.txt
    covey launch --nproc-per-node 2 --out runs/gpt --resume examples/gpt/train.py --text book.txt

With no text, it learns Python's own help pages. `elastic.load("runs/gpt")["model"]` gives the whole model.
"""

# /// script
# dependencies = ["torch>=2.6"]
# ///

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from network import GPT
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from covey import elastic

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", type=Path)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--batch-size", type=int, default=32, help="of all ranks together")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--save-every", type=int, help="steps; by default Covey decides")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)
text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, args.context + 1, 1)
starts = torch.randint(len(windows), (args.steps * args.batch_size,))

model = GPT(256, args.context, args.width, args.layers)
for block in model.blocks:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.95))
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.steps, pct_start=0.1, cycle_momentum=False)

state = elastic.State(model=model, optimizer=optimizer, scheduler=scheduler, save_every=args.save_every)
for batch in state.batches(len(starts), args.batch_size):
    tokens = windows[starts[batch.indices]].long().to(device)
    loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    (loss * batch.scale).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    state.log(loss=loss)

with torch.no_grad():  # on every rank, since each has only its shards of the weights
    tokens = windows[:: max(len(windows) // 256, 1)].long().to(device)
    loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f} a byte, after {state.step} steps")
dist.destroy_process_group()
