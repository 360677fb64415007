"""A batch: the clients that one worker plays in a row, adding up their updates as it goes."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from covey.core import codec
from covey.core.arrays import Array
from covey.core.values import Value, Where, copy
from covey.federated import spool
from covey.federated.aggregate.accumulator import Accumulator, Allocate
from covey.federated.called import Member
from covey.federated.fleet import Exchange, Reply, Terms
from covey.federated.folder import writing
from covey.federated.layout import Layout
from covey.federated.perform import Stage
from covey.federated.sites import Roster


class Batch(NamedTuple):
    members: list[Member]
    sums: bool  # it is a whole group, to be added up in the worker; otherwise its updates are spooled
    begun: Layout | None = None  # a lost worker has left a sum of this layout to go on with


class Started(NamedTuple):
    client: int
    at: float


class Answered(NamedTuple):
    """Noted before the update is added. Until the next note, the sum may be half changed."""

    reply: Reply
    added: bool


def plan(exchange: Exchange, roster: Roster, workers: int, quick_tasks: bool = False) -> Iterator[Batch]:
    """Hand out whole groups while every worker can have one, then single clients. The bits are the same.

    For tasks that take less time than handing over their update, whole groups are quicker all the way.
    """
    whole = len(exchange.groups) if quick_tasks else len(exchange.groups) // workers * workers
    for number, group in enumerate(exchange.groups):
        members = [
            Member(i, roster[i], roster.config(i), exchange.versions.get(i), exchange.parcels.get(i)) for i in group
        ]
        if exchange.terms.summation and number < whole:
            yield Batch(members, sums=True)
        else:
            yield from (Batch([member], sums=False) for member in members)


def work(
    stage: Stage,
    terms: Terms,
    arguments: Value,
    batch: Batch,
    allocate: Allocate,
    note: Callable[[tuple[Any, ...]], None],
) -> Accumulator | None:
    """Play the batch, and return its partial. `read_note` reads the notes, which are bare since that is quicker."""
    summation = terms.summation if batch.sums else None
    partial = summation.partial(batch.begun, allocate, begun=True) if summation and batch.begun else None
    with writing(stage.outs.parent):
        for member in batch.members:
            note((member.client, started := time.monotonic()))
            likely = partial.layout if partial else None
            reply, vetted = stage.perform(terms, copy(arguments), member, lambda: arguments, likely)
            reply = reply._replace(seconds=time.monotonic() - started)
            layout = vetted.layout if vetted and vetted.flat and not vetted.outlier else None
            if summation and layout and not partial:
                partial = summation.partial(layout, allocate)
            if vetted and partial and layout == partial.layout:
                note((True, *reply))
                partial.add(vetted.flat, vetted.weight)
            else:
                if vetted and terms.by_hand:
                    reply = reply._replace(value=vetted.value)
                elif vetted and vetted.value is not None:
                    reply = reply._replace(update=spool.put(terms.spool, str(member.client), vetted.value))
                note((False, *reply))
            del vetted  # before the next client's copy of the model is made
    return partial


def read_note(note: tuple[Any, ...]) -> Started | Answered:
    return Started(*note) if len(note) == 2 else Answered(Reply._make(note[1:]), note[0])


class Partial(NamedTuple):
    layout: Layout
    arrays: Mapping[Where, Array]
    scale: float


class GroupSum:
    """A partial that lies in a worker's memory until it is taken, or parked on disk to make room."""

    def __init__(self, partial: Accumulator | Partial) -> None:
        self.layout = partial.layout
        self.in_memory = True
        self._arrays = dict(partial.arrays)
        self._scale = partial.scale
        self._parked: Path | None = None

    def park(self, folder: Path) -> None:
        with writing(folder):
            self._parked = folder / spool.put(folder, f"partial-{id(self)}", list(self._arrays.values()))
        self.in_memory = False

    def take(self) -> tuple[dict[Where, Array], float]:
        self.in_memory = False
        if self._parked is None:
            return self._arrays, self._scale
        arrays = dict(zip(self._arrays, codec.view(self._parked), strict=True))
        self._parked.unlink()
        return arrays, self._scale
