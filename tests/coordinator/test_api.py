import hashlib
import http.client
import json
import re

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from covey.core.errors import CoveyError
from covey.core.values import codec
from covey.federated.fleets.remote.payloads import to_text
from covey.protocol import tokens
from covey.protocol.client.link import Body, Link, Rejected
from covey.protocol.versions import OWN_VERSION, VERSION_HEADER
from tests.cluster import running
from tests.deployment import faulty_app
from tests.devices.manual_device import ManualDevice
from tests.processes import wait_until

pytestmark = pytest.mark.xdist_group("coordinator-api")  # so that the coordinator is started once

READERS = {"admin", "submitter", "viewer"}


def allowed(method, path):
    """Written apart from the routes, so that a new or changed one has to be thought about twice."""
    for pattern, roles in [
        (r"\w+ /v1/tokens.*|GET /v1/events", {"admin"}),
        (r"POST /v1/(jobs|runtimes).*|GET /v1/resumable", {"admin", "submitter"}),
        (r"GET /v1/me", {*READERS, "node", "agent", "device", "leader"}),
        (r"GET (/v1/(jobs|runtimes).*|/v1/nodes|/v1/devices|/metrics)", READERS),
        (r"POST /v1/(nodes|devices)", {"node"}),
        (r"\w+ /v1/device/.*", {"device"}),
        (r"\w+ /v1/uploads/.*", {"admin", "submitter", "agent", "device"}),
        (r"\w+ /v1/agent/.*", {"agent"}),
        (r"\w+ /v1/leader/.*", {"leader"}),
    ]:
        if re.fullmatch(pattern, f"{method} {path}"):
            return roles
    raise AssertionError(f"who may {method} {path}?")


