"""Builds metrics.jsonl and timeline.jsonl from the messages and replies. Metrics are means of what clients report."""

import json
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from flwr.app import Error, MetricRecord, RecordDict
from flwr.common import Code

from covey.federated.aggregate.gathered import mean_metrics
from covey.federated.aggregate.reply import Reply
from covey.federated.exchange.sending import CallSender
from covey.federated.journal.commits import RESERVED
from covey.federated.journal.timeline import Disclosure
from covey.flower.messages.numbering import SETUP_TYPES, NumberedRound
from covey.flower.messages.queue import QueuedMessage
from covey.flower.messages.records import category_of
from covey.flower.messages.screening import WEIGHTS
from covey.flower.watching.failures import FailureCounter
from covey.flower.watching.metrics_file import MetricsFile
from covey.flower.watching.model import GlobalModel

_SECURE = "secaggplus_configs"  # a record in each of that protocol's messages
_MASKED = "masked_params"  # in that record, at the one stage in which a client trains
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")  # which NumPyClient keeps in config records
_LEGACY_STATUSES = {"fitres.status", "evaluateres.status", "getparametersres.status", "getpropertiesres.status"}
_OPTIONAL = (Code.EVALUATE_NOT_IMPLEMENTED, Code.GET_PARAMETERS_NOT_IMPLEMENTED, Code.GET_PROPERTIES_NOT_IMPLEMENTED)


@dataclass
class _Line:
    """A round that has not been written yet. All but `scores` are by type of message."""

    round: NumberedRound
    awaited: Counter[str] = field(default_factory=Counter)
    heard: defaultdict[str, dict[int, Reply]] = field(default_factory=lambda: defaultdict(dict))  # and by client
    reported: defaultdict[str, list[Reply]] = field(default_factory=lambda: defaultdict(list))
    scores: dict[str, float] = field(default_factory=dict)  # of the ServerApp's own evaluation


