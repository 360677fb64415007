"""What the records of a job's runs say about the resources that it should have."""

import math
from collections.abc import Iterable, Sequence

from covey.core.text.units import show_size
from covey.protocol.training import Throughput, TrainingRecord

RUNS_CONSIDERED = 10
TRUSTED_SECONDS = 60.0  # of training at one size, before its rate is believed
_WORTHWHILE = 0.1  # of the gain that perfect scaling would bring
_HEADROOM = 1.25
_MEMORY_STEP = 64 << 20


def trusted(throughput: Iterable[Throughput]) -> list[Throughput]:
    """The throughput at each worker count that has been measured for long enough, in rising order."""
    merged: dict[int, Throughput] = {}
    for one in throughput:
        total = merged.setdefault(one.workers, Throughput(one.nodes, one.workers))
        total.samples, total.seconds = total.samples + one.samples, total.seconds + one.seconds
    return [
        one
        for _, one in sorted(merged.items())
        if one.seconds >= TRUSTED_SECONDS and min(one.samples, one.workers) >= 1
    ]


def plateau(throughput: Iterable[Throughput]) -> Throughput | None:
    """The size beyond which every larger one that was tried has failed to pay."""
    sizes = trusted(throughput)
    for at, size in enumerate(sizes[:-1]):
        gains = [(_rate(more) / _rate(size) - 1) / (more.workers / size.workers - 1) for more in sizes[at + 1 :]]
        if max(gains) < _WORTHWHILE:
            return size
    return None


def with_headroom(memory: int, factor: float = _HEADROOM) -> int:
    """The memory to ask for when so many bytes have been used, rounded up."""
    return math.ceil(memory * factor / _MEMORY_STEP) * _MEMORY_STEP


def suggestions(runs: Sequence[TrainingRecord], *, on_nodes: bool) -> list[str]:
    """Advice on memory and the number of workers, as lines for the user."""
    lines, throughput = [], [one for run in runs for one in run.throughput]
    peak = max((run.peak_memory for run in runs), default=0)
    if peak:
        request = f"--memory {with_headroom(peak) >> 20}M" + " on a coordinator" * (not on_nodes)
        lines.append(f"memory has peaked at {show_size(peak)} on a node; ask for {request}")
    sizes = trusted(throughput)
    if len(sizes) > 1:
        rates = ", ".join(f"{_rate(size):,.0f} with {size.workers}" for size in sizes)
        verdict = "more may still pay"
        enough = plateau(sizes)
        if enough:
            flags = (
                f"--nnodes {enough.nodes} " * on_nodes + f"--nproc-per-node {enough.workers // max(enough.nodes, 1)}"
            )
            verdict = f"more than {enough.workers} do not pay, so use {flags}"
        lines.append(f"samples a second, by workers: {rates}; {verdict}")
    return lines


def _rate(size: Throughput) -> float:
    return size.samples / size.seconds
