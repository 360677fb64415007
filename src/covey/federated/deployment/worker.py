"""The warm worker of one job on a node: pull a task from the node's task API, do it, push the result."""

import base64
import json
import os
import socket
import sys
import urllib.parse
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.core import codec, linux, logfile, terminal
from covey.core.checksums import quick_checksum
from covey.core.errors import CoveyError, UsageError
from covey.core.examples import Example, Selector, SelectorError
from covey.core.files import Buffer
from covey.core.memory import ReusedMemory
from covey.core.tracebacks import explain, users_frames
from covey.core.values import Value
from covey.federated.called import Member
from covey.federated.carryover.guard import CarryoverGuard
from covey.federated.deployment import payloads
from covey.federated.fleet import Terms
from covey.federated.moment import Moment
from covey.federated.perform import Stage, describe_failure
from covey.federated.source import AppFile
from covey.protocol.link import Body, Link, Rejected, Unavailable
from covey.protocol.phases import Outcome
from covey.protocol.states import MAX_LOG_CHARACTERS

_HELD = b"held by the node"  # which knows the versions; a worker sees only the one that its task starts from
_FAULTS = (
    (SelectorError, Outcome.SELECTOR_ERROR),
    (OSError, Outcome.IO_ERROR),
    (ValueError, Outcome.INVALID_ARGUMENT),
    (TypeError, Outcome.INVALID_ARGUMENT),
)


class _Task:
    """The task API, for as long as one task lasts."""

    def __init__(self, link: Link, brief: dict[str, Any], memory: ReusedMemory) -> None:
        self._memory = memory
        self._link = link
        self._brief = brief
        self._fault = Outcome.INVALID_ARGUMENT  # a result that is refused, unless something is raised
        link.token = brief["token"]

    def do(self, app: "_App") -> None:
        brief, log_start = self._brief, os.fstat(2).st_size
        try:
            report = self._perform(app.tasks(), app.outs, app.guard)
        except UsageError as error:  # the app does not load here
            failure, frames = self._describe(error.__context__ or error)
            report = {"failure": f"could not load the app: it {failure}", "traceback": frames}
        if brief["shares_logs"]:
            report["log"] = _log_since(log_start)
        for name, most in (("failure", 2000), ("traceback", MAX_LOG_CHARACTERS), ("log", MAX_LOG_CHARACTERS)):
            report[name] = terminal.clipped(report.get(name) or "", most) or None
        try:
            self._link.call("POST", "/v1/task/result", report)
        except Rejected as error:
            self._link.call("POST", "/v1/task/result", {"failure": f"could not hand over its result: {error}"})

    def _perform(self, tasks: dict[str, Any], outs: Path, guard: CarryoverGuard) -> dict[str, Any]:
        brief, pid = self._brief, os.getpid()
        discreet = not brief["shares_logs"]
        stage = Stage(
            tasks, brief["count"], self, outs, describe=self._describe, discreet=discreet, believed=False, guard=guard
        )
        terms = Terms(brief["task"], Moment(*brief["moment"]), brief["count"], None, None, False, None, outs)
        parcel = base64.b64decode(brief.get("parcel") or "")
        version, library = _HELD if brief["has_state"] else None, self if brief.get("has_collections") else None
        member = Member(brief["index"], brief["name"], brief["config"], version, parcel, library)
        inline = brief["arguments"]

        def arguments(own: Link | None = None) -> Value:
            return payloads.from_text(inline) if inline else self._get("task/arguments", own)

        reply, vetted = stage.perform(terms, arguments(), member, lambda: arguments(self._link))
        if os.getpid() != pid:  # the task has forked, and the fork has returned to us
            os._exit(0)
        if vetted is None:
            fault = Outcome.FAILED_HALTED if reply.is_fatal else self._fault
            return {"failure": reply.failure, "traceback": reply.traceback, "fault": fault}
        report: dict[str, Any] = {}
        summary = {"weight": reply.weight, "metrics": reply.metrics}
        if vetted.value is not None:
            if payloads.is_small(chunks := codec.encode(vetted.value)):
                report["value"] = {"inline": payloads.to_text(chunks)}
            else:
                self._put("task/value", chunks)
                summary["checksum"] = quick_checksum(chunks)
        return report | {"summary": payloads.to_text(codec.encode(summary))}

    def _describe(self, error: BaseException) -> tuple[str, str]:
        """An error's message may hold private data, so all of it goes to the node's log, and less may travel."""
        self._fault = next((fault for kind, fault in _FAULTS if isinstance(error, kind)), Outcome.FRAMEWORK_ERROR)
        with suppress(OSError):
            terminal.say(explain(error))
        if self._brief["shares_logs"]:
            return describe_failure(error)
        kind = type(error).__name__
        return f"raised {kind}", f"{users_frames(error)}{kind} (its message stays in the node's log)"

    def load(self, version: bytes | None) -> Value:
        return {} if version is None else self._get("task/state")

    def save(self, state: Value) -> bytes:
        self._put("task/state", codec.encode(state))
        return _HELD

    def withdraw(self, client: int, name: str) -> Value:
        return self._get(f"vault/{name}")

    def deposit(self, client: int, name: str, value: Value) -> None:
        self._put(f"vault/{name}", codec.encode(value))

    def secret(self, client: int) -> bytes:
        if not (secret := self.withdraw(client, "secret")):
            self.deposit(client, "secret", secret := os.urandom(32))
        return bytes(secret)

    def select(self, selector: Selector) -> list[Example]:
        return list(self._consult("examples", selector))

    def count(self, collection: str | None, within: float | None, enough: int) -> int | None:
        return int(self._consult("count", (collection, within, enough)))

    def _consult(self, part: str, query: tuple[Any, ...]) -> Value:
        """On a link of its own, since a task may read from any thread."""
        try:
            with Link(self._link.url, self._brief["token"]) as link:
                return self._get(f"task/{part}?{urllib.parse.quote(json.dumps(query))}", link)
        except Rejected as error:
            raise SelectorError(str(error)) from None

    def _get(self, part: str, own: Link | None = None) -> Value:
        link = own or self._link
        with link.request("GET", f"/v1/{part}", timeout=None) as response:
            size = response.length or 0
            rest = whole = memoryview(bytearray(size)) if own else self._memory.take(size)
            while rest:
                rest = rest[link.read_into(response, rest) :]
            response.read()
        return codec.decode(whole) if whole else None

    def _put(self, part: str, chunks: list[Buffer]) -> None:
        def send(stream: socket.socket) -> None:
            for chunk in chunks:
                stream.sendall(chunk)

        with self._link.request("PUT", f"/v1/{part}", Body(sum(map(len, chunks)), send), timeout=None) as response:
            response.read()