class RoundLog:
    """Collects messages and replies from any thread, and writes each round once the next is under way.

    Only then is a round known to be over. Until then the journal has a draft of its line, for a run that is killed.
    """

    def __init__(self, sender: CallSender, failures: FailureCounter, model: GlobalModel) -> None:
        self._timeline, self._round_ended = sender.timeline, sender.commits.round_ended
        self._file = MetricsFile(sender.folder, sender.commits)
        self._failures, self._model = failures, model
        self._lock = threading.RLock()
        self._lines: deque[_Line] = deque()
        self._awaited: dict[str, QueuedMessage] = {}
        self._over: list[str] = []  # the lines of rounds that are over
        self._has_news = False
        self._secure: set[str] = set()  # the types that have carried SecAgg+

    @property
    def is_all_answered(self) -> bool:
        """Whether every message so far has been answered, has failed or has been given up."""
        return not self._awaited

    def sent(self, messages: Iterable[QueuedMessage]) -> None:
        """Note the messages that the ServerApp has sent."""
        with self._lock:
            for message in messages:
                self._awaited[message.metadata.message_id] = message
                self._line_of(message.round).awaited[message.metadata.message_type] += 1

    def scored(self, round: NumberedRound, scores: Mapping[str, Any]) -> None:
        """Add the scores from the ServerApp's own evaluation of the global model to a round."""
        numbers = {f"server_{name}": float(score) for name, score in scores.items() if isinstance(score, Real)}
        with self._lock:
            self._line_of(round).scores |= numbers
            self._has_news = True

    def add(
        self, message: QueuedMessage, reply: Reply, content: RecordDict | Error | None, is_optional: bool = False
    ) -> None:
        """Record a message's outcome. `content` is None if its time ran out, and `is_optional` excuses an error."""
        kind = message.metadata.message_type
        with self._lock:
            if self._awaited.pop(message.metadata.message_id, None) is None:
                return
            line = self._line_of(message.round)  # a straggler counts in the round that is open when it comes
            line.awaited[kind] -= line.round is message.round
            self._has_news = True
            status = _legacy_status(content)
            if is_optional or status in _OPTIONAL:
                return
            failure = reply.failure or _failure_in(content, status)
            _merge_reply(line.heard[kind], Reply(reply.client, failure, seconds=reply.seconds))
            if failure:
                self._failures.count(message, failure, is_answered=content is not None)
            elif isinstance(content, RecordDict):
                self._accept(line, message, content)

    def give_up(self, messages: Iterable[QueuedMessage], reason: str) -> None:
        """Record those of these messages that are unanswered as failed, since the ServerApp has stopped waiting."""
        for message in messages:
            self.add(message, Reply(message.client, reason), None)

    def write_finished(self) -> None:
        """Write the rounds that are over. Only the thread that has the journal may call it."""
        with self._lock:
            lines = self._lines
            while len(lines) > 1 and (lines[1].heard or not lines[0].awaited.total()):
                self._close(lines.popleft())
            if self._file.lacks(self._over) or (self._has_news and not self._awaited):
                self._write(is_last=False)

    def write_rest(self, has_returned: bool) -> None:
        """Write the remaining rounds at the end of a run. If it was cut short, steps that lack replies are left out."""
        with self._lock:
            for message in self._awaited.values() if has_returned else ():
                if message.round is not self._lines[-1].round:
                    self._failures.leave_out(message, "had not answered when the app ended")
            self._awaited.clear()
            while self._lines:
                line = self._lines.popleft()
                for kind in () if has_returned else +line.awaited:
                    line.heard.pop(kind, None)
                    line.reported.pop(kind, None)
                self._close(line)
            self._write(is_last=True)

    def _line_of(self, round: NumberedRound) -> _Line:
        if not self._lines or round.order > self._lines[-1].round.order:
            self._lines.append(_Line(round))
        return next(line for line in self._lines if line.round.order >= round.order)

    def _accept(self, line: _Line, message: QueuedMessage, content: RecordDict) -> None:
        kind = message.metadata.message_type
        if _SECURE in content:
            self._secure.add(kind)
            if _MASKED not in content[_SECURE]:  # it has only helped with the keys
                return
        self._failures.count(message, None)
        if category_of(kind) == "train" or (category_of(kind) == "query" and content.array_records):
            self._model.trained()
        records = [one for name, one in content.items() if isinstance(one, MetricRecord) or name in _LEGACY_METRICS]
        numbers = {name: x for record in records for name, x in record.items() if isinstance(x, int | float)}
        weight = next((numbers.pop(name) for name in WEIGHTS if name in numbers), 1)
        if 0 < weight < 1e15:
            metrics = {_logged_as(name, kind): number for name, number in numbers.items()}
            line.reported[kind].append(Reply(0, weight=weight, metrics=metrics))

    def _close(self, line: _Line) -> None:
        self._over += _text_of(line)
        for call, (kind, heard) in enumerate(line.heard.items()):
            disclosure = Disclosure.FAILURES if kind in self._secure else Disclosure.EVERYTHING
            self._timeline.record((line.round.loop, line.round.number or 0, call), kind, heard.values(), disclosure)

    def _write(self, is_last: bool) -> None:
        has_ended_round = self._file.lacks(self._over)
        drafts = [text for line in self._lines if not line.awaited.total() for text in _text_of(line)]
        self._file.write(self._over, drafts, is_last)
        self._has_news = False
        if has_ended_round:
            self._round_ended()


def _text_of(line: _Line) -> list[str]:
    """The line of metrics.jsonl, or none for a round in which clients have only got ready."""
    loop, number = line.round.loop, line.round.number
    means = mean_metrics(reply for replies in line.reported.values() for reply in replies)
    metrics = {name: mean for name, mean in means.items() if not math.isnan(mean)} | line.scores
    if not (metrics or (number is not None and line.heard.keys() - SETUP_TYPES)):
        return []
    finite = {name: mean if math.isfinite(mean) else None for name, mean in metrics.items()}
    return [json.dumps({"round": number, **({"loop": loop} if loop > 1 else {}), **finite})]


def _merge_reply(heard: dict[int, Reply], reply: Reply) -> None:
    """Add a reply to the client's earlier ones: a workflow may send a client several messages in a round."""
    earlier = heard.get(reply.client)
    if earlier:
        seconds = (earlier.seconds or 0) + (reply.seconds or 0) or None
        reply = reply._replace(failure=earlier.failure or reply.failure, seconds=seconds)
    heard[reply.client] = reply


def _legacy_status(content: RecordDict | Error | None) -> Code:
    """Clients of the legacy API tell of a failure inside an ordinary reply."""
    if isinstance(content, RecordDict):
        for name in _LEGACY_STATUSES.intersection(content):
            return next((code for code in Code if code.value == content[name].get("code")), Code.OK)
    return Code.OK


def _failure_in(content: RecordDict | Error | None, status: Code) -> str | None:
    if isinstance(content, Error):
        return f"sent an error: {content.reason}"
    return None if status is Code.OK else f"sent the status {status.name}"


def _logged_as(name: str, message_type: str) -> str:
    if message_type.startswith("evaluate") and not name.startswith("eval"):
        return f"eval_{name}"
    return f"train_{name}" if name in RESERVED else name
