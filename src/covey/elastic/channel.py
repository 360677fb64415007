"""Messages and open files between two processes on one machine."""

import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress

from covey.core.console.terminal import say
from covey.elastic.messages.codec import M, MalformedMessage, Message, decode, encode

_MAX_BYTES = 64 << 10
_MAX_FILES = 8


class Channel:
    """One end of a socket pair, which carries whole messages and the descriptors of open files."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)  # whatever default timeout the script sets
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple["Channel", int]:
        """Make a channel. Return our end, and a descriptor of the other to pass on and then close."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        """Return the descriptor to wait on."""
        return self._socket.fileno()

    def send(self, message: Message, files: Sequence[int] = ()) -> None:
        """Send a message, with copies of some open files. A peer that has died shows only in `receive`."""
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [encode(message)], files)

    def is_readable(self) -> bool:
        """Whether `receive` would return at once."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def receive(self, expected: type[M]) -> tuple[M | None, list[int]]:
        """Wait for a message and its files. The message is None once the peer is gone, or has sent a malformed one."""
        try:
            data, files, _, _ = socket.recv_fds(self._socket, _MAX_BYTES, _MAX_FILES)
        except ConnectionResetError:  # it has left something unread; what it had sent comes next
            return self.receive(expected)
        for fd in files:
            os.set_inheritable(fd, False)
        try:
            return decode(data, expected) if data else None, files
        except MalformedMessage as error:
            say(f"covey: the connection between the launcher and one of its processes is closed, since {error}")
            self._socket.shutdown(socket.SHUT_RDWR)  # or the peer might wait for an answer for ever
            for fd in files:
                os.close(fd)
            return None, []

    def close(self) -> None:
        """Close this end. The peer's `receive` then returns None."""
        self._socket.close()
