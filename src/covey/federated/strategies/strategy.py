"""The loop that every strategy shares: train, evaluate, log, keep the best model, stop early."""

import logging
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from covey.core import checks, values
from covey.core.arrays import Arrays
from covey.core.errors import UsageError, sample
from covey.core.values import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.sums import Sum
from covey.federated.moment import Moment
from covey.federated.run import Run
from covey.federated.secure.options import FEWEST
from covey.federated.state import State
from covey.federated.strategies.precision import in_float32
from covey.federated.summary import KEPT_ROUND
from covey.federated.tally import Gathered
from covey.federated.task import Call, Task
from covey.federated.timeline import RESERVED
from covey.federated.wrapping import Step

logger = logging.getLogger("covey")

_COHORT_OPTIONS = ("clients", "fraction", "min_clients")
_SHARED_OPTIONS: tuple[str, ...] = ("deadline", "secure", "over_selection")  # with evaluation


@dataclass(frozen=True)
class Ask:
    """A round's call, with the options that the user has given for it."""

    run: Run
    call: Call
    options: Mapping[str, Any]

    def gather(self, *steps: Step, **own: Any) -> Gathered:
        return self.run.gather(replace(self.call, steps=steps), **{**self.options, **own})


def cohort_size(run: Run, options: Mapping[str, Any]) -> int:
    return len(run._gatherer.draw(Moment(0, 0, 0, 0), *(options.get(name) for name in _COHORT_OPTIONS)).members)


class Strategy:
    """A training algorithm. Each kind says what it remembers, and how one round changes the model."""

    _refuses: ClassVar[Mapping[str, str]] = {}  # options of `fit`, each with the reason

    def _memory(self, model: Arrays) -> dict[str, Value]:
        return {}

    def _gather(self, ask: Ask) -> Gathered:
        return ask.gather()

    def _train(self, ask: Ask, state: State) -> Mapping[str, Any]:
        """Change the state, and return the round's metrics."""
        trained = self._gather(ask)
        state.model = trained.value
        return trained.metrics

    def _evaluate(self, ask: Ask) -> Mapping[str, Any]:
        return ask.gather().metrics

    def fit(
        self,
        run: Run,
        task: Task[...],
        model: Arrays,
        *,
        rounds: int,
        args: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None,
        evaluate: Task[...] | None = None,
        evaluate_clients: int | Sequence[str | int] | None = None,
        on_round: Callable[[int, Arrays, dict[str, Any]], bool | None] | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        patience: int | None = None,
        **options: Any,
    ) -> Arrays:
        """Train `model` and return it.

        Args:
            run: The server function's run.
            task: Called as `task(client, model, **args)`; returns the trained model. Its metrics are logged.
            model: Where training starts. Arrays of 16-bit floats keep their dtype for clients, for `on_round` and in
                what is returned, while the server adds up their updates in float32.
            rounds: How many.
            args: More arguments for `task`, or a function from the round to them.
            evaluate: Called as `evaluate(client, model)` after each round. Its metrics are logged with
                the prefix `eval_`.
            evaluate_clients: Who evaluates, as for `clients`. By default, a cohort chosen as for training.
            on_round: Called on the server as `on_round(round, model, metrics)`. It may call `run.log`, and
                stops the run by returning True.
            minimize: A logged metric. The model of the round in which it was lowest is returned, and that round
                is logged as `kept_round`.
            maximize: The same, for a metric that should be high.
            patience: Stop after so many rounds in which that metric has not improved.
            options: Passed to `run.gather`: `clients`, `secure`, `privacy` and so on.
        """
        self._check(task, evaluate, options)
        goal = _Goal(minimize, maximize, patience)
        if isinstance(options.get("clients"), Iterator):  # it is needed in every round
            options["clients"] = list(options["clients"])
        evaluation = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        if evaluate_clients is None:
            evaluation |= {name: options[name] for name in _COHORT_OPTIONS if name in options}
        else:
            evaluation["clients"] = (
                list(evaluate_clients) if isinstance(evaluate_clients, Iterator) else evaluate_clients
            )

        # What is wrong with its cohort should not wait for a round of training.
        if evaluate and cohort_size(run, evaluation) < FEWEST and options.get("secure"):
            raise UsageError(f"evaluation is secure when training is, so it needs at least {FEWEST} clients")

        memory = self._memory(values.plain(model)) | ({"best": None} if goal.metric else {})
        state = run.state(model=model, remainder={}, **memory)
        del model, memory  # they may be large, and the state has its own copies
        for round in run.rounds(rounds):
            call = task.bind(state.model, **(args(round) if callable(args) else args or {}))
            ask = Ask(run, replace(call, widens=True), {"like": state.model, **options})
            with in_float32(state):
                trained = self._train(ask, state)
            del call, ask
            metrics = {f"train_{name}" if name in RESERVED else name: mean for name, mean in trained.items()}
            if evaluate:
                scores = self._evaluate(Ask(run, evaluate.bind(state.model), evaluation))
                metrics |= {f"eval_{name}": score for name, score in scores.items()}
            run.log(**metrics)
            stops = on_round and on_round(round, state.model, metrics)
            gives_up = goal.metric and goal.is_out_of_reach(state, round, run._timeline.metrics)
            if goal.metric and state.best:
                run.log(**{KEPT_ROUND: state.best["round"]})
            if stops or gives_up:
                break
        return goal.best_model(state)

    def _check(self, task: object, evaluate: object, options: Mapping[str, Any]) -> None:
        for function in (task, evaluate or task):
            if not isinstance(function, Task):
                raise UsageError(f"fit() takes a task itself, marked with @app.task, not a {type(function).__name__}")
        known = list(Run.gather.__kwdefaults__ or ())
        if unknown := sorted(options.keys() - known):
            raise UsageError(f"fit() has no option {unknown[0]!r}; those that it passes on are: {sample(known, 20)}")
        for name, reason in self._refuses.items():
            if options.get(name):
                raise UsageError(f"{type(self).__name__} cannot go with {name}=: {reason}")
        if isinstance(options.get("aggregate"), Sum | Collect):
            raise UsageError("fit() needs an aggregate that gives a model, which Sum() and Collect() do not")
        if evaluate and options.get("privacy"):
            raise UsageError(
                "evaluate= cannot go with privacy=: the clients' scores would be released without noise. "
                "Score the model on the server's own data, in on_round="
            )


