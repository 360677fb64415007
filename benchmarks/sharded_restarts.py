"""From `kill -9` to the next step under FSDP2, beside torchrun with torch's own distributed checkpoints."""

import json
import sys
from statistics import median

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.table import Figure, Target, ratio


def measure(kills: int = 20) -> list[Figure]:
    with scratch_folder() as folder:
        said = run(Command([sys.executable, "-m", "benchmarks.contenders.fsdp_faults", folder, str(kills)])).stdout
    delays = json.loads(said.splitlines()[-1])
    ours, theirs = median(delays["covey"]), median(delays["torchrun"])
    return [
        Figure("kill -9 to the next step under FSDP2: Covey, median", ours, "{:.3f} s"),
        Figure(f"The same: Covey, slowest of {kills}", max(delays["covey"]), "{:.3f} s"),
        Figure("The same: torchrun, median", theirs, "{:.2f} s"),
        ratio("torchrun's median over Covey's", theirs / ours, Target(low=10)),
    ]
