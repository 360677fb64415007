"""One suite for scripts, packages and containers. Each test ends by checking that no process or container is left."""

import json
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from covey.jobs import JobFailed
from tests.processes import wait_until


def test_it_gets_its_arguments_variables_and_inputs_and_its_outputs_come_back(any_kind, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/rows.csv").write_text("1,2")
    (tmp_path / "data/.gitignore").write_text("*.csv")
    odd = "a 'b' $(c) \"d\"\n--e"
    job = any_kind.submit(
        """
        (model / "sub").mkdir()
        (model / "sub/näme, 1%.txt").write_text(Path(os.environ["SM_CHANNEL_TRAIN"], "deep/rows.csv").read_text())
        (model / "empty").touch()
        (model / "odd").write_text(os.environ["ODD"])
        (model / "outside").symlink_to("/etc/passwd")
        """,
        env={"ODD": odd},
        inputs={"train": tmp_path / "data"},
        out=tmp_path / "out",
    )
    job.wait()
    assert not any_kind.left()
    found = {str(path.relative_to(job.out)): path.read_text() for path in job.out.glob("model/**/*") if path.is_file()}
    assert found == {"model/sub/näme, 1%.txt": "1,2", "model/empty": "", "model/odd": odd}
    assert "are kept; not 'model/outside'" in job.logs()


def test_a_secret_reaches_the_job_and_nothing_else(any_kind):
    secret = f"s3cr3t-{any_kind.mark[::-1]}"
    job = any_kind.submit(
        """
        for letter in os.environ["KEY"]:
            print(letter, end="", flush=True)
        print(" has", len(os.environ["KEY"]))
        until("looked")
        raise ValueError(os.environ["KEY"])
        """,
        secrets={"KEY": secret},
    )
    any_kind.see(job, f"*** has {len(secret)}")
    assert not [one for one in psutil.process_iter(["cmdline"]) if secret in " ".join(one.info["cmdline"] or ())]
    any_kind.open("looked")
    assert (any_kind.end(job), job.reason.splitlines()[-1]) == ("failed", "ValueError: ***")
    cluster = any_kind.cluster
    assert secret not in json.dumps([cluster.api("GET", path) for path in ("/v1/jobs", "/v1/events")])

    def holders():
        return [
            path for path in cluster.covey.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
        ]

    wait_until(lambda: not (cluster.home / "jobs" / job.id / "secrets.json").exists())
    wait_until(lambda: not any((cluster.covey.folder / "n0/work").iterdir()))
    assert not holders()


def test_the_primary_decides_and_the_rest_are_stopped(any_kind):
    job = any_kind.submit(
        "until('go' if primary else 'never')", replicas=2, pools={"evaluator": {}}, cpu=0.5, grace=0.5
    )
    any_kind.see(job, "[primary] began", "[worker-0] began", "[evaluator-0] began")
    assert (job.state, job.logs("worker-0")) == ("running", "began worker-0 1\n")
    any_kind.open("go")
    assert any_kind.end(job) == "succeeded"
    assert [one["cause"] for one in any_kind.shown(job)["replicas"]] == ["finished", "stopped", "stopped"]
    assert not any_kind.left()


@pytest.mark.parametrize(
    ("code", "cause", "reason"),
    [
        ("{}['label']", "exception", "primary failed with an exception:"),
        ("print('no data'); sys.exit(3)", "exit", "primary exited with status 3:\nbegan primary 1\nno data"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal", "primary was killed by SIGKILL"),
        (
            "hog = b'x' * (400 << 20); until('never')",
            "out_of_memory",
            "primary ran out of memory: it has asked for 100M",
        ),
    ],
)
def test_a_failure_says_what_kind_it_was(any_kind, code, cause, reason):
    job = any_kind.submit(code, memory="100M")
    with pytest.raises(JobFailed) as failure:
        job.wait(quiet=True)
    assert (failure.value.state, any_kind.shown(job)["replicas"][0]["cause"]) == ("failed", cause)
    assert failure.value.reason.startswith(reason)
    assert (cause == "exception") == ("KeyError: 'label'" in failure.value.reason.splitlines())
    if not any_kind.engine:  # which carries the two streams apart, so that a line of output may come last
        assert (cause == "exception") == failure.value.reason.endswith("KeyError: 'label'")


def test_the_timeout_counts_all_attempts_and_not_the_queue(any_kind):
    later = datetime.now(UTC) + timedelta(seconds=1)
    job = any_kind.submit("time.sleep(1.5); sys.exit(1)", timeout="4s", retries=99, start_time=later)
    assert job.reason.startswith("waiting for its start time")
    assert (any_kind.end(job), job.reason) == ("timed_out", "it has run for its timeout of 4s")
    assert 2 <= any_kind.shown(job)["attempts"] <= 3
    assert datetime.fromisoformat(any_kind.shown(job)["started"]) >= later


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({}, ["primary 1", "worker-0 1", "worker-0 2"]),
        ({"restart_job_on_worker_restart": True}, ["primary 1", "primary 2", "worker-0 1", "worker-0 2"]),
        ({"restart_job_on_worker_restart": True, "disable_retries": True}, ["primary 1", "worker-0 1", "worker-0 2"]),
    ],
)
def test_a_failed_worker_restarts_alone_or_with_all(any_kind, options, starts):
    code = """
        print(os.environ["TF_CONFIG"])
        if (replica, attempt) == ("worker-0", 1):
            until("fail")
            sys.exit(1)
        until("go")
    """
    job = any_kind.submit(code, replicas=2, retries=1, **options)
    any_kind.see(job, "began primary 1")
    any_kind.open("fail")
    wait_until(lambda: any_kind.starts(job) == starts and job.logs("worker-0").count("cluster") == 2, 60)
    any_kind.open("go")
    assert (any_kind.end(job), any_kind.starts(job)) == ("succeeded", starts)
    if len(starts) == 3:  # it is back where the primary expects it
        assert len({line for line in job.logs("worker-0").splitlines() if "cluster" in line}) == 1


