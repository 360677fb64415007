"""Keeping jobs that have no coordinator in common off each other's accelerators."""

import socket
from collections.abc import Sequence


class AcceleratorLock:
    """Locks on accelerators.

    Each is a name in Linux's abstract socket space, which all users see and the kernel frees if we die.
    """

    def __init__(self) -> None:
        self.held: dict[str, socket.socket] = {}

    def take(self, count: int, among: Sequence[str]) -> bool:
        """Try to lock `count` of these: all or none, so that two jobs never wait for each other."""
        for gpu in among:
            if len(self.held) < count and gpu not in self.held:
                holder = socket.socket(socket.AF_UNIX)
                try:
                    holder.bind(f"\0covey-gpu-{gpu[:80]}")
                    self.held[gpu] = holder
                except OSError:
                    holder.close()
        if len(self.held) < count:
            self.release()
        return len(self.held) == count

    def release(self) -> None:
        """Unlock all that are held."""
        while self.held:
            self.held.popitem()[1].close()
