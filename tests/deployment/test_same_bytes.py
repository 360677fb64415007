import base64
import json
import re
import subprocess

import psutil
import pytest

from tests.cluster import Relay, outputs
from tests.deployment import faulty_app
from tests.federated import stateful_app
from tests.processes import living

NOISY = """
import sys
import numpy as np
from covey.federated import App, Result
app = App()
sys.modules.setdefault("xgboost", sys)  # a simulation seeds once a framework is there, and this one loads at once

@app.task
def draw(client):
    return Result({"noise": np.random.normal(size=3)})

@app.server
def main(run):
    return run.gather(draw.bind()).value
"""


@pytest.mark.parametrize("tls", [[], pytest.param(["--tls"], marks=pytest.mark.services)], ids=["http", "https"])
def test_four_nodes_give_the_bytes_of_a_simulation(covey, cluster, tls):
    covey.forks = bool(tls)  # once, the processes share nothing, not even the seed of their hashes
    cluster.start_server(*tls).start_nodes(4)
    assert cluster.url.startswith("https" if tls else "http:")
    apps = {"small": stateful_app.__file__, "blobs": faulty_app.__file__}
    flags = ("--clients", 4, "--seed", 5)
    at_once = [covey.start("run", app, *flags, "--out", name, env=cluster.env) for name, app in apps.items()]
    for (name, app), process in zip(apps.items(), at_once, strict=True):
        simulated = covey("run", app, *flags, "--out", f"simulated-{name}", "--workers", 0)
        stdout, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr
        assert outputs(covey.folder / name) == outputs(covey.folder / f"simulated-{name}")
        assert stdout == simulated.stdout.replace("simulated-", "")
        there, here = (re.sub(r"  \(\w+ left\)", "", text) for text in (stderr, simulated.stderr))
        assert there.endswith(here)


@pytest.mark.services
def test_a_node_works_through_a_proxy_with_the_owners_certificate(covey, cluster, monkeypatch):
    request = (
        "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split()], cwd=covey.folder, check=True, capture_output=True)
    cluster.start_server("--certificate", "cert.pem", "--key", "key.pem")
    assert "no CA of this system vouches for it" in cluster("jobs", status=1).stderr

    monkeypatch.setenv("SSL_CERT_FILE", str(covey.folder / "cert.pem"))
    proxy = Relay(cluster.port, as_proxy=True)
    cluster.start_node("edge", env={"https_proxy": f"http://me:p%40ss@127.0.0.1:{proxy.port}", "no_proxy": ""})
    cluster("run", faulty_app.__file__, "--clients", 1, "--out", "out")
    assert proxy.moved["up"] > 3 * 80_000
    assert f"CONNECT 127.0.0.1:{cluster.port}" in proxy.requests[0]
    assert base64.b64encode(b"me:p@ss").decode() in proxy.requests[0]
    proxy.close()


@pytest.mark.services
def test_a_run_on_postgresql_outlasts_the_databases_crash(covey, cluster, postgres):
    url = postgres.new_database()
    cluster.start_server("--database", url).start_nodes(2)
    flags = ("--clients", 2, "--set", "rounds=40")
    process = covey.start("run", faulty_app.__file__, *flags, "--out", "out", env=cluster.env)
    assert any(line.startswith("round 2/") for line in process.stderr)
    postgres.stop()
    assert "database failed" in cluster("jobs", status=1).stderr
    postgres.start()
    assert process.wait(120) == 0
    covey("run", faulty_app.__file__, *flags, "--out", "simulated", "--workers", 0)
    assert outputs(covey.folder / "out") == outputs(covey.folder / "simulated")
    assert not (cluster.home / "covey.db").exists()
    cluster.kill(cluster.server)
    assert "was used with --database" in covey("server", "--dir", cluster.home, "--port", 0, status=2).stderr


@pytest.mark.services
def test_up_runs_the_demo_and_leaves_no_process(covey):
    covey.forks = False
    up = covey.start("up", "--dir", "cluster", "--nodes", 2, "--port", 0, "--public-seeding")
    shell = ("sh", "-c", f'{up.stdout.readline()}\nexec "$@"', "-")
    covey("new", "digits")
    covey("run", "digits", "--clients", 2, "--out", "out", prefix=shell)
    assert json.loads((covey.folder / "out/metrics.jsonl").read_text().splitlines()[-1])["accuracy"] > 0.93
    covey.write("noisy.py", NOISY)
    covey("run", "noisy.py", "--clients", 2, "--out", "there", prefix=shell)
    covey("run", "noisy.py", "--clients", 2, "--out", "here", "--workers", 0)
    assert outputs(covey.folder / "there") == outputs(covey.folder / "here")
    nodes = json.loads(covey("nodes", "--json", prefix=shell).stdout)
    assert [(node["name"], len(node["accept"])) for node in nodes] == [("node-0", 3), ("node-1", 3)]
    everything = psutil.Process(up.pid).children(recursive=True)
    up.terminate()
    assert (up.wait(30), living(everything)) == (0, [])
