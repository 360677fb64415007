"""Running an elastic job's launcher, and relaying messages between it and the coordinator."""

import math
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError, Damaged
from covey.core.process.hardware import interface_with, thread_variables
from covey.core.secrets.redaction import Redactor
from covey.core.storage.files import short_name
from covey.elastic.launcher.settings import LauncherSettings, input_variables
from covey.elastic.launcher.workers import secret_variables
from covey.elastic.messages.codec import MalformedMessage, Message, decode, encode
from covey.elastic.messages.files import FileSharingSetup
from covey.elastic.messages.node import (
    FilesRestored,
    GenerationFormed,
    LauncherStatus,
    LaunchOutcome,
    StacksTaken,
    StacksWanted,
    StateCarried,
    ToNode,
)
from covey.elastic.messages.peers import MemberAddress
from covey.node.replicas.certificate import certificate_from
from covey.node.replicas.full_disk import when_there_is_room
from covey.node.replicas.log import LogStream, secrets_of_replica
from covey.node.replicas.programs import Machine, Program
from covey.node.replicas.requests import ReplicaRequests
from covey.protocol.replicas import Generation, LaunchOrder, NodeStacks, RankStack, ReplicaExit
from covey.protocol.specs import ElasticSpec
from covey.protocol.states import ExitCause
from covey.runtimes.execution import requirements
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers.commands import share_with_group
from covey.runtimes.execution.replica_context import ReplicaContext

_OUR_NEEDS = ("torch", "numpy", "psutil")
_SOCKET = ".launcher"
_STACK_CHARACTERS = 16 << 10  # so that those of the most workers fit one message
_WRITING_SECONDS = 50.0  # for the last checkpoint, once the workers have had their grace period


