"""One slot of the pool: its worker, the workers that replace it, and the memory that outlasts each of them."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from covey.core.errors import CoveyError
from covey.core.process.hardware import worker_environment
from covey.core.process.shared_memory import Mailbox, SharedMemory
from covey.core.process.supervisor import ProcessTree, describe_exit, python_command
from covey.federated.aggregate.layout import Layout
from covey.federated.aggregate.reply import Reply
from covey.federated.fleet import Delivery, ExchangeTerms
from covey.federated.fleets.local.batch import Answered, ClientBatch, GroupSum, Started, read_note
from covey.federated.fleets.local.worker import BatchOrder
from covey.federated.tasks.runner import late
from covey.protocol.states import MAX_ATTEMPTS

_GRACE_SECONDS = 2.0
_LOOK_SECONDS = 1.0
# Subtotals wait in the arena for their turn in the sum. Past this size they wait on disk instead.
_ARENA_BYTES = 16 << 20


class PoolSlot:
    """Gives one worker a batch at a time, and replaces it if it dies or misses a deadline.

    Orders and notes pass through a mailbox in shared memory, and sums through an arena. One byte on the `notifier`
    socket says that there is an order, or that the batch is done.
    """

    def __init__(self, number: int, threads: int, shared_fds: Sequence[int]) -> None:
        self.busy = False
        self.task_seconds = 0.0  # the mean over the latest batch
        self.check_at = 0.0  # when to look at the notes of a worker that has not signalled
        self._environment = worker_environment(number, threads, os.environ)
        self._shared_fds = shared_fds
        self._mailbox = Mailbox()
        self._arena = SharedMemory()
        self._waiting: list[tuple[GroupSum, int]] = []  # each with the offset of its end
        self._worker: tuple[ProcessTree, socket.socket] | None = None

    def start_worker(self) -> tuple[ProcessTree, socket.socket]:
        """Return the worker's process and its notifier, starting it if there is none."""
        if self._worker is None:
            notifier, theirs = socket.socketpair()
            setup, arguments = self._shared_fds
            fds = (theirs.fileno(), self._mailbox.fd, setup, self._arena.fd, arguments)
            argv = [*python_command("covey.federated.fleets.local.worker"), *map(str, fds)]
            with theirs:
                self._worker = (
                    ProcessTree(argv, env=self._environment, pass_fds=fds, grace=_GRACE_SECONDS),
                    notifier,
                )
        return self._worker

    def fds(self) -> list[int]:
        """The file descriptors of which one turns readable when there is something for `attend` to do."""
        return [part.fileno() for part in self._worker or ()]

    def begin(self, terms: ExchangeTerms, pickled_terms: bytes, arguments_size: int, batch: ClientBatch) -> None:
        """Hand the worker a batch. The slot is `busy` until `attend` has delivered all of it."""
        self.busy = True
        self._terms = terms
        self._order = BatchOrder(pickled_terms, arguments_size, batch, self._free_offset(terms.spool))
        self._answers: dict[int, Answered] = {}
        self._delivered: set[int] = set()
        self._losses: Counter[int | None] = Counter()
        self._send(batch)

    def attend(self) -> Delivery | None:
        """Deal with a finished batch, a lost worker or a passed deadline. Return what can be delivered."""
        tree, notifier = self.start_worker()
        try:
            finished = bool(notifier.recv(1, socket.MSG_DONTWAIT))
            lost = not finished
        except BlockingIOError:
            finished, lost = False, tree.poll() is not None
        except ConnectionError:
            finished, lost = False, True
        if finished:
            self._read_notes()
            return self._deliver()
        if lost:
            tree.poll(_GRACE_SECONDS)  # let it end with a status of its own
            self._recover(overdue=None)
        else:
            overdue = self._look()
            if overdue:
                self._recover(overdue)
        if self._worker is None:  # it was lost, and has left nothing for a successor to do
            return self._deliver()
        # Failures do not wait for the end of the batch, so that the user hears of them at once.
        failed = self._undelivered(reply for reply, _ in self._answers.values() if reply.failure)
        return Delivery(failed) if failed else None

    def _undelivered(self, replies: Iterable[Reply]) -> list[Reply]:
        fresh = [reply for reply in replies if reply.client not in self._delivered]
        self._delivered.update(reply.client for reply in fresh)
        return fresh

    def _send(self, batch: ClientBatch) -> None:
        self._mailbox.clear()
        self._mailbox.post(self._order._replace(batch=batch))
        self.check_at = time.monotonic() + min(self._terms.deadline or _LOOK_SECONDS, _LOOK_SECONDS)
        with suppress(ConnectionError):  # a worker that died idle is found by `attend`
            self.start_worker()[1].send(b"!")

    def _read_notes(self) -> Started | Answered | None:
        """Take the worker's answers, and return its last note."""
        posted = self._mailbox.read(skip=1)
        if posted and isinstance(posted[-1], CoveyError):
            raise posted[-1]
        notes = [read_note(note) for note in posted]
        starts = [note.at for note in notes if isinstance(note, Started)]
        if starts:
            self.task_seconds = (time.monotonic() - starts[0]) / len(starts)
        self._answers |= {note.reply.client: note for note in notes if isinstance(note, Answered)}
        return notes[-1] if notes else None

    def _summed_layout(self) -> Layout | None:
        return next((self._terms.like or reply.layout for reply, added in self._answers.values() if added), None)

    def _look(self) -> Started | None:
        """Return the task under way if it is past its deadline."""
        last, now = self._read_notes(), time.monotonic()
        self.check_at = now + _LOOK_SECONDS
        if self._terms.deadline:
            started = last if isinstance(last, Started) else None
            self.check_at = min(self.check_at, (started.at if started else now) + self._terms.deadline)
            return started if self.check_at <= now else None
        return None

    def _recover(self, overdue: Started | None) -> None:
        """Replace the worker, and have the next one go on where it stopped."""
        ending = describe_exit(self.end_worker())
        last = self._read_notes()
        if isinstance(last, Answered) and last.added:  # it died while adding, so the sum is spoilt
            self._answers = {index: answer for index, answer in self._answers.items() if not answer.added}
        client = last.client if isinstance(last, Started) else last.reply.client if last else None

        if overdue and self._terms.deadline:
            if last == overdue:  # or else it finished just as we ended the worker
                self._fail(overdue.client, late(self._terms.deadline), self._terms.deadline)
        elif client not in self._answers:
            self._losses[client] += 1
            if self._losses[client] == MAX_ATTEMPTS:
                if client is None:
                    raise CoveyError(f"a worker {ending} while loading the app, {MAX_ATTEMPTS} times")
                self._fail(client, f"lost its worker {MAX_ATTEMPTS} times; the last one {ending}")
        if client is not None:
            del self._losses[None]

        whole = self._order.batch
        rest = [member for member in whole.members if member.client not in self._answers]
        if rest:
            self._send(ClientBatch(rest, whole.sums, self._summed_layout()))

    def _fail(self, client: int, reason: str, seconds: float | None = None) -> None:
        self._answers[client] = Answered(Reply(client, reason, seconds=seconds), added=False)

    def _deliver(self) -> Delivery:
        self.busy = False
        subtotal, offset = None, self._order.offset
        layout = self._summed_layout()
        if self._terms.summation and layout:
            partial = self._terms.summation.partial(layout, lambda size: self._arena.view(offset, size), begun=True)
            subtotal = GroupSum(partial)
            self._waiting.append((subtotal, offset + partial.nbytes))
        return Delivery(self._undelivered(reply for reply, _ in self._answers.values()), subtotal)

    def _free_offset(self, folder: Path) -> int:
        self._waiting = [(subtotal, end) for subtotal, end in self._waiting if subtotal.in_memory]
        if self._waiting and self._waiting[-1][1] > _ARENA_BYTES:
            for subtotal, _ in self._waiting:
                subtotal.park(folder)
            self._waiting.clear()
        return self._waiting[-1][1] if self._waiting else 0

    def dismiss(self) -> None:
        """Tell the worker to end, without waiting: an idle one is asked to, and a busy one is signalled."""
        if self._worker:
            tree, notifier = self._worker
            with suppress(OSError):
                notifier.shutdown(socket.SHUT_RDWR)
            if self.busy:
                tree.stop()

    def end_worker(self, patience: float = 0) -> int:
        """Give the worker `patience` seconds to end, then end it. Return its exit status."""
        if self._worker is None:
            return 0
        tree, notifier = self._worker
        tree.poll(patience)
        status = tree.close()
        notifier.close()
        self._worker = None
        return status

    def reset(self) -> None:
        """Drop the rest of an exchange that was abandoned."""
        self._waiting.clear()
        if self.busy:
            self.end_worker()
            self.busy = False

    def close(self) -> None:
        """End the worker, and free the slot's memory."""
        self.end_worker(patience=_GRACE_SECONDS)  # time for the app's exit handlers
        self._mailbox.close()
        self._arena.close()
