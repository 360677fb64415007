"""What a chaos run has done and found, and the tables that show it."""

import threading
import time
from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Table

PROMISES = {
    1: "nothing acknowledged is lost",
    2: "same bits",
    3: "nothing is left running",
    4: "a malformed update is refused by name",
    5: "nothing calls home, is unpickled or gets in without a token",
    6: "success means right, and damage is named",
}


class Findings:
    """Any thread may add to them."""

    def __init__(self, folder):
        self.faults, self.jobs, self.checks = Counter(), Counter(), Counter()
        self.violations = []
        self._diary, self._began, self._lock = folder / "diary", time.monotonic(), threading.Lock()

    @property
    def seconds(self):
        return time.monotonic() - self._began

    def note(self, text, aloud=False):
        line = f"{time.strftime('%T')} {self.seconds:6.1f}  {text}"
        with self._diary.open("a") as file:
            print(line, file=file)
        if aloud:
            print(line, flush=True)

    def count(self, counter, key, amount=1):
        with self._lock:
            counter[key] += amount

    def checked(self, promise, what, amount=1):
        self.count(self.checks, (promise, what), amount)

    def violate(self, promise, text):
        if (promise, text) not in self.violations:
            self.violations.append((promise, text))
            self.note(f"VIOLATION of promise {promise}: {text}", aloud=True)

    def show(self):
        console = Console(markup=False, highlight=False, width=120)
        for headings, counter in (
            (("Fault", "Of"), self.faults),
            (("Job", "Outcome"), self.jobs),
            (("Promise", "Checked"), self.checks),
        ):
            table = Table(*headings, "Count", box=box.SIMPLE_HEAD)
            table.columns[-1].justify = "right"
            for key, count in sorted(counter.items()):
                table.add_row(*map(str, key), f"{count:,}")
            console.print(table)
        for promise, text in self.violations:
            print(f"promise {promise} ({PROMISES[promise]}): {text}")
        totals = f"{self.faults.total():,} faults, {self.jobs.total():,} jobs, {len(self.violations)} violations"
        print(f"{totals}, in {self.seconds / 60:.1f} minutes")
