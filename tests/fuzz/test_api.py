"""Schemathesis against a real coordinator: requests from its schema, and valid ones with odd values put in.

`FUZZ_DATABASE=postgres` starts a PostgreSQL for it.
"""

import http.client
import json
import os
import random
import re
from collections import Counter, defaultdict
from urllib.parse import quote, urlencode

import psutil
import pytest
from hypothesis import given

from covey.coordinator import dashboard
from covey.protocol.client.link import Rejected
from covey.protocol.versions import OWN_VERSION, VERSION_HEADER
from tests.fuzz import scene as scenes
from tests.fuzz.mutations import SCALE, altered, damaged, examples, extremes, nested, odd

pytestmark = pytest.mark.services


class Caller:
    def __init__(self, scene, rng):
        self.scene, self.statuses, self.faults, self._rng = scene, defaultdict(Counter), defaultdict(list), rng

    def attempt(self, case):
        """Each part of a request is as generated, or valid, or nearly so."""
        self._send(case.operation.label, self._path(case), self._query(case), self._body(case))

    def sweep(self, operation):
        """Chance would take long to put each extreme in each field. The short form tries a few."""
        bodies = [body for valid in self.scene.bodies(operation.path) for body in extremes(valid)]
        for body in bodies if SCALE > 1 else self._rng.sample(bodies, min(len(bodies), 4)):
            path = operation.path.format_map(self.scene.real(operation.method.upper(), operation.path, self._rng))
            self._send(operation.label, path, "", json.dumps(body).encode())

    def browse(self, path):
        for _ in range(round(SCALE)):
            for target in (path, path[0] + quote(damaged(path[1:].encode(), self._rng))):
                self._send(f"{self._rng.choice(['GET', 'GET', 'HEAD', 'POST'])} /", target, "", b"")

    def _send(self, label, path, query, body):
        (method, template), rng = label.split(), self._rng
        role = self.scene.role(method, template, rng)
        headers = {"Authorization": f"Bearer {self.scene.links[role].token}", "Content-Type": "application/json"}
        headers[VERSION_HEADER] = str(OWN_VERSION)
        if role == "device":
            headers |= self.scene.sign(path, body)
        if method == "GET" and rng.random() < 0.3:
            headers["Range"] = re.sub(rb"[\0-\x1f\x7f]", b"", damaged(b"bytes=0-3,5-", rng))
        connection = http.client.HTTPConnection("127.0.0.1", self.scene.cluster.port, timeout=60)
        try:
            connection.request(method, f"{path}?{query}", body, headers)
            response = connection.getresponse()
            status, answer = response.status, response.read()
        finally:
            connection.close()
        self.statuses[label][status] += 1
        if status >= 500:
            self.faults[label].append(f"{status} {answer} for {path}?{query} {body[:2000]}")

    def _path(self, case):
        real, generated = self.scene.real(case.method.upper(), case.path, self._rng), case.path_parameters or {}

        def fill(name):
            like, way = real.get(name[1], "a"), self._rng.random()
            value = like if way < 0.8 else generated.get(name[1]) if way < 0.9 else odd(like, self._rng)
            return quote(str(value), errors="surrogatepass")

        return re.sub(r"\{(\w+)\}", fill, case.path)

    def _query(self, case):
        query, rng = dict(case.query or {}), self._rng
        parameters = list(case.operation.query)
        if parameters and rng.random() < 0.5:
            name = rng.choice(parameters).name
            query = {name: odd(query.get(name, rng.choice([0, ""])), rng)}
        if query.get("wait") and rng.random() < 0.99:
            query["wait"] = 0.001
        return urlencode(query, doseq=True, errors="surrogatepass")

    def _body(self, case):
        if not case.operation.body:
            return scenes.BLOB * (case.method.upper() == "PUT")
        body, way = case.body, self._rng.random()
        valid = way < 0.75 and self.scene.bodies(case.path)
        if valid:
            body = self._rng.choice(valid)
            body = altered(body, self._rng) if way < 0.6 else body
        body = json.dumps(body, default=repr).encode()
        return damaged(body, self._rng) if way < 0.05 else body


def generated(operation):
    """Requests that fit its schema, and some that do not."""
    from schemathesis import GenerationMode

    cases = []

    @examples(4 if operation.body else 2)
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    def keep(case):
        cases.append(case)

    keep()
    return cases


@pytest.mark.timeout(600 * SCALE)
def test_no_request_breaks_the_coordinator(cluster, request):
    import schemathesis

    on_postgres = os.environ.get("FUZZ_DATABASE") == "postgres"
    flags = ("--database", request.getfixturevalue("postgres").new_database()) if on_postgres else ()
    caller = Caller(scenes.Scene(scenes.start(cluster, *flags)), random.Random(SCALE))
    _try_what_once_broke_it(caller.scene)
    server = psutil.Process(cluster.server.pid)
    before = server.memory_info().rss
    schema = schemathesis.openapi.from_dict(cluster.api("GET", "/openapi.json"))
    operations = sorted((one.ok() for one in schema.get_all_operations()), key=lambda one: one.method.upper() == "GET")
    for operation in operations:  # those that read come last, and so meet whatever the others have stored
        for case in generated(operation) * 4:  # it takes longer to generate one than to send it
            caller.attempt(case)
        if operation.body:
            caller.sweep(operation)
        print(operation.label, dict(sorted(caller.statuses[operation.label].items())))
        for fault in sorted(caller.faults.get(operation.label, ()), key=len)[:5]:
            print(f"  {fault}")

    for path in (*dashboard.FILES, "/dashboard/", "/charts/"):  # the schema leaves them out
        caller.browse(path)

    grown = server.memory_info().rss - before
    total = sum(map(Counter.total, caller.statuses.values()))
    print(f"{total:,} requests to {len(operations)} operations; the coordinator has grown by {grown >> 20} MB")
    assert list(caller.faults) == []
    assert grown < 100 << 20
    assert not any(cluster.home.glob("environments/*"))
    cluster.kill(cluster.server)  # and it can read back all that it has taken
    scenes.start(cluster, *flags).api("GET", "/v1/jobs?limit=1000")


def _try_what_once_broke_it(scene):
    def refusal(role, path, body):
        with pytest.raises(Rejected) as refused:
            scene.links[role].call("POST", path, body)
        assert refused.value.status == 422
        return str(refused.value)

    for value, cause in ((["\ud800"], "UTF-8"), (nested(252, random.Random(0)), "nested more than 100 deep")):
        spec = scenes.CUSTOM | {"hyperparameters": {"a": value}}  # once stored, either broke the list of jobs for good
        assert cause in refusal("submitter", "/v1/jobs", {"name": "a", "spec": spec})

    path = "/v1/leader/exchanges"
    (request,) = scene.bodies(path)
    assert "parcels" in refusal("leader", path, request | {"call": request["call"] | {"parcels": {"0": "\ud800"}}})
    for cohort in ([], [], [[0, None], [0, None]]):
        assert scene.links["leader"].call("POST", path, request | {"cohort": cohort})["reports"] == []

    replica = scene.launch(scenes.ELASTIC, is_ready=True)
    job, _, _ = replica.partition("-")
    path = f"/v1/agent/replicas/{replica}/report"
    (report,) = scene.bodies(path)
    assert "peak_memory" in refusal("agent", path, report | {"record": {"peak_memory": 10**400}})
    scene.agent.call("POST", path, report | {"record": scenes.RECORD | {"causes": ["no file \udcff"]}})
    assert scene.cluster.job(job)["training"]["causes"] == ["no file ?"]
