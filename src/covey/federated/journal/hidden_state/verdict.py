"""Which of the variables that a loop had changed stand in the way of a resume."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class VariableKind(StrEnum):
    """The kind of change that a loop has made to a variable."""

    ARRAYS = "arrays"
    MIRROR = "mirror"  # a framework's model that only ever has the state's weights loaded into it
    CACHE = "cache"  # it was filled once, when the code found it empty
    GENERATOR = "generator"
    SCALARS = "scalars"
    FLAG = "flag"  # True or False, which has turned once
    LOG = "log"  # what is only shown, such as a growing list of numbers that no task is given and no branch goes by


class VariableChange(NamedTuple):
    """The record of a variable whose value at the last commit differed from that before the first round."""

    kind: VariableKind
    initial: int  # its digests at those two times
    digest: int
    is_read_in_round: bool
    decides: bool  # for a mirror: it may be read before it is loaded again
    has_own_arrays: bool = False  # for a mirror: a few arrays that have changed are not the state's


class Replay(NamedTuple):
    """The result of playing the last committed round again: how closely it matched its recording."""

    has_same_first_call: bool
    is_same: bool  # in all its calls, and in the state that it left


def lost(
    changes: Mapping[str, VariableChange], initial: Mapping[str, int], now: Mapping[str, int]
) -> dict[str, VariableChange]:
    """The variables that do not have their value of the last commit now.

    One without arrays that starts from another value each time, as a time of day does, is none of them: such an
    app is not deterministic, and has no one result to keep to.
    """
    return {
        name: change
        for name, change in changes.items()
        if name in now and now[name] != change.digest
        if change.kind in (VariableKind.ARRAYS, VariableKind.MIRROR, VariableKind.CACHE)
        or initial.get(name) == change.initial
    }


def objections(lost: Mapping[str, VariableChange], replay: Replay | None) -> list[str]:
    """Those of the lost variables that would change the result. `replay` is None if the round is not played again."""
    return [name for name, change in lost.items() if _matters(change, replay)]


def deciding(lost: Mapping[str, VariableChange]) -> list[str]:
    """The scalars among the lost variables that a round branches on, which no replay could clear."""
    scalars = {name: change for name, change in lost.items() if change.kind is VariableKind.SCALARS}
    return [name for name, change in scalars.items() if change.is_read_in_round and change.decides]


def carried_before(changes: Mapping[str, VariableChange]) -> list[str]:
    """Of the variables that a round has changed, those that earlier rounds must have carried too."""
    arrays = {name: change for name, change in changes.items() if change.kind is VariableKind.ARRAYS}
    mirrors = [name for name, change in changes.items() if change.kind is VariableKind.MIRROR and change.decides]
    return [*(name for name, change in arrays.items() if change.is_read_in_round), *mirrors, *deciding(changes)]


def at_risk(changes: Mapping[str, VariableChange]) -> set[str]:
    """Return the variables for which a resume may be refused. Only playing a round again can tell for sure."""
    names = objections(changes, None)
    return {name for name in names if changes[name].is_read_in_round or changes[name].kind is VariableKind.MIRROR}


def _matters(change: VariableChange, replay: Replay | None) -> bool:
    match change.kind:
        case VariableKind.ARRAYS:
            # One that each round overwrites comes back different only if the round is not deterministic.
            return change.is_read_in_round or replay is None or replay.is_same
        case VariableKind.MIRROR:
            return change.decides or (change.has_own_arrays and replay is not None and not replay.has_same_first_call)
        case VariableKind.CACHE:
            return replay is not None and not replay.is_same
        case VariableKind.GENERATOR | VariableKind.SCALARS:
            return change.is_read_in_round and (change.decides or replay is None or not replay.is_same)
        case VariableKind.FLAG:
            return True
        case VariableKind.LOG:
            return False
