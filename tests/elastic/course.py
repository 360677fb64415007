"""Running the trainee, and reading what it has done."""

import json
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from safetensors.numpy import load_file

from covey.elastic.launcher.timeouts import LAUNCHER_TIMEOUTS_VARIABLE
from tests.processes import wait_until

TRAINEE = Path(__file__).with_name("trainee.py")
STEPS_IN_AN_EPOCH = 51
CRAWL = "time.sleep(0 if (args.folder / 'run').exists() else 0.4)"

# Each rank adds up a total of its own, and breaks off after --until steps.
TALLY = """
    import argparse, os
    import torch.distributed as dist
    from covey import elastic

    class Tally:
        total = 0

        def state_dict(self):
            return {"total": self.total, "name": "the same on all"}

        def load_state_dict(self, saved):
            self.total = saved["total"]

    parser = argparse.ArgumentParser()
    parser.add_argument("--until", type=int)
    parser.add_argument("--die-at", type=int)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, tally = dist.get_rank(), Tally()
    state = elastic.State(tally=tally, save_every=3)
    for batch in state.batches(100, batch_size=4):
        dist.barrier()
        if (batch.step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (args.die_at, 1, "0"):
            os._exit(3)
        tally.total += 100**rank
        if batch.step + 1 == args.until:
            break
    dist.destroy_process_group()
    os.write(1, f"rank {rank}: step {state.step}, total {tally.total}\\n".encode())
    tally.total = -1  # which is no part of any step
"""


def launcher_timeouts(**seconds):
    """The variable that changes fields of `LauncherTimeouts`, for a node or for `covey launch` on one machine."""
    return {LAUNCHER_TIMEOUTS_VARIABLE: json.dumps(seconds)}


class Step(NamedTuple):
    attempt: int
    rank: int
    world: int
    step: int
    pid: int


class Course:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def script(self, *flags, each_step=""):
        return [TRAINEE, self.folder, *flags, "--each-step", textwrap.dedent(each_step)]

    def open(self, gate):
        (self.folder / gate).touch()

    def steps(self):
        log = self.folder / "steps.log"
        return [Step(*map(int, line.split())) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def next(self, condition=lambda step: True, count=1):
        """Wait for so many more steps of a kind, and return the last."""
        before = len(self.steps())
        return wait_until(lambda: list(filter(condition, self.steps()[before:]))[count - 1 :], 60)[-1]

    def kill(self, rank, after=1):
        """Return once the workers are back."""
        step = self.next(lambda step: step.rank == rank, after)
        psutil.Process(step.pid).kill()
        self.next(lambda later: later.attempt > step.attempt)

    def starts(self):
        """The world size and the first step of each start of the workers."""
        firsts = {step.attempt: step for step in reversed(self.steps())}
        return [(first.world, first.step) for _, first in sorted(firsts.items())]

    def result(self):
        """Of a run that has learned, and has counted each sample once an epoch."""
        result = load_file(self.folder / "result.safetensors")
        assert result["loss"] < 0.2  # from 2
        assert (result["counts"] == 1).all()
        return result

    def bytes(self):
        self.result()
        return (self.folder / "result.safetensors").read_bytes()

    def assert_close_to(self, other):
        ours, theirs = self.result(), other.result()
        for name in ours.keys() - {"ballast"}:
            np.testing.assert_allclose(ours[name], theirs[name], atol=2e-4, err_msg=name)
