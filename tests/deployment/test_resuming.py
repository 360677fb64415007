"""What a job on a coordinator leaves when it does not finish, and going on with it."""

import shutil
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from covey.coordinator.federated import resuming
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.store.database import Conflict
from covey.core.storage import files
from covey.federated.privacy import accounting
from covey.protocol.messages import JobInfo
from covey.protocol.submission import Submission
from tests.cluster import outputs
from tests.federated.lifecycle.test_ending import APP, assert_stopped_after, last_weight, trouble  # noqa: F401
from tests.federated.lifecycle.test_report import contents
from tests.processes import wait_until, with_words

PASSING = "--pass-env=TROUBLE"
RUN = ("run", APP, "--clients", 3)


@pytest.fixture
def cluster(cluster, trouble):  # noqa: F811
    cluster.start_server(PASSING).start_nodes(3, PASSING)
    cluster.trouble = trouble
    return cluster


def hold(cluster, round, *flags):
    """Start a job, and return its id once its server function is stuck in that round."""
    cluster.trouble.write_text(f"{round} hold")
    id = cluster.submit(APP, "--clients", 3, *flags)
    wait_until(cluster.trouble.with_suffix(".met").exists, 90)
    cluster.trouble.with_suffix(".met").unlink()
    cluster.trouble.unlink()
    return id


def test_a_cancelled_job_yields_its_model_and_is_resumed_to_the_same_bytes(covey, cluster):
    flags, out = ("--set", "bad=2,5"), covey.folder / "out"
    covey(*RUN, *flags, "--workers", 0, "--out", "whole")
    first = hold(cluster, 3, *flags, "--resume")
    assert cluster.submit(APP, "--clients", 3, *flags, "--resume") == first
    assert "is still running" in cluster(*RUN, "--resume", status=2).stderr
    cluster("cancel", first)
    cluster("pull", first, "--out", "out")
    assert_stopped_after(out, 2, "cancelled")
    assert cluster("show", first).stdout.splitlines()[-1].split()[:2] == ["n2", "1"]
    assert cluster.job(first)["left_out"] == [{"name": "n2", "times": 1, "reason": "sent NaN in 'w'"}]

    before = {path: path.read_bytes() for path in out.iterdir()}
    refusal = cluster(*RUN, *flags, "--set", "scale=0.5", "--out", "out", "--resume", status=2).stderr
    assert f"job {first} holds a different run: scale was 1.0, now 0.5. Add --force" in refusal
    assert {path: path.read_bytes() for path in out.iterdir()} == before

    cluster.kill(cluster.nodes["n0"])
    cluster.start_node("n0", PASSING)
    cluster.trouble.write_text("5 raise")
    assert "a slip" in cluster(*RUN, *flags, "--out", "out", "--resume", status=1).stderr.splitlines()[-1]
    assert_stopped_after(out, 4, "failed")
    cluster.trouble.unlink()
    assert "left out: n2 (2 times)" in cluster(*RUN, *flags, "--out", "out", "--resume").stderr
    assert outputs(out) == outputs(covey.folder / "whole")
    assert last_weight(out) == pytest.approx(0.85, abs=0.01)  # on its way from 0 to 1
    assert len(list(cluster.home.glob("jobs/*/run/journal"))) == 1
    assert len(list(covey.folder.glob("n0/out/*"))) == 1

    # Forced, and with a node whose state is gone, it stops rather than go on without that node.
    shutil.rmtree(covey.folder / "n1" / "jobs" / first)
    more = cluster(*RUN, "--set", "rounds=9", "--resume", "--force", status=1).stderr
    assert "has lost its client.state" in more.splitlines()[-1]


@pytest.mark.services
def test_an_earlier_loop_gets_more_rounds_from_the_states_that_it_ended_with(covey, cluster):
    flags = ("--set", "tuning=3")
    covey(*RUN, *flags, "--set", "rounds=4", "--workers", 0, "--out", "whole")
    cluster(*RUN, *flags, "--set", "rounds=2", "--out", "out")
    (timeline,) = cluster.home.glob("jobs/*/run/timeline.jsonl")
    timeline.write_text(timeline.read_text().replace("train", "trair"))
    more = cluster(*RUN, *flags, "--set", "rounds=4", "--out", "out", "--resume")
    assert "is damaged, and is not carried over" in more.stderr
    assert outputs(covey.folder / "out") == outputs(covey.folder / "whole")


