"""A coordinator with a job of each kind under way, and a token of each role.

Nothing that is generated can run or be fetched. The only node and the only device are played by hand, and the only
blob that the tokens here have uploaded is no bundle, so a leader fails before it reads any requirement or image.
"""

import hashlib
import itertools
import re
from datetime import UTC, datetime

from covey.protocol import tokens
from covey.protocol.client.link import Link, Rejected
from covey.protocol.devices.messages import SeatRequest, signed_for_record
from tests.cluster import running
from tests.coordinator.test_api import enrol, put
from tests.devices.manual_device import ManualDevice
from tests.processes import wait_until

BLOB = b"not a bundle"
DIGEST = hashlib.sha256(BLOB).hexdigest()
RUNTIME = {"name": "base", "digest": f"sha256:{DIGEST}", "python": "3.12", "lock": [f"a==1 --hash=sha256:{DIGEST}"]}
TERMS = {"accept": ["federated", "custom", "elastic"], "trust": [], "version": "1"}
TERMS["capacity"] = {"cpu": 10_000, "memory": 2**45, "gpus": ["0"], "accelerator": "nvidia", "containers": "podman"}
COMMON = {"requirements": ["a"], "args": ["-x"], "env": {"A": "b"}, "inputs": {"x": DIGEST}, "runtime": RUNTIME}
CUSTOM = {"kind": "custom", "program": {"type": "script", "code": DIGEST, "entry": "a.py"}, **COMMON}
CUSTOM |= {
    "hyperparameters": {"lr": 0.1, "sizes": [{"a": "b"}]},
    "pools": {"primary": {"cpu": 1, "memory": "1G"}},
    "directory": "/",
}
ELASTIC = {"kind": "elastic", "entry": "a.py", "code": DIGEST, "max_nodes": 2, "node": {"cpu": 1}, **COMMON}
ELASTIC["options"] = {"nproc_per_node": 1, "max_restarts": 1, "hang_timeout": 5, "role": "a", "run_id": "b"}
FEDERATED = {"bundle": {"digest": DIGEST, "signer": "a"}, "clients": ["node"], "seed": 1, "settings": {"a": "b"}}
RECORD = {"revision": 1, "attempts": 1, "restarts": 1, "causes": ["a"], "workers": 1, "step": 1, "step_seconds": 1.0}
RECORD |= {"began": 1.0, "elapsed": 1.0, "useful": 1.0, "goodput": 1.0, "peak_memory": 1, "stragglers": ["a"]}
RECORD |= {"throughput": [{"nodes": 1, "workers": 1, "samples": 1.0, "seconds": 1.0}], "checked": ["a"]}
REPORT = {"summary": "AAAA", "value": {"inline": "AAAA", "blob": DIGEST}, "state": "a", "log": "a\n"}
SLEEPER = """
    import time
    from covey.federated import App

    app = App()

    @app.task
    def train(client): ...

    @app.server
    def main(run):
        time.sleep(1e6)
"""


def start(cluster, *flags):
    """Start a coordinator that holds no answer back for news that will not come."""
    return cluster.start_server(*flags, timeouts={"poll": 0.001, "cancel": 0.001}, env={"UV_OFFLINE": "1"})


def upload(link):
    status = link.call("GET", f"/v1/uploads/{DIGEST}")
    if not status["complete"]:
        put(link, BLOB[status["received"] :], status["received"], DIGEST)
    return DIGEST


