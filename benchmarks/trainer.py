"""Restarts under transformers' Trainer: `elastic.attach`, beside torchrun with the Trainer's own checkpoints."""

import json
import sys
from statistics import median

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.table import Figure, Target, ratio

KILLS = 10


def measure() -> list[Figure]:
    with scratch_folder() as folder:
        said = run(Command([sys.executable, "-m", "benchmarks.contenders.trainer_faults", folder, str(KILLS)])).stdout
    delays = json.loads(said.splitlines()[-1])
    ours, theirs = delays["covey"], median(delays["torchrun"])
    return [
        Figure("kill -9 to the Trainer's next step: Covey, median", median(ours), "{:.2f} s"),
        Figure(f"The same: Covey, slowest of {KILLS}", max(ours), "{:.2f} s"),
        Figure("The same: torchrun, median", theirs, "{:.2f} s"),
        ratio("torchrun's median over Covey's", theirs / median(ours), Target(low=10)),
    ]
