"""How long a save of a growing embedding blocks training after 1% of its rows have changed, and after all have."""

import json
from pathlib import Path
from statistics import median

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.environments import covey_program
from benchmarks.harness.table import Figure, Target, ratio

_SCRIPT = Path(__file__).parent / "contenders/table_save.py"


def measure(rows: int = 10_000_000) -> list[Figure]:
    with scratch_folder() as folder:
        launch = [covey_program(), "launch", "--max-restarts=0", "--keep-checkpoints=1", "--out", folder / "out"]
        said = run(Command([*launch, _SCRIPT, folder, str(rows)])).stdout
    seconds = {name: median(times) for name, times in json.loads(said.splitlines()[-1]).items()}
    return [
        Figure(f"A save of {rows:,} rows of 16 with Adagrad's state: all of them", seconds["all"], "{:.4f} s"),
        Figure("The same: 1% changed, drawn evenly", seconds["some"], "{:.4f} s"),
        Figure("A bare copy of as many bytes", seconds["copy"], "{:.4f} s"),
        ratio("The full save over the one after 1%", seconds["all"] / seconds["some"], Target(low=10)),
    ]
