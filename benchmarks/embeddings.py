"""A growing embedding's speed beside TorchRec's and torch's own, and its speed and memory at 10 million rows."""

import json
import sys
from pathlib import Path

from benchmarks.harness.command import Command, run
from benchmarks.harness.environments import peer_programs
from benchmarks.harness.table import Figure, Target, ratio

_NAMES = {
    "small": "Covey, 1M rows",
    "large": "Covey, 10M rows",
    "plain": "nn.Embedding on mapped ids, 1M rows",
    "torchrec": "TorchRec's managed collisions, 1M rows",
    "rarely": "The same, remapping every 100 steps",
}


def _figures(python: str | Path, contender: str) -> dict[str, float]:
    """The better of one thread and two, since torch's threads hold each other up on cores that are shared."""
    command = [python, "-m", "benchmarks.contenders.embedding_steps", contender]
    one, two = (json.loads(run(Command([*command, threads])).stdout.splitlines()[-1]) for threads in "12")
    return {name: min(one[name], two[name]) for name in one}


def measure() -> list[Figure]:
    found = _figures(sys.executable, "covey") | _figures(peer_programs("torchrec") / "python", "torchrec")
    speeds = {name: found["batch"] / found[key] / 1e6 for key, name in _NAMES.items()}
    return [
        *(Figure(f"Look-up and update: {name}", speed, "{:.2f}M ids/s") for name, speed in speeds.items()),
        ratio("Covey over TorchRec", found["torchrec"] / found["small"], Target(low=10)),
        Figure("Covey over TorchRec that remaps every 100 steps", found["rarely"] / found["small"], "{:.2f}x"),
        ratio("Covey over nn.Embedding", found["plain"] / found["small"], Target(low=0.5)),
        ratio("A step at 10M rows over one at 1M", found["large"] / found["small"], Target(0.7, 1.3)),
        ratio("Peak memory at 10M rows over their values and state", found["memory"], Target(high=1.5)),
    ]
