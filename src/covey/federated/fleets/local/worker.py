"""A worker of the pool: load the app once, then play batch after batch."""

import os
import pickle
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.process.shared_memory import Mailbox, SharedMemory
from covey.core.values import codec
from covey.federated.fleets.local.batch import ClientBatch, work
from covey.federated.fleets.local.pickled_app import PickledApp
from covey.federated.fleets.local.store import ClientStore
from covey.federated.lifecycle.source import AppFile
from covey.federated.tasks.runner import TaskRunner


class WorkerSetup(NamedTuple):
    """What every worker of a pool is told once: the app, the number of clients, and the run's folders."""

    source: AppFile | PickledApp
    clients: int
    journal: Path
    outs: Path


class BatchOrder(NamedTuple):
    """The order to run a batch. It is the first note in a worker's mailbox, and the worker's own notes follow it."""

    terms: bytes  # pickled once for the whole exchange
    arguments_size: int
    batch: ClientBatch
    offset: int  # where in the worker's arena to add


def main() -> None:
    """Run batches until the pool closes the notifier. The arguments are the file descriptors that it has passed."""
    fds = [int(fd) for fd in sys.argv[-5:]]
    for fd in fds:
        os.set_inheritable(fd, False)
    del sys.argv[1:]
    linux.keep_freed_memory()
    linux.yield_to_waker()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    notifier, mailbox, setup = socket.socket(fileno=fds[0]), Mailbox(fds[1]), Mailbox(fds[2])
    arena, shared_arguments = SharedMemory(fds[3]), SharedMemory(fds[4])

    runner = pickled_terms = None
    pid = os.getpid()
    with suppress(ConnectionError):
        while notifier.recv(1):
            order: BatchOrder = mailbox.read()[0]
            try:
                # Not before the first order: by then the server's import has done any one-time download.
                runner = runner or _load_runner(setup.read()[0])
                if order.terms != pickled_terms:
                    pickled_terms, terms = order.terms, pickle.loads(order.terms)
                    arguments = codec.decode(shared_arguments.view(0, order.arguments_size))
                work(
                    runner,
                    terms,
                    arguments,
                    order.batch,
                    partial(arena.view, order.offset),
                    partial(_post, mailbox, pid),
                )
            except CoveyError as error:
                mailbox.post(error)
            notifier.send(b"!")


def _load_runner(setup: WorkerSetup) -> TaskRunner:
    return TaskRunner(setup.source.load()._ready_tasks(), setup.clients, ClientStore(setup.journal), setup.outs)


def _post(mailbox: Mailbox, worker: int, note: object) -> None:
    if os.getpid() != worker:  # a task has forked, and the fork has returned to us
        os._exit(0)
    mailbox.post(note)
