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

from covey.core import linux
from covey.core.console import terminal
from covey.core.console.tracebacks import explain, users_frames
from covey.core.errors import CoveyError, UsageError
from covey.core.examples import Example, Selector, SelectorError
from covey.core.process import variables
from covey.core.secrets import masking
from covey.core.secrets.secret_finder import secrets_in
from covey.core.storage import logfile
from covey.core.storage.files import Buffer
from covey.core.values import codec
from covey.core.values.checksums import quick_checksum
from covey.core.values.memory import ReusedMemory
from covey.core.values.nested import Value
from covey.federated.fleet import ExchangeTerms
from covey.federated.fleets.remote import payloads
from covey.federated.lifecycle.source import AppFile
from covey.federated.position import RunPosition
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.federated.tasks.runner import TaskRunner, describe_failure
from covey.federated.tasks.secret_seeding import SecretGenerators
from covey.federated.transforms.called_client import CohortMember
from covey.protocol.client.link import Body, Link, Rejected, Unavailable
from covey.protocol.phases import PhaseOutcome
from covey.protocol.states import MAX_LOG_CHARACTERS

_HELD = b"held by the node"  # which knows the versions; a worker sees only the one that its task starts from
_FAULTS = (
    (SelectorError, PhaseOutcome.SELECTOR_ERROR),
    (OSError, PhaseOutcome.IO_ERROR),
    (ValueError, PhaseOutcome.INVALID_ARGUMENT),
    (TypeError, PhaseOutcome.INVALID_ARGUMENT),
)


class _Task:
    """One task, run through the node's task API. It also serves as the client's storage and its collections."""

    def __init__(self, link: Link, assignment: dict[str, Any], memory: ReusedMemory) -> None:
        self._memory = memory
        self._link = link
        self._assignment = assignment
        self._fault = PhaseOutcome.INVALID_ARGUMENT  # a result that is refused, unless something is raised
        link.token = assignment["token"]

    def do(self, app: "_App") -> None:
        assignment, log_start = self._assignment, os.fstat(2).st_size
        try:
            report = self._perform(app.tasks(), app)
        except UsageError as error:  # the app does not load here
            failure, frames = self._describe(error.__context__ or error)
            report = {"failure": f"could not load the app: it {failure}", "traceback": frames}
        if assignment["shares_logs"]:
            report["log"] = _log_since(log_start)
        for name, most in (("failure", 2000), ("traceback", MAX_LOG_CHARACTERS), ("log", MAX_LOG_CHARACTERS)):
            report[name] = terminal.clipped(report[name], most) if report.get(name) else None
        try:
            self._link.call("POST", "/v1/task/result", report)
        except Rejected as error:
            self._link.call("POST", "/v1/task/result", {"failure": f"could not hand over its result: {error}"})

    def _perform(self, tasks: dict[str, Any], app: "_App") -> dict[str, Any]:
        assignment, pid, outs = self._assignment, os.getpid(), app.outs
        secret = bytes.fromhex(assignment["secret"]) if assignment["secret"] else None
        runner = TaskRunner(
            tasks,
            assignment["count"],
            self,
            outs,
            describe=self._describe,
            discreet=not assignment["shares_logs"],
            is_trusted=False,
            is_noise_secret=secret is not None,
            guard=app.guard,
        )
        terms = ExchangeTerms(
            assignment["task"], RunPosition(*assignment["moment"]), assignment["count"], None, None, False, None, outs
        )
        parcel = base64.b64decode(assignment.get("parcel") or "")
        version, library = (
            _HELD if assignment["has_state"] else None,
            self if assignment.get("has_collections") else None,
        )
        member = CohortMember(assignment["index"], assignment["name"], assignment["config"], version, parcel, library)
        inline = assignment["arguments"]

        def arguments(own: Link | None = None) -> Value:
            return payloads.from_text(inline) if inline else self._get("task/arguments", own)

        app.generators.fill(secret)
        reply, vetted = runner.perform(terms, arguments(), member, lambda: arguments(self._link))
        if os.getpid() != pid:  # the task has forked, and the fork has returned to us
            os._exit(0)
        if vetted is None:
            fault = PhaseOutcome.FAILED_HALTED if reply.is_fatal else self._fault
            return {"failure": reply.failure, "traceback": reply.traceback, "fault": fault}
        report: dict[str, Any] = {}
        summary = {"weight": reply.weight, "metrics": reply.metrics}
        if vetted.value is not None:
            chunks = codec.encode(vetted.value)
            if payloads.is_small(chunks):
                report["value"] = {"inline": payloads.to_text(chunks)}
            else:
                self._put("task/value", chunks)
                summary["checksum"] = quick_checksum(chunks)
        return report | {"summary": payloads.to_text(codec.encode(summary))}

    def _describe(self, error: BaseException) -> tuple[str, str]:
        """An error's message may hold private data, so all of it goes to the node's log, and less may travel."""
        self._fault = next((fault for kind, fault in _FAULTS if isinstance(error, kind)), PhaseOutcome.FRAMEWORK_ERROR)
        advice = variables.advice_on_missing(explain(error))
        with suppress(OSError):
            terminal.say(explain(error) + advice)
        if self._assignment["shares_logs"]:
            reason, frames = describe_failure(error)
            return reason, frames + advice
        kind = type(error).__name__
        return f"raised {kind}", f"{users_frames(error)}{kind} (its message stays in the node's log){advice}"

    def load(self, version: bytes | None) -> Value:
        return {} if version is None else self._get("task/state")

    def save(self, state: Value, digest: bytes) -> bytes:
        self._put(f"task/state?{digest.hex()}", codec.encode(state))
        return _HELD

    def withdraw(self, client: int, name: str) -> Value:
        return self._get(f"vault/{name}")

    def deposit(self, client: int, name: str, value: Value) -> None:
        self._put(f"vault/{name}", codec.encode(value))

    def secret(self, client: int) -> bytes:
        secret = self.withdraw(client, "secret")
        if not secret:
            secret = os.urandom(32)
            self.deposit(client, "secret", secret)
        return bytes(secret)

    def make_out(self, folder: Path) -> None:
        """The host keeps other users from the folder above."""
        folder.mkdir(parents=True, exist_ok=True)

    def select(self, selector: Selector) -> list[Example]:
        return list(self._consult("examples", selector))

    def count(self, collection: str | None, within: float | None, enough: int) -> int | None:
        return int(self._consult("count", (collection, within, enough)))

    def _consult(self, part: str, query: tuple[Any, ...]) -> Value:
        """On a link of its own, since a task may read from any thread."""
        try:
            with Link(self._link.url, self._assignment["token"]) as link:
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
    """The job's app, with what lasts from one task to the next.

    If it fails to load, it is loaded again with each task, so that the failure has one to be reported for.
    """

    def __init__(self, entry: Path, outs: Path) -> None:
        self.outs = outs
        self.guard = CarryoverGuard()
        self.generators = SecretGenerators()
        self._entry = entry
        self._tasks: dict[str, Any] | None = None

    def tasks(self) -> dict[str, Any]:
        if self._tasks is None:
            self._tasks = AppFile.find(self._entry).load()._ready_tasks()
        return self._tasks