def send(cluster, method, path, token=None, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", cluster.port, timeout=30)
    headers |= {"Content-Type": "application/json", VERSION_HEADER: str(OWN_VERSION)}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    answer = response.status, response.read().decode()
    connection.close()
    return answer


def enrol(cluster, name):
    """Join as a node that the test plays by hand."""
    credential = tokens.new()
    cluster.api(
        "POST", "/v1/nodes", {"name": name, "credential_hash": tokens.hashed(credential)}, cluster.token("node")
    )
    return Link(cluster.url, credential)


def next_task(agent, done=None):
    def poll():
        return [
            task for task in agent.call("POST", "/v1/agent/poll", {"tasks": [], "jobs": []})["start"] if task != done
        ]

    return wait_until(poll)[0]


def put(link, data, offset=0, digest=None):
    digest = digest or hashlib.sha256(data).hexdigest()
    with link.request("PUT", f"/v1/uploads/{digest}?offset={offset}", Body(len(data), lambda to: to.sendall(data))):
        return digest


def test_every_route_refuses_no_token_and_each_wrong_role(lasting_cluster):
    cluster = lasting_cluster
    agent = enrol(cluster, "walker")
    cluster.covey.write("walk.toml", "[walker]")
    id = cluster.submit(faulty_app.__file__, "--sites", "walk.toml")
    next_task(agent)
    held = {role: cluster.token(role) for role in (*READERS, "node")} | {"agent": agent.token}
    held["device"] = ManualDevice(cluster, "strider").link.token
    held["leader"] = running(cluster.server, "server_process")[0].environ()["COVEY_LEADER_TOKEN"]
    revoked = cluster.api("POST", "/v1/tokens", {"role": "admin"})
    assert send(cluster, "GET", "/v1/jobs", revoked["token"])[0] == 200
    cluster.api("DELETE", f"/v1/tokens/{revoked['id']}")

    paths = json.loads(send(cluster, "GET", "/openapi.json")[1])["paths"]
    assert send(cluster, "GET", "/healthz")[0] == 200
    routes = [(method.upper(), path) for path in paths if path != "/healthz" for method in paths[path]]
    assert len(routes) >= 25
    for method, template in routes:
        path = template.format(id="none", name="x", digest="0" * 64)
        for bad in (None, "covey_0000", revoked["token"]):
            assert send(cluster, method, path, bad, "{}")[0] == 401, (method, path)
        for role, token in held.items():
            status, answer = send(cluster, method, path, token, "{}")
            assert status < 500
            assert status != 401 or (role == "device" and "challenge" in answer)
            assert (status != 403) == (role in allowed(method, template)), (method, path, role)

    stored = b"".join(path.read_bytes() for path in cluster.home.glob("covey.db*"))
    assert not any(token.partition(".")[0].encode() in stored for token in held.values())
    cluster("cancel", id)
    assert send(cluster, "POST", "/v1/leader/heartbeat", held["leader"])[0] in (401, 409)


def test_a_node_reads_only_what_it_was_assigned_and_nothing_it_sends_is_believed(lasting_cluster):
    cluster = lasting_cluster
    good = {"w": np.ones(20_000, np.float32)}
    fine = to_text(codec.encode({"weight": 1, "metrics": {}}))
    sent = {
        None: (fine, b"".join(codec.encode(good))),
        "sent NaN in 'w'": (fine, b"".join(codec.encode({"w": good["w"] * np.nan}))),
        "sent the weight -1": (to_text(codec.encode({"weight": -1, "metrics": {}})), b"".join(codec.encode(good))),
        "sent what is not a readable value: it does not start": (fine, b"\x80\x04 this would be a pickle"),
        "sent what is not a readable value: it is not base64": ("é", b"".join(codec.encode(good))),
        "sent no weight": (to_text(codec.encode([])), b"".join(codec.encode(good))),
    }
    agents, outsider = [enrol(cluster, f"hand-{n}") for n in range(len(sent))], enrol(cluster, "outsider")
    cluster.covey.write("hands.toml", "".join(f"[hand-{n}]\n" for n in range(len(sent))))
    start = cluster.covey.write("start.txt", "for the server function alone")
    flags = ("--set=rounds=1", "--set=minimum=1", f"--server-file=start={start}")
    id = cluster.submit(faulty_app.__file__, "--sites", "hands.toml", *flags)
    for_server = cluster.job(id)["spec"]["server_files"]["start"]
    for agent in agents:
        agent.call("POST", "/v1/agent/poll", {"tasks": ["none"], "jobs": []})

    for agent, (summary, data) in zip(agents, sent.values(), strict=True):
        task = next_task(agent)
        arguments = f"/v1/agent/tasks/{task['id']}/blobs/{task['call']['arguments']['blob']}"
        assert send(cluster, "HEAD", arguments, outsider.token)[0] != 200
        for link, digest in (
            (outsider, task["call"]["arguments"]["blob"]),
            (outsider, task["bundle"]["digest"]),
            (agent, for_server),
        ):
            with pytest.raises(Rejected, match="no open task of this node"):
                link.call("GET", f"/v1/agent/tasks/{task['id']}/blobs/{digest}")
        with pytest.raises(Rejected, match="no task to upload for"):
            put(outsider, b"x")
        outsider.call("POST", f"/v1/agent/tasks/{task['id']}/report", {"failure": "is forged"})
        report = {"summary": summary, "value": {"blob": hashlib.sha256(data).hexdigest()}}
        with pytest.raises(Rejected, match="has not been uploaded"):  # not even if another node has sent the same
            agent.call("POST", f"/v1/agent/tasks/{task['id']}/report", report)
        put(agent, data)
        for _ in range(2):
            agent.call("POST", f"/v1/agent/tasks/{task['id']}/report", report)

    model, metrics = cluster.finish(id)
    assert model.endswith(good["w"].tobytes())
    reasons = list(json.loads(metrics)["failures"].values())
    assert [reason[: len(start)] for reason, start in zip(reasons, list(sent)[1:], strict=True)] == list(sent)[1:]


def test_an_upload_is_checked_against_its_hash(lasting_cluster):
    with Link(lasting_cluster.url, lasting_cluster.admin) as link:
        digest = hashlib.sha256(b"right").hexdigest()
        for data, offset, message in [(b"wrong", 0, "does not have the hash"), (b"ght", 2, "0 bytes .* here, not 2")]:
            with pytest.raises(Rejected, match=message):
                put(link, data, offset, digest)
            assert link.call("GET", f"/v1/uploads/{digest}") == {"received": 0, "complete": False}


def test_size_limits_hold_while_streaming(cluster):
    cluster.start_server("--max-upload", "1M")
    for method, path, megabytes in [("PUT", f"/v1/uploads/{'0' * 64}", 1), ("POST", "/v1/jobs", 8)]:
        refusal = (413, f'{{"detail":"this is larger than the coordinator\'s limit of {megabytes} MB"}}')
        assert send(cluster, method, path, cluster.admin, **{"Content-Length": str(10**15)}) == refusal
        assert send(cluster, method, path, cluster.admin, (b" " * 2**16 for _ in range(16 * megabytes + 1))) == refusal
    assert sum(path.stat().st_size for path in cluster.home.glob("inbox/*/*")) <= 1 << 20


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"name": "x", "spec": {"bundle": {"digest": "../../etc"}, "clients": 1}}', "spec.bundle.digest"),
        ('{"name": "x", "spec": {"bundle": {"digest": "DIGEST"}, "clients": 1, "sed": 1}}', "spec.sed"),
        ('{"name": "\\u0000", "spec": {"bundle": {"digest": "DIGEST"}, "clients": 1}}', "printable"),
        ('{"id": "..", "name": "x", "spec": {"bundle": {"digest": "DIGEST"}, "clients": 1}}', "id"),
        ('{"name": "x", "spec": {"bundle": {"digest": "DIGEST"}, "clients": 1}}', "has not been uploaded"),
        ("[" * 100_000, "body"),
        ("{", "JSON"),
    ],
    ids=range(7),
)
def test_a_bad_submission_is_explained(lasting_cluster, body, message):
    status, answer = send(lasting_cluster, "POST", "/v1/jobs", lasting_cluster.admin, body.replace("DIGEST", "0" * 64))
    assert 400 <= status < 500
    assert message in json.loads(answer)["detail"]


def test_prometheus_can_read_the_metrics(lasting_cluster):
    def queued():
        families = text_string_to_metric_families(send(lasting_cluster, "GET", "/metrics", lasting_cluster.admin)[1])
        return next(s.value for family in families for s in family.samples if s.labels == {"state": "queued"})

    before = queued()
    id = lasting_cluster.submit(faulty_app.__file__, "--clients", 99)
    assert queued() == before + 1
    lasting_cluster.api("POST", f"/v1/jobs/{id}/cancel")


def test_a_token_from_one_coordinator_is_never_sent_to_another(cluster, lasting_cluster):
    cluster.start_server("--tls")
    with pytest.raises(CoveyError, match="is not the coordinator that issued this token"):
        cluster.api("GET", "/v1/jobs", token=lasting_cluster.admin)
