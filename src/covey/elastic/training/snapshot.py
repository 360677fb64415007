"""State dicts to bytes and back, with one copy and no pickle.

A snapshot is a safetensors file, so any tool can read its tensors, which are named by their paths: `model.fc.weight`.
Its metadata has one entry, `covey`: {"format": 2, "tree": TREE, "arguments": ARGUMENTS}. TREE is JSON, with a one-key
object for each thing that JSON lacks. Format 1 has neither the script's arguments nor values for single ranks.
safetensors' own writer cannot fill a buffer that is already mapped, which is the whole point here.

A sharded snapshot has only placeholders for its sharded tensors in TREE. Their elements are in one **part** for each
rank, which `resharding/parts.py` describes, and the metadata says how many `parts` there are. The header places those
after all other tensors. A checkpoint has them there, but in memory each is in a buffer of its own, and the rest is
called the **common** part. Keyed rows too have a placeholder in TREE, and are in the parts.
"""

import collections
import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.core.errors import CoveyError, UsageError
from covey.core.secrets.arguments import Arguments
from covey.core.values.checksums import quick_checksum
from covey.core.values.nested import MAX_DEPTH
from covey.elastic.header import FORMAT, LENGTH, PARTS, parts_in, read_header, reading
from covey.elastic.training import pinned_copy
from covey.elastic.training.sharding.dtensors import LocalShard, is_dtensor, shard_of
from covey.elastic.training.sharding.optimizers import ScatteredDict
from covey.elastic.training.sharding.regions import MeshCut, Shape
from covey.elastic.training.sharding.row_copies import DeferredRows
from covey.elastic.training.sharding.rows import KeyedRows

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
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "counter": collections.Counter}


@dataclass(frozen=True)
class DeferredTensor:
    """A saved tensor that has not been read. One that was saved whole has its `offset` in the file."""

    name: str
    dtype: str
    shape: Shape
    device: str
    cuts: tuple[MeshCut, ...] | None = None  # if it was a DTensor
    offset: int | None = None


class PartsSummary(NamedTuple):
    """What the common part of a sharded snapshot has to know of all ranks' parts."""

    sizes: Sequence[int]
    scattered: Mapping[str, list[Any]]  # all ranks' `SnapshotPlan.scattered` together


