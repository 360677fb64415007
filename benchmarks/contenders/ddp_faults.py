"""Run the trainee under each launcher, kill its workers or leave them be, and print what that cost as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness.environments import covey_program
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.services import Services

LAUNCHERS = ("covey", "torchrun")
KILLS, KILL_EVERY_SECONDS = 50, 20
_TRAINEE = Path(__file__).with_name("ddp_trainee.py")
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
# Without the first, most of torchrun's restarts hang.
_ENV = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
_TRAIN_SECONDS = 1.5  # between a restart and the next kill
_WORKERS, _CALM_SECONDS = 2, 10


class Step(NamedTuple):
    attempt: int
    number: int
    began: float
    ended: float
    loss: float


class Training:
    def __init__(
        self, services: Services, launcher: str, folder: Path, *, saves: bool = True, trainee: Path = _TRAINEE
    ) -> None:
        self._services, self._folder = services, folder / launcher
        self._folder.mkdir()
        shared = (f"--nproc-per-node={_WORKERS}", "--max-restarts=1000", trainee, self._folder)
        if launcher == "covey":
            command = (covey_program(), "launch", "--out", self._folder / "out", *shared)
        else:
            command = (*_TORCHRUN, "--local-addr=127.0.0.1", *shared, "--plain", f"--save-every={50 * saves}")
        self._steps: list[Step] = []
        (log := self._folder / "steps.jsonl").touch()
        self._log = services.enter_context(log.open())
        self._launcher = psutil.Process(services.start(*command, env=_ENV).pid)
        services.wait_until(self.steps, "the first step")

    def steps(self) -> list[Step]:
        self._steps += (Step(*json.loads(line)) for line in self._log.readlines())
        return self._steps

    def kill(self, rank: int) -> float:
        """Return the seconds until new workers have finished a step."""
        attempt, worker = self.steps()[-1].attempt, psutil.Process(int((self._folder / f"{rank}.pid").read_text()))
        killed = time.monotonic()
        worker.kill()
        self._services.wait_until(lambda: self.steps()[-1].attempt > attempt, "a restart")
        return next(step.ended for step in self._steps if step.attempt > attempt) - killed

    def time_restarts(self, kills: int, train_seconds: float) -> list[float]:
        """Kill the workers in turn, with some training before each kill. Return the seconds of each restart."""
        delays = []
        for number in range(kills):
            time.sleep(train_seconds)
            delays.append(self.kill(number % 2))
        self.check_learned()
        return delays

    def launcher_seconds(self) -> float:
        """The processor time of all but the workers."""
        workers = {int(path.read_text()) for path in self._folder.glob("*.pid")}
        tree = (self._launcher, *self._launcher.children(recursive=True))
        return sum(sum(process.cpu_times()[:2]) for process in tree if process.pid not in workers)

    def check_learned(self) -> None:
        if not (loss := self.steps()[-1].loss) < 0.1:
            raise BenchmarkError(f"the model has not learned: its loss is {loss}")


def restarts(launcher: str, folder: Path) -> list[float]:
    with Services() as services:
        return Training(services, launcher, folder).time_restarts(KILLS, _TRAIN_SECONDS)


def goodput(launcher: str, folder: Path) -> float:
    """By the trainee's own log: the time within steps, each counted once, over all the time since the first."""
    with Services() as services:
        training, began = Training(services, launcher, folder), time.monotonic()
        for number in range(6):  # in the middle of each period, so that there is one kill for each
            time.sleep(began + (number + 0.5) * KILL_EVERY_SECONDS - time.monotonic())
            training.kill(number % 2)
        time.sleep(began + 6 * KILL_EVERY_SECONDS - time.monotonic())
        training.check_learned()
        steps = training.steps()
    # A step that was cut short by a kill is not in the log, and one that was done again counts the last time.
    useful = sum({step.number: step.ended - step.began for step in steps}.values())
    return useful / (steps[-1].ended - steps[0].began)


def costs(launcher: str, folder: Path) -> dict[str, float]:
    """With no faults: a step's seconds, the share of time between steps, and the launcher's share of the cores."""
    with Services() as services:
        training = Training(services, launcher, folder, saves=False)
        time.sleep(3)
        first, spent = len(training.steps()), training.launcher_seconds()
        time.sleep(_CALM_SECONDS)
        steps, spent = training.steps()[first:], training.launcher_seconds() - spent
        training.check_learned()
    seconds = steps[-1].ended - steps[0].began
    between = 1 - sum(step.ended - step.began for step in steps) / seconds
    return {"step": seconds / len(steps), "between": between, "beside": spent / seconds / _WORKERS}


def main() -> None:
    trial, folder = sys.argv[1], Path(sys.argv[2])
    measure = {"restarts": restarts, "goodput": goodput, "costs": costs}[trial]
    print(json.dumps({name: measure(name, folder) for name in LAUNCHERS}))


if __name__ == "__main__":
    main()
