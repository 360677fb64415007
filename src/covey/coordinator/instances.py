"""Letting only one process be each node or device, so that a copied folder cannot take part twice.

The process that has been let in is the name's holder. A later process in the same folder replaces it at once, since the
folder's lock shows that the holder has ended. A process elsewhere waits: if the holder is heard from meanwhile, the
newcomer is a copy, and if the holder stays silent, the folder has been moved.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from covey.coordinator.store import tables
from covey.coordinator.store.batch_writer import BatchWriter
from covey.coordinator.timeouts import DEFAULT_TIMEOUTS, Timeouts
from covey.core.clock import Clock
from covey.protocol.instance import Instance

_IN_FLIGHT_SECONDS = 1.0  # a request may arrive a little after its process has died
_MAX_COPIES = 1000


class Admission(Enum):
    """What becomes of a process's request."""

    ADMIT = auto()
    WAIT = auto()  # until it is known whether the holder still runs
    RUNNING_ELSEWHERE = auto()
    SUPERSEDED = auto()  # another copy of the folder has been used since


@dataclass(slots=True)
class NameHolder:
    """The process that is a node or device at present, and the others that have asked to be."""

    token: str
    instance: Instance
    heard: float
    waiting: dict[Instance, float] = field(default_factory=dict)  # when each first asked
    refused: set[str] = field(default_factory=set)  # places


def decide(
    holder: NameHolder, sender: Instance, now: float, has_job: Callable[[], bool], timeouts: Timeouts
) -> Admission:
    """Decide whether a process may act as the node or device that `holder` is.

    `has_job` says whether the node has a part in a job, whose results must all come from one copy.
    """
    held = holder.instance
    if sender.place == held.place and sender.started >= held.started:
        return Admission.ADMIT
    is_settled = held.generation > 0 and held.generation % 2 == 0
    if sender.generation < held.generation or (sender.generation == held.generation and is_settled):
        return Admission.SUPERSEDED
    if now - holder.heard > timeouts.offline:
        # A refused copy is often started again and again, and must not slip in while the holder's link is down.
        return Admission.SUPERSEDED if sender.place in holder.refused and has_job() else Admission.ADMIT
    if holder.heard > holder.waiting.get(sender, now) + _IN_FLIGHT_SECONDS:
        return Admission.RUNNING_ELSEWHERE
    return Admission.WAIT


class Instances:
    """Which process is each node or device. This is stored, so a restart of the coordinator lets no copy in."""

    def __init__(
        self,
        batch_writer: BatchWriter,
        clock: Clock,
        stored: Iterable[tuple[str, str, str]],
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self._batch_writer, self._clock, self._timeouts = batch_writer, clock, timeouts
        self._holders = {
            name: NameHolder(token, instance, clock.now())
            for name, token, text in stored
            if (instance := Instance.parse(text))
        }

    def admit(self, name: str, token: str, sender: Instance, has_job: Callable[[], bool]) -> Admission:
        """Judge one request, and remember what it shows."""
        now, holder = self._clock.now(), self._holders.get(name)
        if holder is None or holder.token != token:
            self._holders[name] = NameHolder(token, sender, now)
            self._store(name, token, sender)
            return Admission.ADMIT
        admission = decide(holder, sender, now, has_job, self._timeouts)
        if admission is Admission.ADMIT:
            if sender != holder.instance:
                holder.instance = sender
                holder.waiting.clear()
                holder.refused.discard(sender.place)
                self._store(name, token, sender)
            holder.heard = now
        elif admission is Admission.WAIT and len(holder.waiting) < _MAX_COPIES:
            holder.waiting.setdefault(sender, now)
        elif admission is Admission.RUNNING_ELSEWHERE:
            del holder.waiting[sender]
            if len(holder.refused) < _MAX_COPIES:
                holder.refused.add(sender.place)
        return admission

    def release(self, name: str) -> None:
        """Let any process take a name at once, because its holder has stopped or its token is no longer good."""
        holder = self._holders.pop(name, None)
        if holder:
            self._store(name, holder.token, None)

    def _store(self, name: str, token: str, instance: Instance | None) -> None:
        self._batch_writer.put(tables.instances, name=name, token=token, instance=instance and str(instance))
