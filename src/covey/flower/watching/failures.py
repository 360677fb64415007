"""Decides whether enough clients have answered for a Flower app's result to count. Flower goes on whatever fails."""

from collections import defaultdict
from dataclasses import dataclass, field

from covey.core.errors import CoveyError, UsageError, counted
from covey.federated.exchange.sending import CallSender
from covey.federated.journal.participation import ONLY_METRICS, OUTSIDE_ROUNDS, check_sites
from covey.flower.messages.numbering import SETUP_TYPES
from covey.flower.messages.queue import QueuedMessage
from covey.flower.messages.records import category_of

ALLOWANCE = "min-clients under [tool.covey] in pyproject.toml"
_HOPELESS_ROUNDS = 20  # without one good reply, after which an app that runs until it converges is stopped


@dataclass
class _Replies:
    """The outcomes of all messages of one type."""

    good: set[int] = field(default_factory=set)  # clients
    failed: set[int] = field(default_factory=set)  # clients that answered with a failure, as against not at all
    failures: int = 0
    rounds: set[int] = field(default_factory=set)  # in which it failed
    last: str = ""  # the latest failure, with its client's name


class FailureCounter:
    """Counts good and failed replies, for the run's list of clients left out and to tell when nothing works."""

    def __init__(self, sender: CallSender, min_clients: int | None) -> None:
        self._participation, self._names = sender.participation, sender.fleet.names
        if min_clients and min_clients > len(self._names):
            raise UsageError(f"{ALLOWANCE} is {min_clients}, but the run has {counted(len(self._names), 'client')}")
        self._journal, self._min_clients = sender.folder.journal, min_clients
        self.are_allowed = min_clients is not None  # the app has said that it can do without some clients
        self._replies: defaultdict[str, _Replies] = defaultdict(_Replies)  # by type of message

    def count(self, message: QueuedMessage, failure: str | None, is_answered: bool = True) -> None:
        """Count one message's outcome. `failure` is None for a good reply."""
        kind, client = message.metadata.message_type, message.client
        replies = self._replies[kind]
        if failure:
            replies.failures += 1
            replies.rounds.add(message.round.order)
            replies.last = f"{self._names[client]} {failure}"
            if is_answered:
                replies.failed.add(client)
            self.leave_out(message, failure)
        elif client not in replies.good:
            replies.good.add(client)
            self._participation.count([client], {}, task=_task_of(kind))

    def leave_out(self, message: QueuedMessage, reason: str) -> None:
        """Record the message's client as left out of the run's participation, for this reason."""
        task = _task_of(message.metadata.message_type)
        self._participation.count([], {message.client: reason}, task=task, excused=self.are_allowed)

    def of_training(self, least_rounds: int = _HOPELESS_ROUNDS) -> CoveyError | None:
        """Return the error to stop with if training has only failed, for `least_rounds` rounds or more."""
        for kind, replies in list(self._replies.items()):
            if category_of(kind) == "train" and not replies.good and len(replies.rounds) >= least_rounds:
                return _all_failed(kind, replies)
        return None

    def check(self, has_skipped_every_round: bool) -> None:
        """Once the ServerApp has returned, raise if one of its steps never worked, or too few clients took part."""
        error = self.of_training(least_rounds=1)
        if error:
            raise error
        nothing_works = not any(replies.good for replies in self._replies.values())
        for kind, replies in self._replies.items():
            # A query may be a probe, which some clients are expected to fail at or to leave unanswered.
            is_step = category_of(kind) == "evaluate" or len(replies.failed) == len(self._names)
            if (is_step or nothing_works) and not replies.good:
                raise _all_failed(kind, replies)
        steps = {kind: replies for kind, replies in self._replies.items() if kind not in SETUP_TYPES}
        training = [replies for kind, replies in steps.items() if category_of(kind) == "train"]
        last = next((one.last for one in training if one.failures), None)
        if has_skipped_every_round and last:
            raise CoveyError(
                f"the Flower app's strategy has aggregated no round, since clients failed. The last time, {last}"
            )
        heard = set[int]().union(*(replies.good for replies in training or steps.values()))
        if self._min_clients and len(heard) < self._min_clients:
            raise CoveyError(
                f"only {counted(len(heard), 'client')} had a part in the run, and {ALLOWANCE} is {self._min_clients}"
            )
        check_sites(self._journal, ALLOWANCE)


def _task_of(message_type: str) -> str:
    """The task to count a message under. A client that only evaluates, or gives the first model, has not trained."""
    if message_type in SETUP_TYPES:
        return OUTSIDE_ROUNDS
    return "train" if category_of(message_type) == "train" else ONLY_METRICS


def _all_failed(kind: str, replies: _Replies) -> CoveyError:
    return CoveyError(
        f"every client failed at every {kind!r} message of the Flower app, {replies.failures:,} in all. "
        f"The last time, {replies.last}"
    )
