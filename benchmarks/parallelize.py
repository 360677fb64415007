"""A step under the plan that `elastic.parallelize` chooses, against the fastest that fits in a grid of plans."""

import json
import sys
from pathlib import Path

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.table import Figure, Target, ratio

_SCRIPT = Path(__file__).parent / "contenders/all_plans.py"


def measure(models: tuple[str, ...] = ("transformer", "perceptron", "convolutions")) -> list[Figure]:
    figures = []
    for model in models:
        with scratch_folder() as folder:
            variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            said = run(Command([sys.executable, _SCRIPT, model, folder], env=variables)).stdout
        for budget, found in json.loads(said.splitlines()[-1]).items():
            name = f"{model}, {budget} budget"
            figures.append(ratio(f"Step over the fastest that fits: {name}", found["time"], Target(high=1.1)))
            figures.append(ratio(f"Peak over the budget: {name}", found["memory"], Target(high=1)))
    return figures
