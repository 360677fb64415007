"""The lines of metrics.jsonl and timeline.jsonl, from what passes by. The metrics are means of what clients report."""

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

from covey.federated.asking import Asker
from covey.federated.attendance import Disclosure
from covey.federated.fleet import Reply
from covey.federated.tally import mean_metrics
from covey.federated.timeline import RESERVED
from covey.flower.failures import Failures
from covey.flower.metrics_file import MetricsFile
from covey.flower.model import GlobalModel
from covey.flower.numbering import GETTING_READY, Round
from covey.flower.post import Letter
from covey.flower.records import category_of
from covey.flower.screening import WEIGHTS

_SECURE = "secaggplus_configs"  # a record in each of that protocol's messages
_MASKED = "masked_params"  # in that record, at the one stage in which a client trains
_OLDER_METRICS = ("fitres.metrics", "evaluateres.metrics")  # which NumPyClient keeps in config records
_OLDER_STATUSES = {"fitres.status", "evaluateres.status", "getparametersres.status", "getpropertiesres.status"}
_OPTIONAL = (Code.EVALUATE_NOT_IMPLEMENTED, Code.GET_PARAMETERS_NOT_IMPLEMENTED, Code.GET_PROPERTIES_NOT_IMPLEMENTED)


@dataclass
class _Line:
    """A round that has not been written yet. All but `scores` are by type of message."""

    round: Round
    awaited: Counter[str] = field(default_factory=Counter)
    heard: defaultdict[str, dict[int, Reply]] = field(default_factory=lambda: defaultdict(dict))  # and by client
    reported: defaultdict[str, list[Reply]] = field(default_factory=lambda: defaultdict(list))
    scores: dict[str, float] = field(default_factory=dict)  # of the ServerApp's own evaluation


class RoundLog:
    """Is told of messages and replies, on any thread, and writes each round once the next is under way.

    Only then is a round known to be over. Until then the journal has a draft of its line, for a run that is killed.
    """

    def __init__(self, asker: Asker, failures: Failures, model: GlobalModel) -> None:
        self._attendance, self._round_ended = asker.attendance, asker.timeline.round_ended
        self._file = MetricsFile(asker.folder, asker.timeline)
        self._failures, self._model = failures, model
        self._lock = threading.RLock()
        self._lines: deque[_Line] = deque()
        self._awaited: dict[str, Letter] = {}
        self._over: list[str] = []  # the lines of rounds that are over
        self._has_news = False
        self._secure: set[str] = set()  # the types that have carried SecAgg+

    @property
    def is_all_answered(self) -> bool:
        """Whether something has come of every message so far."""
        return not self._awaited

    def sent(self, letters: Iterable[Letter]) -> None:
        """The ServerApp has sent these."""
        with self._lock:
            for letter in letters:
                self._awaited[letter.metadata.message_id] = letter
                self._line_of(letter.round).awaited[letter.metadata.message_type] += 1

    def scored(self, round: Round, scores: Mapping[str, Any]) -> None:
        """The ServerApp has evaluated the global model by itself."""
        numbers = {f"server_{name}": float(score) for name, score in scores.items() if isinstance(score, Real)}
        with self._lock:
            self._line_of(round).scores |= numbers
            self._has_news = True

    def add(self, letter: Letter, reply: Reply, content: RecordDict | Error | None, is_optional: bool = False) -> None:
        """What has come of a message: no `content` if its time ran out. `is_optional` excuses an error."""
        kind = letter.metadata.message_type
        with self._lock:
            if self._awaited.pop(letter.metadata.message_id, None) is None:
                return
            line = self._line_of(letter.round)  # a straggler counts in the round that is open when it comes
            line.awaited[kind] -= line.round is letter.round
            self._has_news = True
            status = _older_status(content)
            if is_optional or status in _OPTIONAL:
                return
            failure = reply.failure or _failure_in(content, status)
            _attend(line.heard[kind], Reply(reply.client, failure, seconds=reply.seconds))
            if failure:
                self._failures.count(letter, failure, is_answered=content is not None)
            elif isinstance(content, RecordDict):
                self._accept(line, letter, content)

    def give_up(self, letters: Iterable[Letter], reason: str) -> None:
        """The ServerApp no longer waits for those of these that are unanswered."""
        for letter in letters:
            self.add(letter, Reply(letter.client, reason), None)

    def write_finished(self) -> None:
        """Write the rounds that are over. Only the thread that has the journal may call it."""
        with self._lock:
            lines = self._lines
            while len(lines) > 1 and (lines[1].heard or not lines[0].awaited.total()):
                self._close(lines.popleft())
            if self._file.lacks(self._over) or (self._has_news and not self._awaited):
                self._write(is_last=False)

    def write_rest(self, has_returned: bool) -> None:
        """The run is over. Of one that was cut short, a step whose replies are not all there is left out."""
        with self._lock:
            for letter in self._awaited.values() if has_returned else ():
                if letter.round is not self._lines[-1].round:
                    self._failures.leave_out(letter, "had not answered when the app ended")
            self._awaited.clear()
            while self._lines:
                line = self._lines.popleft()
                for kind in () if has_returned else +line.awaited:
                    line.heard.pop(kind, None)
                    line.reported.pop(kind, None)
                self._close(line)
            self._write(is_last=True)

    def _line_of(self, round: Round) -> _Line:
        if not self._lines or round.order > self._lines[-1].round.order:
            self._lines.append(_Line(round))
        return next(line for line in self._lines if line.round.order >= round.order)

    def _accept(self, line: _Line, letter: Letter, content: RecordDict) -> None:
        kind = letter.metadata.message_type
        if _SECURE in content:
            self._secure.add(kind)
            if _MASKED not in content[_SECURE]:  # it has only helped with the keys
                return
        self._failures.count(letter, None)
        if category_of(kind) == "train" or (category_of(kind) == "query" and content.array_records):
            self._model.trained()
        records = [one for name, one in content.items() if isinstance(one, MetricRecord) or name in _OLDER_METRICS]
        numbers = {name: x for record in records for name, x in record.items() if isinstance(x, int | float)}
        weight = next((numbers.pop(name) for name in WEIGHTS if name in numbers), 1)
        if 0 < weight < 1e15:
            metrics = {_logged_as(name, kind): number for name, number in numbers.items()}
            line.reported[kind].append(Reply(0, weight=weight, metrics=metrics))

    def _close(self, line: _Line) -> None:
        self._over += _text_of(line)
        for call, (kind, heard) in enumerate(line.heard.items()):
            disclosure = Disclosure.FAILURES if kind in self._secure else Disclosure.EVERYTHING
            self._attendance.record((line.round.loop, line.round.number or 0, call), kind, heard.values(), disclosure)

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
    if not (metrics or (number is not None and line.heard.keys() - GETTING_READY)):
        return []
    finite = {name: mean if math.isfinite(mean) else None for name, mean in metrics.items()}
    return [json.dumps({"round": number, **({"loop": loop} if loop > 1 else {}), **finite})]


def _attend(heard: dict[int, Reply], reply: Reply) -> None:
    """A workflow may send a client several messages in a round."""
    if earlier := heard.get(reply.client):
        seconds = (earlier.seconds or 0) + (reply.seconds or 0) or None
        reply = reply._replace(failure=earlier.failure or reply.failure, seconds=seconds)
    heard[reply.client] = reply


def _older_status(content: RecordDict | Error | None) -> Code:
    """Clients of the older API tell of a failure inside an ordinary reply."""
    if isinstance(content, RecordDict):
        for name in _OLDER_STATUSES.intersection(content):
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
