"""Masking secrets in all that this process and its children write to standard output and standard error.

The output passes through a process of its own. So it holds no lock of ours, and delivers our last words if we crash.
"""

import codecs
import json
import os
import select
import signal
import socket
import sys
import termios
import tty
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from covey.core.process.keeper import STOP_SIGNALS, USER_SIGNALS
from covey.core.process.supervisor import ProcessTree, python_command
from covey.core.secrets import masking
from covey.core.secrets.redaction import Redactor
from covey.core.storage import logfile

_READ_BYTES = 1 << 20
_LAST_READS = 100  # enough for all that a channel holds, while some daemon may go on writing to it
_GRACE_SECONDS = 3600.0  # a pager may be slow to take the last of it


@contextmanager
def masked_output(secrets: Collection[str]) -> Iterator[None]:
    """Mask these secrets in the output while the block lasts, and in Covey's messages from now on.

    Where the output is a terminal, programs still find one. With no secrets, it is left as it is.
    """
    masking.set_secrets(secrets)
    if not Redactor(secrets):
        yield
        return
    _flush()
    with ExitStack() as stack:
        # Streams that end up in one place share a channel, which keeps their order.
        groups = [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]
        channels = [_channel_to(group[0]) for group in groups]
        outlets = {outlet: group[0] for (outlet, _), group in zip(channels, groups, strict=True)}
        stack.enter_context(_relay(secrets, outlets))
        for (outlet, inlet), group in zip(channels, groups, strict=True):
            for fd in group:
                original = os.dup(fd)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, fd)
                os.dup2(inlet, fd)
            os.close(inlet)
            os.close(outlet)
        stack.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _channel_to(fd: int) -> tuple[int, int]:
    """The ends to read from and to write to."""
    if not os.isatty(fd):
        return os.pipe()
    outlet, inlet = os.openpty()
    tty.setraw(inlet)  # the real terminal translates the line ends
    termios.tcsetwinsize(inlet, termios.tcgetwinsize(fd))
    return outlet, inlet


@contextmanager
def _relay(secrets: Collection[str], outlets: dict[int, int]) -> Iterator[None]:
    """It is ready once it ignores the signals that would make it lose output."""
    ours, theirs = socket.socketpair()
    command = [*python_command(__name__), str(theirs.fileno())]
    with ours, ProcessTree(command, pass_fds=[theirs.fileno(), *outlets], grace=_GRACE_SECONDS, in_charge=True):
        theirs.close()
        ours.sendall(json.dumps({"secrets": list(secrets), "outlets": list(outlets.items())}).encode() + b"\n")
        ours.recv(1)
        try:
            yield
        finally:
            with suppress(OSError):
                ours.sendall(b"\n")


class _Stream:
    """One channel's way to where the output was meant to go."""

    def __init__(self, outlet: int, target: int, secrets: list[str]) -> None:
        self._outlet, self._redactor = outlet, Redactor(secrets)
        self._target = (sys.stdout if target == 1 else sys.stderr).buffer
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def fileno(self) -> int:
        return self._outlet

    def pass_on(self) -> bool:
        """Pass on what has been written. Return whether more may come."""
        data = b""
        with suppress(OSError):  # which is how a terminal says that it has no writers left
            data = os.read(self._outlet, _READ_BYTES)
        self._write(data)
        if data and self._target.isatty():  # its window may have been resized
            termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(self._target.fileno()))
        return bool(data)

    def finish(self) -> None:
        """Pass on what is there already, and what was held back."""
        for _ in range(_LAST_READS):
            if not (select.select([self], [], [], 0)[0] and self.pass_on()):
                break
        self._write(b"")

    def _write(self, data: bytes) -> None:
        """No data is the end of the stream."""
        text = self._redactor.piece(self._decoder.decode(data, not data), last=not data)
        self._target.write(text.encode(errors="surrogateescape"))
        self._target.flush()


def main() -> None:
    """Relay until nobody can write any more, or until the owner says that it has done."""
    for number in (*STOP_SIGNALS, *USER_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logfile.guard_output()
    owner = socket.socket(fileno=int(sys.argv[-1]))
    order = json.loads(owner.makefile("rb").readline())
    owner.sendall(b"\n")
    streams = [_Stream(outlet, target, order["secrets"]) for outlet, target in order["outlets"]]
    owners: list[Any] = [owner]
    while streams:
        readable = select.select([*streams, *owners], [], [])[0]
        if owner in readable and owner.recv(1):
            break
        owners = [] if owner in readable else owners  # it has died, and its children may have more to say
        streams = [stream for stream in streams if stream not in readable or stream.pass_on()]
    for stream in streams:
        stream.finish()
