"""The plans of `elastic.parallelize` on disk, for `--resume`. While a job runs, they travel in its record.

checkpoints/plans.json   {"format": 2, "plans": [TEXT, ...], "failed": [NUMBER, ...], "checksum": ...}
"""

from contextlib import suppress
from pathlib import Path

from covey.elastic.launcher.storage import records
from covey.protocol.training import TrainingRecord

FORMAT = 2
FILE = "plans.json"


class PlanFile:
    """Keeps the record's plans beside the checkpoints. A file that cannot be used is ignored: they are made again."""

    def __init__(self, folder: Path, earlier: Path | None) -> None:
        self._folder, self._earlier = folder, earlier
        self._stored: tuple[list[str], list[int]] = ([], [])

    def load_into(self, record: TrainingRecord) -> None:
        """Give the stored plans to a record that has none."""
        for folder in filter(None, (self._folder, self._earlier)):
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
                if not record.plans:
                    stored = records.load(folder / FILE)
                    record.plans, record.failed_plans = [*map(str, stored["plans"])], [*map(int, stored["failed"])]

    def store(self, record: TrainingRecord) -> None:
        """Write the record's plans, if they have changed."""
        now = (list(record.plans), list(record.failed_plans))
        if now != self._stored:
            with suppress(OSError):  # the checkpoint that comes next says what is wrong with the disk
                records.store(self._folder / FILE, {"format": FORMAT, "plans": now[0], "failed": now[1]})
                self._stored = now
