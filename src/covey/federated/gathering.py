"""Carrying out a request: a plain exchange or a stream, inside secure aggregation and privacy where it asks."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from covey.core.errors import UsageError
from covey.core.tracebacks import call_site
from covey.federated import cohort, replay
from covey.federated.asking import Asker, Question
from covey.federated.folder import writing
from covey.federated.moment import Moment
from covey.federated.privacy.ledger import Ledger
from covey.federated.privacy.options import CentralDP
from covey.federated.request import Request
from covey.federated.secure.options import SecureAggregation
from covey.federated.sites import Roster
from covey.federated.spool import Spool
from covey.federated.stream import Pace, Stream
from covey.federated.tally import Gathered

if TYPE_CHECKING:
    from covey.federated.privacy.exchange import PrivateExchange

logger = logging.getLogger("covey")

_STREAMED_BY_DEFAULT = 10


class Gatherer:
    def __init__(self, asker: Asker, seed: int) -> None:
        self._ledger = Ledger(asker.folder, len(asker.fleet.names))
        self._asker = asker
        self._seed = seed
        self._stream: Stream | None = None
        self._loop = 0
        self._visits: Counter[str] = Counter()
        self._kinds: set[bool] = set()

    def gather(self, request: Request, moment: Moment) -> Gathered:
        asker = self._asker
        drawn = cohort.choose(asker.fleet.names, moment, request.clients, request.fraction, request.min_clients)
        self._check_coins(request)
        question = request.question(moment, drawn)  # under central privacy, its cohort is drawn again in secret
        self._note_kind(request)

        # Outside a round there is no commit to skip by, so the outcome itself is journaled.
        key = None if moment.round else self._visit(f"{moment.loop}/{request.call.task}/{call_site()}")
        if key and (kept := asker.folder.journal.exchange(key)):
            return replay.load(kept)

        if request.privacy is None:
            gathered, versions = self._add_up(request, question)
        else:
            private = self._charge(request, question)
            if isinstance(request.privacy, CentralDP):
                gathered, versions = private.centrally(lambda asked, bound: self._add_up(request, asked, bound))
            else:
                gathered, versions = self._add_up(request, private.locally())
            gathered = private.released(gathered)
        asker.timeline.accept(versions)
        if key:
            with writing(asker.folder.path):
                spool = replay.save(gathered, Spool(asker.folder.journal.spools))
            asker.timeline.remember(key, spool)
        return gathered

    def stream(self, request: Request, moment: Moment, pace: Pace) -> Gathered:
        request.check_for_stream()
        if not moment.round:
            raise UsageError("stream() goes inside a run.rounds() loop, since its tasks outlast the round")
        names = self._asker.fleet.names
        pool = cohort.named(names, request.clients) if isinstance(request.clients, Iterable) else range(len(names))
        count = request.clients if isinstance(pool, range) else None
        if count is None and request.fraction is None:
            count = min(_STREAMED_BY_DEFAULT, pace.concurrency, len(pool))
        # Only its size and its minimum count.
        drawn = cohort.choose(Roster(len(pool)), moment, count, request.fraction, request.min_clients)
        question = request.question(moment, drawn)
        self._note_kind(request)
        private = self._charge(request, question) if request.privacy else None
        self._stream = self._stream or Stream(self._asker, self._seed)
        gathered = self._stream.gather(private.locally() if private else question, pool, len(drawn.members), pace)
        return private.released(gathered) if private else gathered

    def may_play(self, loop: int, round: int) -> bool:
        if objection := self._ledger.objection_to_round(loop, round):
            logger.warning("the privacy budget is spent, so the loop ends before round %d: %s", round, objection)
            return False
        # Before any other exchange, which would tell the coordinator that a resumed run's flights are over.
        if loop != self._loop and Stream.is_under_way(self._asker):
            self._stream = Stream(self._asker, self._seed)
        self._loop = loop
        return True

    def end_loop(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _charge(self, request: Request, question: Question) -> "PrivateExchange":
        from covey.federated.privacy.exchange import PrivateExchange  # which needs `cryptography`

        private = PrivateExchange(self._asker, self._ledger, request, question)
        self._asker.timeline.metrics |= private.metrics
        return private

    def _add_up(
        self, request: Request, question: Question, bound: float | None = None
    ) -> tuple[Gathered, dict[int, bytes]]:
        if not request.secure:
            tally = self._asker.tally(question)
            return tally.gather(question.aggregate), tally.versions
        from covey.federated.secure.server import SecureExchange  # which needs `cryptography`

        options = request.secure if isinstance(request.secure, SecureAggregation) else SecureAggregation()
        return SecureExchange(self._asker, question, replace(options, max_value=bound or options.max_value)).gather()

    def _check_coins(self, request: Request) -> None:
        """A secure sum of one client fails, and a failure that depends on who was drawn would tell of it."""
        rate, count = request.rate, len(self._asker.fleet.names)
        if request.secure and request.privacy and 0 < rate < 1:
            chance = (1 - rate) ** count + count * rate * (1 - rate) ** (count - 1)
            if chance > request.privacy.delta:
                raise UsageError(
                    f"with CentralDP, fraction={rate:g} tosses a coin for each of {count} clients, and with a chance "
                    f"of {chance:.2g} draws too few for secure aggregation. Raise it, or give a count with clients="
                )

    def _note_kind(self, request: Request) -> None:
        if (private := request.privacy is not None) not in self._kinds:
            self._kinds.add(private)
            if len(self._kinds) == 2:
                logger.warning("this run gathers both with and without privacy=; epsilon covers only the former")

    def _visit(self, place: str) -> str:
        self._visits[place] += 1
        return f"{place}/{self._visits[place]}"