class SnapshotPlan:
    """The layout of a snapshot that is yet to be written. It points at the live tensors.

    Sharded tensors are only listed, in `shards`, and keyed rows in `rows`. They keep the names that they have in the
    plan `named_as`.
    """

    def __init__(
        self,
        state: dict[str, Any],
        arguments: Arguments | None = None,
        parts: PartsSummary | None = None,
        named_as: "SnapshotPlan | None" = None,
    ) -> None:
        self.tensors: dict[str, Any] = {}
        self.shards: dict[str, LocalShard] = {}
        self.rows: dict[str, KeyedRows] = {}
        self.scattered: dict[str, list[Any]] = {}  # this rank's entries of each `ScatteredDict`, described
        self._shard_names: dict[int, str] = dict(named_as._shard_names) if named_as else {}  # by the tensors' ids
        self._known_shards: Mapping[str, LocalShard] = named_as.shards if named_as else {}
        self._all_scattered = parts.scattered if parts else {}
        self._is_in_scattered = False
        tree = self._describe(state, ())
        about = {"format": FORMAT, "tree": tree, "arguments": arguments}
        about |= {"parts": len(parts.sizes)} if parts else {}
        header: dict[str, Any] = {"__metadata__": {"covey": json.dumps(about)}}
        self._spans, end = [], 0
        # The widest come first, since the format allows no padding between tensors.
        for name, tensor in sorted(self.tensors.items(), key=lambda item: -item[1].element_size()):
            start, end, code = end, end + tensor.nbytes, _CODES.get(_name_of(tensor.dtype))
            shape = list(tensor.shape) if code else [tensor.nbytes]
            header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [start, end]}
            self._spans.append((tensor, start, end))
        at = end
        for number, size in enumerate(parts.sizes if parts else ()):
            header[f"{PARTS}.{number}"] = {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
            at += size
        text = json.dumps(header).encode()
        text += b" " * (-(len(text) + LENGTH.size) % _ALIGNMENT)
        self._head = LENGTH.pack(len(text)) + text
        self.size = len(self._head) + end

    def write(self, buffer: memoryview) -> None:
        """Copy the snapshot into a buffer of at least `size` bytes."""
        buffer[: len(self._head)] = self._head
        data = np.frombuffer(buffer, np.uint8)[len(self._head) :]
        spans = [span for span in self._spans if span[2] > span[1]]
        pinned_copy.copy_to_host([(tensor, data[start:end]) for tensor, start, end in spans if tensor.is_cuda])
        for tensor, start, end in (span for span in spans if not span[0].is_cuda):
            if tensor.is_cpu and tensor.is_contiguous():  # libc's copy beats torch's on one thread
                data[start:end] = _bytes_of(tensor)
            else:
                torch.from_numpy(data[start:end]).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def local_tensors(self) -> list[Any]:
        """Return all the plain tensors that this rank has of the state, its shards among them."""
        return [*self.tensors.values(), *(shard.tensor for shard in self.shards.values())]

    def checksum(self, *, with_shards: bool = False) -> int:
        """Return a checksum for comparing states. Without shards, it can be compared among ranks."""
        crc = zlib.crc32(self._head)
        for tensor in self.local_tensors() if with_shards else self.tensors.values():
            crc = tensor_checksum(tensor, crc)
        for rows in self.rows.values() if with_shards else ():
            crc = zlib.crc32(rows.version.to_bytes(8), crc)
        return crc

    def _describe(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise UsageError(f"cannot save {_show(path[:3])}: it is nested more than {MAX_DEPTH} deep, or holds itself")
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _CODES and not self._is_in_scattered:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self._describe(torch.from_numpy(np.array(value, order="C")), path)}
        if value is None or isinstance(value, str | int | float):
            return value
        is_plain_tensor = is_dense(value)
        if self._is_in_scattered if is_plain_tensor else is_dtensor(value):
            return self._describe(self._add_shard(value, path), path)
        if isinstance(value, DeferredTensor):
            return {"sharded": [value.name, value.dtype, value.shape, value.device, value.cuts]}
        if isinstance(value, KeyedRows):
            return self._describe(self._add_rows(value, path), path)
        if isinstance(value, DeferredRows):
            return {"rows": value.to_json()}
        if isinstance(value, ScatteredDict):
            return self._describe_scattered(value, path)
        if is_plain_tensor:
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
            f"cannot save {_show(path)}, a {what}; a state dict may hold dense tensors, DTensors, arrays, bytes, text "
            "and numbers, in dicts, lists, tuples and sets"
        )

    def _add_shard(self, tensor: Any, path: tuple[Any, ...]) -> DeferredTensor:
        name = self._shard_names.get(id(tensor))
        if name is None:
            name = _show(path)
            while name in self.shards or name in self._known_shards:
                name += "_"
        self._shard_names[id(tensor)] = name
        shard = self.shards[name] = self._known_shards.get(name) or shard_of(tensor, name)
        return DeferredTensor(name, _name_of(tensor.dtype), shard.shape, shard.tensor.device.type, shard.cuts)

    def _add_rows(self, rows: KeyedRows, path: tuple[Any, ...]) -> DeferredRows:
        name = self._shard_names.get(id(rows))
        if name is None:
            name = _show(path)
            while name in self.rows:
                name += "_"
        self._shard_names[id(rows)], self.rows[name] = name, rows
        return DeferredRows(name, rows.schema)

    def _describe_scattered(self, entries: ScatteredDict, path: tuple[Any, ...]) -> Any:
        name, self._is_in_scattered = _show(path), True
        self.scattered[name] = [[key, self._describe(item, (*path, key))] for key, item in entries.items()]
        self._is_in_scattered = False
        return {"dict": self._all_scattered.get(name, [])}


