"""What `eligible=` takes, and the transforms with which a client checks itself against it."""

import math
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

import numpy as np

from covey.core.errors import UsageError
from covey.core.text import checks, units
from covey.federated.client import Result
from covey.federated.task import Call, Task
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext
from covey.federated.transforms.validation import Refused
from covey.protocol.devices.participation import TOO_FEW_EXAMPLES, Policy

_MOST = 2**31 - 1


@dataclass(frozen=True)
class Eligibility:
    """Who may take part. Separation and the cap count all of a run's exchanges that are given an `Eligibility`.

    Attributes:
        min_examples: In the client's collections. Where it has none, its result's weight counts instead.
        min_separation: Rounds from one participation to the next: 2 is never in two rounds running.
        max_participations: In the whole run. Under `privacy=`, epsilon counts only so many rounds.
        task: A task, or `task.bind(...)`, that returns whether this client should take part.
        collection: The one that `min_examples` looks at. All of them by default.
        within: Only examples this recent count, such as "7d".
    """

    min_examples: int = 0
    min_separation: int = 1
    max_participations: int | None = None
    task: Task[...] | Call | None = None
    _: KW_ONLY
    collection: str | None = None
    within: str | float | timedelta | None = None

    def __post_init__(self) -> None:
        for name, least in (("min_examples", 0), ("min_separation", 1), ("max_participations", 1)):
            given = getattr(self, name)
            if given is not None or name != "max_participations":
                object.__setattr__(self, name, min(checks.whole_number(name, given, least=least), _MOST))
        if not isinstance(self.task, Task | Call | None):
            raise UsageError(f"task= takes a function marked with @app.task, or its bind(...), not {self.task!r}")
        if not (self.collection is None or (isinstance(self.collection, str) and 0 < len(self.collection) <= 80)):
            raise UsageError(f"collection= takes a name of up to 80 characters, not {self.collection!r}")
        if (self.collection or self._seconds) and not self.min_examples:
            raise UsageError("collection= and within= say which examples count, so they go with min_examples=")

    @property
    def _seconds(self) -> float | None:
        return None if self.within is None else checks.number("within", units.seconds(self.within), above=0)

    @property
    def _call(self) -> Call | None:
        return self.task.bind() if isinstance(self.task, Task) else self.task


def check_supply(limits: Eligibility, population: int, goal: int, rounds: int, seats: int) -> None:
    """Refuse limits under which there are not enough clients for every round. `seats` count as participations too."""
    cap, running = limits.max_participations, min(limits.min_separation, rounds)
    if goal * running > population:
        raise UsageError(
            f"min_separation={limits.min_separation} would starve the rounds: {running} rounds running x {goal} "
            f"clients = {goal * running} different clients, and the run has {population}. Lower it, take at most "
            f"{population // running} a round, or run with --clients {goal * running}"
        )
    if cap and goal * rounds > cap * population:
        raise UsageError(
            f"max_participations={cap} would starve the rounds: {rounds} rounds x {goal} clients = "
            f"{goal * rounds} participations, and {population} clients x {cap} = {cap * population}. Raise it to "
            f"{math.ceil(goal * rounds / population)}, or run with --clients {math.ceil(goal * rounds / cap)}"
        )
    seats = min(seats, population)
    needed = max(seats * running, math.ceil(seats * rounds / cap)) if cap else 0
    if cap and needed > population:
        raise UsageError(
            f"over-selection would starve the rounds: under LocalDP every seat is a participation, so {rounds} rounds "
            f"x {seats} seats take {needed} clients, and the run has {population}. Pass over_selection=1"
        )


@dataclass(frozen=True)
class Screen(Transform):
    """Checks a client before it is chosen. Its result names the policy that the client does not meet, or is None."""

    min_examples: int
    collection: str | None
    seconds: float | None
    has_task: bool

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        count = client._library.count(self.collection, self.seconds, self.min_examples) if self.min_examples else None
        if count is not None and count < self.min_examples:
            return Result(Policy.MIN_EXAMPLES.value)
        verdict: object = inner() if self.has_task else True
        verdict = verdict.value if isinstance(verdict, Result) else verdict
        if not isinstance(verdict, bool | np.bool_):
            raise Refused(f"returned a {type(verdict).__name__}; an eligibility task returns True or False")
        return Result(None if verdict else Policy.TASK.value)


@dataclass(frozen=True)
class Weigh(Transform):
    """Refuses a result whose weight is below `min_examples`, if the client has no collections to count."""

    min_examples: int

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        result = inner()
        has_none = client._library.count(None, None, 0) is None
        if has_none and context.checked(result).weight < self.min_examples:
            raise Refused(TOO_FEW_EXAMPLES)
        return result
