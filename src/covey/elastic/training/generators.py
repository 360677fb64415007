"""Random generators, which unlike the rest of the state differ from rank to rank."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from covey.core.values import codec


def is_generator(thing: object) -> bool:
    """Whether this is a random generator of Python, NumPy or torch."""
    return isinstance(thing, torch.Generator | random.Random | np.random.Generator | np.random.RandomState)


def capture(own: Mapping[str, Any]) -> bytes:
    """Encode the states of the global generators of Python, NumPy and torch, and of the script's `own`."""
    version, words, spare = random.getstate()
    states = {
        "python": (version, np.array(words, np.uint32), spare),  # one by one, they would take as long as a small model
        "numpy": np.random.get_state(legacy=False),
        "torch": state_of(torch.default_generator),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy()
    return b"".join(codec.encode({**states, "own": {name: state_of(one) for name, one in own.items()}}))


def restore(captured: bytes, own: Mapping[str, Any]) -> None:
    """Put the generators back as they were at `capture`."""
    states: Any = codec.decode(bytearray(captured))
    version, words, spare = states["python"]
    random.setstate((version, tuple(map(int, words)), spare))
    np.random.set_state(states["numpy"])
    load_state(torch.default_generator, states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.tensor(states["cuda"]))
    for name in own.keys() & states["own"].keys():
        load_state(own[name], states["own"][name])


@contextmanager
def kept() -> Iterator[None]:
    """Put the global generators of the CPU back afterwards, so that what is drawn meanwhile does not show."""
    python, numpy, torchs = random.getstate(), np.random.get_state(legacy=False), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(torchs)


@contextmanager
def seeded(seeds: Sequence[int], purpose: object) -> Iterator[None]:
    """Call `seed_globally`, and put the generators back afterwards."""
    with kept():
        seed_globally(seeds, purpose)
        yield


def seed_globally(seeds: Sequence[int], purpose: object) -> None:
    """Seed the global generators of Python, NumPy and torch, each from its own seed and the same `purpose`."""
    seed_for_loading(*(seed_from(seed, purpose) for seed in seeds))


def seed_for_loading(python: int, numpy: int, torchs: int) -> None:
    """Seed the three global generators of the CPU."""
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(torchs)


def seed_from(*words: object) -> int:
    """Make a seed of 32 bits from some numbers or text."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, words)).encode()).digest()[:4])


def draw_seeds() -> list[int]:
    """Draw a seed from each global generator, so that ranks get the same seeds just where they would draw the same."""
    return [random.getrandbits(32), int(np.random.randint(2**31)), int(torch.randint(2**31, (), device="cpu"))]


def state_of(generator: Any) -> Any:
    """Return the state of any one generator."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def load_state(generator: Any, state: Any) -> None:
    """Give a generator what `state_of` has returned."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state if isinstance(generator, np.random.RandomState) else torch.tensor(state))
