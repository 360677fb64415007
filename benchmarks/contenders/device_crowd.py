"""Many devices in one process. Each has its own key, keeps to its windows, and opens a connection for each pass."""

import asyncio
import hashlib
import json
import os
import random
import time
from collections import Counter, defaultdict
from typing import Any

import httptools

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.services import HOST, PORT
from covey.core.values import codec
from covey.federated.fleets.remote.payloads import to_text
from covey.node.attestation.proof import DeviceKey
from covey.protocol import tokens
from covey.protocol.devices import messages

DROP_OUT = 0.1
_SUMMARY = to_text(codec.encode({"weight": 1, "metrics": {}}))
_CONNECTIONS = 400  # at once, within the usual limit on open files


class Over(Exception):
    pass


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), self._body))

    async def send(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> tuple[int, bytes]:
        self._answer, self._body = asyncio.get_running_loop().create_future(), b""
        head = "".join(f"{name}: {value}\r\n" for name, value in {**headers, "Content-Length": len(body)}.items())
        self.transport.write(f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\n{head}\r\n".encode() + body)
        return await self._answer


class Crowd:
    def __init__(self, count: int) -> None:
        self.devices = [Device(self, f"device-{number:05}") for number in range(count)]
        self.counts: Counter[str] = Counter()
        self.accepted: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by round: index, and its value
        self.lines = asyncio.Semaphore(_CONNECTIONS)
        self.rng = random.Random(0)


class Device:
    def __init__(self, crowd: Crowd, name: str) -> None:
        self._crowd, self._name = crowd, name
        self._key, self._credential, self._token = DeviceKey(os.urandom(32).hex()), tokens.new(), ""
        self._passes: list[dict[str, Any]] = []
        self._has_plan = False
        self._retry = {"after": 0.0, "spread": 0.0}

    async def enrol(self, token: str) -> None:
        enrolment = {"name": self._name, "credential_hash": tokens.hashed(self._credential), "key": self._key.public}
        async with self._crowd.lines:
            await self._connect()
            await self._call("POST", "/v1/devices", json.dumps(enrolment).encode(), Authorization=f"Bearer {token}")
            self._connection.transport.close()

    async def live(self, spread: float) -> None:
        await asyncio.sleep(self._crowd.rng.uniform(0, spread))
        while True:
            await self.make_pass()
            await asyncio.sleep(self._retry["after"])

    async def make_pass(self) -> None:
        async with self._crowd.lines:
            await self._connect()
            self._trace: dict[str, Any] = {"id": os.urandom(8).hex(), "events": []}
            self._note("initialisation", "started", "succeeded")
            try:
                await self._contribute()
            except Over:
                self._note(self._trace["events"][-1]["phase"], "server_aborted")
            finally:
                self._connection.transport.close()
                self._passes = [self._trace]

    async def _contribute(self) -> None:
        crowd = self._crowd
        offer = (await self._post("check-ins", {"passes": self._passes}))["offer"]
        crowd.counts["check-ins"] += 1
        self._note("eligibility_check_in", "started", "succeeded" if offer else "turned_away")
        if not offer:
            return
        self._trace |= {name: offer[name] for name in ("job", "opening", "round")}
        self._note("eligibility_computation", "started", "eligible", "succeeded")
        work = (await self._post("assignments", {"opening": offer["opening"]}, proven=True))["work"]
        self._note("task_check_in", "started", "uris_received" if work else "turned_away")
        if not work:
            return
        crowd.counts["seats"] += 1
        self._has_plan = self._has_plan or bool(await self._call("GET", work["plan"]["uri"]))
        ((model,), _) = codec.decode(await self._call("GET", work["checkpoint"]["uri"]))
        self._note("task_check_in", "plan_received", "succeeded")
        if crowd.rng.random() < DROP_OUT:  # without a word
            crowd.counts["drop-outs"] += 1
            self._note("computation", "started", "interrupted")
            return
        value = model + crowd.rng.randrange(1 << 20)
        data = b"".join(codec.encode(value))
        self._note("computation", "started", "succeeded")
        self._note("result_upload", "started")
        path, report = (
            f"tasks/{work['id']}/report",
            {"summary": _SUMMARY, "value": {"blob": hashlib.sha256(data).hexdigest()}},
        )
        await self._call("PUT", (await self._post(path, report, proven=True))["upload"], data)
        for _ in range(1 + (crowd.rng.random() < DROP_OUT)):  # as if the answer had been lost
            if not (await self._post(path, report, proven=True))["accepted"]:
                raise BenchmarkError("an uploaded result was not accepted")
        crowd.accepted[offer["round"]].append((work["index"], int(value[-1])))
        self._note("result_upload", "succeeded")
        self._note("round", "completed")

    async def _post(self, route: str, message: Any, proven: bool = False) -> Any:
        path, body, proof = f"/v1/device/{route}", json.dumps(message).encode(), {}
        if proven and self._token:
            signature = self._key.sign(messages.signed_for_request(self._token, path, body))
            proof = {messages.TOKEN_HEADER: self._token, messages.SIGNATURE_HEADER: signature}
        answer = json.loads(await self._call("POST", path, body, **proof))
        if challenge := answer.get("challenge"):
            record = {
                "nonce": challenge["nonce"],
                "signature": self._key.sign(messages.signed_for_record(challenge["nonce"])),
            }
            self._token = (await self._post("attestations", record))["token"]
            return await self._post(route, message, proven)
        self._retry = answer.get("retry", self._retry)
        return answer

    async def _call(self, method: str, path: str, body: bytes = b"", **headers: str) -> bytes:
        headers = {"Authorization": f"Bearer {self._credential}", "Content-Type": "application/json", **headers}
        status, answer = await self._connection.send(method, path, body, headers)
        if status == 410:
            raise Over
        if status >= 300 and b'"challenge"' not in answer:
            raise BenchmarkError(f"{method} {path} was answered with {status}: {answer!r}")
        return answer

    async def _connect(self) -> None:
        _, self._connection = await asyncio.get_running_loop().create_connection(Connection, HOST, PORT)

    def _note(self, phase: str, *outcomes: str) -> None:
        self._trace["events"] += ({"phase": phase, "outcome": outcome, "time": time.time()} for outcome in outcomes)