class Scene:
    def __init__(self, cluster):
        self.cluster, self._numbers, self._held = cluster, itertools.count(1), None
        self.agent, self.hand = enrol(cluster, "node"), ManualDevice(cluster, "device")
        self.links = {role: Link(cluster.url, cluster.token(role)) for role in ("admin", "submitter", "viewer", "node")}
        self.links |= {"agent": self.agent, "device": self.hand.link}
        self.spare_token = cluster.api("POST", "/v1/tokens", {"role": "viewer"})["id"]
        for role in ("admin", "submitter"):
            upload(self.links[role])
        self.links["admin"].call("POST", "/v1/runtimes/base", self._entries()[0])
        self._poll()
        app = cluster.covey.write("app/app.py", SLEEPER)
        cluster.covey.write("node.toml", "[node]")
        cluster.covey.write("device.toml", "[device]")
        self.jobs = [cluster.submit(app, "--sites", f"{name}.toml") for name in ("node", "device")]
        for role, job in zip(("leader", "leader of devices"), self.jobs, strict=True):
            self.links[role] = Link(cluster.url, wait_until(lambda job=job: self._lease_of(job), 60))
        self._seat()  # which attests the device

    def _lease_of(self, job):
        self._poll()
        found = (process.environ() for process in running(self.cluster.server, "server_process"))
        return next((one["COVEY_LEADER_TOKEN"] for one in found if job in one["COVEY_LEADER_RUN"]), None)

    def _poll(self, **held):
        return self.agent.call("POST", "/v1/agent/poll", {"tasks": [], "jobs": [], **held})

    def role(self, method, path, rng):
        for pattern, roles in [
            (r"\w+ /v1/leader/(openings|members).*", ["leader of devices"]),
            (r"\w+ /v1/leader/.*", ["leader"] * 4 + ["leader of devices"]),
            (r"\w+ /v1/agent/.*", ["agent"]),
            (r"\w+ /v1/device/.*", ["device"]),
            (r"\w+ /v1/uploads/.*", ["submitter", "agent", "device"]),
            (r"POST /v1/(nodes|devices)", ["node"]),
            (r"\w+ /v1/(tokens|events).*|POST /v1/runtimes.*", ["admin"]),
            (r"POST .*", ["submitter"]),
        ]:
            if re.fullmatch(pattern, f"{method} {path}"):
                return rng.choice(roles)
        return "viewer"

    def real(self, method, path, rng):
        """Values for the path's parameters that name something. What an earlier request has used up is made anew."""
        found = {"digest": DIGEST, "name": "base" if "/runtimes" in path else rng.choice(["device", "a/b"])}
        if "/agent/tasks/" in path:
            self._exchange()
            upload(self.agent)
            self._write_arguments()
            return found | {"id": self._poll()["start"][-1]["id"]}
        if "/agent/replicas/" in path:
            replica = self._replica(rng)
            if "/blobs/" in path or "/files" in path:
                self._leave_file(replica)
                upload(self.agent)
            return found | {"id": replica}
        if "/outputs" in path:
            replica = self._replica(rng)
            self._leave_file(replica)
            return found | {"id": replica.partition("-")[0]}
        if path.startswith(("/v1/device/tasks", "/v1/device/downloads")):
            found["id"] = self._seat()
            upload(self.hand.link)
            self._write_arguments()
            return found
        if "/exchanges/" in path or "/openings/" in path:
            return found | {"id": self._exchange() if "/exchanges/" in path else self._opening()}
        if "/tokens/" in path:
            return {"id": self.spare_token}
        if path.startswith("/v1/jobs/"):
            others = [job["id"] for job in self.cluster.api("GET", "/v1/jobs?limit=20") if job["id"] not in self.jobs]
            return found | {"id": rng.choice(others + self.jobs * (method == "GET") or ["none"])}
        return found

    def bodies(self, path):
        """Valid ones, which the schema alone seldom leads to."""
        new = {"name": f"new-{next(self._numbers)}", "credential_hash": tokens.hashed(tokens.new())}
        rules = {"timeout": "1h", "max_wait_duration": 60, "start_time": "2020-01-01T00:00Z", "priority": 1}
        match path.split("/")[2:]:
            case ["jobs"]:
                kept = {"name": "a", "spec": CUSTOM | {"secrets": ["S"]}, "secrets": {"S": "a"}}
                kept["scheduling"] = {"group": "a", "cancel_in_progress": True}
                return [
                    kept,
                    *({"name": "a", "spec": one, "scheduling": rules} for one in (CUSTOM, ELASTIC, FEDERATED)),
                ]
            case ["tokens"]:
                return [{"role": "viewer", "name": "a"}]
            case ["nodes" | "devices"]:
                return [new | {"key": DIGEST}]
            case ["runtimes", _]:
                return self._entries()
            case ["agent", "poll"]:
                return [{"tasks": ["a"], "jobs": self.jobs, "replicas": {"aaa-0-1": False}, "trouble": "a"}]
            case ["agent", "terms"]:
                return [TERMS]
            case ["agent" | "device", "tasks", _, "report"]:
                return [REPORT, REPORT, {"failure": "a", "traceback": "a", "log": "a"}]
            case ["agent", "replicas", _, part]:
                return {
                    "ready": [{"host": "127.0.0.1", "port": 1}],
                    "report": [{"port": 1, "done_with": 0, "absent": [], "unfit": {"aaa-0-1": "a"}, "record": RECORD}],
                    "log": [{"offset": 10**9, "text": "a\n"}],
                    "exit": [{"cause": "exit", "detail": "a", "age": 1, "peak_memory": 1, "is_final": True}],
                    "files": [{"files": {"a/b": {"digest": DIGEST, "modified": 1}, "c": {"digest": None}}}],
                    "file-locks": [{"holder": "a", "names": ["a/b"]}],
                }.get(part, [])
            case ["leader", "exchanges"]:
                return [{"call": self._call(), "cohort": [[0, "a"]]}]
            case ["leader", "endings"]:
                return [{"exchanges": [self._exchange()]}]
            case ["leader", "openings"]:
                return [self._opening_request()]
            case ["leader", "openings", _]:
                return [{"after": 0, "refusals": {"1": "a"}, "close": True}]
            case ["leader", "outcome"]:
                return [{"state": "running", "reason": "a"}]
            case ["device", "check-ins"]:
                event = {"phase": "computation", "outcome": "started", "time": 1.0, "detail": "a"}
                one = {"id": new["name"], "job": self.jobs[1], "opening": self._opening(), "round": 1, "times": 1}
                return [{"passes": [one | {"events": [event]}], "jobs": self.jobs, "declined": ["a"]}]
            case ["device", "assignments"]:
                return [{"opening": self._opening()}]
            case ["device", "attestations"]:
                return [self._record()]
            case ["device", "tasks", _, "failure"]:
                return [{"phase": "computation", "outcome": "framework_error", "detail": "a", "log": "a"}]
        return []

    def _entries(self):
        said = {"digest": RUNTIME["digest"], "time": datetime.now(UTC).isoformat(), "actor": "a"}
        build = {"type": "build", "runtime": RUNTIME, "recipe": DIGEST, "labels": {"a": "b"}, "checks": [], "tags": []}
        result = {"type": "result", "check": "sanity", "key": DIGEST, "verdict": "passed", "detail": "a", "seconds": 1}
        step = {"stage": "gamma", "reason": "a", **said}
        return [
            build,
            result | said | {"until": said["time"]},
            {"type": "promotion", **step},
            {"type": "rollback", **step},
        ]

    def _call(self):
        number = next(self._numbers)
        call = {"task": "train", "moment": [1, 0, number, 0], "epoch": f"e{number}", "arguments": {"blob": DIGEST}}
        return call | {"keeps": ["a"], "parcels": {"0": "AAAA"}}

    def _write_arguments(self):
        """As a leader does."""
        for job in self.jobs:
            path = self.cluster.home / "jobs" / job / "blobs" / DIGEST
            if not path.exists():
                path.write_bytes(BLOB)

    def _exchange(self):
        request = {"call": self._call(), "cohort": [[0, None]]}
        return self.links["leader"].call("POST", "/v1/leader/exchanges", request)["exchange"]

    def _opening_request(self):
        terms = {"call": self._call(), "goal": 1, "seats": 1, "invitees": [0], "stage": 1}
        terms["eligibility"] = {"turn": next(self._numbers), "min_separation": 0, "collection": "a", "within": 1.0}
        return {
            "terms": terms | {"screening": {"task": "a", "arguments": DIGEST}},
            "versions": {"0": "a"},
            "afresh": True,
        }

    def _opening(self):
        return self.links["leader of devices"].call("POST", "/v1/leader/openings", self._opening_request())

    def _seat(self):
        return self.hand.apply({"opening": self._opening()})["work"]["id"]

    def _record(self):
        try:
            self.hand.link.call("POST", "/v1/device/assignments", SeatRequest(opening="a"))
        except Rejected as error:
            nonce = error.challenge["nonce"]
        return {"nonce": nonce, "signature": self.hand.key.sign(signed_for_record(nonce))}

    def _replica(self, rng):
        """A new job's, one time in three."""
        if not self._held or rng.random() < 0.3 or self._held in self._poll(replicas={self._held: False})["disown"]:
            self._held = self.launch(ELASTIC if rng.random() < 0.7 else CUSTOM, is_ready=rng.random() < 0.7)
        return self._held

    def launch(self, spec, is_ready):
        self.agent.call("PUT", "/v1/agent/terms", TERMS)
        job = self.links["submitter"].call("POST", "/v1/jobs", {"name": "real", "spec": spec})["id"]
        replica = wait_until(lambda: next((one["id"] for one in self._poll()["launch"] if one["job"] == job), None))
        if is_ready:
            self.agent.call("POST", f"/v1/agent/replicas/{replica}/ready", {"host": "127.0.0.1", "port": 1})
        return replica

    def _leave_file(self, replica):
        self.agent.call("PUT", f"/v1/agent/replicas/{replica}/blobs/{upload(self.agent)}")
        self.agent.call("PATCH", f"/v1/agent/replicas/{replica}/files", {"files": {"a/b": {"digest": DIGEST}}})

    def sign(self, path, body):
        return self.hand.prover._sign(path, body)
