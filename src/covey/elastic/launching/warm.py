"""The warm parent: it does a script's slow imports once, and forks each worker from there.

An import that must not be shared is caught in the act. The parent then starts over, and leaves it to the workers.
"""

import gc
import os
import random
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil  # noqa: F401  keepers need it, and are forked from here

from covey.core import linux
from covey.core.keeper import STOP_SIGNALS, USER_SIGNALS
from covey.core.sources import files_of
from covey.core.supervisor import fork_tree
from covey.elastic.channel import Channel, Message
from covey.elastic.launching import worker
from covey.elastic.launching.imports import Import, Prelude, Setting, prelude_of
from covey.elastic.launching.settings import PER_WORKER

# What DDP and optimisers import at their first use, and our own side.
_LATE_IMPORTS = ("torch._dynamo", "covey.elastic.training.state", "covey.elastic.training.shards")


def main() -> None:
    for number in STOP_SIGNALS:  # the launcher ends us, once its workers have saved
        signal.signal(number, lambda *_: None)
    launcher = Channel(int(sys.argv[-1]))
    job = launcher.receive()[0]
    if not job:
        return None
    sys.argv[:] = sys.argv[2:-1]
    job["entry"] = sys.argv[0]
    os._exit = worker.conclude_and_exit  # before any module of the script's can import it by name
    entry, root = _enter(job)
    prelude = Prelude() if job["cold"] or not entry else prelude_of(entry, root)
    if spoiler := _warm_up(prelude, job["skip"]):
        launcher.send({"module": spoiler[0], "because": spoiler[1]})
        os._exit(0)
    for number in USER_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # an import may have put in a handler of its own
            signal.signal(number, worker.ignore_until_started)
    gc.freeze()  # or each worker's collections would copy every page that has an object
    is_warm = "torch.distributed" in sys.modules
    launcher.send({"warm": is_warm, "ended_at": prelude.ended_at if prelude.uses_torch and not is_warm else None})
    while files := launcher.receive()[1]:
        if fork_tree(files[0], job["grace"], files[1:]):
            launcher.close()
            return worker.serve(job, *files[1:])
    os._exit(0)


def _enter(job: Message) -> tuple[Path | None, Path]:
    """Give this process the script's path. Return its file, and the folder of its own modules."""
    if job["run_as"] == "script":
        sys.path.insert(0, str((entry := Path(job["entry"]).resolve()).parent))
        return entry, entry.parent
    sys.path.insert(0, str(Path.cwd()))
    for root in map(Path, sys.path) if job["run_as"] == "module" else ():
        if found := files_of(f"{job['entry']}.__main__", root):
            return found[-1], root
    return None, Path.cwd()


def _warm_up(prelude: Prelude, skip: Collection[str]) -> tuple[str, str] | None:
    """Return the first module that cannot be shared, and why."""
    before = {step.name: os.environ.get(step.name) for step in prelude.steps if isinstance(step, Setting)}
    for step in (*prelude.steps, *map(Import, _LATE_IMPORTS)):
        if isinstance(step, Setting):
            (os.environ.setdefault if step.is_default else os.environ.__setitem__)(step.name, step.value)
        elif step.module not in skip and (step.module not in _LATE_IMPORTS or "torch" in sys.modules):
            watched = {*PER_WORKER, *(prelude.volatile if step.module in _LATE_IMPORTS else ())}
            if because := _import(step, watched):
                return step.module, because
    for name, value in before.items():  # the script may read one before it sets it
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    return None


def _import(step: Import, watched: set[str]) -> str | None:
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
            read.add(name)
            return str(super().__getitem__(name))

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = kind
