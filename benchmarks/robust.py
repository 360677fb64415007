"""Median, trimmed mean and Multi-Krum beside Flower's: time and memory for 50 updates of 5 million float32."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.flower import flower_command
from benchmarks.harness.repeats import interleave
from benchmarks.harness.table import Figure, Target, ratio

REPEATS = 3
LEAST_SPEED_UP = {"Median": 6, "Trimmed mean": 6, "Multi-Krum": 4}

# Flower adds in float32. One wrong client among those averaged would move a value some fifty times as far.
_TOLERANCE = 5e-6


@dataclass(frozen=True)
class Trial:
    seconds: float
    extra_bytes: int
    model: np.ndarray = field(repr=False)

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.extra_bytes / 1e6:,.0f} MB extra"


def covey(name: str, folder: Path) -> Command:
    return Command([sys.executable, "-m", "benchmarks.contenders.covey_robust", name, folder])


def flower(name: str, folder: Path) -> Command:
    return flower_command("python", "-m", "benchmarks.contenders.flower_robust", name, folder)


def trial(contender: Callable[[str, Path], Command], name: str) -> Trial:
    with scratch_folder() as folder:
        run(contender(name, folder))
        return Trial(**json.loads((folder / "record.json").read_text()), model=np.load(folder / "model.npy"))


def compare(name: str) -> list[Figure]:
    print(f" {name}", file=sys.stderr)
    runs = interleave({"Covey": partial(trial, covey, name), "Flower": partial(trial, flower, name)}, REPEATS)
    for ours, theirs in zip(runs["Covey"], runs["Flower"], strict=True):
        # Negated, so that NaN fails too.
        if not (apart := np.abs(ours.model - theirs.model).max()) <= _TOLERANCE:
            raise BenchmarkError(f"{name}: Covey and Flower differ by {apart:.2g}, expected {_TOLERANCE} at most")
    seconds = {who: median(one.seconds for one in runs[who]) for who in runs}
    extra = {who: max(one.extra_bytes for one in runs[who]) / 1e6 for who in runs}
    return [
        *(Figure(f"{name}: {who}", seconds[who], "{:.2f} s") for who in runs),
        ratio(f"{name}: Flower over Covey", seconds["Flower"] / seconds["Covey"], Target(low=LEAST_SPEED_UP[name])),
        Figure(f"{name}, extra memory: Covey", extra["Covey"], "{:,.0f} MB", Target(high=100)),
        Figure(f"{name}, extra memory: Flower", extra["Flower"], "{:,.0f} MB"),
    ]


def measure() -> list[Figure]:
    return [figure for name in LEAST_SPEED_UP for figure in compare(name)]
