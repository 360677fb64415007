"""Making updates smaller on their way to the server. Counters and BatchNorm statistics travel whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.core.text import checks
from covey.core.values.arrays import Array, Arrays
from covey.federated.aggregate.differences import Differences
from covey.federated.aggregate.layout import Layout, flatten
from covey.federated.client import Result
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext, is_built_in, wire_name
from covey.federated.transforms.validation import Refused

_BLOCK = 256  # values that share a scale, so that one large weight does not coarsen a whole layer


class Compression(Transform, ABC):
    """A way to make updates smaller, for `compress=`. A subclass defines `pack`, `packed_like` and `unpack`.

    It is a frozen dataclass, marked with `@app.transform`, as any `Transform` is.

    Example:
        @app.transform
        @dataclass(frozen=True)
        class Half(Compression):
            def pack(self, update, rng, memory):
                return {"values": update.astype(np.float16)}

            def packed_like(self, size):
                return {"values": np.empty(size, np.float16)}

            def unpack(self, packed, size):
                return packed["values"]
    """

    # `pack` runs after local noise, so it is given nothing that depends on the client's data but the noisy update.
    @abstractmethod
    def pack(self, update: Array, rng: np.random.Generator, memory: MutableMapping[str, Any]) -> Arrays:
        """Run on the client, and return the arrays to send.

        Args:
            update: What the task has changed in the model, as one float64 vector, which this may overwrite.
            rng: A generator particular to this client and this call.
            memory: Values that this compression keeps on the client between rounds, such as what it has held back.
        """

    @abstractmethod
    def packed_like(self, size: int) -> Arrays:
        """Return arrays with the names, shapes and dtypes that `pack` gives for an update of `size` values."""

    @abstractmethod
    def unpack(self, packed: Arrays, size: int) -> Array:
        """Run on the server, and return the update as a vector of `size` values.

        Args:
            packed: Finite arrays that fit `packed_like`. Any exception here refuses the client that has sent them.
            size: The length of the update.
        """

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        result, differences = context.checked(inner()), Differences(context.like, context.origin)
        flat = flatten(result.value)
        memory = _CompressionMemory(client, "" if is_built_in(self) else f"{wire_name(self)}/", f"/{context.task}")
        with np.errstate(all="ignore"):  # what does not fit float32 turns infinite, and is refused on arrival
            packed = self.pack(differences.of(result.value), self._rng(client, context), memory)
        whole = [flat[where] for where in context.like.leaves if where not in differences.spans]
        return replace(result, value={"packed": packed, "whole": whole})

    def receive(self, result: Result, context: TransformContext) -> Result:
        differences, blank = Differences(context.like, context.origin), flatten(context.like.blank())
        places = [where for where in context.like.leaves if where not in differences.spans]
        expected = {"packed": self.packed_like(differences.size), "whole": [blank[where] for where in places]}
        try:
            result = context.checked(result, Layout(expected, context.like.python_int))
        except Refused as refusal:
            if is_built_in(self):
                raise
            raise Refused(f"{refusal}, going by {type(self).__name__}.packed_like(), which pack() must fit") from None
        with np.errstate(all="ignore"):  # what overflows is refused by the next check
            vector = np.asarray(self.unpack(result.value.get("packed", {}), differences.size))
        if vector.shape != (differences.size,):
            unpacked = f"{type(self).__name__} unpacks to shape {vector.shape}"
            raise Refused(f"sent what {unpacked}, expected ({differences.size},)")
        rest = {where: result.value["whole"][at] for at, where in enumerate(places)}
        return replace(result, value=differences.applied(vector, rest))

    def _rng(self, client: CalledClient, context: TransformContext) -> np.random.Generator:
        """Not `client.rng`, whose next draws would tell how many the task has made, and so how much data it has."""
        return np.random.default_rng(context.terms.position.compression_entropy(client.index))


class _CompressionMemory(MutableMapping[str, Any]):
    """The entries of `client.memory` that belong to one compression and one task. Nothing is loaded unless used."""

    def __init__(self, client: CalledClient, prefix: str, suffix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._suffix = suffix

    def __getitem__(self, key: str) -> Any:
        return self._client.memory[f"{self._prefix}{key}{self._suffix}"]

    def __setitem__(self, key: str, value: Any) -> None:
        self._client.memory[f"{self._prefix}{key}{self._suffix}"] = value

    def __delitem__(self, key: str) -> None:
        del self._client.memory[f"{self._prefix}{key}{self._suffix}"]

    def __iter__(self) -> Iterator[str]:
        keys = (key for key in self._client.memory if key.startswith(self._prefix) and key.endswith(self._suffix))
        return (key.removeprefix(self._prefix).removesuffix(self._suffix) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class Quantize(Compression):
    """Send 8 bits for each value. Rounding is random, so that its errors cancel in a mean.

    Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and Encoding", 2017.
    """

    def pack(self, update: Array, rng: np.random.Generator, memory: MutableMapping[str, Any]) -> Arrays:
        blocks = np.pad(update, (0, -len(update) % _BLOCK)).reshape(-1, _BLOCK)
        scales = (np.abs(blocks).max(axis=1, initial=0) / 127).astype(np.float32)
        blocks /= np.where(scales > 0, scales, 1)[:, None]
        blocks += rng.random(blocks.shape, np.float32)
        return {"codes": np.floor(blocks).clip(-127, 127).astype(np.int8).ravel()[: len(update)], "scales": scales}

    def packed_like(self, size: int) -> Arrays:
        return {"codes": np.empty(size, np.int8), "scales": np.empty(math.ceil(size / _BLOCK), np.float32)}

    def unpack(self, packed: Arrays, size: int) -> Array:
        vector: Array = packed["scales"].astype(np.float64).repeat(_BLOCK)[:size] * packed["codes"]
        return vector

    def _rng(self, client: CalledClient, context: TransformContext) -> np.random.Generator:
        """The bytes of stored runs depend on this generator. Its draws only round, and are not sent."""
        return client.rng if is_built_in(self) else super()._rng(client, context)


@dataclass(frozen=True)
class TopK(Compression):
    """Send only the largest share of the values. The client adds what it held back to its next update.

    Stich et al., "Sparsified SGD with Memory", 2018.
    """

    fraction: float = 0.01

    def __post_init__(self) -> None:
        checks.number("TopK's fraction", self.fraction, above=0, most=1)

    def pack(self, update: Array, rng: np.random.Generator, memory: MutableMapping[str, Any]) -> Arrays:
        packed, held = self.packed_like(len(update)), memory.get("held back", ())
        if len(held) == len(update):
            update += held
        count = len(packed["places"])
        if count:
            sizes = np.abs(update)
            least = np.partition(sizes, -count)[-count]
            # Ties go to the first, since which of them `argpartition` picks depends on the processor.
            larger, ties = np.flatnonzero(sizes > least), np.flatnonzero(sizes == least)
            packed["places"][:] = places = np.sort(np.concatenate([larger, ties[: count - len(larger)]]))
            packed["values"][:] = update[places]
            update[places] -= packed["values"]
        memory["held back"] = update.astype(np.float32)
        return packed

    def packed_like(self, size: int) -> Arrays:
        count = math.ceil(self.fraction * size)
        return {"places": np.empty(count, np.min_scalar_type(size)), "values": np.empty(count, np.float32)}

    def unpack(self, packed: Arrays, size: int) -> Array:
        if (packed["places"] >= size).any():
            raise Refused("sent a compressed update with a place beyond the model")
        vector = np.zeros(size)
        vector[packed["places"]] = packed["values"]
        return vector
