"""For `covey launch`: time saves of a table in which all rows or a few have changed, and print the seconds as JSON."""

import json
import mmap
import sys
import time
from pathlib import Path

import numpy as np
import torch

from covey import elastic

DIM, BATCH = 16, 1 << 18
folder, count = Path(sys.argv[1]), int(sys.argv[2])
rng = np.random.default_rng(0)
ids = torch.from_numpy(rng.integers(2**62, size=count))
table = elastic.GrowingEmbedding(DIM, optimizer="adagrad")
state = elastic.State(table=table)


def save_after(changed: torch.Tensor) -> float:
    """Train these rows, and return how long the save takes. Then wait as training would, until that is on the disk."""
    for batch in changed.split(BATCH):
        table(batch).sum().backward()
        table.step()
    began = time.monotonic()
    state.save()
    seconds = time.monotonic() - began
    while not list(folder.glob(f"out/checkpoints/step-{state.step:010}-*.safetensors")):
        time.sleep(0.05)
    time.sleep(0.2)
    return seconds


def bare_copies(size: int) -> list[float]:
    source, shared, seconds = np.ones(size, np.uint8), np.frombuffer(mmap.mmap(-1, size), np.uint8), []
    for _ in range(4):
        began = time.monotonic()
        shared[:] = source
        seconds.append(time.monotonic() - began)
    return seconds[1:]


def some_ids() -> torch.Tensor:
    return ids[rng.choice(count, count // 100, replace=False)]


save_after(ids)  # which has to map its buffer
full = [save_after(some_ids())]  # into the other buffer, which has no rows yet
partial = [save_after(some_ids()) for _ in range(3)]
full.append(save_after(ids))
print(json.dumps({"all": full, "some": partial, "copy": bare_copies(count * (8 + 2 * 4 * DIM))}))
