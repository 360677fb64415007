"""Stops a run whose task or transform carries something from call to call in its process."""

import math
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import FrozenInstanceError, dataclass, field
from functools import partial
from typing import Any, NamedTuple

from covey.core.values.nested import Value
from covey.federated.client import Client, Result
from covey.federated.journal.hidden_state.fingerprints import fingerprint, is_optimizer
from covey.federated.task import Task
from covey.federated.tasks.carryover import snapshot
from covey.federated.tasks.carryover.flow import flow_of, flow_of_method
from covey.federated.tasks.carryover.places import OPTIMIZER, Place, TaskFlow, Write, outlives_call, overlap
from covey.federated.tasks.carryover.snapshot import Content, ContentKind
from covey.federated.transforms.chain import Inner, Transform, attributes_of
from covey.federated.transforms.compression import Compression
from covey.federated.transforms.validation import StopRun

_WATCHED_CALLS = frozenset({1, 2, 3, *(8**power for power in range(1, 10))})
_WATCHED_RETURNS = 2  # calls for a client that this process has played before
_MOST_CLIENTS = 100_000  # that are remembered for that
_COMPRESSIONS_HOOKS = {"perform": "pack", "receive": "unpack"}  # the app's code in each half of a compression


@dataclass
class _CallRecord:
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
    """Watches the tasks and the transforms of one app in one process."""

    def __init__(self) -> None:
        self._tasks: _CallWatch | None = None
        self._transforms: dict[type, _CallWatch] = {}  # apart from the tasks, whose calls lie inside theirs

    def around(self, task: Task[...], tasks: Mapping[str, Task[...]]) -> Callable[..., Result]:
        """One of the app's `tasks`, made to raise `StopRun` if its result depends on what calls leave behind."""
        if self._tasks is None:
            self._tasks = _CallWatch({name: partial(flow_of, one) for name, one in tasks.items()}, _task_refusal)
        return partial(_call_task, self._tasks, task) if self._tasks.is_due(task.name) else task

    def call_hook(self, client: int, arguments: Value, transform: Transform, hook: str, call: Inner) -> Result:
        """Make a `call` to "perform" or "receive" of an app's own transform, in an exchange with these `arguments`.

        Raise `StopRun` if it changes its instance, or if its result depends on what calls leave behind.
        """
        kind = type(transform)
        if kind not in self._transforms:
            flows = {name: partial(_flow_of_hook, kind, name) for name in _COMPRESSIONS_HOOKS}
            self._transforms[kind] = _CallWatch(flows, partial(_hook_refusal, kind))
        watch, before = self._transforms[kind], _digests(transform)
        try:
            result = watch.call(hook, call, (client,), arguments[:2]) if watch.is_due(hook) else call()
        except FrozenInstanceError as error:
            *_, (setter, _) = traceback.walk_tb(error.__traceback__)
            if setter.f_locals.get("self") is not transform:  # the task may have frozen objects of its own
                raise
            raise StopRun(_instance_refusal(kind, hook, f"its instance ({error})")) from None
        after = _digests(transform)
        changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
        if changed:
            raise StopRun(_instance_refusal(kind, hook, f"`self.{changed[0]}`"))
        return result


