"""Simulations on a real Ray, in a network that leads nowhere."""

import os
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load

from covey.core.process.supervisor import ProcessTree
from tests.cluster import outputs
from tests.engines.island import eventually, island
from tests.flower.test_apps import write_app
from tests.processes import living, wait_until

pytestmark = pytest.mark.services
APP = Path(__file__).with_name("ray_app.py")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
LAZY = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


@pytest.fixture
def two_nodes():
    """Each has a pretend GPU."""
    pytest.importorskip("ray")
    with island(), tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # or it asks for cloud metadata
        ray = Path(sys.executable).with_name("ray")
        start = [sys.executable, str(ray), "start", "--block", "--num-gpus=1", "--include-log-monitor=false"]
        start += ["--node-ip-address=127.0.0.2", "--object-store-memory=200000000"]
        head = ["--head", "--num-cpus=1", "--include-dashboard=false", "--no-monitor", f"--temp-dir={home}"]
        trees = []
        for flags in (head, ["--num-cpus=2", "--address=127.0.0.2:6379"]):
            log = stack.enter_context(Path(home, f"{len(trees)}.log").open("w"))
            env = os.environ | QUIET | LAZY | {"HOME": home, "PYTHONUNBUFFERED": "1"}
            trees.append(stack.enter_context(ProcessTree([*start, *flags], env=env, output=log.fileno(), grace=0)))
            wait_until(lambda: "Ray runtime started" in Path(log.name).read_text() or trees[-1].poll(), 90)  # noqa: B023
            assert trees[-1].poll() is None, Path(log.name).read_text()
        yield trees


def test_two_nodes_give_the_local_bytes_although_one_is_killed_and_a_local_run_resumes_theirs(covey, two_nodes):
    covey("run", APP, "--clients=40", "--out=here")
    (gate := covey.folder / "gate").mkdir()
    command = ("run", APP, "--clients=40", f"--set=gate={gate}", "--out=there")
    process = covey.start(*command, "--engine=ray", "--gpus=0.5", env=QUIET | {"RAY_ADDRESS": "127.0.0.2:6379"})

    def at_the_gate():
        return [path.read_text().split() for path in gate.glob("*.at3") if path.stat().st_size]

    def is_on_the_second():
        assert process.poll() is None, process.stderr.read()
        family = {child.pid for child in psutil.Process(two_nodes[1].pid).children(recursive=True)}
        return any(int(pid) in family for pid, *_ in at_the_gate())

    eventually(is_on_the_second, 90)
    assert all(gpus == "0" and Path(file) != APP for _, gpus, file in at_the_gate())
    workers = [psutil.Process(int(pid)) for pid, *_ in at_the_gate()]
    two_nodes[1].close()
    (gate / "open3").touch()
    eventually(lambda: any(gate.glob("*.at9")) or process.poll() is not None, 120)
    process.terminate()
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Ray has lost a worker" in said, "SIGTERM received" in said) == (143, True, False), said
    assert "the same command with --resume" in said
    eventually(lambda: not living(workers))
    assert (covey.folder / "there/clients").stat().st_mode & 0o077 == 0
    (gate / "open9").touch()
    covey(*command, "--resume")
    assert outputs(covey.folder / "there") == outputs(covey.folder / "here")
    np.testing.assert_allclose(load(outputs(covey.folder / "there")[0])["w"], [1, -2, 3], atol=0.05)
    for name in os.listdir(covey.folder / "here/clients"):  # noqa: PTH208
        assert len({(covey.folder / out / "clients" / name / "rounds").read_text() for out in ("here", "there")}) == 1


def test_a_ray_of_our_own_runs_a_flower_app_calls_nobody_and_ends_with_the_command(covey):
    pytest.importorskip("ray")
    with island(), tempfile.TemporaryDirectory() as scratch:  # short, for the sockets in it
        mark = {"TMPDIR": scratch}
        covey("run", write_app(covey, "message"), "--clients=3", "--engine=ray", "--workers=1", "--out=out", env=mark)
        names, counts = (line.split() for line in Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2])
        assert counts[names.index("OutNoRoutes")] == "0"
        assert not any(Path(scratch).iterdir())
    assert not [one for one in psutil.process_iter(["environ"]) if mark.items() <= (one.info["environ"] or {}).items()]
    np.testing.assert_allclose(np.load(covey.folder / "model.npy"), 14, rtol=1e-6)  # which takes the clients' state
    assert (covey.folder / "out/app/package/beside.txt").read_text() == "from a client"


def test_an_address_at_which_no_ray_answers_is_an_error_at_once(covey):
    pytest.importorskip("ray")
    with island(), HTTPServer(("127.0.0.1", 8265), BaseHTTPRequestHandler) as dashboard:
        threading.Thread(target=dashboard.handle_request, daemon=True).start()
        for port, expected in ((6379, "cannot reach Ray at 127.0.0.1:6379"), (8265, "usually with 6379")):
            env = QUIET | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
            assert expected in covey("run", APP, "--clients=6", "--engine=ray", env=env, status=2).stderr
