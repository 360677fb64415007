"""`covey submit` and job.toml: what is refused, what is sent, and jobs with no coordinator."""

import inspect
import json
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.cli.submit import submit
from covey.core.errors import UsageError
from covey.core.text import units
from covey.jobs import ContainerJob, PackageJob, ScriptJob, job_file
from covey.jobs.options import SubmitOptions, pools_of, scheduling_of
from tests.jobs.harness import PUPPET, aim_at
from tests.processes import living, wait_until, with_words


def test_each_argument_of_submit_is_a_flag():
    assert set(SubmitOptions.__annotations__) - set(inspect.signature(submit).parameters) == {"args"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timout": 1}, "a job has no field 'timout'; did you mean 'timeout'?"),
        ({"timeout": "2 fortnights"}, "timeout: '2 fortnights' is not a duration"),
        ({"timeout": "1:30"}, "is not a duration"),
        ({"timeout": -1}, "timeout: it should be greater than or equal to 0"),
        ({"timeout": float("nan")}, "timeout: it should be"),
        ({"retries": True}, "retries: it takes an amount"),
        ({"start_time": "03/04/2027"}, "is not a time"),
        ({"start_time": "9999-01-01"}, "it takes a year from"),
        ({"resume": "no"}, "resume takes true or false"),
        ({"pools": {"ps": {}, "parameter_server": {}}}, "pools gives parameter_server twice"),
        ({"inputs": {"train": "file:///nowhere"}}, "/nowhere does not exist"),
        ({"strategy": "cheap"}, "strategy: it should be 'standard' or 'spot'"),
        ({"cancel_in_progress": True}, "cancel_in_progress needs a group"),
        ({"memory": 4}, "memory: 4 bytes are too few"),
        ({"replicas": 0}, "replicas: it should be greater than or equal to 1"),
        ({"replicas": 2, "pools": {"worker": {}}}, "give one or the other"),
        ({"pools": {"wroker": {}}}, "did you mean 'worker'?"),
        ({"pools": {"worker": {"gpu": 1}}}, "pools.worker has no field 'gpu'; did you mean 'gpus'?"),
        ({"pools": {"primary": {"replicas": 2}}}, "exactly one primary"),
        ({"args": "--epochs 3"}, "args takes a list"),
        ({"args": ["a\0"]}, "with no NUL"),
        ({"env": {"A B": "1"}}, "a variable's name is"),
        ({"secrets": ["TOKEN=hunter2"]}, "give the secret TOKEN by name alone"),
        ({"secrets": ["NOT_SET_ANYWHERE"]}, "which is not set"),
        ({"secrets": {"A": "hunter2\0"}}, "with no NUL"),
        ({"hyperparameters": {"lr": float("inf")}}, "hyperparameters"),
        ({"inputs": {"train": "nowhere"}}, "the input 'train': nowhere does not exist"),
        ({"inputs": {"../up": "."}}, "a name here is"),
        ({"out": PUPPET}, "is a file"),
    ],
)
def test_a_mistake_is_refused_by_name_before_anything_is_started(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COVEY_SERVER", raising=False)
    with pytest.raises(ValueError, match=message.replace("?", r"\?")) as refusal:
        ScriptJob(PUPPET).submit(**options)
    assert ("hunter2" in str(refusal.value), list(tmp_path.iterdir())) == (False, [])


def test_a_program_that_is_not_there_is_refused(tmp_path):
    for make, message in (
        (lambda: ScriptJob("missing.py"), "there is no script missing.py"),
        (lambda: ScriptJob(PUPPET, requirements=["scipy>>1"]), "is not a requirement"),
        (lambda: ScriptJob(PUPPET, source=tmp_path), "outside its source folder"),
        (lambda: PackageJob(tmp_path, "task"), "is not a wheel"),
        (lambda: ContainerJob("--privileged").submit(), "image: write it like"),
    ):
        with pytest.raises(UsageError, match=message):
            make()


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_durations_are_read_however_they_are_spelt(hours, minutes, seconds):
    total = hours * 3600 + minutes * 60 + seconds
    spellings = [
        f"{hours}h{minutes}m{seconds}s",
        f" {hours} Hours {minutes} MIN {seconds}s",
        f"{hours}:{minutes:02}:{seconds:02}",
    ]
    spellings += [str(total), timedelta(seconds=total), units.show_seconds(total)]
    assert set(map(units.seconds, spellings)) == {total}


def test_sizes_and_times_are_read_however_they_are_spelt():
    assert set(map(units.size, ("1.5G", "1.5 gb", "1536Mi", "1536MiB", str(3 << 29)))) == {3 << 29}
    moment = datetime(2027, 1, 31, 22, tzinfo=UTC)
    for text in (
        "2027-01-31T22:00:00Z",
        "2027-01-31 23:00+01:00",
        "2027/01/31 22:00 utc",
        moment.astimezone().replace(tzinfo=None),
    ):
        assert scheduling_of({"start_time": text}).start_time == moment


def test_a_job_file_means_the_same_however_it_is_typed(tmp_path):
    clean = 'script = "a.py"\nmax_wait_duration = "90m"\nstrategy = "spot"\n'
    clean += '[pools.parameter_server]\nreplicas = 2\nmemory = "1G"\n'
    typed = '\ufeff# My job\r\n\r\nScript = "a.py"\r\n[Scheduling]\r\nMax-Wait-Duration = 5400\r\nSTRATEGY = "SPOT"\r\n'
    typed += '[pools.PS]\r\nReplicas = "2"\r\nMemory = "1024 MB"\r\n'
    meanings = []
    for text in (clean, typed):
        (tmp_path / "job.toml").write_bytes(text.encode())
        fields = job_file.read(tmp_path / "job.toml")
        meanings.append((fields["script"], scheduling_of(fields), pools_of(fields)))
    assert meanings[0] == meanings[1]
    assert meanings[0][0] == str(tmp_path / "a.py")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('script = "a.py"\nretrys = 1', "job.toml has no field 'retrys'; did you mean 'retries'?"),
        ('script = "a.py"\n[secrets]\nA = "b"', "would hold the secrets' values"),
        ('script = "a.py"\nimage = "i"', "give one of these"),
        ('image = "i"\nrequirements = ["six"]', "requirements does not go with an image"),
        ("script = a.py", "is not valid TOML"),
    ],
)
def test_a_wrong_job_file_is_refused(covey, text, message):
    covey.write("job.toml", text)
    assert message in covey("submit", "job.toml", status=2).stderr


