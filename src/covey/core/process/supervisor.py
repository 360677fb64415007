"""Start, watch and end process trees. Every child process in Covey goes through here."""

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import covey
from covey.core import linux
from covey.core.process.keeper import STATUS, STOP_SIGNALS, USER_SIGNALS, fork_kept

GRACE_SECONDS = 5.0
_KEEPERS_LINGER_SECONDS = 0.25


class _Lifeline:
    """The owner's end of the socket that it shares with a keeper."""

    def __init__(self, cgroup: str | None) -> None:
        self._socket, self._theirs = socket.socketpair()
        self._cgroup = cgroup
        self._status: int | None = None

    def fileno(self) -> int:
        """Turns readable when the command has exited."""
        return self._socket.fileno()

    def poll(self, timeout: float | None = 0) -> int | None:
        """Return the command's exit status, negative for a signal, or None if it runs past `timeout`."""
        if self._status is None:
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            if poller.poll(None if timeout is None else max(timeout, 0) * 1000):
                data = self._receive()
                self._status = STATUS.unpack(data)[0] if data else -signal.SIGKILL
        return self._status

    def stop(self) -> None:
        """Begin to end the tree, without waiting for it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _wait_until_gone(self) -> int:
        status = self.poll(None)
        assert status is not None
        while self._receive():
            pass
        self._socket.close()
        if self._cgroup:  # still there only if both keepers were killed
            linux.kill_cgroup(self._cgroup)
            linux.remove_cgroup(self._cgroup)
        return status

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(STATUS.size)
        except OSError:
            return b""


class ProcessTree(_Lifeline):
    """A command and all that it starts.

    The whole tree ends when the command exits, when `stop` is called, or when this process dies in
    any way: SIGTERM first, then SIGKILL after `grace` seconds. A command that cannot be started
    says why on its standard error and exits with 127, as in a shell.

    The command `cleanup` is for whatever another daemon has started on the tree's behalf. It runs once
    the tree has ended, for a minute at most, and again if its keeper is killed meanwhile. With it, the
    SIGTERM goes to the command alone, which has to pass it on. So it does to a command that is `in_charge`,
    and whatever outlives such a command is killed at once.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        output: int | None = None,
        grace: float = GRACE_SECONDS,
        cleanup: Sequence[str] = (),
        in_charge: bool = False,
    ) -> None:
        super().__init__(linux.new_cgroup_path())
        with self._theirs as theirs:
            self._guard = subprocess.Popen(
                [*python_command("covey.core.process.keeper"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(theirs.fileno(), *pass_fds),
                start_new_session=True,
            )
        command = (list(argv), dict(os.environ if env is None else env), str(cwd or "."), list(pass_fds))
        with suppress(ConnectionError):  # a keeper that died young shows in poll()
            self._socket.sendall(marshal.dumps((os.getpid(), grace, self._cgroup, *command, list(cleanup), in_charge)))

    @property
    def pid(self) -> int:
        """Of the process from which all of the tree descends."""
        return self._guard.pid

    def close(self) -> int:
        """End the tree, wait until none of it is left, and return the command's exit status."""
        self.stop()
        status = self._wait_until_gone()
        self._guard.wait()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ForkedTree(_Lifeline):
    """A tree that another process starts for us with `fork_tree`, so that it has that process's imports.

    That process lives in a `ProcessTree` of ours. The fork is in charge of its tree.
    """

    def __init__(self, hand_over: Callable[[int], None]) -> None:
        super().__init__(None)
        with self._theirs as theirs:
            hand_over(theirs.fileno())

    def close(self) -> int:
        """End the tree, wait until none of it is left, and return the fork's exit status."""
        self.stop()
        return self._wait_until_gone()


def fork_tree(lifeline: int, grace: float, passed: Sequence[int]) -> bool:
    """Return True in the new tree's root, which alone keeps `passed`, and False here. The caller has one thread."""
    owner = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel collects the guards
    if os.fork():
        for fd in (lifeline, *passed):
            os.close(fd)
        return False
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    fork_kept(lifeline, owner, grace, None, passed, in_charge=True, afterwards=partial(_report_gone, lifeline))
    os.setpgid(0, 0)
    return True


def _report_gone(lifeline: int, _: int | None) -> None:
    """Tell the owner that a forked tree is gone, and let its successor start before the keepers exit.

    They are forks of a large process, whose memory takes the kernel as long to release as the child's did.
    """
    with suppress(OSError):
        socket.socket(fileno=lifeline).shutdown(socket.SHUT_WR)
    time.sleep(_KEEPERS_LINGER_SECONDS)


def confine(grace: float = GRACE_SECONDS, afterwards: Callable[[int | None], None] | None = None) -> None:
    """Go on as the root of a supervised tree, so that nothing this program starts can outlive it.

    Returns in a fork that keeps the terminal. The original process stays behind to be waited for
    and signalled, and ends as the fork does. Call this before any thread has been started.
    The original also waits for `afterwards`, which a keeper calls as `fork_kept` says.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    owner, lifeline = os.getpid(), _Lifeline(linux.new_cgroup_path())
    guard = os.fork()
    if not guard:
        lifeline._socket.close()
        fork_kept(lifeline._theirs.detach(), owner, grace, lifeline._cgroup, afterwards=afterwards)
        return
    lifeline._theirs.close()
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        lifeline.stop()

    for number in heeded_stop_signals():
        signal.signal(number, stop)
    status = lifeline._wait_until_gone()
    os.waitpid(guard, 0)
    if status and received:
        status = -received[0]
    if status == -signal.SIGKILL:
        signal.raise_signal(signal.SIGKILL)
    os._exit(as_exit_code(status))


def heeded_stop_signals() -> list[signal.Signals]:
    """Those to handle: one that we were started ignoring, as under nohup, stays ignored."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def outlive_user_signals() -> None:
    """Slurm sends SIGUSR1 and SIGUSR2 to all of a job's processes. Children would inherit SIG_IGN, but no handler."""
    for number in USER_SIGNALS:
        signal.signal(number, lambda *_: None)


def signal_command(tree: int, number: int) -> None:
    """Send a signal to the command of the `ProcessTree` with this pid, and to nothing that the command has started."""
    import psutil

    with suppress(psutil.Error):
        for keeper in psutil.Process(tree).children():
            for command in sorted(keeper.children(), key=psutil.Process.create_time)[:1]:  # the rest are orphans
                command.send_signal(number)


# A command that removes the folder that follows it, with any folders in it that a job has made read-only.
REMOVAL = ("sh", "-c", 'find "$0" -type d ! -perm -700 -exec chmod u+rwx {} ";" 2>/dev/null; exec rm -rf -- "$0"')


def removal_after_us(folder: Path) -> ProcessTree:
    """Have a keeper remove a folder when the tree is closed, or when this process dies in any way."""
    return ProcessTree(["sleep", "infinity"], cleanup=[*REMOVAL, str(folder)])


def as_exit_code(status: int) -> int:
    """As a shell gives it: 128 and up for a signal."""
    return status if status >= 0 else 128 - status


def as_status(code: int) -> int:
    """The reverse, for a command that a shell or a container's init has waited for."""
    return 128 - code if 128 < code < 128 + signal.NSIG else code


def describe_exit(status: int) -> str:
    """Say how a process ended, to follow its name in a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -status), f'signal {-status}')}"


def python_command(module: str, python: Path | None = None, root: Path | None = None) -> list[str]:
    """The command that runs `main()` of one of our modules, wherever this copy of Covey lives.

    Another `python` needs a `root` that holds Covey alone, or it would see all that is installed beside it.
    """
    code = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
    return [str(python or sys.executable), "-P", "-c", code, str(root or Path(covey.__file__).parents[1])]
