"""Calling another program for its answer."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from covey.core import linux
from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError
from covey.core.process.supervisor import ProcessTree, describe_exit


class ToolResult(NamedTuple):
    """A program's exit status and output."""

    status: int
    text: str  # of both its streams

    @property
    def cause(self) -> str:
        """The line that best says why it has failed."""
        return cause_in(self.text, self.status)


def call(
    argv: Sequence[str],
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    cleanup: Sequence[str] = (),
) -> ToolResult:
    """Run a program to its end. Raises `CoveyError` if it takes longer than `timeout`."""
    with memory_output() as said:
        with ProcessTree(argv, env=env, cwd=cwd, output=said.fileno(), cleanup=cleanup) as tree:
            status, text = tree.poll(timeout), text_of(said)
        if status is None:
            raise CoveyError(f"it gave no answer in {timeout:.0f} s")
        return ToolResult(status, text)


def ask(*argv: str) -> str:
    """The output of a program that should answer at once. Raises `CoveyError` if it fails, or takes a minute."""
    answer = call(argv, timeout=60)
    if answer.status:
        raise CoveyError(answer.cause)
    return answer.text


def memory_output() -> IO[bytes]:
    """A file for a program's output. It is in memory, so that a full disk cannot swallow the message about itself."""
    return os.fdopen(linux.memory_file("output"), "rb")


def text_of(output: IO[bytes]) -> str:
    """All that has been written to a file, as text."""
    return os.pread(output.fileno(), os.fstat(output.fileno()).st_size, 0).decode(errors="replace")


def json_in(said: str) -> Any:
    """The first JSON object that begins a line, from among a program's warnings. Raises ValueError if there is none."""
    return json.JSONDecoder().raw_decode(said, f"\n{said}".index("\n{"))[0]


def last_lines(text: str, count: int = 15) -> str:
    """The end of a text, short enough for a message."""
    return clipped("\n".join(text.strip().splitlines()[-count:]), 8192)


def cause_in(said: str, status: int) -> str:
    """The last line of a failed program's output that is not a hint on usage, or else how it has exited."""
    lines = [line.strip() for line in said.splitlines() if line.strip() and not line.startswith(("{", "See ", "Run "))]
    return lines[-1] if lines else f"it {describe_exit(status)}"
