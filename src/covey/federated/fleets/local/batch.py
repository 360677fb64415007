"""A batch: the clients that one worker plays in a row, adding up their updates as it goes."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from covey.core.values import codec
from covey.core.values.arrays import Array
from covey.core.values.nested import Value, Where, copy
from covey.federated.aggregate import spool
from covey.federated.aggregate.accumulator import Accumulator, Allocate
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import Exchange, ExchangeTerms
from covey.federated.journal.run_folder import writing
from covey.federated.sites import Roster
from covey.federated.tasks.runner import TaskRunner
from covey.federated.transforms.called_client import CohortMember


class ClientBatch(NamedTuple):
    """The clients that one worker is handed at once."""

    members: list[CohortMember]
    sums: bool  # it is a whole group, to be added up in the worker; otherwise its updates are spooled
    begun: Layout | None = None  # a lost worker has left a sum of this layout to go on with

    def __reduce__(self) -> tuple[Any, ...]:
        """Bare tuples are pickled several times as fast as named ones."""
        return _unpickle_batch, (list(map(tuple, self.members)), self.sums, self.begun)


def _unpickle_batch(members: list[tuple[Any, ...]], sums: bool, begun: Layout | None) -> ClientBatch:
    return ClientBatch(list(map(CohortMember._make, members)), sums, begun)


class Started(NamedTuple):
    """A worker's note that it has begun a client's task."""

    client: int
    at: float


class Answered(NamedTuple):
    """A worker's note of a client's reply.

    It is written before the update is added. Until the next note, the sum may be half changed.
    """

    reply: Reply
    added: bool


def plan(exchange: Exchange, roster: Roster, workers: int, quick_tasks: bool = False) -> Iterator[ClientBatch]:
    """Hand out whole groups while every worker can have one, then single clients. The bits are the same.

    For tasks that take less time than handing over their update, whole groups are quicker all the way.
    """
    whole = len(exchange.groups) if quick_tasks else len(exchange.groups) // workers * workers
    for number, group in enumerate(exchange.groups):
        members = [
            CohortMember(i, roster[i], roster.config(i), exchange.versions.get(i), exchange.parcels.get(i))
            for i in group
        ]
        if exchange.terms.summation and number < whole:
            yield ClientBatch(members, sums=True)
        else:
            yield from (ClientBatch([member], sums=False) for member in members)


def work(
    runner: TaskRunner,
    terms: ExchangeTerms,
    arguments: Value,
    batch: ClientBatch,
    allocate: Allocate,
    note: Callable[[tuple[Any, ...]], None],
) -> Accumulator | None:
    """Run the batch's tasks, and return their partial sum if the batch is summed.

    Progress goes to `note` as bare tuples, since that is quicker. `read_note` reads them.
    """
    summation = terms.summation if batch.sums else None
    partial = summation.partial(batch.begun, allocate, begun=True) if summation and batch.begun else None
    with writing(runner.outs.parent):
        for member in batch.members:
            started = time.monotonic()
            note((member.client, started))
            likely = partial.layout if partial else None
            reply, vetted = runner.perform(terms, copy(arguments), member, lambda: arguments, likely)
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
    """Turn a bare tuple from `work` into its record."""
    return Started(*note) if len(note) == 2 else Answered(Reply._make(note[1:]), note[0])


class PartialSum(NamedTuple):
    """A group's sum as plain arrays, to be sent between processes."""

    layout: Layout
    arrays: Mapping[Where, Array]
    scale: float


class GroupSum:
    """A `Subtotal` that lies in a worker's memory until it is taken, or is parked on disk to make room."""

    def __init__(self, partial: Accumulator | PartialSum) -> None:
        self.layout = partial.layout
        self.in_memory = True
        self._arrays = dict(partial.arrays)
        self._scale = partial.scale
        self._parked: Path | None = None

    def park(self, folder: Path) -> None:
        """Move the arrays to a file in `folder`."""
        with writing(folder):
            self._parked = folder / spool.put(folder, f"partial-{id(self)}", list(self._arrays.values()))
        self.in_memory = False

    def take(self) -> tuple[dict[Where, Array], float]:
        """Hand over the arrays and their scale, once."""
        self.in_memory = False
        if self._parked is None:
            return self._arrays, self._scale
        arrays = dict(zip(self._arrays, codec.view(self._parked), strict=True))
        self._parked.unlink()
        return arrays, self._scale
