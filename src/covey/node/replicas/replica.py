"""One start of one replica: prepare it, wait for its peers, run it, and deliver what it leaves."""

import logging
import random
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from covey.core.activity import Activity
from covey.core.errors import CoveyError, Damaged, counted
from covey.core.terminal import clipped
from covey.core.units import show_seconds
from covey.node.replicas.errands import Errands
from covey.node.replicas.full_disk import when_there_is_room
from covey.node.replicas.liaison import Liaison
from covey.node.replicas.log import LogStream, Redactor
from covey.node.replicas.postmortem import diagnose, unsent_file
from covey.node.replicas.programs import CustomProgram, Machine, Program
from covey.node.replicas.saving import OutInUse, ReplicaFiles
from covey.node.replicas.workspace import Workspace
from covey.protocol.link import Link
from covey.protocol.replicas import Address, Exit, Launch, LogPiece, Peer
from covey.protocol.specs import CustomSpec
from covey.protocol.states import Cause, Notice
from covey.runtimes.conventions import failure_note
from covey.runtimes.launcher import Launcher
from covey.runtimes.seat import Member, Seat

logger = logging.getLogger("covey")

PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections
_SIGNAL_SECONDS = 0.2
_LOOK_SECONDS = 0.5
_AWAITED_IDLE_SECONDS = 600.0  # waiting for a server looks the same as waiting for ever