def main() -> None:
    """Load the app, then run the node's tasks until it no longer wants this worker."""
    url, token, outs = (os.environ.pop(f"COVEY_{name}") for name in ("TASK_API", "WORKER_TOKEN", "OUT"))
    log = os.environ.pop("COVEY_LOG", None)
    if log:  # in a container our output is a pipe, which cannot be read back
        os.dup2(os.dup2(os.open(log, os.O_RDWR | os.O_APPEND), 1), 2)
    logfile.guard_output()
    variables.learn_withheld()
    app = _App(Path(sys.argv[-1]), Path(outs))
    app.generators.watch_imports()
    del sys.argv[1:]
    linux.keep_freed_memory()
    linux.offer_to_oom_killer()
    # Before any task is taken: a worker that misses a deadline is replaced, and would never get past slow imports.
    with suppress(UsageError):
        app.tasks()
    memory, config = ReusedMemory(), None
    with Link(url, token) as link:
        while True:
            link.token = token
            try:
                assignment = link.call("POST", "/v1/next", timeout=None)
            except (Rejected, Unavailable):  # we are no longer wanted, or the node is gone
                return
            if assignment["config"] != config:
                config = assignment["config"]
                masking.set_secrets([*secrets_in(config), *variables.inherited_secrets()])
            try:
                _Task(link, assignment, memory).do(app)
            except CoveyError as error:  # the node has ended the task itself, or hears of this as a lost worker
                sys.exit(f"the task could not go on: {error}")


def _log_since(start: int) -> str:
    end = os.fstat(2).st_size
    start = max(start, end - 2 * MAX_LOG_CHARACTERS)  # more than is kept, so that no half of a secret is
    return terminal.last_part(os.pread(2, max(end - start, 0), start).decode(errors="replace"), MAX_LOG_CHARACTERS)
