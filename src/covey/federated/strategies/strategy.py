"""`Strategy`, with its hooks and the loop that calls them: train, evaluate, log, keep the best model, stop early."""

import logging
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from covey.core.errors import UsageError, sample
from covey.core.text import checks
from covey.core.values import nested
from covey.core.values.arrays import Arrays
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.sums import Sum
from covey.federated.exchange.secure_options import FEWEST
from covey.federated.journal.commits import RESERVED
from covey.federated.journal.state import RunState
from covey.federated.journal.summary import KEPT_ROUND
from covey.federated.run import Run
from covey.federated.strategies.hook_checks import TrainCheck, check_hook_names, checked_metrics
from covey.federated.strategies.precision import in_float32
from covey.federated.strategies.round import COHORT_OPTIONS, Round, cohort_size
from covey.federated.task import Task

logger = logging.getLogger("covey")

_SHARED_OPTIONS: tuple[str, ...] = ("deadline", "secure", "over_selection")  # with evaluation


class Strategy:
    """A training algorithm. `fit` is its loop, and a subclass overrides the hooks that the loop calls.

    As they stand, the hooks are FedAvg. What must outlast a round goes in `state`, which is committed and resumed,
    and not in attributes of the strategy.

    Attributes:
        incompatible: The options that `fit` refuses for this strategy, each with the reason. A subclass adds to them.

    Example:
        class HalfSteps(Strategy):
            def train(self, round, state):
                trained = round.gather()
                update = get_update(state.model, trained.value)
                state.model = apply_update(state.model, update / 2, trained.value)
                return trained.metrics
    """

    incompatible: ClassVar[Mapping[str, str]] = {}

    def initial_state(self, model: Arrays) -> dict[str, Value]:
        """Return the first value of each attribute that the strategy keeps in `state`, beside `state.model`.

        Args:
            model: Where training starts.
        """
        return {}

    def train(self, round: Round, state: RunState) -> Mapping[str, Any]:
        """Play one round: set `state.model` to the new model, and return the metrics to log.

        To add to a parent's round, call `round.use(...)` and return `super().train(round, state)`.

        Args:
            round: The call to the training task.
            state: Has `model`, with float32 in place of 16-bit floats, and what `initial_state` has named.
        """
        trained = round.gather()
        state.model = trained.value
        return trained.metrics

    def evaluate(self, round: Round) -> Mapping[str, Any]:
        """Return the new model's scores, if `fit` was given `evaluate=`.

        Args:
            round: The call to that task.
        """
        return round.gather().metrics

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
            evaluation |= {name: options[name] for name in COHORT_OPTIONS if name in options}
        else:
            evaluation["clients"] = (
                list(evaluate_clients) if isinstance(evaluate_clients, Iterator) else evaluate_clients
            )

        # What is wrong with its cohort should not wait for a round of training.
        if evaluate and cohort_size(run, evaluation) < FEWEST and options.get("secure"):
            raise UsageError(f"evaluation is secure when training is, so it needs at least {FEWEST} clients")

        protection = {name: options[name] for name in ("privacy", "secure") if options.get(name)}
        with run._requiring(protection):
            initial = self.initial_state(nested.plain(model))
        taken = sorted(initial.keys() & {"model", "remainder", "best"})
        if taken:
            raise UsageError(f"fit() uses state.{taken[0]} itself; give yours another name in initial_state()")
        initial = initial | ({"best": None} if goal.metric else {})
        state = run.state(model=model, remainder={}, **initial)
        check = None
        if type(self).train is not Strategy.train:  # which only takes what the clients' checked results add up to
            check = TrainCheck(self, nested.plain(model), _is_built_in(type(self)))
        barred = self._refusals(only_built_in=True)
        del model, initial  # they may be large, and the state has its own copies
        for round in run.rounds(rounds):
            given = args(round) if callable(args) else args or {}
            training = Round(run, round, task, state.model, given, {"like": state.model, **options}, widens=True)
            training._barred = barred
            self._prepare(training)
            with run._requiring(protection), in_float32(state):
                trained = self._checked_train(training, state, check)
            del given, training
            metrics = {f"train_{name}" if name in RESERVED else name: mean for name, mean in trained.items()}
            if evaluate:
                with run._requiring(protection):
                    scores = self.evaluate(Round(run, round, evaluate, state.model, {}, evaluation))
                scores = checked_metrics(self, "evaluate", scores)
                metrics |= {f"eval_{name}": score for name, score in scores.items()}
            run.log(**metrics)
            stops = on_round and on_round(round, state.model, metrics)
            gives_up = goal.metric and goal.is_out_of_reach(state, round, run._commits.metrics)
            if goal.metric and state.best:
                run.log(**{KEPT_ROUND: state.best["round"]})
            if check and (stops or gives_up or round == rounds):
                check.check_last_round(state)
            if stops or gives_up:
                break
        return goal.best_model(state)

    def _prepare(self, round: Round) -> None:
        """Put a built-in strategy's transform or aggregate on the round, where no override of `train` can drop it."""

    def _checked_train(self, round: Round, state: RunState, check: TrainCheck | None) -> Mapping[str, Any]:
        before = state.model
        metrics = checked_metrics(self, "train", self.train(round, state))
        if check:
            check.check_round(before, state.model, metrics, round._has_results)
        return metrics

    def _refusals(self, *, only_built_in: bool = False) -> dict[str, str]:
        """The message for each option that is `incompatible` with this class or with any of its bases."""
        kinds = [kind for kind in reversed(type(self).__mro__) if not only_built_in or _is_built_in(kind)]
        reasons = {name: reason for kind in kinds for name, reason in vars(kind).get("incompatible", {}).items()}
        if not only_built_in:
            reasons |= self.incompatible
        return {name: f"{type(self).__name__} cannot go with {name}=: {reason}" for name, reason in reasons.items()}

    def _check(self, task: object, evaluate: object, options: Mapping[str, Any]) -> None:
        check_hook_names(self)
        for function in (task, evaluate or task):
            if not isinstance(function, Task):
                raise UsageError(f"fit() takes a task itself, marked with @app.task, not a {type(function).__name__}")
        known = list(Run.gather.__kwdefaults__ or ())
        unknown = sorted(options.keys() - known)
        if unknown:
            raise UsageError(f"fit() has no option {unknown[0]!r}; those that it passes on are: {sample(known, 20)}")
        for name, refusal in self._refusals().items():
            if options.get(name):
                raise UsageError(refusal)
        if isinstance(options.get("aggregate"), Sum | Collect):
            raise UsageError("fit() needs an aggregate that gives a model, which Sum() and Collect() do not")
        if evaluate and options.get("privacy"):
            raise UsageError(
                "evaluate= cannot go with privacy=: the clients' scores would be released without noise. "
                "Score the model on the server's own data, in on_round="
            )


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("covey.")


@dataclass(frozen=True)
class _Goal:
    """The metric by which `fit` keeps the best model and stops early, if it has one."""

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

    def is_out_of_reach(self, state: RunState, round: int, logged: Mapping[str, Any]) -> bool:
        """Keep this round's model if it is the best. A round without the metric neither wins nor stops the run."""
        score = logged.get(self.metric or "")
        if not isinstance(score, numbers.Real):
            if round == 1:
                logger.warning("round 1 has logged no number as %r, only: %s", self.metric, sample(list(logged)))
            return False
        loss = float(score) if self.minimize else -float(score)
        if loss < (state.best["loss"] if state.best else math.inf):
            state.best = {"loss": loss, "round": round, "model": nested.copy(state.model)}
        if self.patience and round - (state.best["round"] if state.best else 0) >= self.patience:
            logger.warning("%s has not improved in %d rounds, so training stops", self.metric, self.patience)
            return True
        return False

    def best_model(self, state: RunState) -> Arrays:
        if self.metric and not state.best:
            logger.warning("no round has logged a finite %r, so the last model is kept", self.metric)
        model: Arrays = state.best["model"] if self.metric and state.best else state.model
        return model
