"""Elastic training beside torchrun: restarts, goodput under kills, overhead without them, and a large save."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders.ddp_faults import KILL_EVERY_SECONDS, KILLS
from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.environments import covey_program
from benchmarks.harness.table import Figure, Target, ratio


def measure() -> list[Figure]:
    return [*restarts(), *goodput(), *overhead(), *large_save()]


def restarts() -> list[Figure]:
    delays = _trial("restarts")
    ours, theirs = delays["covey"], median(delays["torchrun"])
    return [
        Figure("kill -9 to the next step: Covey, median", median(ours), "{:.3f} s"),
        Figure(f"The same: Covey, slowest of {KILLS}", max(ours), "{:.3f} s"),
        Figure("The same: torchrun, median", theirs, "{:.2f} s"),
        ratio("torchrun's median over Covey's", theirs / median(ours), Target(low=25)),
        ratio("torchrun's median over Covey's slowest", theirs / max(ours), Target(low=10)),
    ]


def goodput() -> list[Figure]:
    shares = _trial("goodput")
    return [
        Figure(f"Goodput with a kill every {KILL_EVERY_SECONDS} s: Covey", shares["covey"], "{:.1%}", Target(low=0.98)),
        Figure("The same: torchrun", shares["torchrun"], "{:.1%}"),
    ]


def overhead() -> list[Figure]:
    """Step times vary from run to run by far more than the target, so the time that a launcher takes is added up."""
    trials = [_trial("costs") for _ in range(5)]

    def typical(launcher: str, *parts: str) -> float:
        return median(sum(trial[launcher][part] for part in parts) for trial in trials)

    ours, theirs = (typical(launcher, "between", "beside") for launcher in ("covey", "torchrun"))
    return [
        Figure("A step with no faults: Covey, with saves", 1000 * typical("covey", "step"), "{:.1f} ms"),
        Figure("The same: torchrun, with none", 1000 * typical("torchrun", "step"), "{:.1f} ms"),
        Figure("Time between steps and in the launcher: Covey", ours, "{:.1%}"),
        Figure("The same, less torchrun's", ours - theirs, "{:.1%}", Target(high=0.02)),
    ]


def large_save() -> list[Figure]:
    with scratch_folder() as folder:
        script = Path(__file__).parent / "contenders/large_save.py"
        said = run(Command([covey_program(), "launch", "--out", folder / "out", script, folder])).stdout
    seconds = {name: median(times) for name, times in json.loads(said.splitlines()[-1]).items()}
    return [
        *(Figure(f"Training blocked by 1 GiB: {name}", value, "{:.3f} s") for name, value in seconds.items()),
        ratio("Covey over the bare copy", seconds["covey"] / seconds["copy"], Target(high=1.2)),
    ]


def _trial(name: str) -> Any:
    with scratch_folder() as folder:
        said = run(Command([sys.executable, "-m", "benchmarks.contenders.ddp_faults", name, folder])).stdout
    return json.loads(said.splitlines()[-1])
