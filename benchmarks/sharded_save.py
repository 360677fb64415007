"""How long a save of 1 GiB under FSDP2 blocks training, beside torch's `async_save` and a bare copy."""

import json
from pathlib import Path
from statistics import median

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.environments import covey_program
from benchmarks.harness.table import Figure, Target, ratio

_SCRIPT = Path(__file__).parent / "contenders/fsdp_save.py"


def measure(size: int = 1 << 30) -> list[Figure]:
    with scratch_folder() as folder:
        launch = [covey_program(), "launch", "--nproc-per-node=2", "--out", folder / "out"]
        said = run(Command([*launch, _SCRIPT, folder, str(size)], env={"GLOO_SOCKET_IFNAME": "lo"})).stdout
    seconds = {name: median(times) for name, times in json.loads(said.splitlines()[-1]).items()}
    # Either will do, since `async_save` may itself take less than twice a bare copy.
    allowed = max(seconds["async_save"] / 2, 1.2 * seconds["copy"])
    return [
        *(Figure(f"Training blocked by a sharded save: {name}", value, "{:.3f} s") for name, value in seconds.items()),
        Figure("Covey over async_save", seconds["covey"] / seconds["async_save"], "{:.2f}x"),
        Figure("Covey over the bare copy", seconds["covey"] / seconds["copy"], "{:.2f}x"),
        ratio("Covey over half of async_save or 1.2 copies", seconds["covey"] / allowed, Target(high=1)),
    ]