class Replica:
    def __init__(
        self, order: Launch, machine: Machine, workspace: Workspace, connect: Callable[[], Link], objection: str | None
    ) -> None:
        self.order, self.workspace = order, workspace
        self.halting, self.disowned = threading.Event(), threading.Event()
        self._machine, self._connect, self._objection = machine, connect, objection
        self._halted_as = (Cause.STOPPED, "was stopped")
        self._scratch = workspace.path / "replicas" / order.id
        self._redactor = Redactor(order.secrets.values())
        self._launcher, self._copier = Launcher(), Launcher()  # the second goes on after a halt, to save the outputs
        self._exited = threading.Event()
        self._running: Program | None = None
        self.notices_heard = 0

    def hear(self, notice: Notice) -> None:
        """Act on what the coordinator has to tell a replica that is running."""
        self.notices_heard += 1
        if notice is Notice.PRIMARY_FINISHED:
            threading.Thread(target=self._halt_once_idle, daemon=True).start()
        elif self._running:
            self._running.signal(signal.Signals[notice])

    def halt(self, *, node_is_leaving: bool = False) -> None:
        if node_is_leaving and not self.halting.is_set():
            self._halted_as = (Cause.LOST, f"was lost with its node, {self._machine.name}, which was shut down")
        self.halting.set()
        self._launcher.stop()

    def disown(self) -> None:
        self.disowned.set()
        self.halt()
        self._copier.stop()

    def live(self, forerunners: Sequence[threading.Thread]) -> None:
        """`forerunners` were given up for lost, and may still hold the GPUs that this one has been given."""
        exited, peak, is_final, is_unsaved = None, 0, False, False
        try:
            with ExitStack() as stack:
                send = partial(stack.enter_context(self._errands(self.disowned)).call, "POST", "log")
                self._log = when_there_is_room(partial(self._open_log, send), self.halting, logger.warning)
                stack.callback(self._log.close)
                self._files = ReplicaFiles(
                    self.order, self._machine, self.workspace, self._scratch, self._log, self._errands
                )
                program = self._program()
                gpus = self._await_turn(forerunners)
                seat, status, exited = when_there_is_room(
                    partial(self._run, program, gpus), self.halting, self._log.say
                )
                peak = program.gauge.peak
                # An engine signals the program together with us, so it may have ended before we could halt it.
                self._launcher.cut_short |= self._machine.is_pilot and self.halting.wait(_SIGNAL_SECONDS)
                note = failure_note(seat.scratch, self._redactor.whole) or ""
                cause, detail = diagnose(status, program.gauge, program.pool.memory, self._log.tail(), note)
                if program.exit:
                    cause, detail, is_final = program.exit.cause, program.exit.detail, program.exit.is_final
                if cause in (Cause.EXCEPTION, Cause.EXIT) and self.workspace.works_here:
                    detail = self._with_unsent_file(detail)
                if self._launcher.cut_short and not (program.exit and (is_final or cause is Cause.FINISHED)):
                    cause, detail = self._halted_as
                trouble = self._files.deliver(seat, cause, self._copier, self.disowned)
                if trouble and cause is Cause.FINISHED:
                    cause, detail, is_unsaved = Cause.SETUP, f"has finished, but {trouble}", True
        except Exception as error:
            if not isinstance(error, CoveyError | OSError):
                logger.exception("replica %s", self.order.id)
            cause, detail = self._halted_as if self.halting.is_set() else (Cause.SETUP, f"could not start: {error}")
            is_final = cause is Cause.SETUP and isinstance(error, Damaged | OutInUse)  # no further try could help
        self._exited.set()
        age = time.monotonic() - exited if exited else 0
        exit = Exit(
            cause=cause,
            detail=clipped(self._redactor.whole(detail), 2000),
            age=age,
            peak_memory=peak,
            is_final=is_final,
            is_unsaved=is_unsaved,
        )
        logger.info("replica %s %s", self.order.id, exit.detail.partition("\n")[0].removesuffix(":"))
        with suppress(CoveyError), self._errands(self.disowned) as errands:
            errands.call("POST", "exit", exit)

    def _open_log(self, send: Callable[[LogPiece], object]) -> LogStream:
        self._scratch.mkdir(parents=True, exist_ok=True)
        return LogStream(self._scratch, self._redactor, self.order.log_offset, send)

    def _run(self, program: Program, gpus: Sequence[str]) -> tuple[Seat, int, float]:
        """Prepare the program and run it. Return its seat, its exit status, and the time at which it exited."""
        seat = self._prepare(program)
        with self._files.saving():
            self._running = program
            status = program.run(seat, gpus)
            self._exited.set()
            return seat, status, time.monotonic()

    def _halt_once_idle(self) -> None:
        """Many a worker serves its primary and never ends by itself. Another still has outputs to compute or write."""
        is_awaited = isinstance(self.order.spec, CustomSpec) and self.order.spec.awaits_workers
        patience = max(self.order.grace, _AWAITED_IDLE_SECONDS * is_awaited)
        activity, busy_at = Activity(), time.monotonic()
        was_writing = False  # one that has just closed its file gets the time to end
        while not (self._exited.wait(_LOOK_SECONDS) or self.halting.is_set()):
            if not self._running or activity.is_busy(self._launcher.pid, _LOOK_SECONDS):
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at >= patience:
                is_writing = self._files.is_writing()
                if not (is_writing or was_writing):
                    self._halted_as = (Cause.STOPPED, f"was stopped after {show_seconds(patience)} with nothing to do")
                    return self.halt()
                busy_at, was_writing = time.monotonic(), is_writing
        return None

    def _with_unsent_file(self, detail: str) -> str:
        hint = unsent_file(self._log.tail(), self.workspace.working_folder.resolve())
        return f"{clipped(detail, 1600)}\n{hint}" if hint else detail

    def _program(self) -> Program:
        basics = (self.order, self._machine, self._launcher, self._log)
        if isinstance(self.order.spec, CustomSpec):
            return CustomProgram(*basics, self.workspace.shared)
        return Liaison(*basics, self._errands, self._restore, self.disowned)

    def _restore(self, errands: Errands) -> int:
        return self._files.restore(errands, self._launcher)

    def _await_turn(self, forerunners: Sequence[threading.Thread]) -> list[str]:
        """Return the replica's GPUs, once they are free."""
        if self.order.damage:
            raise Damaged(self.order.damage)
        if self._objection:
            raise CoveyError(f"node {self._machine.name} {self._objection}")
        self._launcher.check(wait=self.order.delay)
        while any(thread.is_alive() for thread in forerunners):
            self._launcher.check(wait=0.05)
        spec, rank, shared = self.order.spec, self.order.rank, self._machine.shared_gpus
        if not (shared and self.order.gpus):
            return self.order.gpus
        counts = [pool.gpus for pool in spec.needs()]
        if not (gpus := self.workspace.take_gpus(sum(counts), shared)):
            self._log.say("waiting for GPUs that another job on this machine is using")
        while not gpus:
            self._launcher.check(wait=random.uniform(0.1, 0.5))
            gpus = self.workspace.take_gpus(sum(counts), shared)
        return gpus[sum(counts[:rank]) :][: counts[rank]]

    def _prepare(self, program: Program) -> Seat:
        order, workspace = self.order, self.workspace
        with self._errands(self.halting) as errands:
            self._files.claim_out(self._launcher)
            fetch = partial(workspace.folder, errands=errands, call=self._files.caller(self._launcher))
            program.prepare(fetch)
            inputs = {name: fetch(source) for name, source in order.spec.inputs.items()}
            self._files.lay_out()
            if count := self._restore(errands):
                self._log.say(f"restored {counted(count, 'file')} of earlier attempts")
            with _holding_port(order.port) as port:
                address = Address(host=self._machine.address or errands.local_host(), port=port)
                while (peers := errands.call("POST", "ready", address)) is None:
                    self._launcher.check(wait=0.01)
        members = [Member(**Peer(**peer).model_dump()) for peer in peers]
        shutil.rmtree(scratch := self._scratch / "seat", ignore_errors=True)  # of a try that found the disk full
        scratch.mkdir()
        return Seat(
            job=order.job,
            members=members,
            rank=order.rank,
            entry=program.entry,
            cpu=program.pool.cpu,
            gpus=len(order.gpus),
            hyperparameters=order.spec.hyperparameters if isinstance(order.spec, CustomSpec) else {},
            spellings=order.spec.spellings if isinstance(order.spec, CustomSpec) else {},
            inputs=inputs,
            out=workspace.out,
            scratch=scratch,
            working_folder=self._files.working_folder,
            working_top=workspace.working_top,
            own_folders=self._files.own_folders,
        )

    def _errands(self, give_up: threading.Event) -> Errands:
        return Errands(self._connect(), self.order.id, give_up)


@contextmanager
def _holding_port(known: int | None) -> Iterator[int]:
    if known:
        yield known
        return
    for port in random.sample(PORTS, 100):
        with socket.socket() as holder:
            try:
                holder.bind(("", port))
            except OSError:
                continue
            yield port
            return
    raise CoveyError(f"found no free port from {PORTS[0]} to {PORTS[-1]}")
