"""The server's half of one exchange: take the replies, leave out the bad ones, combine the rest."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from covey.core.errors import CoveyError
from covey.core.memory import ReusedMemory
from covey.core.values import Value
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.fold import Fold
from covey.federated.aggregate.robust import TooFew
from covey.federated.aggregate.sums import Summation
from covey.federated.client import Result
from covey.federated.fleet import Delivery, Exchange, Fleet, Reply
from covey.federated.intake import OpenFleet
from covey.federated.layout import Layout
from covey.federated.spool import Spool, check

Aggregate: TypeAlias = Summation | Callable[[Mapping[int, Result]], Any]

logger = logging.getLogger("covey")
_NAMED_FAILURES = 10
_NAMED_KINDS = 3  # of failure, in the message of a round that has too few results
_PATIENCE_SECONDS = 1.0


class RoundFailed(CoveyError):
    """An exchange ended without enough to combine. `failures` maps each failed client's index to its reason."""

    def __init__(self, message: str, failures: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


@dataclass(frozen=True)
class Gathered:
    """What `run.gather` returns."""

    value: Any
    metrics: dict[str, float]  # weighted means of the numbers among the metrics
    metrics_by_client: dict[int, dict[str, Any]]
    clients: list[int]  # those accepted
    failures: dict[int, str]
    staleness: dict[int, int] = field(default_factory=dict)  # from `run.stream`, in order of arrival

    @classmethod
    def of(cls, value: Any, accepted: Mapping[int, Reply], failures: dict[int, str]) -> "Gathered":
        by_client = {index: reply.metrics for index, reply in accepted.items()}
        return cls(value, mean_metrics(accepted.values()), by_client, list(accepted), failures)


class Tally:
    def __init__(
        self,
        fleet: Fleet | OpenFleet,
        exchange: Exchange,
        deliveries: Generator[Delivery, None, None],
        spool: Spool,
        memory: ReusedMemory,
        witness: Callable[[Collection[Reply]], None],
        quiet: bool,
    ) -> None:
        self.deliveries = deliveries
        self.accepted: dict[int, Reply] = {}
        self._failed: dict[int, Reply] = {}
        self._reported = 0
        self._fleet = fleet
        self._exchange = exchange
        self._terms = exchange.terms
        self._spool = spool
        self._memory = memory
        self._witness = witness
        self._quiet = quiet

    @property
    def versions(self) -> dict[int, bytes]:
        """The new states of the accepted clients."""
        return {index: reply.version for index, reply in self.accepted.items() if reply.version}

    def value_of(self, reply: Reply) -> Value:
        if not reply.update:
            return None
        check(self._spool.path / reply.update, reply.checksum)
        return self._spool.read(reply.update)

    def gather(self, aggregate: Aggregate, deliveries: Generator[Delivery, None, None] | None = None) -> Gathered:
        fold = Fold(self._exchange, aggregate, self._memory.take) if isinstance(aggregate, Summation) else None
        try:
            self._receive(deliveries or self.deliveries, fold)
            layout = self._terms.like or self._keep_majority()
            self._witness([*self.accepted.values(), *self._failed.values()])
            if len(self.accepted) < self._exchange.minimum:
                raise self._too_few()
            self._report()
            if isinstance(aggregate, Summation):
                assert fold
                assert layout
                value = self._finish(aggregate, fold, layout)
            else:
                results = Results(self.accepted, self._spool)
                value = aggregate(results)
                results.check_files()
        except BaseException as error:
            self._fleet.forget(self.versions.values())
            if isinstance(error, TooFew):
                raise RoundFailed(f"{self._terms.moment} failed: {error}", self._failures()) from None
            raise
        return Gathered.of(value, self.accepted, self._failures())

    def _receive(self, deliveries: Generator[Delivery, None, None], fold: Fold | None) -> None:
        started = time.monotonic()
        with closing(deliveries):
            for delivery in deliveries:
                for reply in delivery.replies:
                    if reply.is_fatal:
                        raise CoveyError(f"{self._who(reply.client)} {reply.failure}")
                    (self._failed if reply.failure else self.accepted)[reply.client] = reply
                if fold:
                    fold.take(delivery)
                # A quick exchange that fails says all in its error. A slow one should not keep it back.
                if self._failed and time.monotonic() - started > _PATIENCE_SECONDS:
                    self._report(done=False)
        self.accepted = dict(sorted(self.accepted.items()))

    def _keep_majority(self) -> Layout | None:
        votes = Counter(reply.layout for reply in self.accepted.values() if reply.layout).most_common()
        if not votes:
            return None
        leaders = [layout for layout, count in votes if count == votes[0][1]]
        winner = leaders[0] if len(leaders) == 1 else self._break_tie(leaders)
        for index, reply in list(self.accepted.items()):
            if reply.layout and reply.layout != winner:
                self._fleet.forget([reply.version] if reply.version else [])
                self._failed[index] = Reply(index, winner.objection_to(reply.layout), seconds=reply.seconds)
                del self.accepted[index]
        return winner

    def _break_tie(self, leaders: Sequence[Layout]) -> Layout:
        """Side with the clients that sent back what they were given: that is the model."""
        args, kwargs, *_ = self._exchange.arguments
        given = [Layout(argument, leaders[0].python_int) for argument in (*args, *kwargs.values())]
        if len(echoes := [layout for layout in leaders if layout in given]) == 1:
            return echoes[0]
        one, other = (next(i for i, r in self.accepted.items() if r.layout == lead) for lead in leaders[:2])
        raise RoundFailed(
            f"{self._terms.moment} failed: the results differ in layout and none has a majority. Going by "
            f"{self._who(one)}, {self._who(other)} {leaders[0].objection_to(leaders[1])}. "
            "Say which is right with like=, or gather them with Collect()",
            self._failures(),
        )

    def _finish(self, summation: Summation, fold: Fold, layout: Layout) -> Value:
        weight = math.fsum(reply.weight for reply in self.accepted.values())
        if summation.weighted and not weight:
            raise RoundFailed(
                f"{self._terms.moment} failed: the total weight is zero, so there is no mean. "
                "Do the clients have data?",
                self._failures(),
            )
        return summation.finish(fold.total(layout), weight, layout)

    def _too_few(self) -> RoundFailed:
        def kind(reply: Reply) -> str:
            """An exception's message may name the client; its frames and type do not."""
            frames = [line for line in (reply.traceback or "").splitlines() if line.startswith("  File ")]
            return str((reply.failure or "").partition(":")[0] if frames else reply.failure) + "".join(frames)

        shortfall = (
            f"{self._terms.moment} failed: {self._terms.task} succeeded on {len(self.accepted)} of "
            f"{self._terms.cohort_size} clients, and the minimum is {self._exchange.minimum}. "
        )
        if not (failed := [self._failed[index] for index in sorted(self._failed)]):
            return RoundFailed(f"{shortfall}No other eligible client answered in time")
        (commonest, count), *rarer = Counter(map(kind, failed)).most_common(_NAMED_KINDS)
        alike = [reply for reply in failed if kind(reply) == commonest]
        reason = Counter(reply.failure for reply in alike).most_common(1)[0][0]
        example = next(reply for reply in alike if reply.failure == reason)
        others = f", and {count - 1} more failed the same way" if count > 1 else ""
        for other_kind, _ in rarer:  # any of which may be the one that the user has to mend
            other = next(reply for reply in failed if kind(reply) == other_kind)
            others += f"; {self._who(other.client)} {other.failure}"
        return RoundFailed(
            f"{shortfall}{self._who(example.client).replace('c', 'C', 1)} {reason}{others}"
            + (f"\n\n{example.traceback}" if example.traceback else ""),
            self._failures(),
        )

    def _report(self, done: bool = True) -> None:
        """Name the failures that have not been named yet, with the first traceback among them."""
        if self._quiet or (not done and self._reported >= _NAMED_FAILURES):
            return
        failed = [reply for reply in self._failed.values() if not reply.foreseen]
        if self._reported < min(len(failed), _NAMED_FAILURES):
            first_raised = next((reply for reply in failed if reply.traceback), None)
            for reply in failed[self._reported : _NAMED_FAILURES]:
                detail = f"\n{reply.traceback}" if reply is first_raised else ""
                who, moment = self._who(reply.client), self._terms.moment
                logger.warning("%s %s; its update was left out of %s%s", who, reply.failure, moment, detail)
            self._reported = len(failed)
        if done and (unnamed := len(failed) - _NAMED_FAILURES) > 0:
            logger.warning("%d more clients were left out of %s", unnamed, self._terms.moment)

    def _failures(self) -> dict[int, str]:
        return {index: self._failed[index].failure or "" for index in sorted(self._failed)}

    def _who(self, index: int) -> str:
        name = self._fleet.names[index]
        return f"client {index}" if name == f"client-{index}" else f"client {index} ({name})"


def mean_metrics(replies: Iterable[Reply]) -> dict[str, float]:
    """Average each number over the clients that sent a finite one: one site's undefined AUC spoils nothing."""
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for reply in replies:
        for name, metric in reply.metrics.items():
            if isinstance(metric, int | float):
                total = sums[name]
                if abs(metric) < 1e290:
                    total[0] += reply.weight * metric
                    total[1] += reply.weight
    return {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
