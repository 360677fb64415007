"""Runs the GPT example as it is, at a small size. It logs the steps as the trainee does, and may die at random."""

import os
import random
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed.fsdp  # noqa: F401  for the warm parent
from torch.optim.optimizer import register_optimizer_step_post_hook

example, folder, deaths = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
rank, world, attempt = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))
chance = random.Random(attempt)
is_doomed = attempt < deaths and chance.randrange(world) == rank
steps_left, last_step = chance.randrange(1, 5), time.monotonic()
share_of_step = chance.random() ** 2


def after_step(optimizer, *_):
    global steps_left, last_step
    step = int(next(iter(optimizer.state.values()))["step"]) - 1
    with (folder / "steps.log").open("a") as log:
        log.write(f"{attempt} {rank} {world} {step} {os.getpid()}\n")
    steps_left -= 1
    if is_doomed and not steps_left:  # within a step's time, of which the save is the first part
        seconds = share_of_step * min(time.monotonic() - last_step, 0.1)
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
    last_step = time.monotonic()
    if not (folder / "run").exists():
        time.sleep(0.6)


register_optimizer_step_post_hook(after_step)
sys.path.insert(0, str(example.parent))
sys.argv[1:] = ["--steps=120", "--width=20", "--layers=1", "--context=14", "--batch-size=16", *sys.argv[4:]]
runpy.run_path(str(example), run_name="__main__")
