"""State dicts to bytes and back, with one copy and no pickle.

A snapshot is a safetensors file, so any tool can read its tensors, which are named by their paths: `model.fc.weight`.
Its metadata has one entry, `covey`: {"format": 2, "tree": TREE, "arguments": ARGUMENTS}. TREE is JSON, with a one-key
object for each thing that JSON lacks. Format 1 has neither the script's arguments nor values for single ranks.
safetensors' own writer cannot fill a buffer that is already mapped, which is the whole point here.
"""

import collections
import json
import math
import os
import zlib
from typing import Any

import numpy as np
import torch

from covey.core.arguments import Arguments
from covey.core.checksums import quick_checksum
from covey.core.errors import CoveyError, UsageError
from covey.core.values import MAX_DEPTH
from covey.elastic.header import FORMAT, LENGTH, read_header, reading

_ALIGNMENT = 64
_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}


class Draft:
    """A snapshot that has been laid out. It points at the live tensors until it is written."""

    def __init__(self, state: dict[str, Any], arguments: Arguments | None = None) -> None:
        self.tensors: dict[str, Any] = {}
        tree = self._describe(state, ())
        about = {"format": FORMAT, "tree": tree, "arguments": arguments}
        header: dict[str, Any] = {"__metadata__": {"covey": json.dumps(about)}}
        self._spans, end = [], 0
        # The widest come first, since the format allows no padding between tensors.
        for name, tensor in sorted(self.tensors.items(), key=lambda item: -item[1].element_size()):
            start, end, code = end, end + tensor.nbytes, _CODES.get(_name_of(tensor.dtype))
            shape = list(tensor.shape) if code else [tensor.nbytes]
            header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [start, end]}
            self._spans.append((tensor, start, end))
        text = json.dumps(header).encode()
        text += b" " * (-(len(text) + LENGTH.size) % _ALIGNMENT)
        self._head = LENGTH.pack(len(text)) + text
        self.size = len(self._head) + end

    def write(self, buffer: memoryview) -> None:
        buffer[: len(self._head)] = self._head
        data = np.frombuffer(buffer, np.uint8)[len(self._head) :]
        for tensor, start, end in (span for span in self._spans if span[2] > span[1]):
            if tensor.is_cpu and tensor.is_contiguous():  # libc's copy beats torch's on one thread
                data[start:end] = _bytes_of(tensor)
            else:
                torch.from_numpy(data[start:end]).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def checksum(self) -> int:
        """For comparing live states. It is never stored."""
        crc = zlib.crc32(self._head)
        for tensor in (tensor for tensor, start, end in self._spans if end > start):
            crc = quick_checksum([_bytes_of(tensor.cpu().contiguous())], crc)
        return crc

    def _describe(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise UsageError(f"cannot save {_show(path[:3])}: it is nested more than {MAX_DEPTH} deep, or holds itself")
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _CODES:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self._describe(torch.from_numpy(np.array(value, order="C")), path)}
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta:
            name = _show(path)
            while name in self.tensors:
                name += "_"
            self.tensors[name] = value.detach().resolve_conj()
            return {"tensor": [name, _name_of(value.dtype), list(value.shape), value.device.type]}
        if isinstance(value, bytes):
            return {"bytes": self._describe(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, torch.dtype):
            return {"dtype": _name_of(value)}
        if isinstance(value, dict):
            kind = next((kind for kind, known in _MAPPINGS.items() if type(value) is known), "dict")
            items = [[self._describe(key, path), self._describe(item, (*path, key))] for key, item in value.items()]
            versions = getattr(value, "_metadata", None)  # of a module's layers, which some need in order to load
            return {kind: items} if versions is None else {"module": [items, versions]}
        if isinstance(value, list | tuple | set | frozenset):
            members = [self._describe(item, (*path, number)) for number, item in enumerate(value)]
            kind = next((kind for kind, known in _COLLECTIONS.items() if type(value) is known), "tuple")
            return members if isinstance(value, list) else {kind: members}
        what = f"{value.layout} {type(value).__name__}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise UsageError(
            f"cannot save {_show(path)}, a {what}; a state dict may hold whole dense tensors, arrays, bytes, text and "
            "numbers, in dicts, lists, tuples and sets"
        )


class Snapshot:
    """Each value is read into memory of its own, since the file's will be used again."""

    def __init__(self, fd: int, start: int = 0) -> None:
        self._fd, self._size = fd, os.fstat(fd).st_size
        self._header, about, self._start = read_header(fd, start)
        with reading():
            self._trees = dict(about["tree"]["dict"])

    def nested(self, name: str) -> list["Snapshot"]:
        """Open a value that is a list of snapshots, each a tensor of bytes. None of their tensors is read yet."""
        with reading():
            entries = [self._header[node["tensor"][0]] for node in self._trees.get(name, ())]
            return [Snapshot(self._fd, self._start + entry["data_offsets"][0]) for entry in entries]

    def names(self) -> list[str]:
        return list(self._trees)

    def read(self, name: str, device: Any = None) -> Any:
        """Tensors come back on their kind of device, unless one is given."""
        tree = self._trees[name]
        with reading():
            return self._build(tree, device)

    def _build(self, node: Any, device: Any) -> Any:
        if isinstance(node, list):
            return [self._build(item, device) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "tensor":
                return self._tensor(*content[:3]).to(device or _at_hand(content[3]))
            case "array":
                return self._build(content, "cpu").numpy()
            case "scalar":
                return self._build(content, "cpu").numpy()[()]
            case "bytes":
                return self._build(content, "cpu").tobytes()
            case "dtype":
                return getattr(torch, content)
            case "module":
                mapping = self._build({"ordered": content[0]}, device)
                mapping._metadata = content[1]
                return mapping
        members = self._build(content, device)
        return _MAPPINGS[kind](dict(members)) if kind in _MAPPINGS else _COLLECTIONS[kind](members)

    def _tensor(self, name: str, dtype: str, shape: list[int]) -> Any:
        offset = self._start + self._header[name]["data_offsets"][0]
        if not all(type(length) is int and length >= 0 for length in shape) or math.prod(filter(None, shape)) >= 2**63:
            raise ValueError(f"{name} has an impossible shape")
        if not 0 <= offset <= self._size - math.prod(shape):
            raise CoveyError(f"the checkpoint ends in the middle of {name}")
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        rest = _bytes_of(tensor).data if tensor.numel() else memoryview(b"")
        while rest:
            if not (count := os.preadv(self._fd, [rest], offset)):
                raise CoveyError(f"the checkpoint ends in the middle of {name}")
            rest, offset = rest[count:], offset + count
        return tensor


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _at_hand(device: str) -> str:
    """A kind that this torch does not know is not at hand either."""
    return device if device != "cpu" and hasattr(torch, device) and getattr(torch, device).is_available() else "cpu"


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _show(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
