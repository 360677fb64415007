"""Stops a run whose task carries something from call to call in its process."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from covey.core.values import Value
from covey.federated.carryover import snapshot
from covey.federated.carryover.flow import flow_of
from covey.federated.carryover.follower import TaskFlow
from covey.federated.carryover.places import OPTIMIZER, Place, Write, outlives_call, overlap
from covey.federated.carryover.snapshot import Content, ContentKind
from covey.federated.client import Client, Result
from covey.federated.hidden_state.fingerprints import is_optimizer
from covey.federated.task import Task
from covey.federated.vetting import StopRun

_WATCHED_CALLS = frozenset({1, 2, 3, *(8**power for power in range(1, 10))})
_WATCHED_RETURNS = 2  # calls for a client that this process has played before
_MOST_CLIENTS = 100_000  # that are remembered for that


@dataclass
class _TaskRecord:
    flow: TaskFlow
    calls: int = 0
    returns: int = 0
    clients: set[int] = field(default_factory=set)
    skips: int = 0  # of the coming calls, once only their number decides which are looked at


class _Carried(NamedTuple):
    kind: ContentKind
    name: str  # as the source has it, without the keys, which may be a site's data
    depth: int  # a read has to name so much of the place to see it
    network: Place = ()  # the rest is for a parameter
    identity: int = 0
    size: int = 0


class CarryoverGuard:
    """For the tasks of one app in one process. It looks at the first few calls of each, and ever more rarely after."""

    def __init__(self) -> None:
        self._records: dict[str, _TaskRecord] = {}
        self._places: set[Place] = set()  # that are looked at
        self._loaded: set[Place] = set()
        self._writes: set[Write] = set()
        self._changed: set[Place] = set()
        self._carried: dict[Place, _Carried] = {}
        self._refusal: str | None = None

    def around(self, task: Task[...], tasks: Mapping[str, Task[...]]) -> Callable[..., Result]:
        """One of the app's `tasks`, made to raise `StopRun` if its result depends on what calls leave behind."""
        if not self._records:
            self._records = {name: _TaskRecord(flow_of(one)) for name, one in tasks.items()}
            self._gather_flows()
        if not (self._places and (record := self._records.get(task.name))):
            return task
        if record.skips and not self._refusal:
            record.skips -= 1
            return task
        return partial(self._call, task)

    def _call(self, task: Task[...], client: Client, /, *args: Value, **kwargs: Value) -> Result:
        if self._refusal:
            raise StopRun(self._refusal)
        record = self._records[task.name]
        record.calls += 1
        is_return = client.index in record.clients
        record.returns += is_return
        if len(record.clients) < _MOST_CLIENTS:
            record.clients.add(client.index)
        if not (record.calls in _WATCHED_CALLS or (is_return and record.returns <= _WATCHED_RETURNS)):
            if record.returns >= _WATCHED_RETURNS:
                record.skips = min((n - record.calls - 1 for n in _WATCHED_CALLS if n > record.calls), default=0)
                record.calls += record.skips
            return task(client, *args, **kwargs)

        given, keys = list(_sizes((args, kwargs))), (client.index, client.name)
        before = snapshot.take(self._places, keys)
        result = task(client, *args, **kwargs)
        after = snapshot.take(self._places, keys)
        if record.calls == 1:  # again, now that the objects in its caches show their classes
            record.flow = flow_of(task)
            self._gather_flows()
        self._compare(before, after, is_return)
        if place := self._harmful(record.flow, [*given, *_sizes(vars(client).get("state"))]):
            self._refusal = _refusal(task.name, self._carried[place])
            raise StopRun(self._refusal)
        return result

    def _gather_flows(self) -> None:
        """One task may read what another has left."""
        flows = [record.flow for record in self._records.values()]
        self._writes = {write for flow in flows for write in flow.writes if outlives_call(write.place)}
        self._loaded = {place for flow in flows for place in flow.loaded if outlives_call(place)}
        read = {read.place for flow in flows for read in flow.result | flow.metrics if outlives_call(read.place)}
        self._places = read and read | self._loaded | {write.place[:-1] or write.place for write in self._writes}

    def _compare(self, before: dict[Place, Content], after: dict[Place, Content], is_return: bool) -> None:
        """Note the places that this call has changed, unless it has only filled a cache."""
        aliases = snapshot.aliases(before, after)
        for place, part in after.items():
            old = before.get(place)
            if part.digest is None or (old and old.digest == part.digest):
                continue
            writes = [write for write in self._writes if overlap(write.place, place)]
            if not (writes or snapshot.is_frameworks(place, after)):
                continue  # code that was not followed has changed it, and may overwrite it in each call
            if self._is_set_by_another_name(place, aliases):
                continue
            is_again = old is not None and (is_return or place in self._changed)
            self._changed.add(place)
            is_moving = is_again and not self._is_refill(place, writes, before, after)
            is_update = any(map(self._is_update, writes)) or _is_optimizers_memory(place, after)
            if is_moving or (is_update and part.kind is not ContentKind.PARAMETER):  # which may be frozen once made
                self._carried[place] = _describe(place, before, after)

    def _is_set_by_another_name(self, place: Place, aliases: dict[Place, list[Place]]) -> bool:
        """As `trainer.net` is by `set_weights(net, model)`."""
        holders = (place[:length] for length in range(1, len(place) + 1))
        others = {(*alias, *place[len(one) :]) for one in holders for alias in aliases.get(one, ())}
        overwritten = (write.place for write in self._writes if not write.is_cumulative)
        elsewhere = (one for one in (*overwritten, *self._loaded) if not overlap(one, place))
        return any(overlap(one, other) for one in elsewhere for other in others)

    def _is_update(self, write: Write) -> bool:
        """Whether the source alone shows that this fills no cache, so that one change is proof enough."""
        if self._is_on_demand(write):
            return write.is_cumulative and write.uses_arguments
        return write.is_cumulative or write.uses_arguments

    def _is_refill(
        self, place: Place, writes: list[Write], before: dict[Place, Content], after: dict[Place, Content]
    ) -> bool:
        """Whether a cache has dropped one entry for another, as in `if loaded != client.index: data = load()`."""
        if any(write.is_cumulative or not self._is_on_demand(write) for write in writes):
            return False
        if issubclass(type(after[place].thing), list) and not any(write.uses_arguments for write in writes):
            return True  # or has grown by one
        entries = (place[: len(write.place)] for write in writes)
        is_replaced = any(before[entry].thing is not after[entry].thing for entry in entries)
        return is_replaced or any(len(write.place) > len(place) for write in writes)

    def _is_on_demand(self, write: Write) -> bool:
        written = {one.place[0] for one in self._writes}
        return write.is_on_demand or any(read.place[0] in written for read in write.conditions)

    def _harmful(self, flow: TaskFlow, given: list[int]) -> Place | None:
        """A carried place that this task reads. `given` has the sizes of the arrays in its arguments and state."""
        loaded: list[Place] = []
        for place, carried in self._carried.items():
            is_scalar = carried.kind is ContentKind.SCALAR
            # A task may report its own counts and logs among its metrics.
            is_written = carried.kind is ContentKind.ARRAY and any(overlap(one.place, place) for one in flow.writes)
            reads = flow.result if is_scalar or is_written else flow.result | flow.metrics
            close = (read for read in reads if len(read.place) >= carried.depth)
            if any(read.sees(place) and (is_scalar or not read.is_shallow) for read in close):
                if not (carried.network and any(overlap(one, place) for one in flow.loaded)):
                    return place
                loaded.append(place)
        networks = {self._carried[place].network for place in loaded}
        left_over = {identity for network in networks for identity in self._not_loaded(network, given)}
        return next((place for place in loaded if self._carried[place].identity in left_over), None)

    def _not_loaded(self, network: Place, given: list[int]) -> set[int]:
        """The trained parameters that a call was given nothing for. Loading takes too many forms to be followed."""
        sizes = {one.identity: one.size for one in self._carried.values() if one.network == network}
        missing, unused = Counter(sizes.values()) - Counter(given), Counter(given) - Counter(sizes.values())
        if sum(missing.elements()) <= sum(unused.elements()):  # they may have come as one flat vector
            return set()
        return {identity for identity, size in sizes.items() if size in missing}


