"""The workload of the robust aggregates: 50 updates of 5 million float32, of which every fifth is poisoned.

Flower's environment imports this file too, so it needs nothing but NumPy.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

Updates = TypeVar("Updates")

CLIENTS = 50
FAULTY = 10
TRIM = 0.2
SHAPES = {f"w{layer}": (1000, 500) for layer in range(10)}

_CALLS = 2


def updates() -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    model = {key: rng.standard_normal(shape, dtype=np.float32) for key, shape in SHAPES.items()}
    for client in range(CLIENTS):
        # Far enough out that Flower's float32 distances single out the same clients as exact ones.
        spread = 0.01 if client % (CLIENTS // FAULTY) else 1
        yield {key: array + spread * rng.random(array.shape, dtype=np.float32) for key, array in model.items()}


def record(folder: Path, prepare: Callable[[], Updates], aggregate: Callable[[Updates], Mapping]) -> None:
    """Save the result, the memory that the aggregate took on top of its input, and the time of its faster call.

    The first call in a process also pays for memory that the machine has never used, as a later round would not.
    """
    seconds, extra = [], []
    for _ in range(_CALLS):
        given = prepare()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before, started = _peak_rss(), time.perf_counter()
        model = aggregate(given)
        seconds.append(time.perf_counter() - started)
        extra.append(_peak_rss() - before)
        np.save(folder / "model.npy", np.stack([model[key] for key in SHAPES]))
        del given, model
    (folder / "record.json").write_text(json.dumps({"seconds": min(seconds), "extra_bytes": max(extra)}))


def _peak_rss() -> int:
    """The kernel's own mark, which misses no peak and counts mapped files."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
