"""Commands that run one after another on one thread, and that any other thread can stop."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from covey.core import clock
from covey.core.errors import CoveyError
from covey.core.process.supervisor import GRACE_SECONDS, ProcessTree, signal_command

_WATCH_SECONDS = 0.25


class Stopped(CoveyError):
    """`CommandRunner.stop` was called before the work could start."""

    def __init__(self) -> None:
        super().__init__("it was stopped before it had started")


class CommandRunner:
    """Runs commands one at a time, each in a supervised process tree. Once stopped, it runs no more."""

    def __init__(self) -> None:
        self.cut_short = False  # whether `stop` came before the latest command had exited
        self.on_signal: Callable[[int], object] | None = None  # for a command that runs in no tree of ours
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._tree: ProcessTree | None = None

    def run(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: Path,
        output: int | None,
        pass_fds: Sequence[int] = (),
        grace: float = GRACE_SECONDS,
        cleanup: Sequence[str] = (),
        in_charge: bool = False,
        watch: Callable[[int], None] | None = None,
    ) -> int:
        """Run a command, and return its exit status once its whole tree is gone. After `stop`, raise `Stopped` instead.

        `watch` is given the tree's pid a few times a second.
        """
        self.check()
        with ProcessTree(
            argv, env=env, cwd=cwd, output=output, pass_fds=pass_fds, grace=grace, cleanup=cleanup, in_charge=in_charge
        ) as tree:
            with self._lock:
                self._tree = tree
                if self._stopped.is_set():
                    tree.stop()
            try:
                status = tree.poll(_WATCH_SECONDS if watch else None)
                while status is None:
                    assert watch
                    watch(tree.pid)
                    status = tree.poll(_WATCH_SECONDS)
                self.cut_short = self._stopped.is_set()
            finally:
                with self._lock:  # so that `stop` never touches a socket that is being closed
                    self._tree = None
        return status

    @property
    def pid(self) -> int | None:
        """The pid of the running command's tree, or None if no command is running."""
        tree = self._tree
        return tree.pid if tree else None

    def signal(self, number: int) -> None:
        """Send a signal to the command that is running, if one is."""
        pid = self.pid
        if self.on_signal:
            self.on_signal(number)
        elif pid:
            signal_command(pid, number)

    def check(self, wait: float = 0) -> None:
        """Raise `Stopped` if `stop` has been called, or is within `wait` seconds."""
        if self._stopped.wait(wait):
            raise Stopped

    @contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Call `stop` if the block lasts longer than this."""
        timer = clock.after(seconds, self.stop)
        try:
            yield
        finally:
            timer.cancel()

    def stop(self) -> None:
        """Begin to end the running command, and refuse later ones. Any thread may call it."""
        with self._lock:
            self._stopped.set()
            if self._tree:
                self._tree.stop()
