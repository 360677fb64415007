"""Randomness that nobody can predict without the key: AES-256 in counter mode."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.core.values import codec
from covey.core.values.arrays import Array
from covey.core.values.memory import private_memory
from covey.core.values.nested import Value

_BLOCK_WORDS = 1 << 14  # of 8 bytes; a block of the vector stays in the cache while all its masks are added
_ZEROS = private_memory(8 * _BLOCK_WORDS)  # aligned, as are the masks
_ZEROS[:] = bytes(len(_ZEROS))


def derive(secret: bytes, *purpose: Value) -> bytes:
    """A 256-bit key for one purpose. A key makes one stream only, which is why the counter may start at zero."""
    return HKDF(hashes.SHA256(), 32, None, b"covey " + codec.digest(purpose)).derive(secret)


def add_masks(vector: Array, masks: Iterable[tuple[bytes, int]]) -> None:
    """Add each key's stream, times its sign, to an int64 vector, modulo 2^64."""
    streams = [(_stream(key), np.add if sign > 0 else np.subtract) for key, sign in masks]
    room = private_memory(8 * (_BLOCK_WORDS + 2))  # `update_into` wants a cipher block to spare
    words = np.frombuffer(room, "<i8")
    for start in range(0, len(vector), _BLOCK_WORDS):
        block = vector[start : start + _BLOCK_WORDS]
        zeros, mask = _ZEROS[: block.nbytes], words[: len(block)]
        for stream, operation in streams:
            stream.update_into(zeros, room)
            operation(block, mask, out=block)


def add_noise(vector: Array, key: bytes, deviation: float) -> None:
    """Add Gaussian noise to a float64 vector, by the transform of Box and Muller."""
    stream = _stream(key)
    for start in range(0, len(vector), _BLOCK_WORDS):
        block = vector[start : start + _BLOCK_WORDS]
        words = np.frombuffer(stream.update(_ZEROS[: block.nbytes + 8 * (len(block) % 2)]), "<u8").reshape(2, -1)
        radius, turn = (words.astype(np.float64) + 0.5) * 2.0**-64
        radius = deviation * np.sqrt(-2 * np.log(radius))
        block += np.concatenate([radius * np.cos(2 * np.pi * turn), radius * np.sin(2 * np.pi * turn)])[: len(block)]


def _stream(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()
