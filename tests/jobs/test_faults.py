"""Coordinators, nodes and links that fail under running jobs."""

import signal
import subprocess
import threading

import psutil
import pytest

from covey.jobs import ScriptJob
from covey.protocol.bundles import signing
from covey.protocol.specs import CustomSpec
from tests.cluster import Relay
from tests.jobs.harness import PUPPET, Harness, aim_at
from tests.processes import wait_until

pytestmark = pytest.mark.services

SAVES_AND_WAITS = """
if (checkpoints / "step").exists():
    sys.exit(print("resumed from", (checkpoints / "step").read_text()))
(checkpoints / "step").write_text("7")
half = (checkpoints / "half").open("w")
print("x", file=half, flush=True)
until("never")
"""


def saved(harness, job):
    return [output["name"] for output in harness.cluster.api("GET", f"/v1/jobs/{job.id}/outputs")]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_a_killed_coordinator_loses_no_job_and_starts_none_twice(cluster, monkeypatch, request, database):
    flags = ["--database", request.getfixturevalue("postgres").new_database()] if database == "postgresql" else []
    aim_at(cluster.start_server(*flags), monkeypatch)
    harness = Harness(cluster, ScriptJob(PUPPET))
    harness.node("n0")
    goes_on = harness.submit("until('down'); print('while it was down'); until('up')")
    ends = harness.submit("until('down'); (model / 'm').write_text('1')  # ends")
    harness.see(goes_on, "began")
    harness.see(ends, "began")
    queued = [harness.submit("print(len(os.environ['KEY']))", secrets={"KEY": "secret"}) for _ in range(3)]
    cluster.kill(cluster.server)
    harness.open("down")
    wait_until(lambda: not any("# ends" in " ".join(process.info["cmdline"]) for process in harness.left()))
    cluster.start_server(*flags)
    harness.see(goes_on, "while it was down")
    cluster.kill(cluster.server)
    cluster.start_server(*flags)
    harness.open("up")
    for job in (goes_on, ends, *queued):
        assert (harness.end(job), harness.starts(job)) == ("succeeded", ["primary 1"])
    assert (saved(harness, ends), queued[-1].logs()) == (["model/m"], "began primary 1\n6\n")
    harness.close()


def test_whole_checkpoints_follow_a_job_whose_node_is_killed(hasty_harness):
    harness = hasty_harness
    harness.node("n0")
    job = harness.submit(SAVES_AND_WAITS)
    assert wait_until(lambda: saved(harness, job)) == ["checkpoints/step"]
    harness.node("n1")
    harness.cluster.kill(harness.cluster.nodes["n0"])
    wait_until(lambda: not harness.left())
    assert (harness.end(job), harness.shown(job)["nodes"]) == ("succeeded", ["n1"])
    assert "resumed from 7" in job.logs()
    told = {event["type"]: event["message"] for event in harness.cluster.json("events", job.id)}
    assert told["requeued"] == "primary was lost with its node, n0"


def test_with_retries_disabled_a_lost_node_fails_the_job(harness):
    harness.node("n0")
    job = harness.submit("until('never')", disable_retries=True)
    harness.see(job, "began")
    harness.cluster.kill(harness.cluster.nodes["n0"])
    harness.node("n0")
    assert (harness.end(job), job.reason) == (
        "failed",
        "primary was lost with its node, n0, and disable_retries is set",
    )


def test_a_node_that_is_shut_down_lets_its_job_save_first(harness):
    harness.node("n0")
    job = harness.submit(
        """
        if attempt > 1:
            sys.exit(print("resumed from", (checkpoints / "step").read_text()))
        on_sigterm(lambda: (time.sleep(1), (checkpoints / "step").write_text("8"), sys.exit(0)))
        print("training")
        until("never")
        """
    )
    harness.see(job, "training")
    harness.node("n1")
    harness.cluster.nodes["n0"].send_signal(signal.SIGTERM)
    assert (harness.cluster.nodes["n0"].wait(), harness.end(job)) == (0, "succeeded")
    assert (harness.shown(job)["attempts"], job.logs().splitlines()[-1]) == (2, "resumed from 8")


@pytest.mark.parametrize("restart_all", [False, True])
def test_a_failure_that_a_lost_node_sets_off_costs_no_retry(harness, restart_all):
    for name in ("n0", "n1"):
        harness.node(name)
    code = "until('echo') if attempt == 1 else sys.exit(); sys.exit(1 if primary else until('never'))"
    job = harness.submit(code, replicas=2, cpu=2, restart_job_on_worker_restart=restart_all)
    harness.see(job, "began primary", "began worker-0")
    harness.cluster.kill(harness.cluster.nodes[worker := harness.shown(job)["nodes"][1]])
    harness.open("echo")
    wait_until(lambda: harness.shown(job)["replicas"][0]["cause"] == "exit")
    harness.node(worker)
    assert harness.end(job) == "succeeded"
    assert [one["attempts"] for one in harness.shown(job)["replicas"]] == [2, 2]


