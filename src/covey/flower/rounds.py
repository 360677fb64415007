"""The lines of metrics.jsonl, from what passes by: each round's means of the numbers that clients report."""

import json
import math
from collections import defaultdict

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from covey.federated.folder import RunFolder
from covey.federated.timeline import RESERVED

_WEIGHTS = ("num-examples", "num_examples")
_OLDER_METRICS = ("fitres.metrics", "evaluateres.metrics")  # which NumPyClient keeps in config records


def round_of(message: Message) -> int | None:
    """Flower's strategies put it in the config, and its older ones and its workflows in the group."""
    found = [record.get("server-round") for record in message.content.values() if isinstance(record, ConfigRecord)]
    group = message.metadata.group_id
    return next((round for round in found if type(round) is int), int(group) if group.isdecimal() else None)


class RoundLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._round = (0, 0)
        self._sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, round: tuple[int, int] | None, message_type: str, content: RecordDict) -> None:
        if not round or round < self._round:
            return
        if round > self._round:
            self.flush()
            self._round = round
        reported = [
            record for name, record in content.items() if isinstance(record, MetricRecord) or name in _OLDER_METRICS
        ]
        numbers = {name: x for record in reported for name, x in record.items() if isinstance(x, int | float)}
        weight = next((numbers.pop(name) for name in _WEIGHTS if name in numbers), 1)
        for name, number in numbers.items():
            if message_type.startswith("evaluate") and not name.startswith("eval"):
                name = f"eval_{name}"
            if abs(number) < 1e290 and 0 < weight < 1e15:
                sums = self._sums[f"train_{name}" if name in RESERVED else name]
                sums[0] += weight * number
                sums[1] += weight

    def flush(self) -> None:
        loop, round = self._round
        if round:
            means = {name: total / weight for name, (total, weight) in self._sums.items()}
            finite = {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
            self._folder.append_metrics(
                [json.dumps({"round": round, **({"loop": loop} if loop > 1 else {}), **finite})]
            )
        self._sums.clear()