@pytest.mark.services
def test_a_private_job_that_is_cancelled_as_the_coordinator_dies_has_one_ledger(covey, cluster):
    def spent(rounds):
        return {"epsilon": accounting.epsilon([accounting.Cost(2.0, 1, None)] * rounds, 1e-5), "delta": 1e-5}

    flags = ("--set", "private=true")
    first = hold(cluster, 3, *flags)
    with files.waiting_for_lock(cluster.home / "jobs" / first / "run" / "journal"):  # which holds up the ending
        cancel = covey.start("cancel", first, env=cluster.env)
        wait_until(lambda: with_words("lifecycle.ending import", psutil.Process(cluster.server.pid).children(True)), 60)
        assert cluster.job(first)["state"] == "running"
        cluster.kill(cluster.server)
    cluster.start_server(PASSING)
    assert cancel.wait(60) in (0, 1)
    cluster("wait", first, status=1)
    cluster("pull", first, "--out", "out")
    assert_stopped_after(covey.folder / "out", 2, "cancelled")
    assert contents(covey.folder / "out")["spent"] == spent(3)
    cluster(*RUN, *flags, "--out", "out", "--resume")
    assert (contents(covey.folder / "out")["spent"], cluster.job(first)["left_out"]) == (spent(6), [])


@pytest.mark.services
def test_a_job_that_fails_in_round_1_leaves_its_report_and_no_obstacle(covey, cluster):
    cluster.trouble.write_text("1 raise")
    cluster(*RUN, "--set", "bad=1", "--out", "out", status=1)
    assert contents(covey.folder / "out")["state"] == "failed"
    assert "sent NaN" in contents(covey.folder / "out")["timeline"]
    cluster.trouble.unlink()
    assert "no run to resume" in cluster(*RUN, "--out", "out", "--resume").stderr
    assert contents(covey.folder / "out")["state"] == "succeeded"

    # A node keeps the state of that run, and deletes that of one which the coordinator cannot resume.
    expired = covey.folder / "n0" / "jobs" / "0123456789" / "states"
    expired.mkdir(parents=True)
    (expired / "1-1-a").touch()
    cluster.kill(cluster.nodes["n0"])
    cluster.start_node("n0", PASSING)
    wait_until(lambda: not expired.exists(), 60)
    assert list(covey.folder.glob("n0/jobs/*/states/*"))


@pytest.mark.parametrize(
    ("was", "now", "refusal"),
    [
        ({"nodes": []}, {}, "ran on devices"),
        ({}, {"on": "devices"}, "cannot go on with devices"),
        ({"ended": datetime.now(UTC) - timedelta(days=15)}, {}, "ended over 14 days ago"),
        ({}, {"clients": ["a", "c"]}, "the clients were b, a, now a, c"),
        ({}, {"clients": ["a", "b"]}, None),
    ],
)
def test_what_cannot_be_resumed_is_refused_by_name(tmp_path, was, now, refusal):
    spec, home = {"kind": "federated", "bundle": {"digest": "0" * 64}, "clients": 2}, CoordinatorFolder(tmp_path)
    times = dict.fromkeys(("submitted", "started", "ended"), datetime.now(UTC))
    facts = {"id": "1a", "name": "app", "kind": "federated", "state": "cancelled", "reason": None, "submitter": "me"}
    last = JobInfo(**facts | times | {"attempts": 1, "nodes": ["b", "a"], "spec": spec} | was)
    (home.job("1a").run / "journal").mkdir(parents=True)
    submission = Submission(name="app", spec=spec | now, resume={})
    if refusal:
        with pytest.raises(Conflict, match=refusal):
            resuming.resumption_of(home, last, submission)
    else:
        assert resuming.resumption_of(home, last, submission).nodes == ["b", "a"]