def test_a_worker_that_has_used_up_its_retries_fails_the_job(any_kind):
    job = any_kind.submit("until('never') if primary else sys.exit(7)", replicas=2)
    assert any_kind.end(job) == "failed"
    assert job.reason.startswith("worker-0 exited with status 7")


def test_a_spot_job_saves_when_it_is_preempted_and_goes_on_later(any_kind):
    spot = any_kind.submit(
        """
        if (checkpoints / "step").exists():
            sys.exit(print("resumed from", (checkpoints / "step").read_text()))
        on_sigterm(lambda: (time.sleep(0.5), (checkpoints / "step").write_text("41"), sys.exit(0)))
        print("training")
        until("never")
        """,
        cpu=2,
        strategy="spot",
    )
    any_kind.see(spot, "training")
    urgent = any_kind.submit("until('go')", priority=1)
    any_kind.see(urgent, "began")
    assert spot.state == "queued"
    assert spot.reason.startswith(f"pre-empted by job {urgent.id}; waiting for 2 CPUs; in use by job {urgent.id}")
    any_kind.open("go")
    assert (any_kind.end(urgent), any_kind.end(spot)) == ("succeeded", "succeeded")
    assert "resumed from 41" in spot.logs()


def test_in_a_group_one_job_runs_and_the_newest_waits(any_kind):
    group = {"group": any_kind.mark, "cpu": 0.1}
    first = any_kind.submit("until('never')", **group)
    any_kind.see(first, "began")
    second, third = (any_kind.submit("until('never')", **group) for _ in range(2))
    assert (first.state, second.state, third.state) == ("running", "cancelled", "queued")
    assert second.reason == f"replaced by job {third.id} in the group {any_kind.mark}"
    assert third.reason == f"waiting for job {first.id} of the group {any_kind.mark}"
    fourth = any_kind.submit("pass", cancel_in_progress=True, **group)
    assert [any_kind.end(job) for job in (fourth, first, third)] == ["succeeded", "cancelled", "cancelled"]
    assert fourth.id in first.reason
    assert any_kind.shown(first)["ended"] <= any_kind.shown(fourth)["started"]


def test_a_job_that_cannot_start_says_why_and_expires(any_kind):
    job = any_kind.submit("pass", replicas=3, max_wait_duration=0.5)
    assert job.reason.startswith("no known node could ever fit it: it needs 3 x 1 CPU, and n0 has 2 CPUs")
    assert (any_kind.end(job), job.logs()) == ("expired", "")


def test_a_job_can_be_cancelled_in_every_state(any_kind):
    def cancelled(job):
        job.cancel()
        return (job.state, job.reason[:8]) == ("cancelled", "by admin")

    assert cancelled(any_kind.submit("pass", start_time="+1h"))
    assert cancelled(any_kind.submit("pass", gpus=1))
    backing_off = any_kind.submit("sys.exit(1)", retries=99)
    wait_until(lambda: "trying again in" in (backing_off.reason or ""), 60)
    assert cancelled(backing_off)

    node = psutil.Process(any_kind.cluster.nodes["n0"].pid)
    node.suspend()
    starting = any_kind.submit("until('never')")
    wait_until(lambda: starting.state == "starting")
    cancel = any_kind.cluster.covey.start("cancel", starting.id, env=any_kind.cluster.env)
    wait_until(lambda: (starting.reason or "").startswith("stopping"))
    node.resume()
    assert (cancel.wait(), starting.state, starting.logs()) == (0, "cancelled", "")

    deaf = any_kind.submit("on_sigterm(lambda: print('deaf')); print('up'); until('never')", grace=1, replicas=2)
    any_kind.see(deaf, "[primary] up", "[worker-0] up")
    assert cancelled(deaf)
    assert (deaf.logs().count("deaf"), any_kind.left()) == (2, [])

    done = any_kind.submit("pass")
    any_kind.end(done)
    done.cancel()
    assert done.state == "succeeded"


def test_what_it_writes_where_it_starts_is_there_after_a_restart_and_comes_back(any_kind, tmp_path):
    code = """
        count, stale = Path("results/deep/count"), Path("stale")
        if attempt == 1:
            count.parent.mkdir(parents=True)
            count.write_text("1")
            os.utime(count, (1000, 1000))
            sys.exit(stale.write_text("x"))
        count.write_text(f"{count.read_text()} at {count.stat().st_mtime:.0f}")
        stale.unlink()
    """
    job = any_kind.submit(code, retries=1)
    job.wait(quiet=True)
    assert {path: path.read_text() for path in job.pull(tmp_path)} == {
        tmp_path / "work/results/deep/count": "1 at 1000"
    }
