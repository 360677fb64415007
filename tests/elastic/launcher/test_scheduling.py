"""A job on a real coordinator goes on under its id when it is resumed, and gives room back to one that waits."""

import re
import shutil

import pytest

from tests.elastic.course import CRAWL
from tests.elastic.launcher.test_nodes import events, join, launch
from tests.processes import wait_until

pytestmark = pytest.mark.services

# Each start adds to a checkpoint and to a file that it was sent, and then does as THEN says.
COUNTER = """
    cd "$(dirname "$0")"
    echo "$1 $(cat note.txt) $(printf %s "$KEY" | wc -c)" >>"$AIP_CHECKPOINT_DIR/starts"
    printf + >>note.txt
    echo "start $(wc -l <"$AIP_CHECKPOINT_DIR/starts")"
    eval "$THEN"
"""


@pytest.fixture
def counter(covey, cluster):
    covey.write("code/count.sh", COUNTER)
    covey.write("code/note.txt", "").write_text("a")

    def run(then, *flags, argument=1, key="first-key", variables=(), **options):
        flags = ("--no-python", "--name=count", "--source=code", "--include=note.txt", "--secret=KEY", *flags)
        words = ("launch", *flags, f"--env=THEN={then}", "sh", "count.sh", argument)
        return cluster(*words, env=cluster.env | {"KEY": key} | dict(variables), **options)

    return run


def test_a_job_goes_on_under_its_id_after_a_cancel_a_failure_and_a_timeout(covey, cluster, counter):
    join(cluster.start_server(), "a", "b")
    job = counter("sleep 600", "--detach", "--nnodes=2").stdout.strip()
    wait_until(lambda: cluster.job_log(job).count("start 1") == 2, 60)
    assert counter("sleep 600", "--detach", "--nnodes=2", "--resume").stdout.strip() == job
    assert "differs from this command in env" in counter("exit 0", "--nnodes=2", "--resume", status=2).stderr
    cluster("cancel", job)
    assert "has changed. Add --force" in counter("exit 0", "--resume", argument=2, status=2).stderr
    assert (cluster.job(job)["state"], cluster.job(job)["attempts"]) == ("cancelled", 1)

    for last in (3, 5):
        said = counter("exit 1", "--resume", "--max-restarts=1", status=1).stderr
        assert (re.findall(r"start (\d)\n", said), "restart 1 of 1" in said) == ([f"{last - 1}", f"{last}"], True)
    assert "timed_out" in counter("sleep 600", "--resume", "--timeout=2", status=1).stderr

    (covey.folder / "code/note.txt").write_text("b")
    flags = ("--resume", "--force", "--timeout=60", "--cpu=0.5")
    counter("exit 0", *flags, "--detach", "--start-time=+2s", argument=2, key="the-second-key")
    cluster.kill(cluster.server)
    cluster.start_server()("wait", job)
    cluster("pull", job, "--out=runs/count-1")
    starts = (covey.folder / "runs/count-1/checkpoints/starts").read_text().splitlines()
    assert starts == [*(f"1 a{'+' * count} 9" for count in range(6)), "2 b 14"]
    (shown,) = cluster.api("GET", "/v1/jobs")
    assert (shown["training"]["restarts"], shown["spec"]["node"]["cpu"]) == (2, 0.5)
    assert re.findall(r"resumed .* (\w+)", events(cluster, job)) == ["cancelled", "failed", "failed", "timed_out"]
    assert "start 1\n" in cluster.job_log(job)
    wait_until(lambda: not list(cluster.home.rglob("secrets.json")))

    # What the user has done to the folder counts, so a new job goes on from that.
    (covey.folder / "runs/count-1/checkpoints/starts").write_text("")
    assert "start 1\n" in counter("exit 0", "--resume", argument=2).stderr
    shutil.rmtree(covey.folder / "runs/count-1/checkpoints")
    assert "start 1\n" in counter("exit 0", "--resume", argument=2).stderr
    assert len(cluster.api("GET", "/v1/jobs")) == 3


def test_a_resume_leaves_the_outputs_of_other_projects_people_and_runs_alone(covey, cluster, counter):
    def starts(folder):
        return [line.split()[0] for line in (covey.folder / folder / "checkpoints/starts").read_text().splitlines()]

    join(cluster.start_server(), "a")
    job = counter("exit 0", "--detach").stdout.strip()
    cluster("wait", job)
    shutil.copytree(covey.folder / "code", covey.folder / "project/code")
    assert "start 1\n" in counter("exit 0", "--resume", cwd=covey.folder / "project").stderr

    for folder in ("theirs", "left", "right"):
        cluster("pull", job, f"--out={folder}")
    token = cluster.api("POST", "/v1/tokens", {"role": "submitter", "name": "colleague"})["token"]
    counter("exit 0", "--resume", "--force", "--out=theirs", argument=2, variables={"COVEY_TOKEN": token})
    assert f"resuming job {job}" in counter("exit 0", "--resume", "--force", "--out=left", argument=3).stderr
    counter("exit 0", "--resume", "--force", "--out=right", argument=4)
    assert list(map(starts, ("theirs", "left", "right"))) == [["1", "2"], ["1", "3"], ["1", "4"]]

    script = covey.write("here.py", "open('left/checkpoints/starts', 'a').write('5')")
    covey("launch", "--resume", "--force", "--out=left", script)
    assert "holds another run" in cluster("pull", job, "--out=left", status=2).stderr
    assert starts("left") == ["1", "3", "5"]


def test_a_job_with_an_out_url_goes_on_under_its_id_and_only_with_its_arguments(covey, cluster, counter):
    join(cluster.start_server(), "a")
    flags = (f"--out=file://{covey.folder}/bucket", "--resume")
    counter("exit 1", *flags, status=1)
    assert "has changed. Add --force" in counter("exit 0", *flags, argument=2, status=1).stderr
    assert "start 2\n" in counter("exit 0", *flags).stderr
    assert len(cluster.api("GET", "/v1/jobs")) == 1


def test_a_job_that_has_grown_saves_and_gives_its_leaders_node_back(covey, cluster, course, unbroken):
    cluster.start_server(timeouts={"regrow": 0})
    cluster.start_node("a", "--accept=elastic", "--accept=custom", "--cpu=1")
    job = launch(cluster, "--nnodes=1:2", *course.script("--save-every=1000", each_step=CRAWL))
    join(cluster, "b")
    course.next(lambda step: step.world == 2, count=4)
    script = covey.write(
        "other/wait.py", f"import os, time\nwhile not os.path.exists('{covey.folder}/done'): time.sleep(0.1)"
    )
    other = cluster("submit", script, "--detach").stdout.strip()
    wait_until(lambda: f"shrinking it gives a back, for job {other}" in events(cluster, job))
    cluster.kill(cluster.server)
    cluster.start_server(timeouts={"regrow": 0})
    course.next(lambda step: step.world == 1, count=2)
    wait_until(lambda: cluster.job(other)["state"] == "running", 60)
    (covey.folder / "done").touch()
    course.next(lambda step: step.world == 2)
    course.open("run")
    cluster("wait", job)
    course.assert_close_to(unbroken)
    assert [step.step for step in course.steps() if not step.rank] == list(range(153))  # none was done twice
    assert (cluster.job(job)["attempts"], cluster.job(job)["training"]["restarts"]) == (1, 0)
