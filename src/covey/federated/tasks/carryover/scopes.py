"""The app's functions, and the calls of them that are being followed."""

from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple

from covey.federated.journal.hidden_state.syntax import Definition
from covey.federated.tasks.carryover.origins import Stores, Taint


class Callee(NamedTuple):
    """One of the app's functions, with its source."""

    function: FunctionType  # or the one that it is defined in
    node: Definition
    outer: "Scope | None" = None


@dataclass
class Scope:
    """One call of one of the app's functions."""

    function: FunctionType
    outer: "Scope | None" = None
    names: dict[str, Taint] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # declared global or nonlocal
    returns: list[Taint] = field(default_factory=list)
    exits: list[Stores] = field(default_factory=list)
    has_left: bool = False  # the branch that is being followed goes no further