def test_flags_add_to_a_job_file_and_the_commands_show_the_job(covey, own_harness):
    harness = own_harness
    harness.node("n0")
    covey.write("job/data/rows", "1")
    covey.write("job/helper.py", "NAME = 'helper'")
    covey.write(
        "job/train.py",
        """
        import helper, os, sys
        print(helper.NAME, sys.argv[1:], os.environ["A"], os.environ["B"], os.listdir())
        open(os.environ["AIP_MODEL_DIR"] + "m", "w")
        """,
    )
    covey.write(
        "job/job.toml", 'script = "train.py"\nargs = ["old"]\ntimeout = "1h"\n[env]\nA = 1\n[inputs]\ntrain = "data"'
    )
    done = harness.cluster(
        "submit", "job/job.toml", "--env", "B=2", "--pool", "evaluator:cpu=0.5", "--", "--new", "x.toml"
    )
    assert "[primary] helper ['--new', 'x.toml'] 1 2" in done.stderr
    assert "job.toml" not in done.stderr
    assert (done.stdout, (covey.folder / "runs/train-1/model/m").exists()) == ("runs/train-1\n", True)
    (job,) = harness.cluster.json("jobs")
    assert (job["kind"], job["scheduling"]["timeout"]) == ("custom", 3600)
    assert "evaluator-0  n0" in harness.cluster("show", job["id"]).stdout
    assert harness.cluster("logs", job["id"], "--replica", "primary").stdout.startswith("helper")
    assert "it has primary, evaluator-0" in harness.cluster("logs", job["id"], "--replica", "x", status=2).stderr
    assert "2 CPUs" in harness.cluster("nodes").stdout


@pytest.mark.services
def test_a_federated_job_takes_the_scheduling_that_applies_to_it(covey, cluster, monkeypatch):
    aim_at(cluster.start_server(), monkeypatch)
    covey.write(
        "app.py",
        "import time\nfrom covey.federated import App\napp = App()\n@app.server\ndef main(run): time.sleep(99)",
    )
    replaced = cluster.submit("app.py", "--clients=1", "--group=g")
    expired = cluster.submit("app.py", "--clients=1", "--group=g", "--max-wait-duration=2")
    assert cluster("wait", expired, status=1).stdout.startswith("expired: not started within 2s: waiting for 1 nodes")
    assert cluster.job(replaced)["reason"] == f"replaced by job {expired} in the group g"
    cluster.start_nodes(1)
    assert "timed_out" in cluster("run", "app.py", "--clients=1", "--timeout=1s", status=1).stderr
    assert "timed_out" in covey("run", "app.py", "--clients=1", "--timeout=1s", status=1).stderr
    spec = cluster.job(expired)["spec"]
    with pytest.raises(Exception, match="retries does not apply to a federated job"):
        cluster.api("POST", "/v1/jobs", {"name": "a", "spec": spec, "scheduling": {"retries": 1}})


