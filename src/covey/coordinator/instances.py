"""Letting only one process be each node or device, so that a copied folder cannot take part twice.

The process that has been let in is the name's holder. A later process in the same folder replaces it at once, since the
folder's lock shows that the holder has ended. A process elsewhere waits: if the holder is heard from meanwhile, the
newcomer is a copy, and if the holder stays silent, the folder has been moved.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from covey.coordinator.store import tables
from covey.coordinator.store.clerk import Clerk
from covey.core.clock import Clock
from covey.protocol.instance import Instance
from covey.protocol.states import OFFLINE_SECONDS

_IN_FLIGHT_SECONDS = 1.0  # a request may arrive a little after its process has died
_MOST_RIVALS = 1000


class Admission(Enum):
    """What becomes of a process's request."""

    ADMIT = auto()
    WAIT = auto()  # until it is known whether the holder still runs
    RUNNING_ELSEWHERE = auto()
    SUPERSEDED = auto()  # another copy of the folder has been used since


@dataclass(slots=True)
class Holder:
    """The process that is a node or device at present, and the others that have asked to be."""

    token: str
    instance: Instance
    heard: float
    waiting: dict[Instance, float] = field(default_factory=dict)  # when each first asked
    refused: set[str] = field(default_factory=set)  # places


def decide(holder: Holder, asker: Instance, now: float, has_job: Callable[[], bool]) -> Admission:
    """`has_job` says whether the node has a part in a job, whose results must all come from one copy."""
    held = holder.instance
    if asker.place == held.place and asker.started >= held.started:
        return Admission.ADMIT
    is_settled = held.generation > 0 and held.generation % 2 == 0
    if asker.generation < held.generation or (asker.generation == held.generation and is_settled):
        return Admission.SUPERSEDED
    if now - holder.heard > OFFLINE_SECONDS:
        # A refused copy is often started again and again, and must not slip in while the holder's link is down.
        return Admission.SUPERSEDED if asker.place in holder.refused and has_job() else Admission.ADMIT
    if holder.heard > holder.waiting.get(asker, now) + _IN_FLIGHT_SECONDS:
        return Admission.RUNNING_ELSEWHERE
    return Admission.WAIT


class Instances:
    """The holders of all names. They are stored, so a restart of the coordinator gives no copy a chance."""

    def __init__(self, clerk: Clerk, clock: Clock, stored: Iterable[tuple[str, str, str]]) -> None:
        self._clerk, self._clock = clerk, clock
        self._holders = {
            name: Holder(token, instance, clock.now())
            for name, token, text in stored
            if (instance := Instance.parse(text))
        }

    def admit(self, name: str, token: str, asker: Instance, has_job: Callable[[], bool]) -> Admission:
        """Judge one request, and remember what it shows."""
        now, holder = self._clock.now(), self._holders.get(name)
        if holder is None or holder.token != token:
            self._holders[name] = Holder(token, asker, now)
            self._store(name, token, asker)
            return Admission.ADMIT
        admission = decide(holder, asker, now, has_job)
        if admission is Admission.ADMIT:
            if asker != holder.instance:
                holder.instance = asker
                holder.waiting.clear()
                holder.refused.discard(asker.place)
                self._store(name, token, asker)
            holder.heard = now
        elif admission is Admission.WAIT and len(holder.waiting) < _MOST_RIVALS:
            holder.waiting.setdefault(asker, now)
        elif admission is Admission.RUNNING_ELSEWHERE:
            del holder.waiting[asker]
            if len(holder.refused) < _MOST_RIVALS:
                holder.refused.add(asker.place)
        return admission

    def release(self, name: str) -> None:
        """The holder has stopped, or its token is no longer good. Any process may take its place at once."""
        if holder := self._holders.pop(name, None):
            self._store(name, holder.token, None)

    def _store(self, name: str, token: str, instance: Instance | None) -> None:
        self._clerk.put(tables.instances, name=name, token=token, instance=instance and str(instance))
