"""The warm parent: it does a script's slow imports once, and forks each worker from there.

An import that must not be shared is caught in the act. The parent then starts over, and leaves it to the workers.
"""

import faulthandler
import gc
import itertools
import os
import random
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil  # noqa: F401  keepers need it, and are forked from here

from covey.core import linux
from covey.core.garbage import full_collections_put_off
from covey.core.process.keeper import STOP_SIGNALS, USER_SIGNALS
from covey.core.process.supervisor import fork_tree
from covey.core.sources import files_of
from covey.elastic.channel import Channel
from covey.elastic.launcher.workers import barriers, file_use, frameworks, worker
from covey.elastic.launcher.workers.imports import Import, Prelude, VariableAssignment, prelude_of
from covey.elastic.messages.workers import PER_WORKER, ForkRequest, ImportsDone, UnsharedImport, WarmParentSetup

# What DDP and optimisers import at their first use, and our own side.
_LATE_IMPORTS = ("torch._dynamo", "covey.elastic.integrations.attaching", "covey.elastic.training.shards")


def main() -> None:
    """Do the imports, tell the launcher how that went, and then fork a process for each request."""
    for number in STOP_SIGNALS:  # the launcher ends us, once its workers have saved
        signal.signal(number, lambda *_: None)
    launcher = Channel(int(sys.argv[-1]))
    setup, _ = launcher.receive(WarmParentSetup)
    if not setup:
        return None
    sys.argv[:] = sys.argv[2:-1]
    entry = sys.argv[0]
    os._exit = worker.conclude_and_exit  # before any module of the script's can import it by name
    if setup.barrier_socket:
        barriers.wrap_barriers(Path(setup.barrier_socket))
        file_use.follow(Path(setup.barrier_socket).parent)
    path, root = _enter(entry, setup.run_as)
    prelude = Prelude() if setup.cold_start or not path else prelude_of(path, root)
    with full_collections_put_off():
        unshared = _warm_up(prelude, setup.skip)
    if unshared:
        launcher.send(unshared)
        os._exit(0)
    if setup.run_as == "script":
        worker.compile_ahead(entry)
    for number in USER_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # an import may have put in a handler of its own
            signal.signal(number, worker.ignore_until_started)
    faulthandler.cancel_dump_traceback_later()  # a fork would wait for its thread as it exits
    gc.freeze()  # or each worker's collections would copy every page that has an object
    is_warm = "torch.distributed" in sys.modules
    launcher.send(ImportsDone(is_warm, prelude.ended_at if prelude.uses_torch and not is_warm else None))
    while files := launcher.receive(ForkRequest)[1]:
        if fork_tree(files[0], setup.grace, files[1:]):
            launcher.close()
            return worker.serve(setup, entry, *files[1:])
    os._exit(0)


def _enter(entry: str, run_as: str) -> tuple[Path | None, Path]:
    """Give this process the script's path. Return its file, and the folder of its own modules."""
    if run_as == "script":
        path = Path(entry).resolve()
        sys.path.insert(0, str(path.parent))
        return path, path.parent
    sys.path.insert(0, str(Path.cwd()))
    for root in map(Path, sys.path) if run_as == "module" else ():
        found = files_of(f"{entry}.__main__", root)
        if found:
            return found[-1], root
    return None, Path.cwd()


def _warm_up(prelude: Prelude, skip: Collection[str]) -> UnsharedImport | None:
    """Return the first module that cannot be shared, and why."""
    before = {step.name: os.environ.get(step.name) for step in prelude.steps if isinstance(step, VariableAssignment)}
    for step in itertools.chain(prelude.steps, _late_imports()):
        if isinstance(step, VariableAssignment):
            (os.environ.setdefault if step.is_default else os.environ.__setitem__)(step.name, step.value)
        elif step.module not in skip:
            watched = {*PER_WORKER, *(prelude.volatile if step not in prelude.steps else ())}
            reason = _import(step, watched)
            if reason:
                return UnsharedImport(step.module, reason)
    for name, value in before.items():  # the script may read one before it sets it
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    return None


def _late_imports() -> Iterator[Import]:
    """What the packages that have been imported by now will import later."""
    for package, modules in {**frameworks.LAZY_IMPORTS, "torch": _LATE_IMPORTS}.items():
        if package in sys.modules and "torch" in sys.modules:
            yield from map(Import, modules)


def _import(step: Import, watched: set[str]) -> str | None:
    harmless = frameworks.HARMLESS_DRAWS.get(step.module.partition(".")[0])
    if harmless:
        with suppress(ImportError):
            __import__(harmless)
    drawn = random.getstate()
    try:
        with _noting_variables() as read:
            __import__(step.module, fromlist=step.names)
    except ModuleNotFoundError:  # the worker will say so
        pass
    except BaseException as error:
        return f"raises {type(error).__name__}"
    torch = sys.modules.get("torch")
    if read & watched:
        return f"reads {min(read & watched)}"
    if linux.holds_accelerator() or (torch and torch.cuda.is_initialized()):
        return "opens the GPU"
    if threading.active_count() > 1:
        return "starts a thread"
    if random.getstate() != drawn or (torch and torch.initial_seed() < 2**32):  # torch's own seeds have 64 bits
        return "uses a random generator"
    return None


@contextmanager
def _noting_variables() -> Iterator[set[str]]:
    read: set[str] = set()
    kind = type(os.environ)

    class Noting(kind):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> str:
            if not frameworks.is_rank_keeper(sys._getframe(1)):
                read.add(name)
            return str(super().__getitem__(name))

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = kind
