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
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from covey.core import arguments, linux
from covey.core.errors import CoveyError, UsageError
from covey.core.keeper import USER_SIGNALS
from covey.core.terminal import clipped
from covey.core.tracebacks import explain
from covey.elastic import tether
from covey.elastic.channel import Channel, Message
from covey.elastic.tether import Board, Dial, Invocation, Success, Tether

DUMP_SIGNAL = signal.SIGRTMIN + 7  # the USR signals belong to the script
# What gloo, NCCL and the store say when the trouble is another rank's.
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket closed|connectFullMesh|remote process exited"
    r"|ncclRemoteError|NCCL communicator was aborted|Timed out waiting \d+ms for"
)
_exit = os._exit  # the real one
_concluding = threading.RLock()  # a thread that calls `os._exit` waits for a last save that has begun


def ignore_until_started(*_: object) -> None:
    """Handle SIGUSR1 and SIGUSR2 in the warm parent, the store, and forks that are not yet the script."""


def serve(job: Message, line_fd: int, vault_fd: int, board_fd: int, stacks_fd: int) -> None:
    line = Channel(line_fd)
    linux.offer_to_oom_killer()
    faulthandler.register(DUMP_SIGNAL, stacks_fd)
    line.send({"type": "born", "pid": os.getpid()})
    order, files = line.receive()
    if not order:
        os._exit(0)
    if order["task"] == "store":
        _keep_store(order["port"], files[0], line)
    os.environ.update(order["variables"])
    _reseed()
    snapshot, invocation = (
        files[0] if files else None,
        Invocation(job["id"], arguments.recorded(sys.argv[1:]), job["force"]),
    )
    ties = Tether(line, Channel(vault_fd), Board(board_fd), snapshot, order["between_failures"], invocation)
    tether.current = ties
    atexit.register(_conclude, ties)  # first, so that it comes after the script's threads and handlers
    try:
        if order["task"] == "probe":
            from covey.elastic.training.probe import probe

            line.send({"type": "probed", "seconds": probe()})
            os._exit(0)
        if job["counts_optimiser_steps"] and "torch" in sys.modules:
            _count_optimiser_steps(ties)
        _run(job)
        ties.success = Success()
    except SystemExit as exit:
        if exit.code in (0, None):
            ties.success = Success(exit)
        elif os.getpid() == ties.pid:  # now, since shutting down breaks the peers' connections
            if not isinstance(exit.code, int):
                print(exit.code, file=sys.stderr, flush=True)
                exit.code = 1
            line.send({"type": "exits", "status": exit.code})
        raise
    except BaseException as error:
        if os.getpid() != ties.pid:
            raise
        _report(error, line)
        sys.exit(1)
    ties.board.dials[Dial.WATCHED] = 0


def conclude_and_exit(status: int) -> NoReturn:
    """Stands in for `os._exit`, which skips the exit handler that would save the last step."""
    ties = tether.current
    if ties and status == 0:
        raised = sys.exception()
        ties.success = ties.success or Success(raised if isinstance(raised, SystemExit) else None, is_abrupt=True)
        _conclude(ties)
    _exit(status)


def _conclude(ties: Tether) -> None:
    """Let a State have the last word, once, if the script has succeeded: by an exit with 0, or by reaching its end."""
    if not ties.success or os.getpid() != ties.pid:
        return
    with _concluding:
        on_success, ties.on_success = ties.on_success, None
        try:
            if on_success:
                on_success(ties.success)
        except Exception as error:
            _report(error, ties.line)
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            _exit(1)  # an exit handler cannot change the status in any other way


def _run(job: Message) -> None:
    for number in USER_SIGNALS:
        if signal.getsignal(number) is ignore_until_started:
            signal.signal(number, signal.SIG_DFL)
    if job["run_as"] == "program":
        signal.signal(DUMP_SIGNAL, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(job["entry"], sys.argv)
    # runpy would take the module away again while the script's threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if job["run_as"] == "module":
        spec = main.__spec__ = _find_module(job["entry"])
        main.__package__, main.__loader__ = spec.parent, spec.loader
        main.__file__ = sys.argv[0] = spec.origin
        code = spec.loader.get_code(spec.name)
    else:
        main.__file__ = str(path := Path(job["entry"]).absolute())
        code = compile(path.read_bytes(), path, "exec")
    exec(code, vars(main))


def _find_module(name: str) -> Any:
    """As `python -m` does."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError as error:
        raise UsageError(f"cannot find the module {name}: {error}") from None
    if not spec:
        raise UsageError(f"there is no module {name}")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _report(error: BaseException, line: Channel) -> None:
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
    held = clipped(text, 4000) if is_echo else ""  # shown only if no better cause turns up
    kind = "refused" if isinstance(error, UsageError) else "raised"
    line.send({"type": kind, "error": clipped(headline, 1000), "echo": is_echo, "traceback": held})


def _reseed() -> None:
    """Unseeded generators differ from process to process, and a fork must not change that."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _count_optimiser_steps(ties: Tether) -> None:
    """The progress of a script that has no State to show it."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: object) -> None:
        if not ties.is_stateful:
            ties.board.dials[Dial.WATCHED] = 1
            ties.board.dials[Dial.BEATS] += 1

    register_optimizer_step_post_hook(count)


def _keep_store(port: int, listener: int, line: Channel) -> NoReturn:
    """Where the ranks meet. Its socket was listening before any of them started, so none has to try twice."""
    import torch
    from torch.distributed import TCPStore

    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener}
    use_libuv = torch.__version__ >= "2.8"  # before that, only the other server takes a socket
    _store = TCPStore("127.0.0.1", port, use_libuv=use_libuv, **options)
    line.receive()
    os._exit(0)
