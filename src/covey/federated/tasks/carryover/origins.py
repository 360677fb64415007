"""Where the values in a task come from, and what the task has stored so far, as its source is followed."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.federated.tasks.carryover import code
from covey.federated.tasks.carryover.places import (
    MADE,
    Place,
    Read,
    Root,
    Wildcard,
    inside,
    is_made,
    outlives_call,
    overlap,
)

_SINGLE = frozenset({Wildcard.CLIENTS_OWN, Wildcard.LAST})
_DEEPEST = 8
_MOST_MADE = 4


@dataclass(frozen=True, eq=False)
class Taint:
    """What is known of the value of an expression."""

    places: frozenset[Place] = frozenset()  # it may be the very object that is there
    reads: frozenset[Read] = frozenset()  # it is computed from these
    items: tuple["Taint", ...] | None = None  # of a tuple that is written out
    known: Any = None  # the object itself, if that can be looked up before the call

    def using(self, reads: frozenset[Read]) -> "Taint":
        """The same value, which also depends on `reads`."""
        if reads <= self.reads:
            return self
        items = self.items and tuple(item.using(reads) for item in self.items)
        return Taint(self.places, self.reads | reads, items, self.known)


FRESH = Taint()


def at(place: Place, known: object = None) -> Taint:
    """What the place held when the call began."""
    return Taint(frozenset({place}), known=known)


def made_by(expression: ast.expr, reads: frozenset[Read]) -> Taint:
    """A new object. It has a place, so that a change to it shows under each of its names."""
    return Taint(frozenset({(Root((MADE, expression.lineno, expression.col_offset, id(expression)), ""),)}), reads)


def either(origins: Iterable[Taint]) -> Taint:
    """A value that may be any of these."""
    first, *rest = list(origins) or [FRESH]
    if all(one is first for one in rest):
        return first
    every = (first, *rest)
    is_tuple = first.items and all(len(one.items or ()) == len(first.items) for one in rest)
    return Taint(
        _fewer(frozenset().union(*(one.places for one in every))),
        frozenset().union(*(one.reads for one in every)),
        tuple(map(either, zip(*(one.items or () for one in every), strict=True))) if is_tuple else None,
        _common([one.known for one in every if one.known is not None]),
    )


def _fewer(places: frozenset[Place]) -> frozenset[Place]:
    """Of many objects that the call makes, only the first few are kept track of."""
    if len(places) <= _MOST_MADE:
        return places
    return places.difference(sorted((one for one in places if is_made(one[0])), key=_position)[_MOST_MADE:])


def _position(place: Place) -> tuple[Any, ...]:
    return place[0], len(place), str(place[1:])


def _common(objects: list[Any]) -> Any:
    """One object to stand for all, or None. Those of one class of the app's have the same methods, so any will do."""
    if not objects:
        return None
    kinds = {code.class_of(one) for one in objects}
    is_alike = all(one is objects[0] for one in objects) or (len(kinds) == 1 and code.is_users_class(kinds.pop()))
    return min(objects, key=lambda one: type(one) is code.NewObject) if is_alike else None


class Stores:
    """What the call has put in each place so far."""

    def __init__(self, by_root: Mapping[Root, Mapping[Place, Taint]] | None = None) -> None:
        self._by_root = dict(by_root or {})  # the inner mappings are shared among copies, and never changed

    def copy(self) -> "Stores":
        """A copy that one branch may change."""
        return Stores(self._by_root)

    @classmethod
    def joined(cls, branches: list["Stores"], before: "Stores | None" = None) -> "Stores":
        """The stores after any one of these branches. A place that one leaves alone may have its old contents.

        If the stores from `before` them are given, a lasting place that any branch has set counts as set.
        """
        joined = branches[0].copy()
        for branch in branches[1:]:
            for root in joined._by_root.keys() | branch._by_root.keys():
                ours, theirs = joined._by_root.get(root, {}), branch._by_root.get(root, {})
                if ours is theirs:
                    continue
                earlier = before._by_root.get(root, {}) if before and outlives_call((root,)) else None
                if earlier in (ours, theirs):
                    joined._by_root[root] = theirs if ours == earlier else ours
                else:
                    places = {**ours, **theirs}
                    joined._by_root[root] = {one: either([_left(ours, one), _left(theirs, one)]) for one in places}
        return joined

    def get(self, place: Place) -> Taint | None:
        """What has been put in exactly this place."""
        return self._around(place).get(place)

    def put(self, place: Place, origin: Taint) -> None:
        """Replace what is in a place, with all its parts."""
        kept = {other: one for other, one in self._around(place).items() if other[: len(place)] != place}
        self._by_root[place[0]] = kept | {place: origin}

    def load(self, place: Place, known: object = None) -> Taint:
        """What is in a place now."""
        origin = self.get(place)
        if origin:
            return either([origin, at(place, known)]) if place in origin.places else origin
        old = FRESH if len(place) > 1 and self._is_emptied(place[:-1]) else at(place, known)
        stored = [
            old.using(origin.reads) if other in origin.places else origin
            for other, origin in self._around(place).items()
            if len(other) == len(place) and other[-1] not in (Wildcard.WEIGHTS, Wildcard.LAST) and overlap(other, place)
        ]
        return either(stored) if stored else at(place[:_DEEPEST], known)

    def member(self, holder: Taint, step: object, known: object = None) -> Taint:
        """An attribute or an item of a value."""
        known = code.item(holder.known, step) if known is None else known
        if holder.items:
            return holder.items[step] if isinstance(step, int) and step < len(holder.items) else either(holder.items)
        if not holder.places:
            return Taint(reads=holder.reads, known=known)
        return either(self.load(inside(place, step), known) for place in holder.places).using(holder.reads)

    def reads(self, *origins: Taint) -> frozenset[Read]:
        """All the old contents that a computation with these values may use."""
        found, seen, pending = set[Read](), set[Place](), list(origins)
        while pending:
            origin = pending.pop()
            found |= origin.reads
            pending += origin.items or ()
            for place in origin.places - seen:
                seen.add(place)
                stored = self._around(place).items()
                depth = len(place) - (place[-1] is Wildcard.WEIGHTS)  # a layer is a part of the weights
                parts = {part: one for part, one in stored if len(part) > depth and overlap(part, place)}
                parts.pop(place, None)
                replaced = (part for part, one in parts.items() if part not in one.places)
                overwritten = (part for part in replaced if _SINGLE.isdisjoint(part[len(place) :]))
                if not is_made(place[0]):
                    found.add(Read(place, frozenset(overwritten)))
                pending += (Taint(one.places - {part}, one.reads, one.items) for part, one in parts.items())
        return frozenset(found)

    def glance(self, origin: Taint) -> frozenset[Read]:
        """What a look at a value's length, keys or truth uses."""
        kept = (place for place in origin.places if not (is_made(place[0]) or self._is_emptied(place)))
        return origin.reads | {Read(place, is_shallow=True) for place in kept}

    def _is_emptied(self, place: Place) -> bool:
        contents = (*place, Wildcard.ANY)
        return _is_replaced(self._around(place), contents)

    def _around(self, place: Place) -> Mapping[Place, Taint]:
        return self._by_root.get(place[0], {})


def _left(stored: Mapping[Place, Taint], place: Place) -> Taint:
    if place in stored:
        return stored[place]
    return FRESH if any(_is_replaced(stored, place[:length]) for length in range(1, len(place))) else at(place)


def _is_replaced(stored: Mapping[Place, Taint], place: Place) -> bool:
    return place in stored and place not in stored[place].places