def _is_optimizers_memory(place: Place, parts: dict[Place, Content]) -> bool:
    holders = (parts[place[:at]].thing for at, step in enumerate(place) if step == "state")
    return any(is_optimizer(kind) for kind in map(type, holders))


def _describe(place: Place, before: dict[Place, Content], after: dict[Place, Content]) -> _Carried:
    part, holders = after[place], [place[:length] for length in range(1, len(place))]
    depth = max((len(one) + 1 for one in holders if after[one].kind is ContentKind.OBJECT), default=1)
    shown = holders if part.kind is ContentKind.PARAMETER else holders[: depth - 1]
    has_attributes = (ContentKind.OBJECT, ContentKind.NETWORK)
    steps = (f".{place[len(one)]}" if after[one].kind in has_attributes else "[...]" for one in shown)
    name = (place[0].name + "".join(steps)).replace("()[...]", "()")
    name += f".{OPTIMIZER}" if OPTIMIZER in place[len(shown) + 1 :] else ""
    if part.kind is not ContentKind.PARAMETER:
        return _Carried(part.kind, name, depth)
    network = next((one for one in holders if after[one].kind is ContentKind.NETWORK), None)
    if network and before[network].thing is not after[network].thing:  # a copy is kept, and nothing is loaded into it
        return _Carried(ContentKind.ARRAY, name, depth)
    return _Carried(part.kind, name, depth, network or place[:1], id(part.thing), part.thing.numel())


def _sizes(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _sizes(member)
    elif isinstance(value, bytes):
        yield len(value)
    elif isinstance(value, float) or hasattr(value, "shape"):
        yield math.prod(getattr(value, "shape", ()))


def _refusal(task: str, carried: _Carried) -> str:
    key = "layers" if carried.kind is ContentKind.PARAMETER else re.findall(r"\w+", carried.name)[-1]
    value = "get_weights(layers)" if carried.kind is ContentKind.PARAMETER else "value"
    hint = "; for the round's number there is client.round" if carried.kind is ContentKind.SCALAR else ""
    return (
        f"keeps `{carried.name}` from call to call, and the result of {task}() depends on it. A worker process may "
        "play other clients too, and may be replaced, so the result would be wrong. Make it anew in each call, or "
        f'keep it with client.state["{key}"] = {value} and read it with client.state.get("{key}"){hint}'
    )
