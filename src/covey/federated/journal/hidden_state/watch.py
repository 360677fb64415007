"""Watching the variables of one loop for changes."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from covey.core.console.tracebacks import is_ours
from covey.core.values.nested import Value
from covey.federated.journal.hidden_state import bytecode
from covey.federated.journal.hidden_state.fingerprints import Fingerprint, fingerprint, is_model
from covey.federated.journal.hidden_state.variables import Variable, loop_frame, may_write_files, variables_of
from covey.federated.journal.hidden_state.verdict import VariableChange, VariableKind
from covey.federated.journal.state import RunStates

_FIRST_ROUNDS = 2  # after which every variable is looked at, whatever that costs
_FREE_SECONDS = 0.03  # and after later rounds too, until looking has taken this much of the processor's time in all
_PAUSE_FACTOR = 100  # from then on, looking takes a hundredth of the time at most
_MOST_OWN_SHARE = 0.1  # a model may have a few counters and metrics of its own
_IN_STATE = Fingerprint(digest=-1)


class VariableWatch:
    """Finds out which variables a loop's rounds change, and what kind of change each is.

    Make it at the head of the loop, before any round. It holds no frame, which would keep the loop open.
    """

    def __init__(self, states: RunStates) -> None:
        frame = loop_frame()
        self._code, self._head, self._states = frame.f_code, frame.f_lasti, states
        self._line = frame.f_lineno
        variables, held = variables_of(frame, self._head, self._line), states.held()
        prints = {
            name: _IN_STATE if id(one.value) in held else fingerprint(one.value) for name, one in variables.items()
        }
        self._initial = {name: prints[name] for name, one in variables.items() if _may_change(one, prints[name])}
        self._latest = dict(self._initial)
        self._identities = {name: id(variables[name].value) for name in self._initial}
        self._models = {name for name in self._initial if is_model(variables[name].value)}
        self._unseen: set[str] = set()  # those that were not looked at when the last round ended
        self._arrays_in_state = self._state_arrays() if self._models else set()  # at the last look at a model
        self._verdicts: dict[tuple[str, VariableKind], tuple[VariableKind, bool]] = {}  # of the app's source
        self._given_to_tasks: set[int] = set()
        self._rounds, self._due, self._spent = 0, 0.0, 0.0
        self.changes: dict[str, VariableChange] = {}
        self.moving: set[str] = set()  # those that have changed in the last round, or more than once
        self._counts: Counter[str] = Counter()  # of the rounds in which each has changed

    @property
    def is_idle(self) -> bool:
        """Whether there is no variable that a round could change."""
        return not self._initial

    @property
    def is_strategys(self) -> bool:
        """Whether the loop is that of a strategy's `fit`, and not the app's own."""
        return is_ours(self._code.co_filename)

    @property
    def is_new(self) -> bool:
        """Whether no round has ended yet to show which variables change."""
        return not self._rounds

    @cached_property
    def may_write_files(self) -> bool:
        """Whether a round may write a file, which replaying an earlier round would then overwrite."""
        return may_write_files(self._code, self._line, self._variables().values())

    def initial_digests(self) -> dict[str, int]:
        """Each variable's digest before the first round."""
        return {name: one.digest for name, one in self._initial.items()}

    def digests(self, names: Iterable[str]) -> dict[str, int]:
        """The digests that these variables have now."""
        variables, held = self._variables(), self._states.held()
        return {name: self._take(name, variables[name], held).digest for name in names if name in variables}

    def reassigned_arrays(self, *, only_read_in_round: bool) -> list[str]:
        """The loop's own variables that hold arrays outside the state, and that its rounds assign."""
        live = bytecode.liveness(self._code, self._head)
        names = live.assigned & (live.in_round if only_read_in_round else live.anywhere) & self._initial.keys()
        return sorted(name for name in names if self._initial[name].arrays)

    def see_arguments(self, arguments: Iterable[Value]) -> None:
        """Note the objects that are passed to a task in this round."""
        self._given_to_tasks.update(map(id, arguments))

    def end_round(self, is_recorded: bool) -> None:
        """Bring `changes` up to date. In a quick loop, what is changed in place may be noticed a little later."""
        began, processor_time = time.monotonic(), time.thread_time()
        self._rounds += 1
        self.moving = {name for name, count in self._counts.items() if count > 1}
        is_due = self._rounds <= _FIRST_ROUNDS or began >= self._due
        changed = {name for name, change in self.changes.items() if is_recorded or change.kind is not VariableKind.LOG}
        names = set(self._initial) if is_due else changed
        variables = self._variables()
        unchanged = (self._initial.keys() & variables.keys()) - self.changes.keys()
        names |= {name for name in unchanged if id(variables[name].value) != self._identities[name]}  # costs nothing
        held = self._states.held() if names else set()
        for name in names & variables.keys():
            self._look_at(name, variables, held)
        if names & self._models:
            self._arrays_in_state = self._state_arrays()
        self._unseen = self._initial.keys() - names
        self._spent += time.thread_time() - processor_time
        if is_due and self._spent > _FREE_SECONDS:
            self._due = began + (time.monotonic() - began) * _PAUSE_FACTOR
        self._given_to_tasks.clear()

    def end_replay(self) -> None:
        """Note that a round has been replayed, and that no variable was looked at when it ended."""
        self._unseen = set(self._initial)

    def _state_arrays(self) -> set[int]:
        return set(fingerprint(self._states.values()).arrays)

    def _variables(self) -> dict[str, Variable]:
        frame = loop_frame()
        return variables_of(frame, self._head, self._line) if frame.f_code is self._code else {}

    def _take(self, name: str, variable: Variable, held: set[int]) -> Fingerprint:
        is_still_in_state = self._initial.get(name) is _IN_STATE and id(variable.value) in held
        return _IN_STATE if is_still_in_state else fingerprint(variable.value)

    def _look_at(self, name: str, variables: Mapping[str, Variable], held: set[int]) -> None:
        variable = variables[name]
        before, now = self._latest[name], self._take(name, variable, held)
        if now.digest == before.digest:
            return
        self._latest[name] = now
        if now.is_empty and variable.value is not None and name not in self.changes:
            return  # a library's object, such as a plot, does not count though it is made on demand
        self._counts[name] += 1
        self.moving.add(name)
        new_arrays = {digest: size for digest, size in now.arrays.items() if digest not in before.arrays}
        own_share = self._own_share(name, variable, new_arrays, now)
        found = self._kind(name, variable, before, now, own_share)
        if (name, found) not in self._verdicts:
            self._verdicts[name, found] = _by_source(found, variable.with_callers(loop_frame()), variables.values())
        kind, decides = self._verdicts[name, found]
        has_own_arrays = bool(own_share)
        earlier = self.changes.get(name)
        # It stays what it has been at its worst. Scalars that change again were no cache.
        if earlier and (earlier.kind is not VariableKind.CACHE or before.arrays):
            has_own_arrays |= earlier.has_own_arrays
            kind = min(kind, earlier.kind, key=list(VariableKind).index)
            decides |= earlier.decides and earlier.kind is kind
        digest = 0 if kind is VariableKind.LOG else now.digest
        self.changes[name] = VariableChange(
            kind, self._initial[name].digest, digest, variable.is_read_in_round, decides, has_own_arrays
        )

    def _own_share(
        self, name: str, variable: Variable, new_arrays: Mapping[int, int], now: Fingerprint
    ) -> float | None:
        """The share of the new arrays that have not been loaded into it from the state. None if there are none."""
        if not new_arrays:
            return None
        if id(variable.value) != self._identities[name] or now.length:
            return 1.0
        in_state = self._state_arrays()
        if name in self._models:
            if name in self._unseen:  # the state that it may have been given is gone; its next change will tell
                return 0.0
            in_state |= self._arrays_in_state  # it may score the model that a round starts from
        return sum(size for digest, size in new_arrays.items() if digest not in in_state) / sum(new_arrays.values())

    def _kind(
        self, name: str, variable: Variable, before: Fingerprint, now: Fingerprint, own_share: float | None
    ) -> VariableKind:
        is_first_change = self._counts[name] == 1
        is_flag = now.without_flags == before.without_flags
        if is_first_change and not is_flag and variable.is_filled_on_demand:
            is_added_to = before.arrays.keys() <= now.arrays.keys()
            if is_added_to and (now.arrays.keys() - before.arrays.keys()).isdisjoint(self._state_arrays()):
                return VariableKind.CACHE
        if own_share is not None:
            return VariableKind.MIRROR if own_share <= _MOST_OWN_SHARE else VariableKind.ARRAYS
        if now.length > before.length and id(variable.value) in self._given_to_tasks:
            return VariableKind.ARRAYS
        if is_flag and is_first_change:
            return VariableKind.FLAG
        if now.length > before.length:
            return VariableKind.LOG
        return VariableKind.GENERATOR if now.has_generator else VariableKind.SCALARS


def _by_source(kind: VariableKind, variable: Variable, reached: Iterable[Variable]) -> tuple[VariableKind, bool]:
    """The kind of a change, given what the app's source does with the variable, and whether the variable decides."""
    match kind:
        case VariableKind.MIRROR:
            return kind, variable.is_read_before_loading(reached)
        case VariableKind.GENERATOR:  # one inside a framework's object, such as a loader, may only shuffle test data
            return kind, variable.decides or not is_model(variable.value)
        case VariableKind.FLAG | VariableKind.SCALARS | VariableKind.CACHE if variable.is_only_shown:
            return VariableKind.LOG, False
        case VariableKind.FLAG if variable.guards_a_file:  # which a replay would write again, with a later round's data
            return VariableKind.SCALARS, True
        case VariableKind.CACHE if variable.is_number and variable.guards_a_file:  # the first of the best scores
            return VariableKind.SCALARS, True
        case VariableKind.LOG if variable.decides:
            return VariableKind.SCALARS, True
    return kind, variable.decides


def _may_change(variable: Variable, initial: Fingerprint) -> bool:
    is_fixed = variable.value is None or isinstance(variable.value, int | float | str | bytes)
    return not (is_fixed or initial.is_empty) or variable.is_assigned
