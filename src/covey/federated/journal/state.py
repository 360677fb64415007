"""`run.state`: the values that outlive a round, with their snapshots and how those are restored."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from covey.core.errors import UsageError
from covey.core.values import nested
from covey.core.values.nested import UnsupportedValue, Value, Where
from covey.federated.weights import roles


class RunState:
    """The object that `run.state` returns. Read and set its attributes; each round commits them all."""

    def __setattr__(self, name: str, value: Value) -> None:
        # Tensors become arrays now, so that the run sees the same types before and after a resume.
        vars(self)[name] = _storable(name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the run's state has no {name!r}; it has: {', '.join(vars(self))}")

    def __repr__(self) -> str:
        return f"<State: {', '.join(vars(self))}>"


class RunStates:
    """All the states that a run has made with `run.state`, which are saved and restored together.

    The app may hold a reference into one, as in `model = state.model`. If a loop changes that object in
    place, the reference must see the restored values; if the loop replaces it, it must not. So a
    snapshot also says which objects have stayed in their places since the loop began.
    """

    def __init__(self) -> None:
        self._attributes: list[dict[str, Value]] = []
        self._borrowed: list[set[str]] = []  # names that only the latest commit has given a state
        self._stayed: dict[Where, object] = {}

    def add(self, initial: dict[str, Value], latest: Value | None) -> RunState:
        """Make a new state from its initial values, overridden by those in the `latest` committed snapshot, if any."""
        state, number = RunState(), len(self._attributes)
        saved = latest["states"][number] if latest and number < len(latest["states"]) else {}
        initial = {name: _storable(name, value) for name, value in initial.items()}
        for value in initial.values():
            roles.recognise(value)
        vars(state).update(nested.copy(initial) | saved)
        self._attributes.append(vars(state))
        self._borrowed.append(saved.keys() - initial.keys())
        return state

    def begin_loop(self, snapshot: Value | None) -> None:
        """Restore the states from a loop's last snapshot, if it has one, and note which objects are in them."""
        stayed = {tuple(where) for where in snapshot["stayed"]} if snapshot else None
        for number, saved in enumerate(snapshot["states"][: len(self._attributes)] if snapshot else ()):
            attributes = self._attributes[number]
            for name in self._borrowed[number] - saved.keys():
                attributes.pop(name, None)
            self._borrowed[number].clear()
            attributes |= {n: _restored(attributes.get(n), v, (number, n), stayed or ()) for n, v in saved.items()}
        self._stayed = {where: thing for where, thing in self._mutables() if stayed is None or where in stayed}

    def roll_back(self, snapshot: Value) -> None:
        """Undo what a part of a round has done since this snapshot."""
        for attributes, saved in zip(self._attributes, snapshot["states"], strict=False):
            for name in attributes.keys() - saved.keys():
                del attributes[name]
        # An object that the round has put in the place of another may be in use elsewhere too.
        stayed = {where for where, thing in self._mutables() if self._stayed.get(where) is thing}
        self.begin_loop(snapshot | {"stayed": [where for where in snapshot["stayed"] if tuple(where) in stayed]})

    def snapshot(self) -> Value:
        """Return a storable value with all the states, and the paths of the objects that have stayed in place."""
        # Checked again, since lists and dicts may have been changed in place.
        states = [{name: _storable(name, value) for name, value in state.items()} for state in self._attributes]
        if self._stayed:
            self._stayed = {where: thing for where, thing in self._mutables() if self._stayed.get(where) is thing}
        return {"states": states, "stayed": list(self._stayed)}

    def values(self) -> Value:
        """Return each state's attributes, without copying them."""
        return self._attributes

    def held(self) -> set[int]:
        """Return the `id` of each list, dict and array in the states."""
        return {id(thing) for _, thing in self._mutables()}

    def _mutables(self) -> Iterator[tuple[Where, object]]:
        def walk(thing: Value, where: Where) -> Iterator[tuple[Where, object]]:
            if isinstance(thing, dict | list | np.ndarray) and len(where) > 1:
                yield where, thing
            if isinstance(thing, dict | list | tuple) and len(where) <= nested.MAX_DEPTH:
                for step, member in thing.items() if isinstance(thing, dict) else enumerate(thing):
                    yield from walk(member, (*where, int(step) if isinstance(step, np.integer) else step))

        return walk(self._attributes, ())


def _restored(current: Value, saved: Value, where: Where, stayed: Collection[Where]) -> Value:
    if type(current) is not type(saved):
        return saved
    if isinstance(saved, dict):
        saved = {key: _restored(current.get(key), item, (*where, key), stayed) for key, item in saved.items()}
        if where in stayed:
            current.clear()
            current.update(saved)
            return current
    elif isinstance(saved, list | tuple):
        olds = [*current, *[None] * (len(saved) - len(current))]
        saved = type(saved)(_restored(olds[at], item, (*where, at), stayed) for at, item in enumerate(saved))
        if where in stayed:
            current[:] = saved
            return current
    elif where in stayed and current.flags.writeable and (current.shape, current.dtype) == (saved.shape, saved.dtype):
        current[...] = saved
        return current
    return saved


def _storable(name: str, value: Value) -> Value:
    try:
        return nested.plain(value, (name,))
    except UnsupportedValue as error:
        raise UsageError(f"run.state cannot hold {error}") from None
