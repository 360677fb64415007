"""Showing rounds as they commit: a bar on a terminal, plain lines anywhere else."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.core.console.terminal import RoundLines, read_round_line, say
from covey.federated.journal.participation import LeftOut, describe
from covey.federated.journal.summary import final_summary
from covey.protocol.states import METRICS, MODEL


class ProgressBar(RoundLines):
    """Draws a run's rounds as a bar on the terminal, with the time left and the latest metrics."""

    least_left = 1

    def __init__(self) -> None:
        from rich import console, progress, table

        super().__init__()
        self.display = progress.Progress(
            "round",
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=24),
            "{task.fields[left]}",  # Rich's own estimate forgets rounds that take more than 30 s
            progress.TextColumn("{task.description}", markup=False, table_column=table.Column(overflow="fold")),
            console=console.Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=5,
        )
        self._unfinished_line = ""

    def begin(self, done: int, total: int) -> None:
        super().begin(done, total)
        self._add(done, total)

    def show(self, done: int, total: int, summary: str, left: str) -> None:
        self.display.update(self._task, completed=done, total=total, description=summary, left=left)

    def relay(self, log: str) -> None:
        """Take a piece of a job's log. Its round lines move the bar, and the others are printed."""
        *lines, self._unfinished_line = (self._unfinished_line + log).split("\n")
        for line in lines:
            round = read_round_line(line)
            if not round:
                super().relay(f"{line}\n")
                continue
            if not self.display.tasks or round[0] == 1:  # of the next loop
                self._add(*round[:2])
            self.show(*round)

    def close(self) -> None:
        """Stop drawing, and print what is left of the log."""
        if self.display.tasks:
            self.display.stop()
        super().relay(self._unfinished_line)

    def _add(self, done: int, total: int) -> None:
        self._task = self.display.add_task("", total=total, completed=done, left="")
        self.display.start()


@contextmanager
def shown(redraw: bool = True) -> Iterator[RoundLines]:
    """Give a bar if standard error is a terminal and may be redrawn, or else plain lines."""
    if not (redraw and sys.stderr.isatty()):
        yield RoundLines()
        return
    bar = ProgressBar()
    try:
        yield bar
    finally:
        bar.close()


def print_result(out: Path, metrics: list[dict[str, Any]], left_out: Sequence[LeftOut]) -> None:
    """Print the last metrics of a run that has succeeded, and the path of its model or its metrics."""
    say_left_out(left_out)
    summary = final_summary(metrics)
    if summary:
        print(summary)
    print(out / (MODEL if (out / MODEL).exists() else METRICS))


def say_left_out(clients: Sequence[LeftOut]) -> None:
    """Name the clients that a run has gone without, if there are any."""
    if clients:
        say(f"left out: {describe(clients)}")
