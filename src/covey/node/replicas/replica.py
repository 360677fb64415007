"""One start of one replica: prepare it, wait for its peers, run it, and deliver what it leaves."""

import logging
import random
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError, Damaged, counted
from covey.core.process import variables
from covey.core.process.activity import ActivityMonitor
from covey.core.secrets.redaction import Redactor
from covey.core.storage.files import remove_tree
from covey.core.text.units import show_seconds
from covey.node.replicas.exit_reason import diagnose, unsent_file
from covey.node.replicas.full_disk import when_there_is_room
from covey.node.replicas.job_files.workspace import Workspace
from covey.node.replicas.launcher_program import LauncherProgram
from covey.node.replicas.log import LogStream, secrets_of_replica
from covey.node.replicas.programs import CustomProgram, Machine, Program
from covey.node.replicas.requests import ReplicaRequests
from covey.node.replicas.saving import OutInUse, ReplicaFiles
from covey.protocol.client.link import Link
from covey.protocol.replicas import Address, LaunchOrder, LogPiece, Peer, ReplicaExit
from covey.protocol.specs import CustomSpec, ElasticSpec
from covey.protocol.states import ExitCause, Notice
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.conventions import failure_note
from covey.runtimes.execution.replica_context import ReplicaAddress, ReplicaContext

logger = logging.getLogger("covey")

PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections
_SIGNAL_SECONDS = 0.2
_LOOK_SECONDS = 0.5
_AWAITED_IDLE_SECONDS = 600.0  # waiting for a server looks the same as waiting for ever


