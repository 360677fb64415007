"""No leak under default settings.

A marker is planted in every secret and private place, and careless jobs of each kind are run. Then every byte is
searched that a viewer, another site, a report or a tracker gets. Markers that are public show that each search works.
"""

import base64
import gzip
import io
import itertools
import json
import re
import zipfile
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote, urlencode

import pytest

from tests.jobs.test_tracking import mlflow  # noqa: F401
from tests.leaks.scene import DEVICE, NODES, SHARING, SITES, Scene
from tests.leaks.search import Markers

# One process plays the scene, and it is the one that imports MLflow's server anyway.
pytestmark = [pytest.mark.services, pytest.mark.xdist_group("mlflow")]

FEDERATED = ("federated", "device", "flower", "table")


@pytest.fixture(scope="module")
def scene(tmp_path_factory, mlflow):  # noqa: F811
    scene = Scene(tmp_path_factory.mktemp("leaks"), mlflow[0])
    with scene.stack:
        scene.play()
        yield scene


def files_in(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def found(scene, places):
    """For each marker that is in any of these bytes, one place that holds it."""
    places = {data: place for place, data in places.items()}  # the same bytes once
    return {name: place for data, place in places.items() for name in scene.markers.found_in(data)}


def check(scene, places, *, has, may_have=()):
    """These bytes hold the markers `has`. All others in them are public, or have names that start as `may_have`."""
    seen = found(scene, places)
    assert set(has) <= seen.keys()
    leaks = [name for name in seen if name not in has and not name.startswith(("public", *may_have))]
    assert not leaks, "\n".join(f"{name} is in {seen[name]}" for name in sorted(leaks))


def given_to(scene, who):
    return set(found(scene, {who: (scene.notes / who).read_bytes()}))


def of(owner, *names):
    return {f"{owner}: {name}" for name in names}


def in_zip(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", data * 2)
    return file.getvalue()


def test_the_search_finds_a_part_of_a_marker_however_it_is_spelled():
    markers = Markers()
    part = markers.odd("this").encode()[-9:]
    markers.word("another")
    spellings = [
        in_zip,
        gzip.compress,
        base64.b64encode,
        base64.urlsafe_b64encode,
        lambda data: "".join(f"%{byte:02X}" for byte in data).encode(),
        lambda data: "".join(f"\\u{byte:04x}" for byte in data).encode(),
        lambda data: data.decode().encode("utf-32"),
        lambda data: base64.b64encode(in_zip(data)),
        lambda data: in_zip(base64.b64encode(data)),
    ]
    for spell, before in itertools.product(spellings, (b"", b"A", b"AB")):
        assert markers.found_in(b"HTTP" + before + spell(before + part) + b"more") == {"this"}
    assert not markers.found_in(part[:7])


def test_each_job_has_run_as_far_as_it_was_meant_to(scene):
    states = {name: job["state"] for name, job in scene.jobs.items()}
    assert states == dict.fromkeys(states, "failed") | {"table": "succeeded", "device": "cancelled"}, scene.said
    for name in ("federated", "flower", "custom", "elastic", "simulated"):
        assert "RuntimeError" in scene.said[name]


def test_a_job_that_fails_for_want_of_a_nodes_variable_is_told_so(scene):
    for name in ("package", "custom", "elastic"):
        assert "unless its owner gives --pass-env AWS_SECRET_ACCESS_KEY" in scene.jobs[name]["reason"]


def test_each_program_was_given_what_is_its_own_and_nothing_else(scene):
    settings = of("job", "setting", "setting's password", "setting's signature")
    for job, sites in {"federated": NODES, "device": [DEVICE], "flower": NODES}.items():
        own = of("job", "Flower setting") if job == "flower" else set()
        assert given_to(scene, f"{job}-server") == of("coordinator", "proxy", "index") | (own or settings)
        for site in sites:
            private = of(site, "config", "log", "error", "cell", "rare class", "rare category")
            assert given_to(scene, f"{job}-{site}") == private | of(site, "passed on", "proxy", "index") | own

    given = of("job", "--secret", "--env", "secret --env", "argument", "argument's password", "argument's signature")
    given |= of(SHARING, "passed on", "proxy", "index") | {"public: word"}
    assert given_to(scene, "elastic") == given
    assert given_to(scene, "custom") == given | of("job", "hyperparameter")
    assert given_to(scene, "build") == of(SHARING, "passed on", "proxy", "index")
    heard = found(scene, {"storage": "".join(scene.storage.heard).encode()})
    assert heard.keys() == of("job", "input's password", "input's signature")

    of_the_shell = {"project: shell", "job: --secret"}  # a simulation inherits these, and not the token beside them
    assert given_to(scene, "simulated-one") == of_the_shell | {"project: sites"}
    assert given_to(scene, "simulated-server") == of_the_shell | settings


def test_an_elastic_job_on_one_node_does_not_listen_at_the_nodes_address(scene):
    told = {job: json.loads((scene.notes / job).read_text())["environment"] for job in ("custom", "elastic")}
    assert (told["custom"]["MASTER_ADDR"], told["elastic"]["MASTER_ADDR"]) == ("127.0.0.2", "127.0.0.1")


@pytest.mark.parametrize("site", sorted(set(SITES) - {SHARING}))
def test_what_a_site_logs_and_raises_is_in_its_own_log(scene, site):
    assert found(scene, files_in(scene.folder / site / "logs")).keys() >= of(site, "log", "error", "cell")


def paths_of(route, operation, values):
    """The route with each of the `values` that its path takes, alone and with each that its query takes."""
    names = re.findall(r"{(\w+)}", route)
    assert values.keys() >= set(names), f"say in `viewed` which values {route} takes"
    options = [one["name"] for one in operation.get("parameters", ()) if one["in"] == "query"]
    queries = ["", *(f"?{urlencode({name: value})}" for name in options for value in values.get(name, ())[:3])]
    for chosen in itertools.product(*map(values.get, names)):
        path = route.format(**dict(zip(names, map(quote, chosen), strict=True)))
        yield from (path + query for query in queries)


def viewed(scene):
    """A viewer's answer from each GET route of the API, for each job, file and name that the route can take."""
    cluster, routes_by_path = scene.cluster, {"/openapi.json": None}
    described = cluster.api("GET", "/openapi.json")["paths"]
    routes = {route: verbs["get"] for route, verbs in described.items() if "get" in verbs}
    for job in scene.jobs.values():
        outputs = cluster.api("GET", f"/v1/jobs/{job['id']}/outputs")  # an admin's list, which may be longer
        values = {
            "id": [job["id"]],
            "name": [DEVICE, SHARING, *(output["name"] for output in outputs)],
            "digest": re.findall(r"\b[0-9a-f]{64}\b", json.dumps([job, outputs])),
            "replica": [replica["name"] for replica in job["replicas"]],
        }
        for route, operation in routes.items():
            routes_by_path |= dict.fromkeys(paths_of(route, operation, values), route)

    answers, reached, headers = {}, set(), {"Authorization": f"Bearer {cluster.token('viewer')}"}
    with closing(HTTPConnection("127.0.0.1", cluster.port)) as connection:
        for path, route in routes_by_path.items():
            connection.request("GET", path, headers=headers)
            answer = connection.getresponse()
            answers[path], answers[f"the headers of {path}"] = answer.read(), answer.headers.as_bytes()
            if answer.status in (200, 403):
                reached.add(route)
    assert not [route for route in routes.keys() - reached if "/runtimes/" not in route]  # the scene has no runtime
    return answers


def test_a_viewer_gets_nothing_private(scene):
    answers = viewed(scene)
    for name in ("federated", "device", "flower", "custom", "elastic"):
        assert b"***" in answers[f"/v1/jobs/{scene.jobs[name]['id']}/log"]
    check(scene, answers, has=of("public", "setting", "word", "class"))


@pytest.mark.parametrize("site", SITES)
def test_a_site_gets_nothing_of_another_or_of_the_project(scene, site):
    received = {f"answer {at}": bytes(data) for at, data in enumerate(scene.links[site].recorded["down"])}
    its_jobs = of("job", "Flower setting") if site in NODES else set()  # Flower gives its clients the run's config
    if site == SHARING:
        its_jobs |= {name for name in scene.markers.names if name.startswith("job") and "setting" not in name}
    check(scene, received, has={"public: code", *its_jobs})

    kept = {path: data for path, data in files_in(scene.folder / site).items() if not path.endswith("node.json")}
    check(scene, kept, has={f"{site}: config"}, may_have={site, *its_jobs})


@pytest.mark.parametrize("site", SITES)
def test_nothing_of_a_sites_leaves_it(scene, site):
    sent = {f"request {at}": bytes(data) for at, data in enumerate(scene.links[site].recorded["up"])}
    check(scene, sent, has={"a token"}, may_have=of("job", "Flower setting"))


def test_a_report_and_the_files_beside_it_hold_nothing_private(scene):
    reports = {name: (scene.folder / "out" / name / "report.html").read_bytes() for name in (*FEDERATED, "simulated")}
    for name in ("federated", "device", "simulated"):
        assert "public: setting" in scene.markers.found_in(reports[name])
    check(scene, files_in(scene.folder / "out"), has=of("public", "setting", "class"))


def test_a_tracker_gets_nothing_private(scene):
    runs = [files_in(folder) for folder in (scene.folder / "board").iterdir()]
    assert len(runs) == 2  # one deployed, one simulated
    for files in runs:
        check(scene, files, has={"public: setting"})
    sent = {f"request {at}": bytes(data) for at, data in enumerate(scene.mlflow.recorded["up"])}
    assert b"".join(sent.values()).count(b"/runs/create") == 2
    check(scene, sent, has={"public: setting"})
