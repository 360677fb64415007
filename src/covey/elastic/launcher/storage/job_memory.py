"""What every launcher knows of the job, so that any of them can lead the next generation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from covey.elastic.launcher.storage.metrics_log import MetricsLog
from covey.elastic.launcher.storage.queues import ShardQueues
from covey.elastic.messages.peers import FinishedShards
from covey.protocol.training import TrainingRecord


@dataclass
class JobMemory:
    """One launcher's copy of the job's metrics, its record and its queues of shards."""

    metrics: MetricsLog
    record: TrainingRecord = field(default_factory=TrainingRecord)
    queues: ShardQueues = field(default_factory=ShardQueues)

    def merge(self, record: TrainingRecord | None, queues: Mapping[str, FinishedShards]) -> None:
        """Take in another copy: keep the later record, and count a shard as done if either copy does."""
        if record and record.is_later_than(self.record):
            self.record = record
        self.queues.merge(queues)