@dataclass(frozen=True)
class _Goal:
    minimize: str | None
    maximize: str | None
    patience: int | None

    def __post_init__(self) -> None:
        if (self.minimize and self.maximize) or not isinstance(self.metric, str | None):
            raise UsageError("give the name of one metric, as either minimize= or maximize=")
        if self.patience is not None and checks.whole_number("patience", self.patience, least=1) and not self.metric:
            raise UsageError("patience= needs a metric to watch; name it with minimize= or maximize=")

    @property
    def metric(self) -> str | None:
        return self.minimize or self.maximize

    def is_out_of_reach(self, state: State, round: int, logged: Mapping[str, Any]) -> bool:
        """Keep this round's model if it is the best. A round without the metric neither wins nor stops the run."""
        if not isinstance(score := logged.get(self.metric or ""), numbers.Real):
            if round == 1:
                logger.warning("round 1 has logged no number as %r, only: %s", self.metric, sample(list(logged)))
            return False
        loss = float(score) if self.minimize else -float(score)
        if loss < (state.best["loss"] if state.best else math.inf):
            state.best = {"loss": loss, "round": round, "model": values.copy(state.model)}
        if self.patience and round - (state.best["round"] if state.best else 0) >= self.patience:
            logger.warning("%s has not improved in %d rounds, so training stops", self.metric, self.patience)
            return True
        return False

    def best_model(self, state: State) -> Arrays:
        if self.metric and not state.best:
            logger.warning("no round has logged a finite %r, so the last model is kept", self.metric)
        model: Arrays = state.best["model"] if self.metric and state.best else state.model
        return model
