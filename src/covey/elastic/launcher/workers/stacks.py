"""Asking a worker where it is. Its faulthandler answers from a signal's handler, even if the worker hangs in C."""

import asyncio
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from covey.core.console.tracebacks import is_ours
from covey.elastic.launcher.workers.fork_server import ForkedProcess
from covey.elastic.launcher.workers.worker import ALL_STACKS_SIGNAL, MAIN_STACK_SIGNAL

_LOOK_SECONDS, _ANSWER_SECONDS = 0.05, 1.0
_MOST_BYTES = 64 << 10
_MOST_KEPT_BYTES = 1 << 20  # of earlier answers, which stay in memory


async def stack_of(fork: ForkedProcess, *, wakes: bool = False, all_threads: bool = False) -> str:
    """Return where a worker's main thread is in the user's code, or why that is unknown.

    One that is frozen answers only if this `wakes` it. Asking for `all_threads` may crash it.
    """
    if fork.has_exited:
        return "  (it has exited)"
    if is_frozen(fork) and not wakes:
        return "  (it is frozen, as by SIGSTOP)"
    if not _has_handler(fork):
        return "  (it is starting, is ending, or runs another program)"
    with os.fdopen(os.dup(fork.stacks), "rb") as file:  # since the fork may be ended meanwhile
        fd, give_up = file.fileno(), time.monotonic() + _ANSWER_SECONDS
        if os.fstat(fd).st_size > _MOST_KEPT_BYTES:
            os.ftruncate(fd, 0)
            os.lseek(fd, 0, os.SEEK_SET)  # which the worker's descriptor shares
        start, before, dump = os.fstat(fd).st_size, None, b""
        fork.signal(ALL_STACKS_SIGNAL if all_threads else MAIN_STACK_SIGNAL, *([signal.SIGCONT] if wakes else []))
        while (not dump or dump != before) and time.monotonic() < give_up:
            await asyncio.sleep(_LOOK_SECONDS)
            before, dump = dump, os.pread(fd, _MOST_BYTES, start)
    return _users_frames(dump.decode(errors="replace")) or "  (no answer)"


def is_frozen(fork: ForkedProcess) -> bool:
    """Whether a worker is stopped, as by SIGSTOP."""
    with suppress(psutil.Error):
        return bool(fork.process and not fork.has_exited and fork.process.status() == psutil.STATUS_STOPPED)
    return False


def _has_handler(fork: ForkedProcess) -> bool:
    """The signal would kill a script that has replaced itself with another program."""
    with suppress(OSError):
        status = Path(f"/proc/{fork.process.pid}/status").read_bytes() if fork.process else b""
        caught = re.search(rb"^SigCgt:\s*([0-9a-f]+)", status, re.MULTILINE)
        return bool(caught and int(caught[1], 16) >> (MAIN_STACK_SIGNAL - 1) & 1)
    return False


def _users_frames(dump: str) -> str:
    """faulthandler's text, without our frames and the threads that have no others."""
    threads = [
        [line for line in thread.splitlines() if not is_ours(line.strip().removeprefix('File "'))]
        for thread in dump.strip().split("\n\n")
    ]
    own = [thread for thread in threads if any("File" in line and "threading.py" not in line for line in thread)]
    return "\n".join(f"  {line}" for thread in own for line in thread)
