"""The server's half of one exchange: take the replies, leave out the bad ones, combine the rest."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from covey.core.errors import CoveyError
from covey.core.values.memory import ReusedMemory
from covey.core.values.nested import Value
from covey.federated.aggregate.collect import Results
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.robust.rules import TooFewUpdates
from covey.federated.aggregate.spool import Spool, check
from covey.federated.aggregate.sums import Summation
from covey.federated.client import Result
from covey.federated.exchange.fold import OrderedSum
from covey.federated.fleet import Delivery, Exchange, Fleet
from covey.federated.journal.timeline import SECRET_FAILURES
from covey.protocol.states import JOURNAL

Aggregate: TypeAlias = Summation | Callable[[Mapping[int, Result]], Any]

logger = logging.getLogger("covey")
_NAMED_FAILURES = 10
_NAMED_KINDS = 3  # of failure, in the message of a round that has too few results
_PATIENCE_SECONDS = 1.0
_FRAME = re.compile(r'^  File "(?:.*/)?(.+)", (line \d+)', re.MULTILINE)


class Tally:
    """Receives the replies of one exchange, reports the failures, and aggregates the rest.

    `record` is given all replies, for the timeline. With `quiet`, failures are not logged.
    """

    def __init__(
        self,
        fleet: Fleet,
        exchange: Exchange,
        deliveries: Generator[Delivery, None, None],
        spool: Spool,
        memory: ReusedMemory,
        record: Callable[[Collection[Reply]], None],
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
        self._record = record
        self._quiet = quiet

    @property
    def versions(self) -> dict[int, bytes]:
        """The new states of the accepted clients."""
        return {index: reply.version for index, reply in self.accepted.items() if reply.version}

    def value_of(self, reply: Reply) -> Value:
        """Read the value of a reply from the spool."""
        if not reply.update:
            return None
        check(self._spool.path / reply.update, reply.checksum)
        return self._spool.read(reply.update)

    def gather(self, aggregate: Aggregate, deliveries: Generator[Delivery, None, None] | None = None) -> Gathered:
        """Wait for the replies and aggregate them, or raise `RoundFailed`. `deliveries` replace the fleet's own."""
        fold = OrderedSum(self._exchange, aggregate, self._memory.take) if isinstance(aggregate, Summation) else None
        try:
            self._receive(deliveries or self.deliveries, fold)
            layout = self._terms.like or self._keep_majority()
            self._record([*self.accepted.values(), *self._failed.values()])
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
            if isinstance(error, TooFewUpdates):
                raise RoundFailed(f"{self._terms.position} failed: {error}", self._failures()) from None
            raise
        return Gathered.of(value, self.accepted, self._failures())

    def _receive(self, deliveries: Generator[Delivery, None, None], fold: OrderedSum | None) -> None:
        started = time.monotonic()
        with closing(deliveries):
            for delivery in deliveries:
                for reply in delivery.replies:
                    if reply.is_fatal and self._terms.is_secret:
                        self._record([reply])
                        raise CoveyError(f"a client {_anonymous_reason([reply])}")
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
        commonest = [layout for layout, count in votes if count == votes[0][1]]
        winner = commonest[0] if len(commonest) == 1 else self._break_tie(commonest)
        for index, reply in list(self.accepted.items()):
            if reply.layout and reply.layout != winner:
                self._fleet.forget([reply.version] if reply.version else [])
                self._failed[index] = Reply(index, winner.objection_to(reply.layout), seconds=reply.seconds)
                del self.accepted[index]
        return winner

    def _break_tie(self, commonest: Sequence[Layout]) -> Layout:
        """Side with the clients that sent back what they were given: that is the model."""
        args, kwargs, *_ = self._exchange.arguments
        given = [Layout(argument, commonest[0].python_int) for argument in (*args, *kwargs.values())]
        echoes = [layout for layout in commonest if layout in given]
        if len(echoes) == 1:
            return echoes[0]
        one, other = (next(i for i, r in self.accepted.items() if r.layout == tied) for tied in commonest[:2])
        raise RoundFailed(
            f"{self._terms.position} failed: the results differ in layout and none has a majority. Going by "
            f"{self._who(one)}, {self._who(other)} {commonest[0].objection_to(commonest[1])}. "
            "Say which is right with like=, or gather them with Collect()",
            self._failures(),
        )

    def _finish(self, summation: Summation, fold: OrderedSum, layout: Layout) -> Value:
        weight = math.fsum(reply.weight for reply in self.accepted.values())
        if summation.weighted and not weight:
            raise RoundFailed(
                f"{self._terms.position} failed: the total weight is zero, so there is no mean. "
                "Do the clients have data?",
                self._failures(),
            )
        return summation.finish(fold.total(layout), weight, layout)

    def _too_few(self) -> RoundFailed:
        def kind(reply: Reply) -> str:
            """An exception's message may name the client; its frames and type do not."""
            frames = [line for line in (reply.traceback or "").splitlines() if line.startswith("  File ")]
            return str((reply.failure or "").partition(":")[0] if frames else reply.failure) + "".join(frames)

        is_size_secret = self._terms.is_secret and self._terms.cohort_size < len(self._fleet.names)
        how_many = "too few" if is_size_secret else f"{len(self.accepted)} of {self._terms.cohort_size}"
        shortfall = (
            f"{self._terms.position} failed: {self._terms.task} succeeded on {how_many} clients, "
            f"and the minimum is {self._exchange.minimum}. "
        )
        failed = [self._failed[index] for index in sorted(self._failed)]
        if not failed:
            return RoundFailed(f"{shortfall}No other eligible client answered in time")
        if self._terms.is_secret:
            log = f"{JOURNAL}/{SECRET_FAILURES}"
            why = f"Under CentralDP none is named. One {_anonymous_reason(failed)}; only {log} says more"
            return RoundFailed(shortfall + why, self._failures())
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
        if self._quiet or self._terms.is_secret or (not done and self._reported >= _NAMED_FAILURES):
            return
        failed = [reply for reply in self._failed.values() if not reply.foreseen]
        if self._reported < min(len(failed), _NAMED_FAILURES):
            first_raised = next((reply for reply in failed if reply.traceback), None)
            for reply in failed[self._reported : _NAMED_FAILURES]:
                detail = f"\n{reply.traceback}" if reply is first_raised else ""
                who, position = self._who(reply.client), self._terms.position
                logger.warning("%s %s; its update was left out of %s%s", who, reply.failure, position, detail)
            self._reported = len(failed)
        unnamed = len(failed) - _NAMED_FAILURES
        if done and unnamed > 0:
            logger.warning("%d more clients were left out of %s", unnamed, self._terms.position)

    def _failures(self) -> dict[int, str]:
        return {index: self._failed[index].failure or "" for index in sorted(self._failed)}

    def _who(self, index: int) -> str:
        name = self._fleet.names[index]
        return f"client {index}" if name == f"client-{index}" else f"client {index} ({name})"


def _anonymous_reason(failed: Collection[Reply]) -> str:
    """The commonest failure, without what may tell its client: an exception's message, and the folders in a path.

    An exception may quote data even if several clients raise the same. A shared reason of Covey's own is told whole.
    """
    reason, count = Counter(reply.failure or "" for reply in failed).most_common(1)[0]
    traceback = next(reply.traceback for reply in failed if reply.failure == reason)
    frames = _FRAME.findall(traceback or "")
    place = " (in {}, {})".format(*frames[-1]) if frames else ""
    return (reason if count > 1 and not traceback else reason.partition(":")[0]) + place
