"""Seeding the global generators from a public seed, as a simulation does. No framework is imported here.

A node fills them from its secret instead: see `secret_seeding`.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Without one of these nothing is seeded, which would cost a quick task a fifth of its time. JAX has no global state.
# A call that has a transform of the app's own is always seeded.
_FRAMEWORKS = frozenset({"torch", "tensorflow", "keras", "sklearn", "xgboost"})


def is_needed() -> bool:
    """Whether a framework that has a global generator is imported."""
    return not sys.modules.keys().isdisjoint(_FRAMEWORKS)


def seed_globals(seed: int) -> None:
    """Seed the global generators of Python, NumPy and each framework that is imported."""
    random.seed(seed)
    np.random.seed(seed)
    torch = sys.modules.get("torch")
    if torch:
        if torch.version.cuda or torch.version.hip:
            torch.manual_seed(seed)
        else:  # which is many times quicker
            torch.default_generator.manual_seed(seed)
    keras = sys.modules.get("keras")
    if keras:
        keras.utils.set_random_seed(seed)
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow:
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
