"""The node-local API, on a Unix socket. Workers reach their task through it, and nothing else of the node's."""

import hashlib
import json
import logging
import os
import secrets
import socket
import socketserver
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from pydantic import ValidationError

from covey.core.errors import CoveyError, Damaged
from covey.core.examples import Collections, Selector, SelectorError
from covey.core.storage import files
from covey.core.storage.blobs import PIECE_BYTES, DamagedBlob, verify
from covey.node.owner import OwnerSettings
from covey.node.storage import DAMAGED_STATE, DAMAGED_VAULT
from covey.node.tasks.worker_slots import TaskAttempt, WorkerEnded, WorkerSlots
from covey.protocol.messages import Payload, TaskReport
from covey.protocol.phases import PhaseOutcome
from covey.protocol.states import MAX_MESSAGE_BYTES
from covey.protocol.versions import OWN_VERSION, UNNAMED_VERSION, VERSION_HEADER, PeerVersion, describe_mismatch

logger = logging.getLogger("covey")

_FRESH_SECONDS = 0.5  # a blob that was hashed less long ago is still read from memory, and is not hashed again


class TaskApi(socketserver.ThreadingUnixStreamServer):
    """The HTTP server for a node's workers and their host. Each request needs a worker's, task's or host's token."""

    daemon_threads = True

    def __init__(self, address: str, slots: WorkerSlots, owner: OwnerSettings, name: str, host_token: str) -> None:
        super().__init__(address, _Handler)
        self.slots, self.owner, self.name, self.host_token = slots, owner, name, host_token

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log a failed request in one line."""
        if not isinstance(sys.exception(), ConnectionError):  # a worker has died, and its host will say so
            logger.warning("a request to the task API failed: %r", sys.exception())


class _Refusal(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # a small answer goes out in one write
    server: TaskApi

    def route(self) -> None:
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ").encode("ascii", "replace").decode()
        try:
            match [self.command, *self.path.partition("?")[0].split("/")[1:]]:
                case ["POST", "v1", "next"]:
                    self._next()
                case [method, "v1", "task", part] if (method, part) in _TASK_ROUTES:
                    handle = _TASK_ROUTES[method, part]
                    handle(self, self.server.slots.attempt_with(self.token) or self._refuse(401, "no such task"))
                case ["GET" | "PUT", "v1", "vault", name] if name.isalpha() and name.isascii() and len(name) < 20:
                    self._vault(self.server.slots.attempt_with(self.token) or self._refuse(401, "no such task"), name)
                case [method, "v1", "host", *rest] if secrets.compare_digest(self.token, self.server.host_token):
                    self._host(method, rest)
                case _:
                    self._refuse(401, "this token does not open that")
        except _Refusal:
            self.close_connection = True  # its body may be unread

    do_GET = do_PUT = do_POST = route

    def _host(self, method: str, path: list[str]) -> None:
        slots = self.server.slots
        version = PeerVersion.parse(self.headers.get(VERSION_HEADER, "")) or UNNAMED_VERSION
        match [method, *path]:
            case ["POST", "poll"] if version.protocol != OWN_VERSION.protocol:
                self._refuse_host(describe_mismatch(OWN_VERSION, version, "worker"))
            case ["POST", "poll"]:
                orders = slots.orders_for_host(**json.loads(self._message()))
                self._answer(orders or self._refuse(503, "another `covey worker` is serving this node"))
            case ["POST", "ended"]:
                slots.worker_ended(WorkerEnded.model_validate_json(self._message()))
                self._answer(None)
            case ["GET", "bundles", job]:
                self._send_file(slots.bundle_of(job))
            case _:
                self._refuse(404, "no such route")

    def _refuse_host(self, mismatch: str) -> None:
        """A host of another protocol is told of no worker to start, and so none of its workers gets a token."""
        host = str(json.loads(self._message()).get("host"))
        if self.server.slots.refuse_host(host, mismatch) or VERSION_HEADER in self.headers:
            self._answer({"detail": mismatch, "version_mismatch": True}, 503)
        else:  # one of the first release that has been unable to reach us logs no further error until it has an answer
            self._answer({"start": [], "stop": []})

    def _next(self) -> None:
        attempt = self.server.slots.take(self.token) or self._refuse(401, "this worker is no longer wanted")
        task, owner = attempt.task, self.server.owner
        described = {"token": attempt.token, "task": task.call.task, "moment": task.call.moment}
        client = {"name": self.server.name, "index": task.index, "count": task.count, "config": owner.config}
        inputs = {"arguments": task.call.arguments.inline, "has_state": task.state is not None}
        inputs["has_collections"] = owner.collections is not None
        inputs["parcel"] = task.call.parcels.get(task.index)
        inputs["secret"] = None if owner.public_seeding else attempt.secret.hex()
        self._answer({**described, **client, **inputs, "shares_logs": owner.shares_logs})

    def get_arguments(self, attempt: TaskAttempt) -> None:
        if attempt.arguments and time.monotonic() - attempt.verified > _FRESH_SECONDS:
            try:
                verify(attempt.arguments, attempt.arguments.name)
            except DamagedBlob as error:
                self.server.slots.finish(attempt, error)
                self._refuse(409, "the node's copy of the arguments is damaged")
        self._send_file(attempt.arguments)

    def get_state(self, attempt: TaskAttempt) -> None:
        path = attempt.folder.state(attempt.task.state) if attempt.task.state else None
        self._send_verified(attempt, path, DAMAGED_STATE)

    def get_examples(self, attempt: TaskAttempt) -> None:
        self._query_collections(lambda collections, query: collections.select(Selector(*query)))

    def get_count(self, attempt: TaskAttempt) -> None:
        self._query_collections(lambda collections, query: collections.count(*query))

    def _query_collections(self, ask: Callable[[Collections, list[Any]], object]) -> None:
        """The node reads the collections, so a worker is told of no path."""
        from covey.core.values import codec, nested  # NumPy would double an idle node's memory

        collections = self.server.owner.collections or Collections({})
        try:
            chunks = codec.encode(nested.plain(ask(collections, json.loads(unquote(self.path.partition("?")[2])))))
        except SelectorError as error:
            self._refuse(422, str(error))
        except nested.UnsupportedValue as error:
            self._refuse(422, f"the collection holds {error}")
        except CoveyError:
            self._refuse(422, f"the selected examples hold over {codec.MAX_HEADER_BYTES >> 20} MB of text; set a limit")
        self._begin(200, sum(map(len, chunks)))
        self.wfile.writelines(chunks)

    def put_value(self, attempt: TaskAttempt) -> None:
        hash = hashlib.sha256()

        def hashed() -> Iterator[memoryview]:
            for piece in self._body():
                hash.update(piece)
                yield piece

        self._store(attempt, attempt.folder.value, hashed(), durable=False)
        attempt.value_digest = hash.hexdigest()
        self._answer(None)

    def put_state(self, attempt: TaskAttempt) -> None:
        digest = self.path.partition("?")[2]
        version = attempt.folder.new_version(attempt.task.call.epoch, attempt.secret, digest)
        self._store(attempt, attempt.folder.state(version), files.with_checksum(self._body()), durable=True)
        attempt.version = version
        self._answer(None)

    def _vault(self, attempt: TaskAttempt, name: str) -> None:
        path = attempt.folder.vault(name)
        if self.command == "GET":
            return self._send_verified(attempt, path, DAMAGED_VAULT) if path.exists() else self._begin(200, 0)
        draft = path.with_suffix(".draft")
        self._store(attempt, draft, files.with_checksum(self._body()), durable=True, then=path)
        return self._answer(None)

    def post_result(self, attempt: TaskAttempt) -> None:
        try:
            report = TaskReport.model_validate_json(self._message())
        except ValidationError:
            report = TaskReport(failure="sent a malformed result, or over 750 kB of metrics")
        # A worker does not get to name files, whether the node's or the coordinator's.
        inline = report.value.inline if report.value else None
        report.value = Payload(inline=inline, blob=None if inline else attempt.value_digest)
        report.state = attempt.version
        self.server.slots.finish(attempt, attempt.damage or report)
        self._answer(None)

    def _store(
        self, attempt: TaskAttempt, path: Path, pieces: Iterable[files.Buffer], durable: bool, then: Path | None = None
    ) -> None:
        def while_current() -> Iterator[files.Buffer]:
            for piece in pieces:
                if self.server.slots.attempt_with(self.token) is not attempt:  # the file is the next task's now
                    raise ConnectionAbortedError
                yield piece

        try:
            files.write(path, while_current(), durable=durable)
            if then:
                path.chmod(0o600)
                path.replace(then)
                files.sync(then.parent)
        except OSError as error:
            if not isinstance(error, ConnectionError):
                path.unlink(missing_ok=True)
                self.server.slots.finish(attempt, error)
                self._refuse(507, f"the node cannot use its disk: {error.strerror}")
            raise

    def _body(self) -> Iterator[memoryview]:
        left = self._length()
        buffer = memoryview(bytearray(min(left, PIECE_BYTES)))
        while left:
            size = self.rfile.readinto(buffer[:left])
            if not size:
                raise ConnectionResetError
            left -= size
            yield buffer[:size]

    def _message(self) -> bytes:
        if self._length() > MAX_MESSAGE_BYTES:
            self._refuse(413, f"a message has at most {MAX_MESSAGE_BYTES >> 20} MB")
        return self.rfile.read(self._length())

    def _length(self) -> int:
        return max(int(self.headers.get("Content-Length", 0)), 0)

    def _send_verified(self, attempt: TaskAttempt, path: Path | None, failure: str) -> None:
        """There is no other copy, so damage fails the task, whatever the worker makes of our refusal."""
        try:
            self._send_file(path, has_trailer=True)
        except Damaged as error:
            logger.warning("job %s: %s", attempt.task.job, error)
            # As with a lost state, a resumed run must not go on without this client.
            attempt.damage = TaskReport(
                failure=failure, fault=PhaseOutcome.FAILED_HALTED if attempt.task.run else PhaseOutcome.IO_ERROR
            )
            self._refuse(409, f"this client {failure}")

    def _send_file(self, path: Path | None, has_trailer: bool = False) -> None:
        if path is None or not path.exists():
            self._refuse(404, "the node does not have it")
        with path.open("rb") as file:
            size = files.verified_size(file) if has_trailer else os.fstat(file.fileno()).st_size
            self._begin(200, size)
            self.wfile.flush()
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE_BYTES)
            self.connection.sendfile(file, 0, size or None)

    def _answer(self, message: Any, status: int = 200) -> None:
        body = json.dumps(message).encode()
        self._begin(status, len(body))
        self.wfile.write(body)

    def _begin(self, status: int, size: int) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def _refuse(self, status: int, detail: str) -> NoReturn:
        self._answer({"detail": detail}, status)
        raise _Refusal

    def log_message(self, format: str, *args: Any) -> None:
        pass


_TASK_ROUTES: dict[tuple[str, str], Callable[[_Handler, TaskAttempt], None]] = {
    ("GET", "arguments"): _Handler.get_arguments,
    ("GET", "state"): _Handler.get_state,
    ("GET", "examples"): _Handler.get_examples,
    ("GET", "count"): _Handler.get_count,
    ("PUT", "value"): _Handler.put_value,
    ("PUT", "state"): _Handler.put_state,
    ("POST", "result"): _Handler.post_result,
}
