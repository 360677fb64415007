"""A fork of the warm parent: it waits for its order, and then becomes the script, a probe or a store."""

import atexit
import faulthandler
import importlib.util
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from covey.core import linux
from covey.core.console.terminal import clipped
from covey.core.console.tracebacks import explain
from covey.core.errors import CoveyError, UsageError
from covey.core.process.keeper import USER_SIGNALS
from covey.core.process.memory_limit import NO_MEMORY
from covey.core.secrets import arguments, masking
from covey.elastic import launcher_connection
from covey.elastic.channel import Channel
from covey.elastic.launcher.workers import barriers, file_use, frameworks, secret_variables
from covey.elastic.launcher_connection import ExitKind, Invocation, LauncherConnection
from covey.elastic.messages.workers import (
    BecomeStore,
    BecomeWorker,
    ForkStarted,
    MemoryPeaked,
    PartHeld,
    ProbePassed,
    RedirectOutput,
    ScriptExiting,
    ScriptRaised,
    ToWorker,
    WarmParentSetup,
)
from covey.elastic.progress import ProgressCounters, ProgressField
from covey.protocol.states import ExitCause

# These ask for stacks, since the USR signals belong to the script. Reading those of threads that are running may crash
# the worker, so one that is to go on is asked only for its main thread's, which the signal interrupts.
ALL_STACKS_SIGNAL, MAIN_STACK_SIGNAL = _STACK_SIGNALS = (signal.SIGRTMIN + 7, signal.SIGRTMIN + 8)
# What gloo, NCCL and the store say when the trouble is another rank's.
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket closed|connectFullMesh|remote process exited"
    r"|ncclRemoteError|NCCL communicator was aborted|Timed out waiting \d+ms for"
)
_exit = os._exit  # the real one
_concluding = threading.RLock()  # a thread that calls `os._exit` waits for a last save that has begun


def ignore_until_started(*_: object) -> None:
    """Handle SIGUSR1 and SIGUSR2 in the warm parent, the store, and forks that are not yet the script."""


def serve(
    setup: WarmParentSetup, entry: str, channel_fd: int, buffer_fd: int, progress_fd: int, stacks_fd: int
) -> None:
    """Wait for the launcher's order, and carry it out. This is all that a forked process does."""
    channel = Channel(channel_fd)
    linux.offer_to_oom_killer()
    for number in _STACK_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # which faulthandler goes back to as Python exits
        faulthandler.register(number, stacks_fd, all_threads=number == ALL_STACKS_SIGNAL)
    masking.set_secrets(secret_variables.all_secrets(sys.argv[1:]))
    channel.send(ForkStarted(os.getpid()))
    _reseed()  # a spare does all that it can while it waits, so that a restart has less to do
    invocation = Invocation(setup.job, arguments.recorded(sys.argv[1:], secret_variables.values()), setup.force)
    order, files = channel.receive(ToWorker)
    if isinstance(order, RedirectOutput):
        for stream, inlet in zip(order.streams, files, strict=False):
            os.dup2(inlet, stream)
            os.close(inlet)
        order, files = channel.receive(ToWorker)
    if isinstance(order, BecomeStore):
        _serve_store(order.port, files[0], channel)
    if not isinstance(order, BecomeWorker):
        os._exit(0)
    os.environ.update(order.variables)
    if not order.is_probe:
        barriers.become_worker()
        file_use.become_worker()
    frameworks.set_ranks()
    frameworks.make_lightning_use_all_workers()
    snapshot = files[0] if files else None
    launcher = LauncherConnection(
        channel, Channel(buffer_fd), ProgressCounters(progress_fd), snapshot, order.between_failures, invocation
    )
    launcher.relayed_size, launcher.exchanges_parts = order.relayed_size, order.exchanges_parts
    launcher.plans, launcher.failed_plans, launcher.node_memory = order.plans, order.failed_plans, order.node_memory
    if order.held_parts is not None:
        launcher.parts = _receive_parts(channel, order.held_parts)
    launcher_connection.current = launcher
    atexit.register(_conclude, launcher)  # first, so that it comes after the script's threads and handlers
    try:
        if order.is_probe:
            from covey.elastic.training.probe import probe

            channel.send(ProbePassed(probe()))
            os._exit(0)
        if setup.counts_optimiser_steps and "torch" in sys.modules:
            _count_optimiser_steps(launcher)
        _run(entry, setup.run_as)
        launcher.success = ExitKind()
    except SystemExit as exit:
        if exit.code in (0, None):
            launcher.success = ExitKind(exit)
        elif os.getpid() == launcher.pid:  # now, since shutting down breaks the peers' connections
            if not isinstance(exit.code, int):
                print(exit.code, file=sys.stderr, flush=True)
                exit.code = 1
            channel.send(ScriptExiting(int(exit.code)))
        raise
    except BaseException as error:
        if os.getpid() != launcher.pid:
            raise
        _report(error, channel)
        sys.exit(1)
    launcher.progress.values[ProgressField.WATCHED] = 0


