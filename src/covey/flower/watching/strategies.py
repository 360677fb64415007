"""Watching Flower's strategies, which keep the global model and their own scores where no grid can see them.

Their methods are wrapped in every subclass, as apps override them freely. The wrappers change no result.
This patches Flower, because an app makes its own strategy and Flower has no callbacks on one. Safe defaults rest on it:
the final model is saved, with its privacy noise, and a run that cannot train fails instead of ending with success.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from flwr.app import ArrayRecord
from flwr.common import EvaluateRes, FitRes, Parameters
from flwr.server import ClientManager
from flwr.server.strategy import FaultTolerantFedAvg
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

from covey.flower.messages.numbering import RoundNumbering
from covey.flower.messages.queue import MessageQueue
from covey.flower.watching.failures import FailureCounter
from covey.flower.watching.model import GlobalModel
from covey.flower.watching.rounds import RoundLog
from covey.flower.watching.undefined import WeightedMetrics, fill_in
from covey.flower.watching.waiting import LONGEST_WAIT_SECONDS, too_few

_FACTORS = ("weighted_by_key", "train_loss_key")  # a strategy's attributes that name the metrics it weighs updates by

_Call = inspect.BoundArguments
_Wrapper = Callable[[Callable[[], Any], _Call], Any]


class StrategyWatch:
    """Passes on what strategies find, and ends a run whose strategy wants more clients than there are."""

    def __init__(
        self,
        queue: MessageQueue,
        numbering: RoundNumbering,
        log: RoundLog,
        model: GlobalModel,
        failures: FailureCounter,
        nodes: int,
    ) -> None:
        self.factors: set[str] = set()
        self.weights: list[str] = []  # the metric that the running strategy counts examples by
        self._queue, self._numbering, self._log = queue, numbering, log
        self._model, self._failures, self._nodes = model, failures, nodes
        self._running: object = None  # the strategy that was started, as against those that it wraps
        self._tensors: list[bytes] | None = None  # a legacy strategy's latest model
        self._aggregated_rounds = self._skipped_rounds = 0

    @property
    def has_skipped_every_round(self) -> bool:
        """Whether a legacy strategy still has its initial model, as when it accepts no failures and always has one."""
        return self._skipped_rounds > 0 and self._aggregated_rounds == 0

    def install(self) -> None:
        """Begin to watch, for the rest of this process."""
        _wrap_methods(Strategy, {"start": self._start, "aggregate_train": self._aggregate}, nested={"start"})
        aggregations = dict.fromkeys(("aggregate_fit", "aggregate_evaluate"), _aggregate_legacy)
        _wrap_methods(LegacyStrategy, {"evaluate": self._evaluate, **aggregations})
        _wrap_methods(ClientManager, {"wait_for": self._wait_for, "sample": self._sample})

    def _start(self, start: Callable[[], Any], call: _Call) -> Any:
        evaluate = call.arguments.get("evaluate_fn")
        if evaluate and not isinstance(evaluate, _Evaluation):
            call.arguments["evaluate_fn"] = _Evaluation(evaluate, self._model, self._score)
        if self._running is not None:
            return start()
        self._running = call.args[0]
        for strategy in (self._running, getattr(self._running, "strategy", None)):
            self.factors.update(str(getattr(strategy, name)) for name in _FACTORS if hasattr(strategy, name))
            weight = getattr(strategy, "weighted_by_key", None)
            if weight:
                self.weights[:] = [str(weight)]
        self._numbering.end_loop()
        self._model.has_strategy = True
        try:
            result = start()
        finally:
            self._running, self._model.has_strategy = None, False
        # Or the app would go on to save an empty model, perhaps over that of an earlier run.
        error = self._failures.of_training(least_rounds=1)
        if error:
            self._queue.fail(error)
        self._keep(getattr(result, "arrays", None))
        self._model.wait_until_written()
        return result

    def _aggregate(self, aggregate: Callable[[], Any], call: _Call) -> Any:
        result = aggregate()
        # What a wrapped strategy gives is not yet the model: Flower's privacy adds its noise afterwards.
        if call.args[0] is self._running and isinstance(result, tuple) and result:
            self._keep(result[0])
        return result

    def _evaluate(self, evaluate: Callable[[], Any], call: _Call) -> Any:
        """Flower's server and workflows call it with the global model, at the start and after each aggregation."""
        round, parameters, *_ = *call.args[1:], *call.kwargs.values(), None, None
        self._model.has_strategy = True
        self._failures.are_allowed |= isinstance(call.args[0], FaultTolerantFedAvg)
        if isinstance(parameters, Parameters):
            self._keep_legacy(parameters.tensors)
        if getattr(call.args[0], "evaluate_fn", True):
            self._model.wait_until_written()
        result = evaluate()
        match result:
            case (loss, Mapping() as metrics):
                self._score(round, {"loss": loss, **metrics})
        return result

    def _wait_for(self, wait_for: Callable[[], Any], call: _Call) -> Any:
        call.apply_defaults()
        wanted, timeout = call.arguments.get("num_clients", 0), call.arguments.get("timeout")
        if wanted > self._nodes and (timeout is None or timeout > LONGEST_WAIT_SECONDS):
            self._queue.fail(too_few(self._nodes, f"waits for {wanted} clients"))
        return wait_for()

    def _sample(self, sample: Callable[[], Any], call: _Call) -> Any:
        """Flower's own gives no clients if it has too few, and the round is skipped."""
        chosen, wanted = sample(), call.arguments.get("num_clients", 0)
        if not chosen and wanted > self._nodes:
            self._queue.fail(too_few(self._nodes, f"wants {wanted} clients in a round"))
        return chosen

    def _keep_legacy(self, tensors: Sequence[bytes]) -> None:
        """A round that is not aggregated leaves the very same objects, where one that changes nothing makes copies."""
        before, self._tensors = self._tensors, list(tensors)
        if before is None:
            return
        if len(before) == len(tensors) and all(map(operator.is_, before, tensors)):
            self._skipped_rounds += bool(tensors)
        else:
            self._aggregated_rounds += 1
            self._model.aggregated({str(index): bytes(tensor) for index, tensor in enumerate(tensors)})

    def _keep(self, model: object) -> None:
        if isinstance(model, ArrayRecord):
            self._model.aggregated({name: array.data for name, array in model.items()})

    def _score(self, round: object, scores: object) -> None:
        if type(round) is int and isinstance(scores, Mapping):
            self._log.scored(self._numbering.named(round), scores)


