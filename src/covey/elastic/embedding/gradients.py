"""What a rank gathers between two steps of a table, and how it reaches the rows' owners."""

from dataclasses import dataclass

import numpy as np
import torch

from covey.elastic.embedding.exchange import TableExchange
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.settings import TableSettings

_MOST_PARTS = 16
_MOST_GRADIENT = 1e15  # whose square float32 can still add up


@dataclass(frozen=True)
class KeyedValues:
    """Distinct keys in the order of their hashes, with a gradient or a count for each."""

    keys: RowKeys
    values: Array

    @classmethod
    def summed(cls, keys: RowKeys, values: Array) -> "KeyedValues":
        """Add up the values of equal keys, in the order in which they come."""
        distinct, inverse = keys.distinct()
        sums = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
        torch.from_numpy(sums).index_add_(0, torch.from_numpy(inverse), torch.from_numpy(values))
        return cls(distinct, sums)

    def is_usable(self) -> bool:
        """Whether all values are finite, and small enough for an optimiser's state to stay so."""
        return bool(self.values.min(initial=0) >= -_MOST_GRADIENT and self.values.max(initial=0) <= _MOST_GRADIENT)

    def scale(self, factor: float) -> None:
        """Multiply the values, in place."""
        if factor != 1:
            with np.errstate(invalid="ignore"):
                np.multiply(self.values, factor, out=self.values)

    def sizes(self, world: int) -> Array:
        """How many of the keys each rank owns."""
        return sizes_by_rank(self.keys, world)

    def sent(self, exchange: TableExchange, received: Array) -> "KeyedValues":
        """Send each value to its owner, and return the sums for the keys that this rank owns."""
        if exchange.size == 1:
            return self
        items = exchange.all_to_all(packed(self.keys, self.values), self.sizes(exchange.size), received)
        return KeyedValues.summed(unpacked(items), items["values"].copy())


class KeyedSum:
    """Adds up values by key. `nothing` is the sum of none."""

    def __init__(self, nothing: KeyedValues) -> None:
        self._nothing, self._parts = nothing, list[KeyedValues]()

    def __bool__(self) -> bool:
        """Whether anything has been added, even for no keys."""
        return bool(self._parts)

    def add(self, part: KeyedValues) -> None:
        """Add these values, which now belong to the sum."""
        self._parts.append(part)
        if len(self._parts) > _MOST_PARTS:  # so that memory follows the distinct keys, and not the micro-batches
            self._parts = [self.take()]

    def absorb(self, other: "KeyedSum") -> None:
        """Add all that the other sum has, and leave it empty."""
        if other:
            self.add(other.take())

    def clear(self) -> None:
        """Begin anew."""
        self._parts = []

    def total(self) -> KeyedValues:
        """Return the sum, whose values remain this one's."""
        self._parts = [self.take()] if self else []
        return self._parts[0] if self else self._nothing

    def take(self) -> KeyedValues:
        """Return the sum, and begin anew."""
        parts, self._parts = self._parts or [self._nothing], []
        if len(parts) == 1:
            return parts[0]
        keys = RowKeys.joined([part.keys for part in parts])
        return KeyedValues.summed(keys, np.concatenate([part.values for part in parts]))


class PendingStep:
    """The gradients and the sightings of this rank's look-ups since the table's last step.

    Those of the batch in hand stay apart from those that have been kept, so that they alone can be discarded.
    """

    def __init__(self, settings: TableSettings) -> None:
        keys = RowKeys.of(np.empty(0, np.int64), np.empty(0, np.int16) if settings.features else None)
        no_gradients = KeyedValues(keys, np.empty((0, settings.dim), np.float32))
        no_sightings = KeyedValues(keys, np.empty(0, np.int64))
        self._gradients, self._kept_gradients = KeyedSum(no_gradients), KeyedSum(no_gradients)
        self._sightings, self._kept_sightings = KeyedSum(no_sightings), KeyedSum(no_sightings)
        self._is_counting = settings.admit_after > 1
        self._undecided: dict[int, KeyedValues] = {}  # the sightings of look-ups that have had no gradient but zeros
        self._unweighted: set[int] = set()  # those of them that have had zeros
        self._look_ups = 0

    @property
    def has_gradients(self) -> bool:
        """Whether there has been a backward pass."""
        return bool(self._gradients or self._kept_gradients)

    def note_look_up(self, keys: RowKeys, inverse: Array) -> int:
        """Count a look-up's sightings, and return its number."""
        self._look_ups += 1
        if self._is_counting:
            self._undecided[self._look_ups] = KeyedValues(keys, np.bincount(inverse, minlength=len(keys)))
        return self._look_ups

    def add_gradient(self, keys: RowKeys, gradient: Array, look_up: int | None) -> None:
        """Add the gradient of a look-up's rows."""
        if look_up in self._undecided:
            if gradient.any():
                self._sightings.add(self._undecided.pop(look_up))
            else:  # as for the sample that an idle rank gets at scale 0, which no other world size would count
                self._unweighted.add(look_up)
        self._gradients.add(KeyedValues(keys, gradient))

    def keep_batch(self) -> None:
        """Put what the backward passes so far have given beyond the reach of `discard_batch`."""
        self._kept_gradients.absorb(self._gradients)
        self._kept_sightings.absorb(self._sightings)

    def discard_batch(self) -> None:
        """Drop what has not been kept. Look-ups whose backward pass is yet to come still count."""
        self._gradients.clear()
        self._sightings.clear()

    def discard_all(self) -> None:
        """Drop what has been kept too."""
        self.discard_batch()
        self._kept_gradients.clear()
        self._kept_sightings.clear()

    def summed_gradients(self) -> KeyedValues:
        """Return the sum of all gradients, which remain pending."""
        both = KeyedSum(self._gradients.total())
        for part in filter(None, (self._kept_gradients, self._gradients)):
            both.add(part.total())
        return both.take()

    def scale(self, factor: float) -> None:
        """Multiply all gradients."""
        self._kept_gradients.total().scale(factor)
        self._gradients.total().scale(factor)

    def take(self) -> tuple[KeyedValues, KeyedValues]:
        """Return the gradients and the sightings, and begin anew."""
        for look_up, sightings in self._undecided.items():
            if look_up not in self._unweighted:
                self._sightings.add(sightings)
        self._undecided, self._unweighted = {}, set()
        self.keep_batch()
        return self._kept_gradients.take(), self._kept_sightings.take()


def sizes_by_rank(keys: RowKeys, world: int) -> Array:
    """How many of these keys each rank owns."""
    return np.bincount(keys.owners(world), minlength=world) if world > 1 else np.array([len(keys)])


def packed(keys: RowKeys, values: Array | None = None) -> Array:
    """Keys and their values as records, to be sent in one exchange."""
    given = {"ids": keys.ids, "features": keys.features, "values": values}
    columns = {name: column for name, column in given.items() if column is not None}
    items = np.empty(len(keys), [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        items[name] = column
    return items


def unpacked(items: Array) -> RowKeys:
    """The keys of such records."""
    return RowKeys.of(
        items["ids"].copy(), items["features"].copy() if "features" in (items.dtype.names or ()) else None
    )
