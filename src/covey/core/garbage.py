"""Keeping Python's garbage collector from slowing imports down."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FULL_THRESHOLD = 1000  # about seven million new objects


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Collect only young objects for a while. Full collections take a quarter of the time of importing torch.

    Short-lived garbage is freed as soon as ever, and thresholds that the code inside sets are kept.
    """
    before = gc.get_threshold()
    ours = (before[0], before[1], max(before[2], _FULL_THRESHOLD))
    gc.set_threshold(*ours)
    try:
        yield
    finally:
        young, middle, full = gc.get_threshold()
        gc.set_threshold(young, middle, before[2] if full == ours[2] else full)
