import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load

from tests.cluster import SHORT_TIMEOUTS
from tests.deployment import faulty_app
from tests.devices import fleet_app

STORED = Path(__file__).parents[1] / "stored"


def test_a_coordinator_and_a_node_of_the_first_release_finish_a_job_of_each_kind(covey, cluster):
    """The folders are what that release left when both were killed. Never make them anew.

    `faulty_app` was in round 2, the custom job had written a checkpoint, and the elastic one had done 3 of 6 shards.
    The node's folder and the indexes of the jobs' files have format 1. The coordinator's keys and admin token are left
    out, and it makes new ones.
    """
    shutil.copytree(STORED / "deployment-3-nodes", covey.folder, dirs_exist_ok=True)
    covey.write("gates/.keep", "")
    cluster.start_server().start_node("n0", "--accept=custom", "--accept=elastic", env={"COVEY_TOKEN": ""})
    jobs = {job["kind"]: job["id"] for job in cluster.json("jobs")}
    model, metrics = cluster.finish(jobs["federated"])
    assert [json.loads(line)["calls"] for line in metrics.splitlines()] == [1, 2, 3]
    assert "resuming after round 1" in cluster.job_log(jobs["federated"])
    expected = faulty_app.app.run(clients=1, workers=0, settings={"size": 10}).model
    np.testing.assert_allclose(load(model)["w"], expected["w"], rtol=1e-6)

    for kind in ("custom", "elastic"):
        cluster("wait", jobs[kind])
    assert "found half done" in cluster.job_log(jobs["custom"])
    assert re.findall(r"did shard (\d)", cluster.job_log(jobs["elastic"])) == list("012345")


def test_a_stored_coordinator_of_format_3_and_its_devices_finish_their_job(covey, cluster):
    """It was killed in the last round of `fleet_app`, with the report of a in hand. That of b had not got through."""
    shutil.copytree(STORED / "deployment-3", covey.folder, dirs_exist_ok=True)
    (job,) = cluster.start_server().json("jobs")
    covey("node", "--dir=b", "--device", "--once", "--server", cluster.url)
    model, metrics = cluster.finish(job["id"])
    assert [json.loads(line)["calls"] for line in metrics.splitlines()] == [{"a": 1, "b": 1}, {"a": 2, "b": 2}]
    expected = fleet_app.app.run(clients=2, workers=0, settings={"rounds": 2}).model
    np.testing.assert_allclose(load(model)["w"], expected["w"], rtol=1e-6)
    assert [funnel["accepted"] for funnel in cluster.api("GET", f"/v1/jobs/{job['id']}/funnels")] == [2, 2]


def test_a_stored_coordinator_node_and_device_with_checksums_go_on_in_another_place(covey, cluster):
    """The first two were killed in round 2 of `faulty_app`. The device had made one pass."""
    shutil.copytree(STORED / "deployment-4", covey.folder, dirs_exist_ok=True)
    covey.write("gates/.keep", "")
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_node("n0", env={"COVEY_TOKEN": ""})
    (job,) = cluster.json("jobs")
    assert [json.loads(line)["calls"] for line in cluster.finish(job["id"])[1].splitlines()] == [1, 2, 3]
    assert "resuming after round 1" in cluster.job_log(job["id"])
    said = covey("node", "--dir=d", "--device", "--once", "--server", cluster.url).stderr
    assert "damaged" not in said
    assert json.loads((covey.folder / "d/node.json").read_text())["generation"] == 4
