"""A round of secure aggregation beside Flower's SecAgg+: 30 clients, all neighbours, 1 million float32."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.contenders import masked
from benchmarks.contenders.noop import Workload
from benchmarks.contenders.trial import check_updates
from benchmarks.harness.command import CORES, Command, run, scratch_folder
from benchmarks.harness.environments import covey_program
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.flower import flower_command
from benchmarks.harness.repeats import interleave
from benchmarks.harness.table import Figure, Target, ratio

REPEATS = 3

_CONTENDERS = Path(__file__).resolve().with_name("contenders")
# What fixed point may cost a value in one round. A mean without the weights is off by 3e-3.
_ROUNDING = 5e-5


def covey(rounds: int, folder: Path) -> Command:
    flags = ["--clients", str(masked.CLIENTS), "--workers", str(CORES), "--out", folder / "out"]
    settings = ["--set", f"rounds={rounds}", "--set", f"folder={folder}"]
    return Command([covey_program(), "run", _CONTENDERS / "covey_secure.py", *flags, *settings])


def flower(rounds: int, folder: Path) -> Command:
    # By default a client takes two CPUs, which would leave Flower with a single worker.
    federation = f"num-supernodes={masked.CLIENTS} client-resources-num-cpus=1 init-args-num-cpus={CORES}"
    flags = ["--run-config", f"rounds={rounds} folder={json.dumps(str(folder))}", "--federation-config", federation]
    return flower_command("flwr", "run", _CONTENDERS / "flower_secure", "--stream", *flags)


def seconds_a_round(contender: Callable[[int, Path], Command], rounds: int) -> float:
    """From the end of the first round, which pays for start-up, to the end of the last."""
    with scratch_folder() as folder:
        finished = run(contender(rounds, folder))
        # `flwr run` exits with 0 even when its app has failed.
        if not (folder / "record.json").exists():
            raise BenchmarkError(f"the contender ended without a record:\n{finished.stdout[-3000:]}")
        record = json.loads((folder / "record.json").read_text())
        error = np.abs(np.load(folder / "model.npy") - masked.expected_model(rounds)).max()
    check_updates(record["updates"], Workload(rounds, masked.CLIENTS, masked.CLIENTS))
    # Negated, so that NaN fails too.
    if not error <= rounds * _ROUNDING:
        raise BenchmarkError(f"the contender's model is off by {error:.2g}; it did not take the weighted mean")
    return (record["ends"][-1] - record["ends"][0]) / (rounds - 1)


def measure() -> list[Figure]:
    # The rounds differ so that each contender runs steadily for several seconds.
    contenders = {"Covey": partial(seconds_a_round, covey, 10), "Flower": partial(seconds_a_round, flower, 3)}
    seconds = {name: median(runs) for name, runs in interleave(contenders, REPEATS).items()}
    return [
        *(Figure(f"Secure round: {name}", seconds[name], "{:.2f} s") for name in seconds),
        ratio("Secure round: Flower over Covey", seconds["Flower"] / seconds["Covey"], Target(low=8)),
    ]