class Replica:
    """One start of a replica on this node. `run` takes a thread, and other threads steer it."""

    def __init__(
        self,
        order: LaunchOrder,
        machine: Machine,
        workspace: Workspace,
        connect: Callable[[], Link],
        objection: str | None,
    ) -> None:
        self.order, self.workspace = order, workspace
        self.halting, self.disowned = threading.Event(), threading.Event()
        self._machine, self._connect, self._objection = machine, connect, objection
        self._halted_as = (ExitCause.STOPPED, "was stopped")
        self._scratch = workspace.path / "replicas" / order.id
        self._redactor = Redactor(secrets_of_replica(order))
        self._runner = CommandRunner()
        self._copier = CommandRunner()  # it goes on after a halt, to save the outputs
        self._exited = threading.Event()
        self._running: Program | None = None
        self.notices_heard = 0

    def notify(self, notice: Notice) -> None:
        """Act on a notice from the coordinator: a signal to pass on, or that the primary has finished."""
        self.notices_heard += 1
        if notice is Notice.PRIMARY_FINISHED:
            threading.Thread(target=self._halt_once_idle, daemon=True).start()
        elif notice is Notice.STACKS_WANTED:
            if isinstance(self._running, LauncherProgram):
                self._running.ask_for_stacks()
        elif self._running:
            self._running.signal(signal.Signals[notice])

    def halt(self, *, node_is_leaving: bool = False) -> None:
        """Stop the program, with its grace period. Its outputs and its exit are still delivered."""
        if node_is_leaving and not self.halting.is_set():
            self._halted_as = (ExitCause.LOST, f"was lost with its node, {self._machine.name}, which was shut down")
        self.halting.set()
        self._runner.stop()

    def disown(self) -> None:
        """Stop the program and deliver nothing more, since the coordinator has given this replica up."""
        self.disowned.set()
        self.halt()
        self._copier.stop()

    def run(self, predecessors: Sequence[threading.Thread]) -> None:
        """Prepare and run the replica, save its files, and report how it has ended.

        `predecessors` are the threads of disowned replicas, which may still hold the GPUs that this one has been given.
        """
        exited, peak, is_final, is_unsaved = None, 0, False, False
        is_raised = False
        try:
            with ExitStack() as stack:
                send = partial(stack.enter_context(self._requests(self.disowned)).call, "POST", "log")
                self._log = when_there_is_room(partial(self._open_log, send), self.halting, logger.warning)
                stack.callback(self._log.close)
                self._files = ReplicaFiles(
                    self.order, self._machine, self.workspace, self._scratch, self._log, self._requests
                )
                program = self._program()
                gpus = self._await_turn(predecessors)
                context, status, exited = when_there_is_room(
                    partial(self._run_program, program, gpus), self.halting, self._log.say
                )
                peak = program.gauge.peak
                # An engine signals the program together with us, so it may have ended before we could halt it.
                self._runner.cut_short |= self._machine.is_pilot and self.halting.wait(_SIGNAL_SECONDS)
                note = failure_note(context.scratch, self._redactor.whole) or ""
                cause, detail = diagnose(status, program.gauge, program.pool.memory, self._log.tail(), note)
                if program.exit:
                    cause, detail, is_final = program.exit.cause, program.exit.detail, program.exit.is_final
                    is_raised = program.exit.is_raised
                if cause in (ExitCause.EXCEPTION, ExitCause.EXIT) and self.workspace.works_here:
                    detail = self._with_unsent_file(detail)
                if cause in (ExitCause.EXCEPTION, ExitCause.EXIT):
                    detail += variables.advice_on_missing(detail, {*self.order.spec.env, *self.order.secrets})
                if self._runner.cut_short and not (program.exit and (is_final or cause is ExitCause.FINISHED)):
                    cause, detail = self._halted_as
                trouble = self._files.deliver(context, cause, self._copier, self.disowned)
                if trouble and cause is ExitCause.FINISHED:
                    cause, detail, is_unsaved = ExitCause.SETUP, f"has finished, but {trouble}", True
        except Exception as error:
            if not isinstance(error, CoveyError | OSError):
                logger.exception("replica %s", self.order.id)
            cause, detail = self._halted_as if self.halting.is_set() else (ExitCause.SETUP, f"could not start: {error}")
            is_final = cause is ExitCause.SETUP and isinstance(error, Damaged | OutInUse)  # no further try could help
        self._exited.set()
        age = time.monotonic() - exited if exited else 0
        exit = ReplicaExit(
            cause=cause,
            detail=clipped(self._redactor.whole(detail), 2000),
            age=age,
            peak_memory=peak,
            is_final=is_final,
            is_raised=is_raised,
            is_unsaved=is_unsaved,
        )
        logger.info("replica %s %s", self.order.id, exit.detail.partition("\n")[0].removesuffix(":"))
        with suppress(CoveyError), self._requests(self.disowned) as requests:
            requests.call("POST", "exit", exit)

    def _open_log(self, send: Callable[[LogPiece], object]) -> LogStream:
        self._scratch.mkdir(parents=True, exist_ok=True)
        return LogStream(self._scratch, self._redactor, self.order.log_offset, send)

    def _run_program(self, program: Program, gpus: Sequence[str]) -> tuple[ReplicaContext, int, float]:
        """Prepare the program and run it. Return its context, its exit status, and the time at which it exited."""
        context = self._prepare(program)
        with self._files.saving():
            self._running = program
            status = program.run(context, gpus)
            self._exited.set()
            return context, status, time.monotonic()

    def _halt_once_idle(self) -> None:
        """Halt a worker that has nothing left to do after its primary has finished.

        Many a worker serves its primary and never ends by itself. Another still has outputs to compute or write.
        """
        is_awaited = isinstance(self.order.spec, CustomSpec) and self.order.spec.awaits_workers
        patience = max(self.order.grace, _AWAITED_IDLE_SECONDS * is_awaited)
        activity, busy_at = ActivityMonitor(), time.monotonic()
        was_writing = False  # one that has just closed its file gets the time to end
        while not (self._exited.wait(_LOOK_SECONDS) or self.halting.is_set()):
            if not self._running or activity.is_busy(self._runner.pid, _LOOK_SECONDS):
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at >= patience:
                is_writing = self._files.is_writing()
                if not (is_writing or was_writing):
                    self._halted_as = (
                        ExitCause.STOPPED,
                        f"was stopped after {show_seconds(patience)} with nothing to do",
                    )
                    return self.halt()
                busy_at, was_writing = time.monotonic(), is_writing
        return None

    def _with_unsent_file(self, detail: str) -> str:
        hint = unsent_file(self._log.tail(), self.workspace.working_folder.resolve())
        if not hint and self.workspace.shared and self.order.rank and "Checkpoint file not found" in detail:
            hint = "Replicas on different nodes do not see each other's new files; under `covey launch` they do."
        return f"{clipped(detail, 1600)}\n{hint}" if hint else detail

    def _program(self) -> Program:
        basics = (self.order, self._machine, self._runner, self._log)
        if isinstance(self.order.spec, CustomSpec):
            return CustomProgram(*basics, self.workspace.shared)
        return LauncherProgram(*basics, self._requests, self._restore, self._files.share_with_peers, self.disowned)

    def _restore(self, requests: ReplicaRequests) -> int:
        return self._files.restore(requests, self._runner)

    def _await_turn(self, predecessors: Sequence[threading.Thread]) -> list[str]:
        """Return the replica's GPUs, once they are free."""
        if self.order.damage:
            raise Damaged(self.order.damage)
        if self._objection:
            raise CoveyError(f"node {self._machine.name} {self._objection}")
        self._runner.check(wait=self.order.delay)
        while any(thread.is_alive() for thread in predecessors):
            self._runner.check(wait=0.05)
        spec, rank, shared = self.order.spec, self.order.rank, self._machine.shared_gpus
        if not (shared and self.order.gpus):
            return self.order.gpus
        counts = [pool.gpus for pool in spec.needs()]
        gpus = self.workspace.take_gpus(sum(counts), shared)
        if not gpus:
            self._log.say("waiting for GPUs that another job on this machine is using")
        while not gpus:
            self._runner.check(wait=random.uniform(0.1, 0.5))
            gpus = self.workspace.take_gpus(sum(counts), shared)
        return gpus[sum(counts[:rank]) :][: counts[rank]]

    def _prepare(self, program: Program) -> ReplicaContext:
        order, workspace = self.order, self.workspace
        with self._requests(self.halting) as requests:
            self._files.claim_out(self._runner)
            fetch = partial(workspace.folder, requests=requests, call=self._files.caller(self._runner))
            program.prepare(fetch)
            inputs = {name: fetch(source) for name, source in order.spec.inputs.items()}
            self._files.lay_out()
            count = self._restore(requests)
            if count:
                self._log.say(f"restored {counted(count, 'file')} of earlier attempts")
            with _holding_port(order.port) as port:
                address = Address(host=self._host(requests), port=port)
                peers = requests.call("POST", "ready", address)
                while peers is None:
                    self._runner.check(wait=0.01)
                    peers = requests.call("POST", "ready", address)
        members = [ReplicaAddress(**Peer(**peer).model_dump()) for peer in peers]
        scratch = self._scratch / "scratch"
        remove_tree(scratch, ignore_errors=True)  # of a try that found the disk full
        scratch.mkdir()
        return ReplicaContext(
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

    def _host(self, requests: ReplicaRequests) -> str:
        """torch.distributed asks callers for no key, so an elastic job that has no other node stays on loopback."""
        if isinstance(self.order.spec, ElasticSpec) and self.order.spec.max_nodes == 1:
            return "127.0.0.1"
        return self._machine.address or requests.local_host()

    def _requests(self, give_up: threading.Event) -> ReplicaRequests:
        return ReplicaRequests(self._connect(), self.order.id, give_up)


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
