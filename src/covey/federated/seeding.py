"""Seeding the global generators that frameworks draw from. No framework is imported here."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Without one of these nothing is seeded, which would cost a quick task a fifth of its time. JAX has no global state.
_FRAMEWORKS = frozenset({"torch", "tensorflow", "keras", "sklearn", "xgboost"})


def is_needed() -> bool:
    return not sys.modules.keys().isdisjoint(_FRAMEWORKS)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        if torch.version.cuda or torch.version.hip:
            torch.manual_seed(seed)
        else:  # which is many times quicker
            torch.default_generator.manual_seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)


@contextmanager
def kept() -> Iterator[None]:
    """Put the generators back afterwards, so that tasks in the server's process do not change what it draws."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
