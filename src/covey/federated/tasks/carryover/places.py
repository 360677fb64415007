"""Places in the variables that outlive a call, such as `sites[...].momentum`, and what a task does with them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

# A `Root`, and then the attributes, keys and indices that lead into it.
Place: TypeAlias = tuple[Any, ...]


class Root(tuple[Hashable, ...]):
    """A global, a variable of a closure, a default value, a class or a cache. Or else something of one call's.

    It is the tuple of what identifies it, which makes places quick to compare.
    """

    name: str
    value: Callable[[], object]

    def __new__(cls, key: tuple[Hashable, ...], name: str, value: Callable[[], object] = lambda: None) -> "Root":
        root = super().__new__(cls, key)
        root.name, root.value = name, value
        return root


CLIENT = Root(("client",), "client")
ARGUMENT, MADE = "argument", "made"  # the first part of the key of an argument, and of an object that the call makes
OPTIMIZER = "optimizer"


class ClientName(str):
    """A key that is a client's name, and so none that the source spells out."""


class Wildcard(Enum):
    """A step into a place that the source does not spell out."""

    ANY = auto()
    CLIENTS_OWN = auto()  # a key made from the client: writing there leaves the other entries as they are
    LAST = auto()  # of a list, which also leaves the others
    WEIGHTS = auto()  # all of a network but the optimiser that it was compiled with


class Read(NamedTuple):
    """A use of what a place held when the call began."""

    place: Place
    overwritten: frozenset[Place] = frozenset()  # the parts of it that the call had replaced by then
    is_shallow: bool = False  # only its length, its keys or its truth
    is_training: bool = False  # only then is the optimiser read that a model was compiled with

    def sees(self, place: Place) -> bool:
        """Whether a change at this place would show."""
        if not overlap(self.place, place) or (self.is_shallow and len(place) != len(self.place)):
            return False
        if OPTIMIZER in place[len(self.place) :] and not self.is_training:
            return False
        return not any(overlap(part, place) for part in self.overwritten)


class Write(NamedTuple):
    """An assignment to a place, or a change to it."""

    place: Place
    reads: frozenset[Read]  # what the new value is computed from
    conditions: frozenset[Read]  # what decides whether it happens
    is_on_demand: bool  # it happens only if a lookup has failed

    @property
    def is_cumulative(self) -> bool:
        """The new value is computed from the old one, and not only after a look at whether there is one."""
        reads = (read for read in self.reads if not (read.is_shallow and read in self.conditions))
        return any(read.sees(self.place) and not _is_class(read.place) for read in reads)

    @property
    def uses_arguments(self) -> bool:
        """The new value is computed from what the server has sent."""
        return any(is_argument(read.place[0]) for read in self.reads)


@dataclass
class TaskFlow:
    """What a task does with the things that outlive its call."""

    result: set[Read] = field(default_factory=set)  # what its value and weight may depend on
    metrics: set[Read] = field(default_factory=set)
    writes: set[Write] = field(default_factory=set)
    loaded: set[Place] = field(default_factory=set)  # what the arguments may have been loaded into, wholly or not


def is_argument(root: Root) -> bool:
    """Whether this is an argument that comes after the client."""
    return root[0] == ARGUMENT


def is_made(root: Root) -> bool:
    """Whether this is an object that the call makes."""
    return root[0] == MADE


def outlives_call(place: Place) -> bool:
    """Whether this place is still there when the next call begins."""
    return not (place[0] == CLIENT or is_argument(place[0]) or is_made(place[0]))


def inside(place: Place, step: object) -> Place:
    """One step further in. A parameter's `data` is the parameter."""
    return place if step == "data" and place[-1] is Wildcard.WEIGHTS else (*place, step)


def overlap(one: Place, other: Place) -> bool:
    """Whether the two may be the same place, or one may lie in the other."""
    return one[0] == other[0] and all(map(_may_be_same, one[1:], other[1:]))


def _is_class(place: Place) -> bool:
    """Whether this is a class, or an instance that the call has made, as for `cls.instance = cls()`."""
    return len(place) == 1 and issubclass(type(place[0].value()), type)


def _may_be_same(one: object, other: object) -> bool:
    if one is Wildcard.WEIGHTS or other is Wildcard.WEIGHTS:
        return OPTIMIZER not in (one, other)
    if one is Wildcard.CLIENTS_OWN or other is Wildcard.CLIENTS_OWN:
        return str not in (type(one), type(other))
    return type(one) is Wildcard or type(other) is Wildcard or one == other
