"""A process that has imported Covey once, and forks a `covey` command whenever a test asks for one.

Imports are most of what it costs to start a coordinator, a node or a command. A forked one is a process like any
other: it has its own arguments, environment, folder and output, and can be stopped and killed. All that it starts,
such as workers and server processes, starts in the usual way.
"""

import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

PRELOADED = (
    "covey.cli",
    "covey.cli.devices",
    "covey.coordinator.server",
    "covey.engines.settings",
    "covey.federated.fleets.local.simulate",
    "covey.elastic.launcher.alone",
    "covey.jobs.kinds.custom",
    "covey.jobs.kinds.federated",
    "covey.local.simulation",
    "covey.node.agent",
    "covey.node.device.device",
    "sqlalchemy.dialects.sqlite",
)


class ForkedProcess:
    """A forked command, with the parts of `subprocess.Popen` that tests use. Its pipes carry text.

    `patch` names a module that the process imports before it runs the command.
    """

    def __init__(self, args, cwd, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, patch=None):
        self.args, self.returncode = [str(word) for word in args], None
        self.stdout, out = _open_output(stdout)
        self.stderr, err = (None, os.dup(out)) if stderr == subprocess.STDOUT else _open_output(stderr)
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        inherited = {"umask": _umask(), "policy": os.sched_getscheduler(0)}
        request = json.dumps({"args": self.args, "cwd": str(cwd), "env": env, "patch": patch, **inherited})
        with theirs:
            socket.send_fds(_connection(), [request.encode()], [theirs.fileno(), out, err])
        os.close(out)
        os.close(err)
        self.pid = int(self._reports.recv(32))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._reports, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def communicate(self, timeout=None):
        """Unlike Popen's, it kills a process that outlasts the timeout."""
        readers = ThreadPoolExecutor()
        texts = [pipe and readers.submit(_read_and_close, pipe) for pipe in (self.stdout, self.stderr)]
        readers.shutdown(wait=False)
        try:
            self.wait(timeout)
        finally:
            self.kill()
        return tuple(text and text.result(timeout) for text in texts)  # a process that is left may hold a pipe

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _umask():
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


def _open_output(target):
    """The end that the test reads, if it is a pipe, and a new descriptor for the command to write to."""
    if target != subprocess.PIPE:
        return None, os.dup(target if isinstance(target, int) else target.fileno())
    reading, writing = os.pipe()
    return os.fdopen(reading), writing


def _read_and_close(pipe):
    with pipe:
        return pipe.read()


@functools.cache
def _connection():
    """Start the fork server. It ends when this socket closes, with the tests."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {name: value for name, value in os.environ.items() if not name.startswith("COVEY_")}
    with theirs:
        subprocess.run(
            [sys.executable, "-m", __name__], cwd=Path(__file__).parents[1], env=env, stdin=theirs, check=True
        )
    return ours


def _serve():
    """Fork for each request. Returns only in a forked process, with the request and the descriptors of its output."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as connection:
        while True:
            request, descriptors, *_ = socket.recv_fds(connection, 1 << 20, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                return json.loads(request), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _fork_and_report(reports, outputs):
    """Return in a child. The parent stays to tell the test the child's pid, and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if not pid:
        os.close(reports)
        return
    for descriptor in outputs:
        os.close(descriptor)
    with suppress(OSError):
        os.write(reports, b"%d" % pid)
        os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(request, outputs):
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()  # Python seeds its own anew in a fork
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.sched_setscheduler(0, request["policy"], os.sched_param(0))
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[:] = request["args"]
    if request["patch"]:
        importlib.import_module(request["patch"])
    sys.path[0] = str(Path(sys.argv[0]).parent)  # as for any script
    importlib.import_module("covey.cli").main()


def main():
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    if os.fork():  # so that it is no child of the tests, some of which check that they have none left
        os._exit(0)
    request, (reports, *outputs) = _serve()
    _fork_and_report(reports, outputs)
    _run(request, outputs)


if __name__ == "__main__":
    main()
