"""Saying why a replica has ended."""

import os
import re
import signal
from pathlib import Path

from covey.core.console.terminal import clipped
from covey.core.process.memory_limit import NO_MEMORY, MemoryLimit
from covey.core.process.supervisor import describe_exit
from covey.core.text.units import show_size
from covey.protocol.states import OUT_OF_MEMORY, ExitCause

_LINES_SHOWN = 10
_EXCEPTION = re.compile(r"Traceback \(most recent call last\):$|^(Syntax|Indentation|Tab)Error: ", re.MULTILINE)
_NOT_FOUND = re.compile(r"No such file|FileNotFoundError|not found|does not exist|[Cc]annot find|MissingConfig")
_PATH = re.compile(r"""'([^'\n]{1,1000})'|"([^"\n]{1,1000})"|([^\s'":]{1,1000}\.\w{1,12})\b""")


def unsent_file(tail: str, working_folder: Path) -> str | None:
    """A hint for a failure whose last lines miss a file that would lie in the job's working folder, or None."""
    last = [line[-2000:] for line in tail.splitlines()[-_LINES_SHOWN:] if _NOT_FOUND.search(line)]
    for match in reversed(list(_PATH.finditer(last[-1] if last else ""))):
        path = working_folder / (match[1] or match[2] or match[3])
        is_inside = path.is_relative_to(working_folder) and path.suffix
        if is_inside and not os.path.lexists(path):
            name = path.relative_to(working_folder)
            return f"{name} was not sent with the job; if it is yours, send it with --include, or in an --input"
    return None


def diagnose(status: int, gauge: MemoryLimit, memory: int | None, tail: str, note: str) -> tuple[ExitCause, str]:
    """The cause of a program's exit, and words that follow the replica's name.

    `note` is what the program has left in its failure file.
    """
    if status == 0:
        return ExitCause.FINISHED, "has finished"
    if gauge.has_killed or (status in (-signal.SIGKILL, 128 + signal.SIGKILL) and gauge.kernel_has_killed()):
        how = f"it has asked for {show_size(memory)}" if memory else "the kernel killed it"
        return ExitCause.MEMORY, f"{OUT_OF_MEMORY}: {how}"
    lines = "\n".join([line for line in tail.splitlines() if line.strip()][-_LINES_SHOWN:])
    words = f":\n{clipped(note or lines, 1800)}" if note or lines else ""
    if status < 0:
        return ExitCause.SIGNAL, f"{describe_exit(status)}{words}"
    if NO_MEMORY.search(lines):
        return ExitCause.MEMORY, f"{OUT_OF_MEMORY}{words}"
    if status == 1 and _EXCEPTION.search(tail):
        return ExitCause.EXCEPTION, f"failed with an exception{words}"
    return ExitCause.EXIT, f"{describe_exit(status)}{words}"
