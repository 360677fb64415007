"""`Round`, through which a strategy's hooks call the clients."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from covey.core.errors import UsageError, sample
from covey.core.values import nested
from covey.core.values.arrays import Arrays
from covey.federated.aggregate.gathered import Gathered
from covey.federated.position import RunPosition
from covey.federated.run import Run
from covey.federated.task import Task
from covey.federated.transforms.chain import Transform

COHORT_OPTIONS = ("clients", "fraction", "min_clients")
_STREAM_OPTIONS = ("concurrency", "max_staleness", "discount")
# Whoever gives one of these relies on it, so no hook may put another in its place.
_KEPT_OPTIONS = ("privacy", "secure", "aggregate", "compress", "max_weight", "eligible")


class Round:
    """One round's call to the clients, with the options that `fit` was given. Covey passes it to a strategy's hooks.

    Attributes:
        run: The server function's run.
        number: The round, from 1.
        model: The model as clients get it, which may have 16-bit floats.

    Example:
        trained = round.gather(Shrink(0.5), aggregate=Median(), args={"lr": state.lr})
    """

    def __init__(
        self,
        run: Run,
        number: int,
        task: Task[...],
        model: Arrays,
        args: Mapping[str, Any],
        options: Mapping[str, Any],
        *,
        widens: bool = False,
    ) -> None:
        self.run = run
        self.number = number
        self.model: Arrays = nested.plain(model)
        self._task = task
        self._args = args
        self._options = options
        self._widens = widens
        self._transforms: tuple[Transform, ...] = ()
        self._barred: Mapping[str, str] = {}  # options that would break a built-in strategy, each with the refusal
        self._has_results = False

    @property
    def cohort_size(self) -> int:
        """How many clients the round's options ask for."""
        return cohort_size(self.run, self._options)

    @property
    def protection(self) -> dict[str, Any]:
        """The `privacy=` and `secure=` of `fit`, which a call to another task has to have too.

        Example:
            gradient = round.run.gather(slope.bind(round.model), like=round.model, **round.protection)
        """
        return dict(self.run._protection)

    def use(self, *transforms: Transform, args: Mapping[str, Any] | None = None, **options: Any) -> None:
        """Add transforms, arguments and options to each later `gather` of this round, as to that of a parent class.

        Args:
            transforms: They run around the task on each client, the first one innermost.
            args: More arguments for the task. They replace those of the same names that `fit` has.
            options: Those of `Run.gather`, or with `concurrency=` those of `Run.stream`. They replace what `fit` was
                given, except its `privacy`, `secure`, `aggregate`, `compress`, `max_weight` and `eligible`.

        Example:
            def train(self, round, state):
                round.use(Shrink(0.5))
                return super().train(round, state)
        """
        for name, value in options.items():
            self._check_option(name, value)
        if not isinstance(args, Mapping | None):
            raise UsageError(f"args= takes a dict of the task's arguments, not a {type(args).__name__}")
        merged = {**self._options, **options}
        if "concurrency" not in merged and merged.keys() & _STREAM_OPTIONS:
            raise UsageError("max_staleness= and discount= are for a stream, which needs concurrency= too")
        self._transforms += transforms
        self._args = {**self._args, **(args or {})}
        self._options = merged

    def gather(self, *transforms: Transform, args: Mapping[str, Any] | None = None, **options: Any) -> Gathered:
        """Run the task on a cohort and combine the results. It takes what `use` does, for this one call."""
        once = copy(self)
        once.use(*transforms, args=args, **options)
        call = replace(self._task.bind(self.model, **once._args), steps=once._transforms, widens=self._widens)
        exchange = self.run.stream if "concurrency" in once._options else self.run.gather
        gathered = exchange(call, **once._options)
        self._has_results = True
        return gathered

    def _set(self, **options: Any) -> None:
        """Set options of a built-in strategy's own, which may be those that it bars to others."""
        self._options = {**self._options, **options}

    def _check_option(self, name: str, value: object) -> None:
        known = [*(Run.gather.__kwdefaults__ or ()), *_STREAM_OPTIONS]
        if name not in known:
            raise UsageError(f"a round has no option {name!r}; give the task's in args=. It has: {sample(known, 20)}")
        if value and name in self._barred:
            raise UsageError(self._barred[name])
        given = self._options.get(name)
        if name in _KEPT_OPTIONS and given and value != given:
            raise UsageError(f"a strategy may not replace the {name}= that fit() or its round was given")


def cohort_size(run: Run, options: Mapping[str, Any]) -> int:
    """How many clients a gather with these options asks for."""
    return len(run._gatherer.draw(RunPosition(0, 0, 0, 0), *(options.get(name) for name in COHORT_OPTIONS)).members)
