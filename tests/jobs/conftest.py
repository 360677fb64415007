import pytest

from covey.jobs import ContainerJob, PackageJob, ScriptJob
from tests.cluster import SHORT_TIMEOUTS, Cluster
from tests.conftest import Command
from tests.containers import with_one_docker
from tests.jobs.harness import PUPPET, Harness, aim_at, wheel


@pytest.fixture
def harness(cluster, lasting_cluster, monkeypatch):
    """For scripts, on a coordinator with no nodes yet. The nodes are the test's own, and the coordinator its file's."""
    for name in ("home", "port", "url", "admin"):
        setattr(cluster, name, getattr(lasting_cluster, name))
    aim_at(cluster, monkeypatch)
    harness, logged = Harness(cluster, ScriptJob(PUPPET)), len(lasting_cluster.log("server"))
    try:
        yield harness
        harness.close()
    finally:
        for job in cluster.api("GET", "/v1/jobs"):
            cluster.api("POST", f"/v1/jobs/{job['id']}/cancel")
        for process in cluster.nodes.values():
            cluster.kill(process)
        for node in cluster.api("GET", "/v1/nodes"):  # which frees their names
            cluster.api("DELETE", f"/v1/tokens/{node['token']}")
    assert "Traceback" not in lasting_cluster.log("server")[logged:]


@pytest.fixture
def own_harness(cluster, monkeypatch):
    """As `harness`, with a coordinator that has had no job, and that the test may harm."""
    yield from _on(cluster.start_server(), monkeypatch)


@pytest.fixture
def hasty_harness(cluster, monkeypatch):
    """As `own_harness`, with a coordinator that soon gives up on a silent node."""
    yield from _on(cluster.start_server(timeouts=SHORT_TIMEOUTS), monkeypatch)


def _on(cluster, monkeypatch):
    aim_at(cluster, monkeypatch)
    harness = Harness(cluster, ScriptJob(PUPPET))
    yield harness
    harness.close()


def _kind(name, *marks):
    """All tests of one kind go to one worker, so that its cluster is started once."""
    group = with_one_docker if name == "docker" else pytest.mark.xdist_group(f"kind-{name}")
    return pytest.param(name, marks=[group, *marks])


@pytest.fixture(
    scope="module",
    params=[_kind("script"), *(_kind(name, pytest.mark.services) for name in ("package", "podman", "docker"))],
)
def kind_and_cluster(request, tmp_path_factory):
    """One kind of job, and a coordinator with one node of two CPUs."""
    command, engine = Command(tmp_path_factory.mktemp(request.param)), None
    if request.param == "script":
        job = ScriptJob(PUPPET)
    elif request.param == "package":
        job = PackageJob(wheel(command.folder, PUPPET.read_text()), "puppet")
    else:
        engine = request.getfixturevalue(request.param)
        recipe = f'FROM {engine.image}\nCOPY puppet.py /\nENTRYPOINT ["python3", "/puppet.py"]'
        job = ContainerJob(engine.build(recipe, {"puppet.py": PUPPET.read_text()}))
    cluster = Cluster(command).start_server()
    Harness(cluster, job, engine).node("n0")
    yield cluster, job, engine
    command.close()
    assert "Traceback" not in cluster.log("n0") + cluster.log("server")


@pytest.fixture
def any_kind(kind_and_cluster, monkeypatch):
    aim_at(kind_and_cluster[0], monkeypatch)
    harness = Harness(*kind_and_cluster)
    yield harness
    harness.close()