def _receive_parts(channel: Channel, count: int) -> dict[int, tuple[int, int]]:
    parts = {}
    for _ in range(count):
        part, files = channel.receive(ToWorker)
        if not (isinstance(part, PartHeld) and files):  # the launcher is gone
            _exit(1)
        parts[part.rank] = (files[0], part.start)
    return parts


def conclude_and_exit(status: int) -> NoReturn:
    """Stands in for `os._exit`, which skips the exit handler that would save the last step."""
    launcher = launcher_connection.current
    if launcher and status == 0:
        raised = sys.exception()
        launcher.success = launcher.success or ExitKind(
            raised if isinstance(raised, SystemExit) else None, is_abrupt=True
        )
        _conclude(launcher)
    _exit(status)


def _conclude(launcher: LauncherConnection) -> None:
    """Call the State's `on_success`, once, if the script has exited with 0 or has reached its end."""
    if not launcher.success or os.getpid() != launcher.pid:
        return
    with _concluding:
        on_success, launcher.on_success = launcher.on_success, None
        try:
            if on_success:
                on_success(launcher.success)
        except Exception as error:
            _report(error, launcher.channel)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            _exit(1)  # an exit handler cannot change the status in any other way
        with suppress(OSError):
            launcher.channel.send(MemoryPeaked(linux.peak_memory(launcher.pid)))


def _run(entry: str, run_as: str) -> None:
    for number in USER_SIGNALS:
        if signal.getsignal(number) is ignore_until_started:
            signal.signal(number, signal.SIG_DFL)
    if run_as == "program":
        for asking in _STACK_SIGNALS:
            signal.signal(asking, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(entry, sys.argv)
    # runpy would take the module away again while the script's threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if run_as == "module":
        spec = main.__spec__ = _find_module(entry)
        main.__package__, main.__loader__ = spec.parent, spec.loader
        main.__file__ = sys.argv[0] = spec.origin
        code = spec.loader.get_code(spec.name)
    else:
        path = Path(entry).absolute()
        main.__file__ = str(path)
        code = _compiled(path.read_bytes(), path)
    exec(code, vars(main))


def compile_ahead(entry: str) -> None:
    """Compile the script in the warm parent. A worker compiles it again if it has been edited, or reports its error."""
    path = Path(entry).absolute()
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        _compiled(path.read_bytes(), path)


@cache
def _compiled(source: bytes, path: Path) -> CodeType:
    return compile(source, path, "exec")


def _find_module(name: str) -> Any:
    """Find the module to run, as `python -m` does."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError as error:
        raise UsageError(f"cannot find the module {name}: {error}") from None
    if not spec:
        raise UsageError(f"there is no module {name}")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _report(error: BaseException, channel: Channel) -> None:
    """Tell the launcher of an exception. The text of torch's, gloo's and NCCL's errors is classified only here."""
    text = explain(error).removeprefix("error: ")
    is_ours = isinstance(error, CoveyError)
    headline = text.replace("\n ", ",") if is_ours else f"{type(error).__name__}: {error}".removesuffix(": ")
    is_echo = isinstance(error, RuntimeError) and (
        type(error).__name__ in ("DistNetworkError", "DistStoreError") or bool(_ECHO.search(str(error)))
    )
    if not (is_echo or is_ours):
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.write("".join(f"[rank{os.environ['RANK']}]: {row}\n" for row in text.splitlines()))
            sys.stderr.flush()
    headline = clipped(headline, 1000)
    if is_ours:
        cause = ExitCause.SETUP if isinstance(error, UsageError) else ExitCause.EXCEPTION
    else:
        cause = ExitCause.MEMORY if NO_MEMORY.search(headline) else ExitCause.EXCEPTION
    channel.send(ScriptRaised(cause, headline, is_echo, clipped(text, 4000) if is_echo else ""))


def _reseed() -> None:
    """Unseeded generators differ from process to process, and a fork must not change that."""
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if numpy_random:
        numpy_random.seed()
    if torch:
        torch.default_generator.seed()


def _count_optimiser_steps(launcher: LauncherConnection) -> None:
    """Show optimiser steps as progress, for a script that has no State."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: object) -> None:
        if not launcher.is_stateful:
            launcher.progress.values[ProgressField.WATCHED] = 1
            launcher.progress.values[ProgressField.COMPLETED] += 1

    register_optimizer_step_post_hook(count)


def _serve_store(port: int, listener: int, channel: Channel) -> NoReturn:
    """Serve the ranks' TCPStore. Its socket was listening before any of them started, so none has to try twice."""
    import torch
    from torch.distributed import TCPStore

    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener}
    use_libuv = torch.__version__ >= "2.8"  # before that, only the other server takes a socket
    _store = TCPStore("127.0.0.1", port, use_libuv=use_libuv, **options)
    channel.receive(ToWorker)
    os._exit(0)
