"""The example of a GPT under FSDP2, through killed workers, resizes and lost nodes."""

import re
from pathlib import Path

import pytest

from tests.cluster import SHORT_TIMEOUTS
from tests.conftest import Command
from tests.elastic.course import Course
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("gpt")]

EXAMPLE = Path(__file__).parents[3] / "examples/gpt/train.py"


def script(course, *flags, deaths=0):
    return [Path(__file__).with_name("watched_gpt.py"), EXAMPLE, course.folder, deaths, *flags]


def has_learned(text):
    return float(re.search(r"loss (\S+) a byte, after 120 steps", text)[1]) < 3.5  # from 5.5


def assert_same(ours, theirs, **tolerance):
    import torch

    from covey import elastic

    ours, theirs = elastic.load(ours), elastic.load(theirs)
    assert ours["scheduler"] == theirs["scheduler"]
    torch.testing.assert_close(ours["model"], theirs["model"], **tolerance)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], **tolerance)


@pytest.fixture(scope="module")
def unbroken_gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    course = Course(folder / "course")
    course.open("run")
    assert has_learned(Command(folder)("launch", "--nproc-per-node=3", "--out=out", *script(course)).stdout)
    return folder / "out"


def test_killed_at_random_it_ends_with_the_bytes_of_an_unbroken_run(covey, course, unbroken_gpt):
    course.open("run")
    flags = ("--nproc-per-node=3", "--max-restarts=6", "--out=out")
    done = covey("launch", *flags, *script(course, "--save-every=1", deaths=6))
    assert has_learned(done.stdout)
    assert len(course.starts()) == 7
    assert course.starts()[-1][1] > 6
    assert_same(covey.folder / "out", unbroken_gpt, atol=0, rtol=0)


def test_resized_from_3_to_2_to_4_with_nodes_lost_it_ends_within_rounding(covey, cluster, course, unbroken_gpt):
    def steps_of(world):
        return course.next(lambda step: (step.world, step.rank) == (world, 0), count=3)

    def is_with_coordinator(step):
        stored = b"".join(one.read_bytes() for one in cluster.home.rglob("index.json"))
        return any(int(number) >= step for number in re.findall(rb"step-(\d{10})", stored))

    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a", "b", "c")
    job = launch(cluster, "--nnodes=1:4", *script(course, "--save-every=2"))
    last = steps_of(3)
    leader = re.findall(r"starting 3 workers on (\w)", cluster.job_log(job))[-1]
    fetches = cluster.job_log(job).count("has the state")
    cluster.kill(cluster.nodes[leader])  # which has the only checkpoints, but for the coordinator's
    steps_of(2)
    assert course.starts()[-1][1] >= last.step - 2
    assert cluster.job_log(job).count("has the state") == fetches  # as it would, were they to start from a checkpoint

    join(cluster, "d", "e")
    last = steps_of(4)
    wait_until(lambda: is_with_coordinator(last.step), 60)
    for name in re.findall(r"starting 4 workers on (\w), (\w)", cluster.job_log(job))[-1]:
        cluster.kill(cluster.nodes[name])  # the leader, and the node that has its copy
    course.next(lambda step: step.world == 2)
    assert course.starts()[-1][1] >= last.step

    cluster.nodes[re.findall(r"starting 2 workers on (\w)", cluster.job_log(job))[-1]].terminate()
    first = course.next(lambda step: step.world == 1)
    assert first.step == 1 + max(step.step for step in course.steps() if step.attempt == first.attempt - 1)
    course.open("run")
    cluster("wait", job)
    assert has_learned(cluster.job_log(job))
    cluster("pull", job, "--out=out")
    assert_same(covey.folder / "out", unbroken_gpt, atol=1e-4, rtol=0)


def test_the_leader_and_the_node_with_its_copy_are_given_back_at_once(covey, cluster, course, unbroken_gpt):
    cluster.start_server()
    for name in "ab":
        cluster.start_node(name, "--accept=elastic", "--accept=custom", "--cpu=1")
    job = launch(cluster, "--nnodes=1:3", *script(course, "--save-every=1000"))
    course.next(lambda step: step.world == 2)
    join(cluster, "c")
    course.next(lambda step: (step.world, step.rank) == (3, 0), count=2)
    cluster("submit", covey.write("other/wait.py", "import time; time.sleep(600)"), "--replicas=2", "--detach")
    course.next(lambda step: step.world == 1)
    course.open("run")
    cluster("wait", job)
    assert [step.step for step in course.steps() if not step.rank] == list(range(120))  # none was done twice
    assert has_learned(cluster.job_log(job))
    cluster("pull", job, "--out=out")
    assert_same(covey.folder / "out", unbroken_gpt, atol=1e-4, rtol=0)
