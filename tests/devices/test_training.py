"""Real devices train real models."""

import json
import shutil
import sqlite3
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load

from covey.federated.privacy import accounting
from tests.devices import fleet_app, traces
from tests.devices.faulty_proxy import FaultyProxy
from tests.processes import living, wait_until

services = pytest.mark.services


def learned(cluster, job, tolerance=0.05):
    np.testing.assert_allclose(load(cluster.finish(job)[0])["w"], fleet_app.TRUTH, atol=tolerance)


@services
def test_devices_give_the_bytes_of_a_simulation_although_they_and_the_coordinator_are_killed(cluster, fleet):
    fleet.cluster.start_server()
    fleet.start("a", "b", "c")
    job = fleet.reached(fleet.submit(3, rounds=8, options={"min_clients": 3}), 3)
    workers = psutil.Process(cluster.nodes["b"].pid).children(recursive=True)
    for process in (cluster.nodes["b"], cluster.server):
        cluster.kill(process)
    cluster.start_server()
    fleet.start("b")
    learned(cluster, job, 0.1)
    simulated = fleet_app.app.run(clients=["a", "b", "c"], workers=0, settings={"rounds": 8})
    assert load(cluster.finish(job)[0])["w"].tobytes() == simulated.model["w"].tobytes()
    assert fleet.lines(job) == simulated.metrics  # with each client's state
    assert not living(workers)
    for name, process in cluster.nodes.items():
        wait_until(lambda: not psutil.Process(process.pid).children())  # noqa: B023
        wait_until(lambda: not list((fleet.folder / name / "jobs").iterdir()))  # noqa: B023
    assert {node["name"] for node in cluster.json("nodes") if node["device"] and node["online"]} == {"a", "b", "c"}


@services
def test_secure_aggregation_holds_a_single_pass_to_its_last_stage(cluster, fleet):
    fleet.cluster.start_server()
    job = fleet.reached(fleet.enrol("a", "b", "c").submit(3, options={"secure": True}))
    for process in [cluster.covey.start("node", "--dir", name, "--device", "--once") for name in "abc"]:
        assert process.wait(60) == 0
    simulated = fleet_app.app.run(clients=3, workers=0)
    np.testing.assert_allclose(load(cluster.finish(job)[0])["w"], simulated.model["w"], atol=1e-5)
    assert [(funnel["stage"], funnel["accepted"]) for funnel in fleet.funnels(job)] == [(n, 3) for n in (1, 2, 3, 4)]
    assert [event for one in fleet.passes("a") for event in traces.spelled(one)].count("round:completed") == 1


@services
def test_a_secure_run_learns_with_over_selection_and_survives_a_device_that_goes_between_stages(cluster, fleet):
    fleet.cluster.start_server(timeouts={"come_back": 8})
    job = fleet.start_for("abcd", rounds=6, options={"secure": True, "clients": 3, "min_clients": 2})
    learned(cluster, job, 0.2)
    for name in "cd":
        cluster.kill(cluster.nodes[name])
    reports = []

    def choose_fault(path):
        reports.extend([path] * path.endswith("/report"))
        return "cut" if len(set(reports)) > 2 else None  # from its masked update on

    with FaultyProxy(cluster.port, choose_fault) as proxy:
        fleet.start("c", url=proxy.url)
        (line,) = fleet.lines(fleet.submit(["a", "b", "c"], options={"secure": True, "min_clients": 2}))
    assert line["clients"] == ["a", "b"]


@services
def test_fedbuff_learns_and_keeps_its_clients_apart(cluster, fleet):
    fleet.cluster.start_server()
    job = fleet.start_for("abcd", rounds=16, stream=3, options={"clients": 2}, eligible={"min_separation": 2})
    fleet.reached(job, 5)
    cluster.kill(cluster.server)
    cluster.start_server()
    learned(cluster, job, 0.2)
    lines, counts = fleet.lines(job), Counter()
    for line, following in zip(lines, [*lines[1:], {"clients": []}], strict=True):
        counts.update(line["clients"])
        assert line["calls"] == {name: counts[name] for name in line["clients"]}
        assert not set(line["clients"]) & set(following["clients"])


@services
def test_the_accountant_counts_the_cap_and_starving_limits_are_refused(cluster, fleet):
    fleet.cluster.start_server()
    job = fleet.start_for("abcd", rounds=4, private=True, options={"clients": 1}, eligible={"max_participations": 1})
    once = accounting.epsilon([accounting.Cost(1.0, 1, None)], 1e-5)
    assert [line["epsilon"] for line in fleet.lines(job)] == [pytest.approx(once)] * 4
    assert [cluster.json("events", job, "--device", name)["contributions"] for name in "abcd"] == [1] * 4
    job = fleet.submit(4, rounds=5, options={"clients": 1}, eligible={"max_participations": 1})
    assert "5 rounds x 1 clients = 5 participations, and 4 clients x 1 = 4" in cluster("wait", job, status=1).stdout
    job = fleet.submit(["a", "b"], options={"clients": 9})
    assert "sites are only 2" in cluster("wait", job, status=1).stdout


