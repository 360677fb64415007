"""Asynchronous exchanges: a round takes the first results to come back, and the other clients work on."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.core import checks, codec
from covey.core.errors import UsageError
from covey.federated import spool
from covey.federated.asking import Asker, Question
from covey.federated.client import Result
from covey.federated.cohort import Cohort
from covey.federated.differences import Differences, find_origin
from covey.federated.fleet import Exchange, Reply, Terms
from covey.federated.folder import writing
from covey.federated.layout import Layout, flatten
from covey.federated.moment import Moment
from covey.federated.spool import Spool
from covey.federated.tally import Gathered
from covey.federated.vetting import Refused, vet

_CALL = "call"
TWO_WRITERS = "changed client.state while another of its tasks did so too; in a stream, let only one task write it"
_NO_GROUPS = (1 << 62, 1, 1)


@dataclass(frozen=True)
class Pace:
    concurrency: int
    max_staleness: int
    discount: float

    def __post_init__(self) -> None:
        checks.whole_number("concurrency", self.concurrency, least=1)
        checks.whole_number("max_staleness", self.max_staleness, least=0)
        checks.number("discount", self.discount, least=0)


class Stream(ABC):
    """One loop's calls, which commit with each round. A result's staleness is how many came after its own."""

    def __init__(self, asker: Asker, seed: int) -> None:
        self._asker = asker
        self._key = f"stream/{asker.timeline.loop}"
        self._saved = asker.timeline.noted(self._key) or {"task": None, "count": 0, "calls": []}
        self._task: str | None = self._saved["task"]
        self._count: int = self._saved["count"]
        self._calls = {number: self._reopen(number, seed, *rest) for number, *rest in self._saved["calls"]}

    @staticmethod
    def is_under_way(asker: Asker) -> bool:
        return bool(asker.timeline.noted(f"stream/{asker.timeline.loop}"))

    @property
    def busy(self) -> Collection[int]:
        """The clients that are known to be at work."""
        return ()

    @property
    def overtaken(self) -> Collection[int]:
        """Those of them whose task is older than one that has come back."""
        return ()

    @abstractmethod
    def close(self) -> None:
        """The loop has ended."""

    def gather(self, question: Question, pool: Sequence[int], pace: Pace) -> Gathered:
        """The question's cohort says how many results make the round."""
        if self._task not in (None, question.call.task):
            raise UsageError(f"a loop streams one task, and this one streams {self._task}")
        self._task, self._count = question.call.task, self._count + 1
        self._calls[self._count] = self._open(question)
        try:
            return self._gather(question, pool, pace)
        finally:
            self._save()

    def _give_up(self, pace: Pace) -> list[int]:
        """Stop the tasks that have fallen too far behind, and say whose they were."""
        return []

    @abstractmethod
    def _arrivals(
        self, question: Question, pool: Sequence[int], pace: Pace, landing: Spool
    ) -> Iterator[tuple[Reply, int]]:
        """This round's replies, each with the number of its call."""

    @abstractmethod
    def _standing(self) -> tuple[Collection[int], dict[str, Any]]:
        """The calls that are still needed, and what else is to commit with the round."""

    def _gather(self, question: Question, pool: Sequence[int], pace: Pace) -> Gathered:
        stale, landing = self._give_up(pace), Spool(self._asker.folder.journal.spools)
        replies, staleness = dict[int, Reply](), dict[int, int]()
        for reply, number in self._arrivals(question, pool, pace, landing):
            staleness[reply.client] = self._count - number
            replies[reply.client] = self._rebased(reply, question, number, pace, landing)

        size = max(len(replies), len(question.cohort.members))
        question = replace(question, cohort=Cohort(list(range(size)), question.cohort.minimum))
        tally = self._asker.tally_of(question, list(replies.values()), landing, _NO_GROUPS)
        gathered = tally.gather(question.aggregate)
        self._asker.timeline.accept(tally.versions)
        ages = {client: age for client, age in staleness.items() if client in tally.accepted}
        self._asker.timeline.metrics["staleness"] = sum(ages.values()) / len(ages)
        too_old = dict.fromkeys(set(stale) - ages.keys(), f"fell over {pace.max_staleness} rounds behind")
        given_up = [Reply(client, why) for client, why in too_old.items()]
        self._asker.attendance.record(question.moment[1:], f"{self._task}, given up", given_up, question.disclosure)
        return replace(gathered, failures=too_old | gathered.failures, staleness=ages)

    def _rebased(self, reply: Reply, question: Question, number: int, pace: Pace, landing: Spool) -> Reply:
        """What the client changed in the model that it was given, discounted, and applied to today's model."""
        if reply.failure or not reply.update:
            return reply
        assert question.like
        path, terms = landing.path / reply.update, self._asker.terms(question, landing)
        value = codec.load(path)
        spool.check(path, reply.checksum)
        if number < self._count:
            then, now = (
                Differences(question.like, find_origin(arguments, question.like) if question.wrapping.relative else {})
                for arguments in (self._calls[number].arguments, question.arguments)
            )
            value = now.applied(then.of(value) * (1 + self._count - number) ** -pace.discount, flatten(value))
        try:
            vet(Result(value, reply.weight), terms)
        except Refused as refusal:
            return Reply(reply.client, str(refusal))
        if number < self._count:
            path.unlink()  # it may be a link to the coordinator's copy
            with writing(landing.path):
                if reply.checksum is not None:
                    return reply._replace(checksum=spool.put_checked(landing.path, reply.update, value))
                spool.put(landing.path, reply.update, value)
        return reply

    def _open(self, question: Question) -> Exchange:
        kept = Spool(self._asker.folder.journal.spools)
        with writing(kept.path):
            spool.put(kept.path, _CALL, question.arguments)
        self._asker.timeline.remember(f"{self._key}/{self._count}", kept)
        return self._exchange(kept, question.moment, self._asker.timeline.epoch, question.deadline, question.like)

    def _reopen(self, number: int, seed: int, place: list[int], epoch: str, deadline: float | None) -> Exchange:
        kept = self._asker.folder.journal.exchange(f"{self._key}/{number}")
        assert kept
        return self._exchange(kept, Moment(seed, *place), epoch, deadline, None)

    def _exchange(
        self, kept: Spool, moment: Moment, epoch: str, deadline: float | None, like: Layout | None
    ) -> Exchange:
        assert self._task
        terms = Terms(self._task, moment, 1, like, None, True, deadline, kept.path)
        return Exchange(terms, kept.read(_CALL), (), {}, 1, epoch)

    def _save(self) -> None:
        needed, rest = self._standing()
        for number in self._calls.keys() - set(needed):
            del self._calls[number]
            self._asker.timeline.remember(f"{self._key}/{number}", None)
        calls = [(n, call.terms.moment[1:], call.epoch, call.terms.deadline) for n, call in self._calls.items()]
        self._asker.timeline.note(self._key, {"task": self._task, "count": self._count, "calls": calls, **rest})
