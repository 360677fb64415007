"""Asynchronous exchanges: a round takes the first results to come back, and the other clients work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from covey.core.errors import UsageError
from covey.core.text import checks
from covey.core.values import codec
from covey.federated.aggregate import spool
from covey.federated.aggregate.differences import Differences, find_origin
from covey.federated.aggregate.gathered import Gathered
from covey.federated.aggregate.layout import Layout, flatten
from covey.federated.aggregate.reply import Reply
from covey.federated.aggregate.spool import Spool
from covey.federated.client import Result
from covey.federated.exchange.sending import CallSender, CohortCall
from covey.federated.fleet import Cohort, Exchange, ExchangeTerms, StreamRound
from covey.federated.journal.run_folder import writing
from covey.federated.position import RunPosition
from covey.federated.transforms.validation import Refused, vet

_CALL = "call"


@dataclass(frozen=True)
class StreamOptions:
    """The options that `run.stream` has beyond those of `run.gather`."""

    concurrency: int
    max_staleness: int
    discount: float

    def __post_init__(self) -> None:
        checks.whole_number("concurrency", self.concurrency, least=1)
        checks.whole_number("max_staleness", self.max_staleness, least=0)
        checks.number("discount", self.discount, least=0)


class Stream:
    """The asynchronous rounds of one loop. The fleet's `feed` brings the results, and this class combines them.

    Each round adds a call, and the calls that are still needed commit with it. A result's staleness is how many calls
    came after its own.
    """

    def __init__(self, sender: CallSender, seed: int) -> None:
        self._sender = sender
        self._key = f"stream/{sender.commits.loop}"
        saved = sender.commits.noted(self._key) or {"task": None, "count": 0, "calls": []}
        self._task: str | None = saved["task"]
        self._count: int = saved["count"]
        self._calls = {number: self._reopen(number, seed, *rest) for number, *rest in saved["calls"]}
        self.feed = sender.fleet.feed(sender, self._calls, saved)

    @staticmethod
    def is_under_way(sender: CallSender) -> bool:
        """Whether the current loop has committed a stream."""
        return bool(sender.commits.noted(f"stream/{sender.commits.loop}"))

    def gather(self, call: CohortCall, pool: Sequence[int], options: StreamOptions) -> Gathered:
        """Play one round. The size of the call's cohort says how many results make it."""
        if self._task not in (None, call.task):
            raise UsageError(f"a loop streams one task, and this one streams {self._task}")
        self._task, self._count = call.task, self._count + 1
        self._calls[self._count] = self._open(call)
        try:
            return self._gather(call, pool, options)
        finally:
            self._save()

    def _gather(self, call: CohortCall, pool: Sequence[int], options: StreamOptions) -> Gathered:
        stale = self.feed.give_up(before=self._count - options.max_staleness)
        landing = Spool(self._sender.folder.journal.spools)
        exchange = self._sender.exchange(call, landing)
        round = StreamRound(self._count, exchange, call.intake, pool, options.concurrency, options.max_staleness)
        replies, staleness = dict[int, Reply](), dict[int, int]()
        for reply, number in self.feed.arrivals(round):
            staleness[reply.client] = self._count - number
            replies[reply.client] = self._rebased(reply, call, number, options, landing)

        size = max(len(replies), len(call.cohort.members))
        call = replace(call, cohort=Cohort(list(range(size)), call.cohort.minimum))
        tally = self._sender.tally_of(call, list(replies.values()), landing)
        gathered = tally.gather(call.aggregate)
        self._sender.commits.accept(tally.versions)
        ages = {client: age for client, age in staleness.items() if client in tally.accepted}
        self._sender.commits.metrics["staleness"] = sum(ages.values()) / len(ages)
        too_old = dict.fromkeys(set(stale) - ages.keys(), f"fell over {options.max_staleness} rounds behind")
        given_up = [Reply(client, why) for client, why in too_old.items()]
        self._sender.timeline.record(call.position[1:], f"{self._task}, given up", given_up, call.disclosure)
        return replace(gathered, failures=too_old | gathered.failures, staleness=ages)

    def _rebased(self, reply: Reply, call: CohortCall, number: int, options: StreamOptions, landing: Spool) -> Reply:
        """What the client changed in the model that it was given, discounted, and applied to today's model."""
        if reply.failure or not reply.update:
            return reply
        assert call.like
        path, terms = landing.path / reply.update, self._sender.terms(call, landing)
        value = codec.load(path)
        spool.check(path, reply.checksum)
        if number < self._count:
            then, now = (
                Differences(call.like, find_origin(arguments, call.like) if call.chain.relative else {})
                for arguments in (self._calls[number].arguments, call.arguments)
            )
            value = now.applied(then.of(value) * (1 + self._count - number) ** -options.discount, flatten(value))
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

    def _open(self, call: CohortCall) -> Exchange:
        kept = Spool(self._sender.folder.journal.spools)
        with writing(kept.path):
            spool.put(kept.path, _CALL, call.arguments)
        self._sender.commits.remember(f"{self._key}/{self._count}", kept)
        return self._exchange(kept, call.position, self._sender.commits.commit_id, call.deadline, call.like)

    def _reopen(self, number: int, seed: int, place: list[int], commit_id: str, deadline: float | None) -> Exchange:
        kept = self._sender.folder.journal.exchange(f"{self._key}/{number}")
        assert kept
        return self._exchange(kept, RunPosition(seed, *place), commit_id, deadline, None)

    def _exchange(
        self, kept: Spool, position: RunPosition, commit_id: str, deadline: float | None, like: Layout | None
    ) -> Exchange:
        assert self._task
        terms = ExchangeTerms(self._task, position, 1, like, None, True, deadline, kept.path)
        return Exchange(terms, kept.read(_CALL), (), {}, 1, commit_id)

    def _save(self) -> None:
        needed, rest = self.feed.checkpoint()
        for number in self._calls.keys() - set(needed):
            del self._calls[number]
            self._sender.commits.remember(f"{self._key}/{number}", None)
        calls = [(n, call.terms.position[1:], call.commit_id, call.terms.deadline) for n, call in self._calls.items()]
        self._sender.commits.note(self._key, {"task": self._task, "count": self._count, "calls": calls, **rest})
