"""Running an elastic job's launcher, and carrying word between it and the coordinator."""

import json
import math
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError, Damaged
from covey.core.files import short_name
from covey.core.hardware import interface_with, thread_variables
from covey.core.terminal import clipped
from covey.elastic.launching.settings import input_variables
from covey.node.replicas.errands import Errands
from covey.node.replicas.full_disk import when_there_is_room
from covey.node.replicas.log import LogStream, Redactor
from covey.node.replicas.programs import Machine, Program
from covey.protocol.replicas import Exit, Launch
from covey.protocol.specs import ElasticSpec
from covey.protocol.states import Cause
from covey.runtimes import requirements
from covey.runtimes.containers.commands import share_with_group
from covey.runtimes.launcher import Launcher
from covey.runtimes.seat import Seat

_OUR_NEEDS = ("torch", "numpy", "psutil")
_SOCKET = ".launcher"
_WRITING_SECONDS = 50.0  # for the last checkpoint, once the workers have had their grace period


class Liaison(Program):
    def __init__(
        self,
        order: Launch,
        machine: Machine,
        launcher: Launcher,
        log: LogStream,
        errands: Callable[[threading.Event], Errands],
        restore: Callable[[Errands], object],
        disowned: threading.Event,
    ) -> None:
        assert isinstance(order.spec, ElasticSpec)
        super().__init__(order, machine, launcher, log)
        self._job, self._errands, self._restore, self._disowned = order.spec, errands, restore, disowned
        self._report: Any = None
        self._damage: Damaged | None = None
        self._news, self._has_exited = threading.Event(), threading.Event()

    def prepare(self, fetch: Callable[[str], Path]) -> None:
        needs, job = requirements.checked(self._job.requirements, "the job's requirements"), self._job
        self._code = fetch(job.code) if job.code else None
        self._earlier = str(fetch(job.checkpoints)) if job.checkpoints else None
        self._housing, self._imports = self._house(needs, _OUR_NEEDS), [self._code] if self._code else []

    def run(self, seat: Seat, gpus: Sequence[str]) -> int:
        order, job, host, cores = self._order, self._job, seat.members[0].host, math.ceil(self.pool.cpu)
        settings = {
            "job": order.job,
            "id": order.id,
            "host": host,
            "entry": job.entry,
            "args": job.args,
            "cores": cores,
        }
        settings |= {
            "out": str(seat.out),
            "earlier": self._earlier,
            "grace": order.grace,
            "options": asdict(job.options),
        }
        each = cores // count if isinstance(count := job.options.nproc_per_node, int) else 1
        defaults = thread_variables(max(each, 1))
        if interface := interface_with(host):  # gloo goes by the machine's name, which often stands for loopback
            defaults["GLOO_SOCKET_IFNAME"] = interface
        argv = [*self._housing.main_of("covey.elastic.launching.on_node"), str(seat.scratch / _SOCKET)]
        command = self._command(argv, defaults, input_variables(seat.inputs), seat, gpus)
        readable = [*command.readable, *[Path(self._earlier or "")] * bool(self._earlier)]
        command = replace(command, grace=order.grace + _WRITING_SECONDS, in_charge=True, readable=readable)
        self._writable = command.writable
        with socket.socket(socket.AF_UNIX) as listener:
            with short_name(seat.scratch / _SOCKET) as name:
                listener.bind(name)
            listener.listen(1)
            thread = threading.Thread(target=self._converse, args=(listener, settings), daemon=True)
            thread.start()
            try:
                watch = self.gauge.look if self.pool.memory else None
                status = self._housing.run(command, self._launcher, self._log.inlet, watch)
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()
        if self._damage:
            self.exit = Exit(cause=Cause.SETUP, detail=clipped(str(self._damage), 2000), is_final=True)
        return status

    def signal(self, number: int) -> None:
        """A launcher that has yet to report has no workers, and no handler either."""
        if self._report:
            super().signal(number)

    def _converse(self, listener: socket.socket, settings: dict[str, Any]) -> None:
        """The launcher dials us, since it may be in a container, which inherits no socket."""
        with suppress(OSError), listener.accept()[0] as line:
            threading.Thread(target=self._follow, args=(line, settings), daemon=True).start()
            (passing := threading.Thread(target=self._pass_on, daemon=True)).start()
            self._listen(line)
            passing.join()

    def _listen(self, line: socket.socket) -> None:
        redactor = Redactor(self._order.secrets.values())
        with suppress(OSError, ValueError), line.makefile("rb") as lines:
            for message in map(json.loads, lines):
                if message["type"] == "outcome":
                    self.exit = Exit(**message | {"detail": redactor.whole(message["detail"])[:2000]})
                elif message["type"] == "report":
                    message["record"]["causes"] = list(map(redactor.whole, message["record"]["causes"]))
                    message["unfit"] = {id: redactor.whole(why) for id, why in message.get("unfit", {}).items()}
                    self._report = message
                    self._news.set()
        self._has_exited.set()
        self._news.set()

    def _pass_on(self) -> None:
        """Only the latest report matters."""
        sent = None
        with suppress(CoveyError), self._errands(self._disowned) as errands:
            while not (self._has_exited.is_set() and self._report is sent):
                self._news.wait()
                self._news.clear()
                if (report := self._report) is not sent:
                    errands.call("POST", "report", sent := report)

    def _follow(self, line: socket.socket, settings: dict[str, Any]) -> None:
        def tell(type: str, **fields: Any) -> None:
            line.sendall(json.dumps({**fields, "type": type}).encode() + b"\n")

        def restore(is_needed: bool) -> None:
            try:
                count = when_there_is_room(partial(self._restore, errands), self._has_exited, self._log.say)
                if count and self._housing.engine:
                    share_with_group(list(map(str, self._writable)))
            except (CoveyError, OSError) as error:
                if is_needed and isinstance(error, Damaged):
                    self._damage = error
                    self._launcher.stop()
                    raise
                if not self._has_exited.is_set():
                    self._log.say(f"could not fetch the job's latest files: {error}")

        number = 0
        with suppress(CoveyError, OSError), self._errands(self._has_exited) as errands:
            tell("settings", settings=settings)
            while True:
                if not (generation := errands.call("GET", f"generation?after={number}")):
                    continue
                number, ids = generation["number"], [member["id"] for member in generation["members"]]
                tell("generation", **generation)
                if is_carried := generation["is_carried"] and generation["record"]["stateful"]:
                    tell("carried", number=number)
                # The leader gets the files in any case: it may lack the state, and has to clear old checkpoints away.
                if self._order.id in (ids[:1] if is_carried else ids):
                    restore(is_needed=not is_carried)
                    tell("restored", number=number)