class _CallWatch:
    """Watches functions that may share variables: the first few calls of each, and ever fewer of the later ones."""

    def __init__(self, flows: Mapping[str, Callable[[], TaskFlow]], explain: Callable[[str, _Carried], str]) -> None:
        """`flows` reads each function's source, by its name. `explain` words the refusal for such a name."""
        self._flows = flows
        self._explain = explain
        self._records = {name: _CallRecord(follow()) for name, follow in flows.items()}
        self._places: set[Place] = set()  # that are looked at
        self._loaded: set[Place] = set()
        self._writes: set[Write] = set()
        self._changed: set[Place] = set()
        self._carried: dict[Place, _Carried] = {}
        self._refusal: str | None = None
        self._gather_flows()

    def is_due(self, name: str) -> bool:
        """Whether the coming call has to go through `call`. If not, it is counted here."""
        record = self._records.get(name) if self._places else None
        if not record:
            return False
        if record.skips and not self._refusal:
            record.skips -= 1
            return False
        return True

    def call(
        self,
        name: str,
        function: Callable[[], Result],
        keys: tuple[Any, ...],
        arguments: Value,
        state: Callable[[], object] = lambda: None,
    ) -> Result:
        """Call the function for the client that has these `keys`, of which the first is its index."""
        if self._refusal:
            raise StopRun(self._refusal)
        record = self._records[name]
        record.calls += 1
        is_return = keys[0] in record.clients
        record.returns += is_return
        if len(record.clients) < _MOST_CLIENTS:
            record.clients.add(keys[0])
        if not (record.calls in _WATCHED_CALLS or (is_return and record.returns <= _WATCHED_RETURNS)):
            if record.returns >= _WATCHED_RETURNS:
                record.skips = min((n - record.calls - 1 for n in _WATCHED_CALLS if n > record.calls), default=0)
                record.calls += record.skips
            return function()

        given = list(_sizes(arguments))
        before = snapshot.take(self._places, keys)
        result = function()
        after = snapshot.take(self._places, keys)
        if record.calls == 1:  # again, now that the objects in its caches show their classes
            record.flow = self._flows[name]()
            self._gather_flows()
        self._compare(before, after, is_return)
        place = self._harmful(record.flow, [*given, *_sizes(state())])
        if place:
            self._refusal = self._explain(name, self._carried[place])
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


def _call_task(watch: _CallWatch, task: Task[...], client: Client, /, *args: Value, **kwargs: Value) -> Result:
    function, keys = partial(task, client, *args, **kwargs), (client.index, client.name)
    return watch.call(task.name, function, keys, (args, kwargs), lambda: vars(client).get("state"))


def _flow_of_hook(kind: type, hook: str) -> TaskFlow:
    if issubclass(kind, Compression):
        return flow_of_method(kind, _COMPRESSIONS_HOOKS[hook])
    return flow_of_method(kind, hook, client_at=1 if hook == "perform" else None)


def _digests(transform: Transform) -> dict[str, int]:
    return {name: fingerprint(member).digest for name, member in attributes_of(transform).items()}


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


def _task_refusal(task: str, carried: _Carried) -> str:
    key = "layers" if carried.kind is ContentKind.PARAMETER else re.findall(r"\w+", carried.name)[-1]
    value = "get_weights(layers)" if carried.kind is ContentKind.PARAMETER else "value"
    hint = "; for the round's number there is client.round" if carried.kind is ContentKind.SCALAR else ""
    return (
        f"keeps `{carried.name}` from call to call, and the result of {task}() depends on it. A worker process may "
        "play other clients too, and may be replaced, so the result would be wrong. Make it anew in each call, or "
        f'keep it with client.state["{key}"] = {value} and read it with client.state.get("{key}"){hint}'
    )


def _hook_refusal(kind: type, hook: str, carried: _Carried) -> str:
    return (
        f"keeps `{carried.name}` from call to call, and the result of {_named(kind, hook)} depends on it. A process "
        f"may serve other clients too, and may be replaced, so the result would be wrong. {_advice(kind, hook)}"
    )


def _instance_refusal(kind: type, hook: str, part: str) -> str:
    return f"changes {part} in {_named(kind, hook)}, which is lost, since each call gets a copy. {_advice(kind, hook)}"


def _named(kind: type, hook: str) -> str:
    return f"{kind.__name__}.{_COMPRESSIONS_HOOKS[hook] if issubclass(kind, Compression) else hook}()"


def _advice(kind: type, hook: str) -> str:
    memory = "the `memory` that pack() is given" if issubclass(kind, Compression) else "client.memory, in perform()"
    on_server = "; what the server keeps goes in the strategy's state, and comes here in a field"
    return f"Keep what a client needs in a later round in {memory}" + (on_server if hook == "receive" else "")