class _App:
    """If it fails to load, it is loaded again with each task, so that the failure has one to be reported for."""

    def __init__(self, entry: Path, outs: Path) -> None:
        self.outs = outs
        self.guard = CarryoverGuard()
        self._entry = entry
        self._tasks: dict[str, Any] | None = None

    def tasks(self) -> dict[str, Any]:
        if self._tasks is None:
            self._tasks = AppFile.find(self._entry).load()._ready_tasks()
        return self._tasks


def main() -> None:
    url, token, outs = (os.environ.pop(f"COVEY_{name}") for name in ("TASK_API", "WORKER_TOKEN", "OUT"))
    if log := os.environ.pop("COVEY_LOG", None):  # in a container our output is a pipe, which cannot be read back
        os.dup2(os.dup2(os.open(log, os.O_RDWR | os.O_APPEND), 1), 2)
    logfile.guard_output()
    app = _App(Path(sys.argv[-1]), Path(outs))
    del sys.argv[1:]
    linux.keep_freed_memory()
    linux.offer_to_oom_killer()
    # Before any task is taken: a worker that misses a deadline is replaced, and would never get past slow imports.
    with suppress(UsageError):
        app.tasks()
    memory = ReusedMemory()
    with Link(url, token) as link:
        while True:
            link.token = token
            try:
                brief = link.call("POST", "/v1/next", timeout=None)
            except (Rejected, Unavailable):  # we are no longer wanted, or the node is gone
                return
            try:
                _Task(link, brief, memory).do(app)
            except CoveyError as error:  # the node has ended the task itself, or hears of this as a lost worker
                sys.exit(f"the task could not go on: {error}")


def _log_since(start: int) -> str:
    end = os.fstat(2).st_size
    start = max(start, end - MAX_LOG_CHARACTERS)
    return os.pread(2, max(end - start, 0), start).decode(errors="replace")
