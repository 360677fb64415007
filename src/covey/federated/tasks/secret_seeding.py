"""Filling the global generators from a secret, so that nobody can subtract the noise that a node's task adds.

A seed of 32 bits could be found by trying them all, so each Mersenne twister gets its whole state. No framework is
imported here. `seeding` is the public counterpart, for simulations.
"""

import hashlib
import os
import random
import struct
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import numpy as np

from covey.core.import_hook import AfterImport

_TWISTER = struct.Struct("<624I")
# Where the words are in the state of torch's generator, with 64 bits for each: after its seed and its position.
_TORCH_WORDS = slice(24, 24 + 8 * 624)
_KERAS_STATE = "keras.src.backend.common.global_state"


class SecretGenerators:
    """The global generators of a node's worker, with those of any framework that it imports later.

    Until the first call they are filled from the system. Were that repeatable, a generator that the app seeds from
    them as it is imported would start over in each worker, and give a later round an earlier one's noise.
    """

    def __init__(self) -> None:
        self._secret: bytes | None = os.urandom(32)
        self._tensorflow_seed = int.from_bytes(os.urandom(32))

    def watch_imports(self) -> None:
        """Have torch's generators filled as soon as it is imported. Call it once, before the app is loaded."""
        sys.meta_path.insert(0, AfterImport({"torch"}, self._adopt_torch))

    def fill(self, secret: bytes | None) -> None:
        """Set the generators for one call. Without a secret they are left to public seeding."""
        self._secret = secret
        if secret is None:
            return
        _fill_twisters(secret)
        keras_state = sys.modules.get(_KERAS_STATE)
        if keras_state:  # Keras makes it anew, with a seed from Python's generator
            keras_state.set_global_attribute("global_seed_generator", None)
        if "tensorflow" in sys.modules:
            self._unseed_tensorflow()

    def _unseed_tensorflow(self) -> None:
        """Without a seed, each operation takes its key from the system.

        A seed for each call would do harm: TensorFlow keeps 31 bits of it, and setting one makes every `tf.function`
        that is traced already repeat its first noise. Its deterministic mode demands a seed, and gets one for good.
        """
        context = sys.modules["tensorflow.python.eager.context"]
        config = sys.modules["tensorflow.python.framework.config"]
        seed = self._tensorflow_seed if config.is_op_determinism_enabled() else None
        if context.global_seed() != seed:
            context.set_global_seed(seed)

    def _adopt_torch(self, torch: ModuleType) -> None:
        """Fill its generators, and have those of each DataLoader's workers filled, which torch seeds with 32 bits."""
        if self._secret:
            _fill_torch(torch, self._secret)
        iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        start_workers = iterator.__init__

        @wraps(start_workers)
        def start_filled_workers(batches: Any, loader: Any) -> None:
            own_start = loader.worker_init_fn
            if self._secret:
                loader.worker_init_fn = partial(_start_loader_worker, self._secret, own_start)
            try:
                start_workers(batches, loader)
            finally:
                loader.worker_init_fn = own_start

        iterator.__init__ = start_filled_workers


def _start_loader_worker(secret: bytes, own_start: Callable[[int], object] | None, number: int) -> None:
    seed = sys.modules["torch"].utils.data.get_worker_info().seed  # it differs by worker and by epoch
    _fill_twisters(_derive(secret, f"loader {seed}", 32))
    if own_start:
        own_start(number)


def _fill_twisters(secret: bytes) -> None:
    random.setstate((3, (*_words(secret, "python"), 624), None))
    kind = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
    if kind is np.random.MT19937:
        np.random.set_state(("MT19937", _words(secret, "numpy"), 624))  # type: ignore[arg-type]
    else:  # the app has chosen another
        np.random.set_bit_generator(kind(_words(secret, "numpy")))  # type: ignore[attr-defined]
    torch = sys.modules.get("torch")
    if torch:
        _fill_torch(torch, secret)


def _fill_torch(torch: ModuleType, secret: bytes) -> None:
    seed = int.from_bytes(_derive(secret, "accelerators", 8))  # the whole key of their generators
    torch.default_generator.manual_seed(seed)  # which also drops a normal deviate that it has in hand
    if torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None):
        torch.manual_seed(seed)
    state = torch.get_rng_state()
    words = np.frombuffer(_derive(secret, "torch", _TWISTER.size), "<u4")
    state.numpy()[_TORCH_WORDS].view(np.uint64)[:] = words
    torch.set_rng_state(state)


def _words(secret: bytes, purpose: str) -> tuple[int, ...]:
    return _TWISTER.unpack(_derive(secret, purpose, _TWISTER.size))


def _derive(secret: bytes, purpose: str, size: int) -> bytes:
    """Bytes that tell nothing of the secret, nor of those for another purpose."""
    return hashlib.shake_128(secret + purpose.encode()).digest(size)
