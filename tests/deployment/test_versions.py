"""Nodes, workers, devices, commands and coordinators of different releases."""

import http.client
import json
import re
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import psutil
import pytest

import covey
from covey.core.errors import UsageError
from covey.diagnostics.coordinator import findings
from covey.node.tasks.worker_host import WorkerHost
from covey.protocol.client.link import Link, Rejected, VersionMismatch, linked
from covey.protocol.messages import Poll
from covey.protocol.versions import NODE_PROTOCOL, VERSION_HEADER
from tests.coordinator.test_api import enrol
from tests.devices.manual_device import ManualDevice
from tests.processes import wait_until

POLL = {"tasks": [], "jobs": [], "leaving": True}  # which is answered at once
DEVICE_APP = Path(__file__).parents[2] / "examples/node_device/app.py"
OURS = f"{covey.__version__} (node protocol {NODE_PROTOCOL})"


def listed(cluster, name):
    return next(node for node in cluster.api("GET", "/v1/nodes") if node["name"] == name)


def unversioned(cluster, token, method, path, message, socket_path=None):
    """Make a request as the first release does, to the coordinator or a node's socket. Return its status and body."""
    with closing(http.client.HTTPConnection("127.0.0.1", cluster.port, timeout=30)) as connection:
        if socket_path:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(socket_path))
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        connection.request(method, path, json.dumps(message), headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def answering(answer):
    """A handler that gives the status and the body that `answer` returns for a request's path and body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, body = answer(self.path, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_PUT = do_POST = respond

    return Handler


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_node_of_the_first_release_is_refused_until_it_is_upgraded(lasting_cluster):
    cluster = lasting_cluster
    upgraded = enrol(cluster, "old")

    call_without_version = partial(unversioned, cluster, upgraded.token)

    assert call_without_version("PUT", "/v1/agent/terms", {"version": "0.0.9"})[0] == 200
    mismatch = f"upgrade Covey on the node: the node has 0.0.9 (node protocol 1), and the coordinator has {OURS}"
    for request in ("POST /v1/agent/poll", "PUT /v1/agent/terms", "POST /v1/agent/tasks/a/report", "GET /v1/uploads/a"):
        status, answer = call_without_version(*request.split(), {"tasks": [], "jobs": []})
        assert (status, answer["detail"]) == (503, mismatch)
    assert (listed(cluster, "old")["online"], listed(cluster, "old")["trouble"]) == (False, mismatch)
    assert mismatch in cluster("nodes").stdout
    assert cluster.log("server").count(f"node old is refused; {mismatch}") == 1

    assert upgraded.call("PUT", "/v1/agent/terms", {}) == NODE_PROTOCOL
    upgraded.call("POST", "/v1/agent/poll", POLL)
    assert listed(cluster, "old")["trouble"] is None


def test_a_later_node_is_told_to_upgrade_the_coordinator(lasting_cluster):
    cluster = lasting_cluster
    token = enrol(cluster, "later").token
    with Link(cluster.url, token, {VERSION_HEADER: "99 7.0"}) as link:
        with pytest.raises(VersionMismatch, match=r"upgrade Covey on the coordinator: the node has 7\.0") as refusal:
            link.call("PUT", "/v1/agent/terms", {})
        assert listed(cluster, "later")["trouble"] == str(refusal.value)
    with Link(cluster.url, token, {VERSION_HEADER: "two"}) as link, pytest.raises(Rejected, match="PROTOCOL RELEASE"):
        link.call("POST", "/v1/agent/poll", POLL)
    with Link(cluster.url, cluster.admin, {VERSION_HEADER: "99 7.0"}) as user:
        assert user.call("GET", "/v1/nodes")


def test_a_node_takes_no_work_from_a_coordinator_of_the_first_release(cluster):
    polls = []

    class FirstRelease(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/agent/poll":
                polls.append(json.loads(body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"version": "0.0.9"}' if self.path == "/v1/me" else b"")

        do_GET = do_PUT = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), FirstRelease) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster.start_node("n0", url=f"http://127.0.0.1:{server.server_port}", env={"COVEY_TOKEN": "covey_0"})
        wait_until(lambda: len(polls) >= 3, 60)
        cluster.kill(cluster.nodes["n0"])
        server.shutdown()
    mismatch = f"upgrade Covey on the coordinator: the node has {OURS}, and the coordinator has 0.0.9 (node protocol 1)"
    assert {(poll["leaving"], poll["trouble"]) for poll in polls} == {(True, mismatch)}
    assert cluster.log("n0").count(mismatch) == 1
    assert "is connected" not in cluster.log("n0")


def test_a_node_of_the_first_release_is_told_to_stop_its_work_before_it_is_refused(lasting_cluster):
    call = partial(unversioned, lasting_cluster, enrol(lasting_cluster, "busy").token)
    assert call("POST", "/v1/agent/replicas/job-0-1/log", {})[0] == 503
    assert call("PUT", "/v1/agent/terms", {})[0] == 200  # or it would never poll
    status, orders = call("POST", "/v1/agent/poll", {"tasks": ["a"], "jobs": ["b"], "replicas": {"job-0-1": False}})
    assert (status, orders["stop"], orders["ended_jobs"], orders["disown"]) == (200, ["a"], ["b"], ["job-0-1"])
    assert orders["start"] == orders["launch"] == []
    assert not listed(lasting_cluster, "busy")["online"]
    assert call("POST", "/v1/agent/poll", {"tasks": [], "jobs": []})[0] == 503
    assert call("PUT", "/v1/agent/terms", {})[0] == 503


def test_a_node_whose_version_a_proxy_has_dropped_keeps_its_work(lasting_cluster):
    token = enrol(lasting_cluster, "proxied").token
    held = Poll(tasks=["a"], jobs=["b"], replicas={"job-0-1": False}).model_dump(mode="json")
    status, answer = unversioned(lasting_cluster, token, "POST", "/v1/agent/poll", held)
    assert (status, VERSION_HEADER in answer["detail"]) == (503, True)


@pytest.mark.services
def test_a_node_stops_its_replica_when_its_coordinator_turns_to_another_protocol(cluster):
    cluster.start_server().start_nodes(1, "--accept", "custom")
    pid = cluster.covey.folder / "pid"
    script = f"import os, time\nprint(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True)\ntime.sleep(600)\n"
    (cluster.covey.folder / "sleep.py").write_text(script)
    cluster("submit", "sleep.py", "--detach")
    replica = int(wait_until(lambda: pid.exists() and pid.read_text(), 60))
    cluster.kill(cluster.server)
    later = answering(lambda *_: (503, {"detail": "upgrade Covey on the node", "version_mismatch": True}))
    with serving(ThreadingHTTPServer(("127.0.0.1", cluster.port), later)):
        wait_until(lambda: not psutil.pid_exists(replica), 30)
    assert cluster.nodes["n0"].poll() is None


def test_the_doctor_says_why_a_node_is_refused(lasting_cluster, monkeypatch):
    token = enrol(lasting_cluster, "ailing").token
    unversioned(lasting_cluster, token, "POST", "/v1/agent/poll", POLL)
    monkeypatch.setenv("COVEY_TOKEN", lasting_cluster.admin)
    assert "ailing (upgrade Covey on the node" in str(list(findings(lasting_cluster.url)))


@pytest.mark.services
def test_a_worker_of_another_protocol_is_refused_and_is_its_nodes_trouble(cluster):
    path = cluster.covey.folder / "s"
    cluster.start_server(timeouts={"poll": 0.2}).start_nodes(1, "--task-socket", path)
    token = (cluster.covey.folder / "n0/worker.token").read_text().strip()
    poll = ("POST", "/v1/host/poll", {"host": "a", "running": []})
    assert unversioned(cluster, token, *poll, path) == (200, {"start": [], "stop": []})
    status, answer = unversioned(cluster, token, *poll, path)
    assert status == 503
    assert answer["detail"].startswith(f"upgrade Covey on the worker: the node has {OURS}")
    wait_until(lambda: listed(cluster, "n0")["trouble"] == answer["detail"])
    assert cluster.log("n0").count(answer["detail"]) == 1
    later = Link(f"unix:{path}", token, {VERSION_HEADER: "99 7.0"})
    with later, pytest.raises(VersionMismatch, match="upgrade Covey on the node"):
        later.call(*poll)
    with Link(f"unix:{path}", token) as upgraded:
        assert upgraded.call("POST", "/v1/host/poll", {"host": "b", "running": ["c"]})["stop"] == ["c"]
    wait_until(lambda: listed(cluster, "n0")["trouble"] is None)


def test_a_worker_starts_nothing_for_a_node_of_the_first_release(tmp_path):
    ended = []

    def first_release(path, body):
        if path == "/v1/host/ended":
            ended.append(json.loads(body))
        return 200, {"start": [{"id": "a", "job": "b", "token": "c", "threads": 1}], "stop": []}

    with serving(ThreadingUnixStreamServer(str(tmp_path / "s"), answering(first_release))):
        host = WorkerHost(tmp_path, f"unix:{tmp_path / 's'}", "token", None, [])
        thread = threading.Thread(target=host.run, daemon=True)
        thread.start()
        wait_until(lambda: ended)
        host.close()
        thread.join()
    assert ended[0]["problem"].startswith("upgrade Covey on the node: the node has an earlier release")
    assert not (tmp_path / "apps").exists()


@pytest.mark.services
def test_a_device_of_the_first_release_cannot_read_a_task_and_is_told_why(cluster):
    cluster.start_server(timeouts={"come_back": 9})
    device = ManualDevice(cluster, "old")
    garbled = {"id": "portal", "events": [{"phase": "task_check_in", "outcome": "invalid_payload", "time": 1}]}
    status, _ = unversioned(cluster, device.link.token, "POST", "/v1/device/check-ins", {"passes": [garbled]})
    assert status == 200  # it has been offered nothing, so that answer was none of ours
    job = cluster.submit(DEVICE_APP, "--clients", 1)
    plan = device.take_seat().work["plan"]
    assert not re.fullmatch("/v1/[0-9a-z/-]{1,300}", plan["uri"])  # all that the first release reads
    with device.link.request("GET", plan["uri"]) as response:
        assert response.read(2) == b"PK"

    def check_in(*outcomes):
        events = [{"phase": "task_check_in", "outcome": outcome, "time": 1} for outcome in outcomes]
        told = {"passes": [{"id": "a", "events": events}]} if events else {}
        return unversioned(cluster, device.link.token, "POST", "/v1/device/check-ins", told)

    def trouble():
        return cluster.api("GET", "/v1/devices")[0]["trouble"]

    assert check_in()[1]["offer"]  # a client of the public protocol sends no version either
    assert check_in("started", "uris_received", "invalid_payload")[1]["offer"]
    status, answer = check_in("started", "invalid_payload")
    assert (status, answer["detail"]) == (426, trouble())
    assert check_in()[0] == 426
    assert cluster.job_log(job).count("[old] is refused; upgrade Covey on the device") == 1
    wait_until(lambda: "1 refused until Covey is upgraded" in (cluster.job(job)["reason"] or ""))
    assert device.check_in()["offer"]
    assert trouble() is None


@pytest.mark.parametrize(
    ("me", "is_older"),
    [
        ({"version": covey.__version__}, True),
        ({"version": "0.0.9", "protocol": NODE_PROTOCOL}, True),
        ({"version": covey.__version__, "protocol": NODE_PROTOCOL}, False),
    ],
)
def test_a_command_says_when_the_coordinator_that_refuses_it_is_older(me, is_older, monkeypatch):
    monkeypatch.setenv("COVEY_TOKEN", "covey_0")
    handler = answering(lambda path, _: (200, me) if path == "/v1/me" else (422, {"detail": "Extra inputs"}))
    with (
        serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server,
        pytest.raises(UsageError, match="Extra inputs") as error,
        linked(f"127.0.0.1:{server.server_port}") as link,
    ):
        link.call("POST", "/v1/jobs", {})
    assert ("upgrade Covey on the coordinator" in str(error.value)) == is_older
