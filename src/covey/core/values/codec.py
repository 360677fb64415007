"""Values to bytes and back, exactly, with no copy of their arrays and no code run.

    "COVEY\\0", version (uint16), length of the header (uint64), header, buffers

Numbers are little-endian. The header is strict JSON: the value itself, with a one-key object for
each thing that JSON lacks. Buffers follow in the order that the header names them, each starting on
a multiple of 64 bytes. Tuples, NumPy scalars and Fortran order are kept, since a resumed run has to
compute the very bits that an unbroken one does.
"""

import hashlib
import json
import math
import mmap
import os
import struct
from pathlib import Path

import numpy as np

from covey.core.errors import CoveyError
from covey.core.storage.files import Buffer
from covey.core.values.arrays import dtype_name, dtype_named, raw_bytes
from covey.core.values.nested import MAX_DEPTH, Value

VERSION = 1
MAX_HEADER_BYTES = 64 << 20
_MAGIC = b"COVEY\0"
_PREAMBLE = struct.Struct("<6sHQ")
_ALIGNMENT = 64


class Undecodable(CoveyError):
    """The bytes are not an encoded value."""


def encode(value: Value) -> list[Buffer]:
    """Encode a plain value as chunks to be written in a row. They share memory with its arrays."""
    buffers: list[Buffer] = []
    header = json.dumps(_describe(value, buffers), separators=(",", ":"), allow_nan=False).encode()
    if len(header) > MAX_HEADER_BYTES:
        raise CoveyError(f"a value holds over {MAX_HEADER_BYTES >> 20} MB outside arrays; use arrays for bulk")
    chunks: list[Buffer] = [_PREAMBLE.pack(_MAGIC, VERSION, len(header)) + header]
    size = len(chunks[0])
    for buffer in buffers:
        padding = bytes(-size % _ALIGNMENT)
        chunks += (padding, buffer)
        size += len(padding) + len(buffer)
    return chunks


def digest(value: Value) -> bytes:
    """The SHA-256 of a value's encoding."""
    hash = hashlib.sha256()
    for chunk in encode(value):
        hash.update(chunk)
    return hash.digest()


def _describe(value: Value, buffers: list[Buffer]) -> object:
    if isinstance(value, np.ndarray):
        fortran = value.flags.fnc
        buffers.append(raw_bytes(value.T if fortran else value))
        return {"fortran" if fortran else "array": [dtype_name(value.dtype), value.shape]}
    if isinstance(value, np.generic):
        buffers.append(value.tobytes())
        return {"scalar": dtype_name(value.dtype)}
    if isinstance(value, bytes):
        buffers.append(value)
        return {"bytes": len(value)}
    if isinstance(value, dict):
        return {"dict": [[key, _describe(item, buffers)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        members = [_describe(item, buffers) for item in value]
        return members if isinstance(value, list) else {"tuple": members}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def decode(buffer: Buffer) -> Value:
    """Decode a value whose arrays are views of `buffer`. Bytes from anywhere are safe to pass."""
    try:
        magic, version, length = _PREAMBLE.unpack_from(buffer)
        if magic != _MAGIC:
            raise ValueError("it does not start with Covey's mark")
        if version != VERSION:
            raise ValueError(f"it has format {version}, and this Covey reads format {VERSION}")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over {MAX_HEADER_BYTES >> 20} MB")
        reader = _Decoder(memoryview(buffer), _PREAMBLE.size + length)
        value = reader.build(json.loads(bytes(buffer[_PREAMBLE.size : reader.offset])), 0)
        if reader.offset != len(buffer):
            raise ValueError("its length does not match its header")
    except (ValueError, TypeError, OverflowError, RecursionError, struct.error) as error:
        raise Undecodable(f"not a readable value: {error}") from None
    return value


class _Decoder:
    def __init__(self, buffer: memoryview, offset: int) -> None:
        self._buffer = buffer
        self.offset = offset

    def build(self, node: object, depth: int) -> Value:
        if depth > MAX_DEPTH + 8:  # room for the wrappers that calls and journals put around a value
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        match node:
            case {"array": [str(dtype), list(shape)]}:
                return self._array(dtype, shape)
            case {"fortran": [str(dtype), list(shape)]}:
                return self._array(dtype, shape[::-1]).T
            case {"scalar": str(dtype)}:
                return self._array(dtype, [])[()]
            case {"bytes": int(size)}:
                return bytes(self._take(size))
            case {"dict": list(items)} if all(type(key) in (str, int) for key, _ in items):
                return {key: self.build(item, depth + 1) for key, item in items}
            case {"tuple": list(members)}:
                return tuple([self.build(item, depth + 1) for item in members])
            case {"float": str(text)}:
                return float(text)
            case list():
                return [self.build(item, depth + 1) for item in node]
            case dict():
                raise ValueError("its header holds an unknown kind of thing")
        return node

    def _array(self, name: str, shape: list[int]) -> Value:
        if len(shape) > 64 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError("an array has an impossible shape")
        dtype = dtype_named(name)
        return np.frombuffer(self._take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _take(self, size: int) -> memoryview:
        start = self.offset + -self.offset % _ALIGNMENT
        self.offset = start + size
        if size < 0 or self.offset > len(self._buffer):
            raise ValueError("it is cut short")
        return self._buffer[start : self.offset]


def load(path: Path) -> Value:
    """Read a value into memory of its own."""
    return decode(np.fromfile(path, np.uint8).data)


def view(path: Path) -> Value:
    """Map a value read-only. It stays readable after the file is deleted."""
    return decode(mapped(path))


def mapped(path: Path) -> memoryview:
    """The bytes of a file, mapped read-only."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