SAVER = """
    import os, pathlib, signal, subprocess, sys, time
    step = pathlib.Path(os.environ["AIP_CHECKPOINT_DIR"], "step")
    if step.exists():
        sys.exit(print("resumed with", open("beside.txt").read()))
    subprocess.run(["sh", sys.argv[1]])
    signal.signal(signal.SIGTERM, lambda *_: (print("saving"), step.touch(), sys.exit()))
    print("training")
    time.sleep(99)
"""


@pytest.mark.parametrize(
    "how", ["SIGINT", *(pytest.param(how, marks=pytest.mark.services) for how in ("SIGKILL", "coordinator"))]
)
def test_with_no_coordinator_a_job_ends_with_the_command_and_resumes(covey, strays, how):
    covey.write("train.py", SAVER)
    covey.write("beside.txt", "a file from here")
    (temporary := covey.folder / "tmp").mkdir()
    command, env = ("submit", "train.py", "--grace", "1", "--", strays.script), {"TMPDIR": str(temporary)}
    process = covey.start(*command, env=env)
    assert process.stderr.readline() == "training\n"
    tree = psutil.Process(process.pid).children(recursive=True)
    if how == "coordinator":
        with_words("local.private_coordinator", tree)[0].kill()
    else:
        process.send_signal(getattr(signal, how))
    assert process.wait(30) == {"SIGINT": 130, "SIGKILL": -9, "coordinator": 1}[how]
    wait_until(lambda: not living(tree), 15 if how == "SIGKILL" else 0)
    assert not list(temporary.iterdir())
    assert "holds another run" in covey("submit", "train.py", "--out", "runs/train-1", status=2).stderr
    assert "an argument without a flag is gone" in covey("submit", "train.py", "--resume", status=2).stderr
    resumed = covey("submit", "train.py", "--resume", "--force", env=env)
    assert (resumed.stderr, resumed.stdout) == ("resumed with a file from here\n", "runs/train-1\n")


def test_a_program_shares_one_private_scheduler_among_its_jobs(covey):
    covey.write("a.py", "import sys, time; time.sleep(float(sys.argv[1]))")
    program = """if True:
        import json
        from covey.jobs import ScriptJob
        jobs = [ScriptJob("a.py").submit(args=[seconds], group="g", cancel_in_progress=True) for seconds in (99, 0)]
        jobs[1].wait()
        try:
            ScriptJob("a.py").submit(cpu=9999)
        except ValueError as error:
            print(json.dumps([[job.state for job in jobs], str(error)]))
        ScriptJob("a.py").submit(args=[99])
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=covey.folder, capture_output=True, text=True, check=True)
    states, refusal = json.loads(done.stdout)
    assert (states, "ends with this program" in done.stderr) == (["cancelled", "succeeded"], True)
    assert refusal.startswith("the job cannot run here: it needs 9999 CPUs, and this machine has")


def test_a_script_starts_in_its_source_and_other_peoples_files_are_left_alone(covey):
    covey.write("project/common.py", "NAME = open('name.txt').read()")
    covey.write("project/name.txt", "found")
    covey.write("project/tools/train.py", "import common; print(common.NAME)")
    assert covey("submit", "tools/train.py", "--source", "project").stderr == "found\n"
    covey.write("mine/data/rows.csv", "1")
    assert "holds another run" in covey("submit", "project/common.py", "--out", "mine", status=2).stderr
    covey.write("earlier/work/model.pt", "1")
    assert "holds another run" in covey("submit", "project/common.py", "--out", "earlier", status=2).stderr


@pytest.mark.services
def test_two_commands_never_get_the_same_gpu(covey):
    covey.write("a.py", "import os, time; print(os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(99)")
    env, started = {"CUDA_VISIBLE_DEVICES": "made-up-0,made-up-1"}, []
    for first_line in ("made-up-0", "made-up-1", "covey: waiting for GPUs"):
        started.append(covey.start("submit", "a.py", "--gpus", 1, env=env))
        assert started[-1].stderr.readline().startswith(first_line)
    started[1].terminate()
    assert "made-up-1\n" in iter(started[2].stderr.readline, "")
