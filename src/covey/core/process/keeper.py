"""The keeper: a small process that owns one process tree and ends it when its owner dies.

    owner ── guard ── keeper ── child ── whatever the child starts

The keeper is a subreaper, so all that the child starts stays its descendant through setsid, double
forks and cleared environments. Being a descendant is the only thing that marks a process as ours.
The guard is a second subreaper: whichever of the two is killed, the other ends the tree.

They share a socket with the owner, the lifeline. The child's exit status is written to it, the end
of the stream from the owner is the order to stop, and the end of the stream to the owner says that
the tree is gone.

A child with a cleanup command stands in for work that it has handed to others, such as a container.
While it lives it alone gets the SIGTERM, and passes it on; otherwise that work would hear it twice.
So does a child that is in charge of its tree, and what outlives such a child gets no grace.
"""

import marshal
import os
import select
import signal
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from covey.core import linux

STATUS = struct.Struct("i")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # for users' programs, though Slurm sends them to every process
_OWNER_CHECK_SECONDS = 0.5
_CLEANUP_SECONDS = 60.0

Command = tuple[list[str], dict[str, str], str]  # arguments, environment and folder


def fork_kept(
    lifeline: int,
    owner: int,
    grace: float,
    cgroup: str | None,
    passed: Sequence[int] = (),
    cleanup: Command | None = None,
    in_charge: bool = False,
    afterwards: Callable[[int | None], None] | None = None,
) -> None:
    """Turn into the guard, fork the keeper, fork the child, and return in the child alone.

    `afterwards` is called once the tree is gone, with the child's exit status, or with None if it was stopped.
    """
    for watch, on_parent_death in ((_Keeper.guard, signal.SIGTERM), (_Keeper.keep, signal.SIGKILL)):
        parent = os.getpid()
        linux.adopt_orphans()
        child = os.fork()
        if child:
            _Keeper(child, lifeline, owner, grace, cgroup, cleanup, in_charge).run(watch, passed, afterwards)
        linux.signal_on_death(parent, on_parent_death)
    os.close(lifeline)
    if cgroup:
        linux.enter_cgroup(cgroup)


class _Keeper:
    def __init__(
        self,
        child: int,
        lifeline: int,
        owner: int,
        grace: float,
        cgroup: str | None,
        cleanup: Command | None,
        in_charge: bool,
    ) -> None:
        self._child: int | None = child
        self._status: int | None = None
        self._cleanup = cleanup
        self._in_charge = in_charge
        self._lifeline = lifeline
        self._owner = owner
        self._grace = grace
        self._cgroup = cgroup
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS):
            signal.signal(number, lambda *_: None)

    def run(
        self, watch: Callable[["_Keeper"], None], passed: Sequence[int], afterwards: Callable[[int | None], None] | None
    ) -> NoReturn:
        try:
            with suppress(PermissionError):  # we already lead a session
                os.setsid()  # out of reach of a signal to the owner's process group
            for fd in passed:
                os.close(fd)
            watch(self)
            unasked = self._status
            self._end_tree(self._grace)
            if self._cleanup:
                self._clean_up(self._cleanup)
            if afterwards and watch is _Keeper.keep:
                afterwards(unasked)
            elif afterwards and self._status != 0:  # the keeper was killed before it had seen to it
                afterwards(None)
        finally:
            os._exit(0)

    def keep(self) -> None:
        while self._reap() and self._child:
            if self._told_to_stop([self._lifeline], None):
                return

    def guard(self) -> None:
        # A fork of the owner holds the lifeline open after the owner's death, so look at our parent too.
        while self._reap() and self._child:
            if self._told_to_stop([], _OWNER_CHECK_SECONDS) or os.getppid() != self._owner:
                os.kill(self._child, signal.SIGTERM)
        if self._status == 0:  # the keeper has seen to it
            self._cleanup = None

    def _told_to_stop(self, lifelines: list[int], timeout: float | None) -> bool:
        """Sleep until a signal comes or a lifeline ends."""
        poller = select.poll()
        for fd in (self._signals, *lifelines):
            poller.register(fd, select.POLLIN)
        ready = poller.poll(timeout and timeout * 1000)
        return any(fd in lifelines or set(os.read(fd, 4096)) & set(STOP_SIGNALS) for fd, _ in ready)

    def _end_tree(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        if self._reap():
            numbers = (signal.SIGTERM, signal.SIGCONT)  # a frozen process must wake to hear it
            if self._in_charge or (self._cleanup and self._child):
                self._signal_child(*numbers)
            else:
                self._signal_all(*numbers)
        while self._reap():
            if time.monotonic() >= deadline or (self._in_charge and not self._child):
                if self._cgroup:
                    linux.kill_cgroup(self._cgroup)
                if not self._signal_all(signal.SIGKILL):
                    break
            self._told_to_stop([], 0.005)  # which a child's exit cuts short
        if self._cgroup:
            linux.remove_cgroup(self._cgroup)

    def _clean_up(self, command: Command) -> None:
        """Run the command, deaf to orders to stop, then end it and whatever it has started."""
        cleaner = os.fork()
        if not cleaner:
            os.close(self._lifeline)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for fd in (1, 2):
                os.dup2(nowhere, fd)
            _become(*command)
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while not os.waitpid(cleaner, os.WNOHANG)[0] and time.monotonic() < deadline:
            self._told_to_stop([], _OWNER_CHECK_SECONDS)
        self._end_tree(0)

    def _reap(self) -> bool:
        """Collect the dead, tell the owner if the child is among them, and say whether any live on."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._child:
                self._child, self._status = None, os.waitstatus_to_exitcode(status)
                # The owner heeds the first status alone, so the guard's counts only if the keeper gave none.
                with suppress(OSError):
                    os.write(self._lifeline, STATUS.pack(self._status))

    def _signal_child(self, *numbers: int) -> None:
        if self._child:
            with suppress(PermissionError):
                for number in numbers:
                    os.kill(self._child, number)

    def _signal_all(self, *numbers: int) -> bool:
        """Signal every descendant. Return False if only other users' processes remain."""
        # The child hears first, and without the wait for psutil, which most trees never need.
        self._signal_child(*numbers)
        import psutil

        descendants = psutil.Process().children(recursive=True)
        denied = 0
        for process in descendants:
            try:
                for number in (0,) if process.pid == self._child else numbers:
                    process.send_signal(number)  # psutil refuses a pid that has been reused
            except psutil.NoSuchProcess:
                pass
            except psutil.AccessDenied:
                denied += 1
        return not descendants or denied < len(descendants)


def main() -> None:
    """Read a command from the owner's socket, and run it under a guard and a keeper."""
    lifeline = int(sys.argv[-1])
    # The command comes over the lifeline, where no other user can read it or its environment.
    with open(lifeline, "rb", closefd=False) as stream:
        try:
            owner, grace, cgroup, argv, env, cwd, passed, cleanup, in_charge = marshal.load(stream)
        except EOFError:
            return
    fork_kept(lifeline, owner, grace, cgroup, passed, (cleanup, env, cwd) if cleanup else None, in_charge)
    _become(argv, env, cwd)


def _become(argv: list[str], env: dict[str, str], cwd: str) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that a child that signals its whole group misses the keepers
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        os.chdir(cwd)
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        print(f"cannot start {argv[0]}: {error}", file=sys.stderr, flush=True)
    os._exit(127)