def test_only_the_lost_replica_moves_and_its_old_self_is_stopped_and_not_believed(hasty_harness):
    harness = hasty_harness
    relay = Relay(harness.cluster.port)
    harness.node("n0")
    harness.node("n1", url=f"http://127.0.0.1:{relay.port}")
    code = """
        on_sigterm(lambda: ((checkpoints / f"{replica}-{attempt}").touch(), sys.exit(0)))
        print("up")
        until("go" if primary else "never")
    """
    job = harness.submit(code, replicas=2, cpu=2, grace=2)
    harness.see(job, "[primary] up", "[worker-0] up")
    harness.node("n2")
    relay.is_down = True
    wait_until(lambda: job.logs("worker-0").count("up") == 2, 60)
    cut_off = psutil.Process(harness.cluster.nodes["n1"].pid)
    assert cut_off.children()
    relay.is_down = False
    wait_until(lambda: not cut_off.children())
    harness.open("go")
    assert (harness.end(job), harness.starts(job)) == ("succeeded", ["primary 1", "worker-0 1", "worker-0 2"])
    assert (harness.shown(job)["nodes"], saved(harness, job)) == (["n0", "n2"], ["checkpoints/worker-0-2"])
    relay.close()


def test_replicas_start_together_or_not_at_all(harness, tmp_path):
    harness.node("n0")
    harness.node(
        "n1", prefix=("unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {tmp_path}/mark-* && exec "$@"', "-")
    )
    (harness.gates / "data").mkdir()
    job = harness.submit("pass", replicas=2, cpu=2, inputs={"data": f"file://{harness.gates}/data"})
    assert (harness.end(job), harness.starts(job)) == ("failed", [])
    assert job.reason == f"worker-0 could not start: there is no folder {harness.gates}/data on this node"


@pytest.mark.parametrize(
    ("kind", "variable"),
    [("nvidia", "CUDA_VISIBLE_DEVICES"), ("amd", "ROCR_VISIBLE_DEVICES"), ("ascend", "ASCEND_RT_VISIBLE_DEVICES")],
)
def test_each_accelerator_goes_to_one_replica_at_a_time(harness, kind, variable):
    harness.node("n0", "--gpus=3,5,7", env={variable: "1,3,5,7"})
    code = f"print([os.environ['{variable}']]); until('go')"
    jobs = [harness.submit(code, gpus=gpus, cpu=0.1, accelerator=kind if gpus else None) for gpus in (2, 1, 0, 1)]
    for job, seen in zip(jobs, ("['3,5']", "['7']", "['']"), strict=False):
        harness.see(job, seen)
    assert jobs[3].state == "queued"
    other = harness.submit("pass", gpus=1, accelerator="amd" if kind == "nvidia" else "nvidia")
    assert other.reason.startswith("no known node could ever fit it")
    harness.open("go")
    assert [harness.end(job) for job in jobs] == ["succeeded"] * 4


def test_a_node_that_trusts_keys_runs_only_what_they_signed_whole(harness):
    key = harness.cluster.covey.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    harness.node("n0", "--trust", f"{key}.pub")
    assert "n0 runs only jobs signed by a key that it trusts" in harness.submit("pass").reason
    signed = harness.submit("pass", sign=key)
    assert harness.end(signed) == "succeeded"
    parameters = harness.cluster.api("GET", f"/v1/jobs/{signed.id}/pull")["parameters"]
    spec = harness.shown(signed)["spec"] | {"env": {"MARK": harness.mark}, "masked": False, "parameters": parameters}
    assert signing.verify(CustomSpec(**spec).digest(), spec["signer"], spec["signature"])
    spec["args"][0] = "print('altered')"
    altered = harness.cluster.api("POST", "/v1/jobs", {"name": "altered", "spec": spec})["id"]
    assert "signed by a key that its owner trusts" in harness.cluster("wait", altered, status=1).stdout
    assert harness.cluster.job_log(altered) == ""


def test_a_wait_keeps_its_timeout_while_the_coordinator_is_down(own_harness):
    harness = own_harness
    job = harness.submit("pass")
    threading.Timer(0.5, harness.cluster.server.kill).start()
    with pytest.raises(TimeoutError):
        job.wait(2)
    harness.cluster.start_server()


def test_a_stopped_workers_shard_of_the_model_is_kept(harness):
    harness.node("n0")
    harness.node("n1")
    code = "(model / replica).write_text('1'); print('saved', replica); until('end' if primary else 'never')"
    job = harness.submit(code, replicas=2, cpu=2, grace=0.5)
    harness.see(job, "saved worker-0")
    harness.open("end")
    assert (harness.end(job), saved(harness, job)) == ("succeeded", ["model/primary", "model/worker-0"])
