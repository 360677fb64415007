"""How much a rank's memory grows as it saves and restores 1 GiB under FSDP2, against its own share of that."""

import json
from pathlib import Path

from benchmarks.harness.command import Command, run, scratch_folder
from benchmarks.harness.environments import covey_program
from benchmarks.harness.table import Figure, Target, ratio

_SCRIPT = Path(__file__).parent / "contenders/fsdp_memory.py"


def measure(size: int = 1 << 30) -> list[Figure]:
    with scratch_folder() as folder:

        def launch(workers: int, *flags: str) -> dict[str, float]:
            words = [covey_program(), "launch", f"--nproc-per-node={workers}", "--out", folder / "out", *flags]
            said = run(Command([*words, _SCRIPT, str(size)], env={"GLOO_SOCKET_IFNAME": "lo"})).stdout
            return dict(json.loads(said.splitlines()[-1]))

        growths = {
            "saves on 4 ranks": launch(4)["saves"],
            "a restore on 4": launch(4, "--resume")["restore"],
            "a restore on 3": launch(3, "--resume")["restore"],
        }
    return [ratio(f"Peak growth over a rank's share: {name}", one, Target(high=2.5)) for name, one in growths.items()]