class Snapshot:
    """Reads a snapshot from an open file. Each value gets memory of its own, since the file's will be used again."""

    def __init__(self, fd: int, start: int = 0) -> None:
        self.fd, self._size = fd, os.fstat(fd).st_size
        header = read_header(fd, start)
        self._header, self._start, self.parts = header.tensors, header.end, parts_in(header)
        with reading():
            self._trees = dict(header.about["tree"]["dict"])

    def nested(self, name: str) -> list["Snapshot"]:
        """Open a value that is a list of snapshots, each a tensor of bytes. None of their tensors is read yet."""
        with reading():
            entries = [self._header[node["tensor"][0]] for node in self._trees.get(name, ())]
            return [Snapshot(self.fd, self._start + entry["data_offsets"][0]) for entry in entries]

    def names(self) -> list[str]:
        """Return the names of the values that it holds."""
        return list(self._trees)

    def read(self, name: str, device: Any = None, *, defers: bool = False) -> Any:
        """Read one value. Tensors come back on their kind of device, unless one is given.

        A sharded tensor comes back as a `DeferredTensor`. So do all others, if it `defers`. Keyed rows come back as
        `DeferredRows`.
        """
        tree = self._trees[name]
        with reading():
            return self._build(tree, device, defers)

    def _build(self, node: Any, device: Any, defers: bool = False) -> Any:
        if isinstance(node, list):
            return [self._build(item, device, defers) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "tensor":
                saved = self._located(_deferred(*content))
                return saved if defers else self._tensor(saved).to(device or at_hand(saved.device))
            case "sharded":
                return _deferred(*content)
            case "rows":
                return DeferredRows.from_json(content)
            case "array":
                return self._build(content, "cpu").numpy()
            case "scalar":
                return self._build(content, "cpu").numpy()[()]
            case "bytes":
                return self._build(content, "cpu").tobytes()
            case "dtype":
                return getattr(torch, content)
            case "module":
                mapping = self._build({"ordered": content[0]}, device, defers)
                mapping._metadata = content[1]
                return mapping
        if kind in _MAPPINGS:
            items = {self._build(key, device): self._build(item, device, defers) for key, item in content}
            return _MAPPINGS[kind](items)
        return _COLLECTIONS[kind](self._build(content, device, defers and kind == "tuple"))

    def _located(self, saved: DeferredTensor) -> DeferredTensor:
        offset = self._start + self._header[saved.name]["data_offsets"][0]
        if not 0 <= offset <= self._size - math.prod(saved.shape):
            raise CoveyError(f"the checkpoint ends in the middle of {saved.name}")
        return replace(saved, offset=offset)

    def _tensor(self, saved: DeferredTensor) -> Any:
        assert saved.offset is not None
        tensor = torch.empty(saved.shape, dtype=getattr(torch, saved.dtype), device="cpu")
        read_into(tensor, self.fd, saved.offset, saved.name)
        return tensor


def is_dense(value: Any) -> bool:
    """Whether this is a plain tensor that has all its elements in memory."""
    return type(value) in _PLAIN_TENSORS and value.layout == torch.strided and not value.is_meta


def tensor_checksum(tensor: Any, crc: int) -> int:
    """Return the checksum of a dense tensor's elements, going on from `crc`."""
    if not tensor.numel():
        return crc
    return quick_checksum([_bytes_of(tensor.detach().resolve_conj().cpu().contiguous())], crc)


def read_into(tensor: Any, fd: int, offset: int, name: str) -> None:
    """Fill a contiguous tensor on the CPU with the bytes at an offset in a file."""
    read_bytes_into(_bytes_of(tensor).data if tensor.numel() else memoryview(b""), fd, offset, name)


def read_bytes_into(rest: memoryview, fd: int, offset: int, name: str) -> None:
    """Fill some memory with the bytes at an offset in a file."""
    while rest:
        count = os.preadv(fd, [rest], offset)
        if not count:
            raise CoveyError(f"the checkpoint ends in the middle of {name}")
        rest, offset = rest[count:], offset + count


def _deferred(name: str, dtype: str, shape: list[int], device: str, cuts: Any = None) -> DeferredTensor:
    if not all(type(length) is int and length >= 0 for length in shape) or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"{name} has an impossible shape")
    if not (isinstance(name, str) and isinstance(getattr(torch, dtype), torch.dtype)):
        raise ValueError(f"{name} has an impossible name or type")
    return DeferredTensor(name, dtype, tuple(shape), device, cuts and tuple(MeshCut(*cut) for cut in cuts))


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def at_hand(device: str) -> str:
    """Return this kind of device if torch knows it and has one, and otherwise "cpu"."""
    return device if device != "cpu" and hasattr(torch, device) and getattr(torch, device).is_available() else "cpu"


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _show(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