@services
def test_neither_a_lost_answer_nor_a_wiped_history_buys_a_contribution(cluster, fleet):
    fleet.cluster.start_server()
    fleet.enrol("a", "b")
    job = fleet.reached(fleet.submit(2, rounds=2, padding=0, options={"clients": 1}, eligible={"min_separation": 2}))
    with FaultyProxy(cluster.port, lambda path: "lose" if path.endswith("/report") else None) as proxy:
        assert traces.spelled(fleet.once("a", url=proxy.url))[-1] == "result_upload:io_error"
    assert traces.rows(fleet.folder / "a", "SELECT job, turn FROM contributions") == [(job, 1)]
    fleet.reached(job, 2)
    assert traces.spelled(fleet.once("a"))[-1] == "round:completed"
    assert fleet.once("a")["events"][-1]["detail"] == "min_separation"
    (fleet.folder / "a" / "device.db").write_text("wiped" * 1000)
    trace = fleet.once("a")
    assert {"initialisation:failed_going_on", "eligibility_computation:eligible"} <= set(traces.spelled(trace))
    assert trace["events"][-1]["detail"] == "the coordinator's record bars it by min_separation"
    assert "turned away from round 2 by min_separation" in cluster("events", job, "--device", "a").stdout
    fleet.once("b")
    assert [line["clients"] for line in fleet.lines(job)] == [["a"], ["b"]]


@services
def test_a_late_device_is_interrupted_and_a_killed_one_says_so_afterwards(cluster, fleet):
    fleet.cluster.start_server()
    job = fleet.enrol("late", "killed", "quick").submit(3, options={"clients": 1, "over_selection": 3})
    fleet.reached(job)
    late, killed = (
        cluster.covey.start("node", "--dir", name, "--device", "--once", "--config=fault=hang")
        for name in ("late", "killed")
    )
    wait_until(lambda: len(list(fleet.folder.glob("*.began"))) == 2, 60)
    workers = [child for one in (late, killed) for child in psutil.Process(one.pid).children(recursive=True)]
    cluster.kill(killed)
    fleet.once("quick")
    assert late.wait(30) == 0
    wait_until(lambda: not living(workers))
    assert {"computation:interrupted", "failure_upload:server_aborted"} <= set(traces.spelled(fleet.passes("late")[-1]))
    fleet.once("killed")
    assert "computation: interrupted (it was killed)" in cluster("events", job, "--device", "killed").stdout


@pytest.mark.services
def test_a_device_is_eligible_by_its_collections_and_its_task_reads_them(cluster, fleet):
    fleet.cluster.start_server()
    job = fleet.reached(fleet.enrol("a").submit(1, eligible={"min_examples": 2, "within": "1h"}))
    with sqlite3.connect(fleet.folder / "notes.db") as db:
        db.executescript("CREATE TABLE n (time, text); INSERT INTO n VALUES (0, 'old'), (datetime('now'), 'new')")
    flags = ("--collection=notes=notes.db", "--config=reads=true")
    assert fleet.once("a", *flags)["events"][-1]["detail"] == "min_examples"
    db.executescript("INSERT INTO n VALUES (unixepoch(), 'newer')")
    db.close()
    fleet.once("a", *flags)
    assert fleet.lines(job)[0]["examples"] == 3
    assert fleet.funnels(job)[0]["lost"] == {"not eligible (min_examples)": 1}


@services
def test_a_client_in_plain_node_js_contributes_beside_a_python_device(cluster, fleet):
    fleet.cluster.start_server()
    client = [shutil.which("node"), Path(__file__).parents[2] / "examples/node_device/device.mjs", fleet.folder / "js"]
    env = {"COVEY_SERVER": cluster.url, "COVEY_TOKEN": cluster.token("node")}
    fleet.start("python")
    with subprocess.Popen([*client, "script"], env=env) as script:
        try:
            app = Path(__file__).parents[2] / "examples/node_device/app.py"
            job = cluster.submit(app, "--clients", 2)
            model, metrics = cluster.finish(job)
        finally:
            script.kill()
    assert all(json.loads(line)["devices"] == 2 for line in metrics.splitlines())
    np.testing.assert_allclose(load(model)["w"], fleet_app.TRUTH, atol=0.05)
    told = cluster.json("events", job, "--device", "script")["passes"]
    assert any(traces.spelled(one)[-1] == "round:completed" for one in told)
    assert all(traces.is_in_order(traces.spelled(one)) for one in told)
