"""A worker of the pool: load the app once, then play batch after batch."""

import os
import pickle
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from covey.core import codec, linux
from covey.core.errors import CoveyError
from covey.core.shared import Mailbox, SharedMemory
from covey.federated.perform import Stage
from covey.federated.simulation.batch import Batch, work
from covey.federated.simulation.shipping import PickledApp
from covey.federated.simulation.store import ClientStore
from covey.federated.source import AppFile


class Setup(NamedTuple):
    source: AppFile | PickledApp
    clients: int
    journal: Path
    outs: Path


class Order(NamedTuple):
    """The first note in a worker's mailbox. The worker's own notes follow it."""

    terms: bytes  # pickled once for the whole exchange
    arguments_size: int
    batch: Batch
    offset: int  # where in the worker's arena to add


def main() -> None:
    fds = [int(fd) for fd in sys.argv[-5:]]
    for fd in fds:
        os.set_inheritable(fd, False)
    del sys.argv[1:]
    linux.keep_freed_memory()
    linux.yield_to_waker()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    bell, mailbox, setup = socket.socket(fileno=fds[0]), Mailbox(fds[1]), Mailbox(fds[2])
    arena, shared_arguments = SharedMemory(fds[3]), SharedMemory(fds[4])

    stage = pickled_terms = None
    pid = os.getpid()
    with suppress(ConnectionError):
        while bell.recv(1):
            order: Order = mailbox.read()[0]
            try:
                # Not before the first order: by then the server's import has done any one-time download.
                stage = stage or _stage(setup.read()[0])
                if order.terms != pickled_terms:
                    pickled_terms, terms = order.terms, pickle.loads(order.terms)
                    arguments = codec.decode(shared_arguments.view(0, order.arguments_size))
                work(
                    stage,
                    terms,
                    arguments,
                    order.batch,
                    partial(arena.view, order.offset),
                    partial(_post, mailbox, pid),
                )
            except CoveyError as error:
                mailbox.post(error)
            bell.send(b"!")


def _stage(setup: Setup) -> Stage:
    return Stage(setup.source.load()._ready_tasks(), setup.clients, ClientStore(setup.journal), setup.outs)


def _post(mailbox: Mailbox, worker: int, note: object) -> None:
    if os.getpid() != worker:  # a task has forked, and the fork has returned to us
        os._exit(0)
    mailbox.post(note)
