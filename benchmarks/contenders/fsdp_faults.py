"""Run the FSDP2 trainee under each launcher, kill its workers, and print the seconds that each restart took as JSON."""

import json
import sys
from pathlib import Path

from benchmarks.contenders.ddp_faults import LAUNCHERS, Training
from benchmarks.harness.services import Services

_TRAINEE = Path(__file__).with_name("fsdp_trainee.py")
_TRAIN_SECONDS = 1.5  # between a restart and the next kill
_FIRST_STEPS = 200  # by which the model has learned, and both launchers have checkpoints


def restarts(launcher: str, folder: Path, kills: int) -> list[float]:
    with Services() as services:
        training = Training(services, launcher, folder, trainee=_TRAINEE)
        services.wait_until(lambda: training.steps()[-1].number > _FIRST_STEPS, "the first steps")
        return training.time_restarts(kills, _TRAIN_SECONDS)


if __name__ == "__main__":
    print(json.dumps({name: restarts(name, Path(sys.argv[1]), int(sys.argv[2])) for name in LAUNCHERS}))