class LauncherProgram(Program):
    """The program of an elastic job's replica: a launcher, which talks to this node over a Unix socket."""

    def __init__(
        self,
        order: LaunchOrder,
        machine: Machine,
        runner: CommandRunner,
        log: LogStream,
        requests: Callable[[threading.Event], ReplicaRequests],
        restore: Callable[[ReplicaRequests], object],
        share: Callable[[Path], FileSharingSetup],
        disowned: threading.Event,
    ) -> None:
        assert isinstance(order.spec, ElasticSpec)
        super().__init__(order, machine, runner, log)
        self._job, self._requests, self._restore, self._disowned = order.spec, requests, restore, disowned
        self._share = share
        self._redactor = Redactor(secrets_of_replica(order))
        self._report: LauncherStatus | None = None
        self._connection: socket.socket | None = None
        self._telling = threading.Lock()
        self._damage: Damaged | None = None
        self._news, self._has_exited = threading.Event(), threading.Event()

    def prepare(self, fetch: Callable[[str], Path]) -> None:
        needs, job = requirements.checked(self._job.requirements, "the job's requirements"), self._job
        self._code = fetch(job.code) if job.code else None
        self._earlier = fetch(job.checkpoints) if job.checkpoints else None
        self._execution = self._prepare_environment(needs, _OUR_NEEDS)
        self._imports = [self._code] if self._code else []

    def run(self, context: ReplicaContext, gpus: Sequence[str]) -> int:
        order, job, host, cores = self._order, self._job, context.members[0].host, math.ceil(self.pool.cpu)
        settings = LauncherSettings(
            job=order.job,
            entry=job.entry,
            args=job.args,
            options=job.options,
            out=context.out,
            grace=order.grace,
            cores=cores,
            id=order.id,
            host=host,
            earlier=self._earlier,
            names_ranks=True,
            memory=self.pool.memory,
            resumes=order.resumes,
            sharing=self._share(context.scratch) if job.max_nodes > 1 else None,
        )
        count = job.options.nproc_per_node
        each = cores // count if isinstance(count, int) else 1
        defaults = thread_variables(max(each, 1))
        interface = interface_with(host)
        if interface:  # gloo goes by the machine's name, which often stands for loopback
            defaults["GLOO_SOCKET_IFNAME"] = interface
        argv = [*self._execution.main_of("covey.elastic.launcher.on_node"), str(context.scratch / _SOCKET)]
        arranged = input_variables(context.inputs) | secret_variables.naming(order.secrets, job.env)
        command = self._command(argv, defaults, arranged, context, gpus)
        readable = [*command.readable, *([self._earlier] if self._earlier else [])]
        command = replace(command, grace=order.grace + _WRITING_SECONDS, in_charge=True, readable=readable)
        self._writable = command.writable
        with socket.socket(socket.AF_UNIX) as listener:
            with short_name(context.scratch / _SOCKET) as name:
                listener.bind(name)
            listener.listen(1)
            thread = threading.Thread(target=self._converse, args=(listener, settings), daemon=True)
            thread.start()
            try:
                watch = self.gauge.look if self.pool.memory else None
                status = self._execution.run(command, self._runner, self._log.inlet, watch)
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()
        if self._damage:
            detail = clipped(self._redactor.whole(str(self._damage)), 2000)
            self.exit = ReplicaExit(cause=ExitCause.SETUP, detail=detail, is_final=True)
        return status

    def signal(self, number: int) -> None:
        """Pass a signal on, once the launcher has reported. Before that it has no workers, and no handler either."""
        if self._report:
            super().signal(number)

    def ask_for_stacks(self) -> None:
        """Have the launcher find out where its workers are. This returns at once, and the answer is posted later."""

        def ask() -> None:
            if not self._report:  # it is still doing the imports, and has no workers
                return self._post_stacks([])
            with suppress(OSError):
                return self._tell(StacksWanted())
            return None

        threading.Thread(target=ask, daemon=True).start()

    def _post_stacks(self, stacks: list[tuple[int, str]]) -> None:
        with suppress(CoveyError, ValueError), self._requests(self._has_exited) as requests:
            masked = {rank: clipped(self._redactor.whole(text), _STACK_CHARACTERS) for rank, text in stacks}
            requests.call("POST", "stacks", NodeStacks(ranks=[RankStack(rank=at, stack=masked[at]) for at in masked]))

    def _tell(self, message: Message) -> None:
        assert self._connection
        with self._telling:
            self._connection.sendall(encode(message) + b"\n")

    def _converse(self, listener: socket.socket, settings: LauncherSettings) -> None:
        """The launcher connects to us, since it may be in a container, which inherits no socket."""
        with suppress(OSError), listener.accept()[0] as connection:
            self._connection = connection
            threading.Thread(target=self._follow, args=(settings,), daemon=True).start()
            passing = threading.Thread(target=self._pass_on, daemon=True)
            passing.start()
            self._listen(connection)
            passing.join()

    def _listen(self, connection: socket.socket) -> None:
        """Read the launcher's messages, with their secrets masked, until it is gone or sends a malformed one."""
        mask = self._redactor.whole
        with suppress(OSError, ValueError, MalformedMessage), connection.makefile("rb") as lines:
            for line in lines:
                match decode(line, ToNode):
                    case LaunchOutcome(cause, detail, is_final, is_raised):
                        detail = clipped(mask(detail), 2000)
                        self.exit = ReplicaExit(cause=cause, detail=detail, is_final=is_final, is_raised=is_raised)
                    case StacksTaken(stacks):
                        threading.Thread(target=self._post_stacks, args=(stacks,), daemon=True).start()
                    case LauncherStatus(record=record, unfit=unfit) as status:
                        record = replace(record, causes=list(map(mask, record.causes)))
                        self._report = replace(status, record=record, unfit={id: mask(unfit[id]) for id in unfit})
                        self._news.set()
        self._has_exited.set()
        self._news.set()

    def _pass_on(self) -> None:
        """Post the launcher's reports to the coordinator. Only the latest matters."""
        sent = None
        with suppress(CoveyError), self._requests(self._disowned) as requests:
            while not (self._has_exited.is_set() and self._report is sent):
                self._news.wait()
                self._news.clear()
                report = self._report
                if report and report is not sent:
                    sent = report
                    requests.call("POST", "report", asdict(report))

    def _follow(self, settings: LauncherSettings) -> None:
        """Send the launcher its settings, and then each generation that the coordinator forms."""

        def restore(is_needed: bool) -> None:
            try:
                count = when_there_is_room(partial(self._restore, requests), self._has_exited, self._log.say)
                if count and self._execution.engine:
                    share_with_group(list(map(str, self._writable)))
            except (CoveyError, OSError) as error:
                if is_needed and isinstance(error, Damaged):
                    self._damage = error
                    self._runner.stop()
                    raise
                if not self._has_exited.is_set():
                    self._log.say(f"could not fetch the job's latest files: {error}")

        number = 0
        with suppress(CoveyError, OSError), self._requests(self._has_exited) as requests:
            self._tell(settings)
            while True:
                answer = requests.call("GET", f"generation?after={number}")
                if not answer:
                    continue
                generation = Generation.model_validate(answer)
                number, ids = generation.number, [member.id for member in generation.members]
                members = [MemberAddress(one.id, one.node, one.host, one.port) for one in generation.members]
                self._tell(GenerationFormed(number, members, certificate_from(generation.key), generation.record))
                is_carried = generation.is_carried and bool(generation.record and generation.record.stateful)
                if is_carried:
                    self._tell(StateCarried(number))
                # The leader gets the files in any case: it may lack the state, and has to clear old checkpoints away.
                if self._order.id in (ids[:1] if is_carried else ids):
                    restore(is_needed=not is_carried)
                    self._tell(FilesRestored(number))