class _Evaluation:
    """Stands in for an app's `evaluate_fn`, and passes its scores on.

    The model is on disk first: an evaluation may read that file, or run the server out of memory.
    """

    def __init__(
        self, evaluate: Callable[..., Any], model: GlobalModel, report: Callable[[object, object], None]
    ) -> None:
        self._evaluate, self._model, self._report = evaluate, model, report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._model.wait_until_written()
        scores = self._evaluate(*args, **kwargs)
        self._report(args[0] if args else kwargs.get("server_round"), scores)
        return scores

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluate, name)


def _aggregate_legacy(aggregate: Callable[[], Any], call: _Call) -> Any:
    """Flower's legacy server gets its replies one by one, so they are first seen together here."""
    _, _, results, *_ = *call.arguments.values(), None, None
    if isinstance(results, list):
        fill_in([WeightedMetrics(own.metrics, own.num_examples) for own in _legacy_results(results)])
    return aggregate()


def _legacy_results(results: list[Any]) -> Iterator[FitRes | EvaluateRes]:
    for result in results:
        match result:
            case (_, FitRes() | EvaluateRes() as own):
                yield own


def _wrap_methods(base: type, wrappers: Mapping[str, _Wrapper], nested: Collection[str] = ()) -> None:
    """In `base` and all of its subclasses, present and future.

    Only the outermost call of a method goes through its wrapper, unless its name is in `nested`.
    """
    inside = threading.local()
    wrapped: set[object] = set()

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def outer(*args: Any, **kwargs: Any) -> Any:
            call = None
            with suppress(TypeError):  # which the method raises again, in its own words
                call = signature.bind(*args, **kwargs)
            if call is None or getattr(inside, name, False):
                return method(*args, **kwargs)
            setattr(inside, name, name not in nested)
            try:
                return wrappers[name](lambda: method(*call.args, **call.kwargs), call)
            finally:
                setattr(inside, name, False)

        wrapped.add(outer)
        return outer

    def visit(kind: type[Any]) -> None:
        for owner in kind.__mro__:
            for name in wrappers:
                method = vars(owner).get(name)
                if inspect.isfunction(method) and method not in wrapped:
                    setattr(owner, name, wrap(name, method))
        for subclass in kind.__subclasses__():
            visit(subclass)

    def on_subclass(kind: type[Any], /, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        visit(kind)

    visit(base)
    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[method-assign, assignment]
