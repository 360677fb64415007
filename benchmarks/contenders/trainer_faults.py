"""Kill the workers of a transformers Trainer under each launcher, and print the seconds to the next step as JSON."""

import json
import sys
from pathlib import Path

from benchmarks.contenders.ddp_faults import LAUNCHERS, Training
from benchmarks.harness.services import Services

_TRAINEE = Path(__file__).with_name("trainer_trainee.py")
_TRAIN_SECONDS = 3  # between a restart and the next kill, which leaves time for a checkpoint


def restarts(launcher: str, folder: Path, kills: int) -> list[float]:
    with Services() as services:
        return Training(services, launcher, folder, trainee=_TRAINEE).time_restarts(kills, _TRAIN_SECONDS)


if __name__ == "__main__":
    print(json.dumps({name: restarts(name, Path(sys.argv[1]), int(sys.argv[2])) for name in LAUNCHERS}))
