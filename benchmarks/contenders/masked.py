"""The workload of secure aggregation: 30 clients each add a shift of their own to 1 million float32.

Flower's environment imports this file too, so it needs nothing but NumPy.
"""

from pathlib import Path

import numpy as np

from benchmarks.contenders import noop

CLIENTS = 30


def initial_model() -> dict[str, np.ndarray]:
    return {"w": np.random.default_rng(0).random(1_000_000, dtype=np.float32)}


def shift(client: int) -> float:
    """Larger than the no-op workload's, so that a wrong mean stands out from the error of fixed point."""
    return 100 * noop.shift(client)


def expected_model(rounds: int) -> np.ndarray:
    step = np.average([shift(c) for c in range(CLIENTS)], weights=[noop.examples(c) for c in range(CLIENTS)])
    return initial_model()["w"] + rounds * step


def save(folder: str, recorder: noop.Recorder, model: dict[str, np.ndarray]) -> None:
    np.save(Path(folder, "model.npy"), model["w"])
    recorder.save(str(Path(folder, "record.json")), model)
