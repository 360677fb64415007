"""Two nodes in network namespaces of their own, and the link between them goes down."""

import json
import subprocess

import psutil
import pytest

from tests.elastic.course import CRAWL, launcher_timeouts
from tests.processes import living, wait_until

pytestmark = pytest.mark.services


@pytest.fixture
def sides():
    """The prefixes of commands on either side. The namespaces have no other link, and end with their holders."""
    hold = ["unshare", "--net", "sh", "-c", "echo; read _"]
    holders = [subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    near, far = (("nsenter", f"--net=/proc/{one.pid}/ns/net") for one in holders if one.stdout.readline())
    ip(near, f"link add wire type veth peer name wire netns {holders[1].pid}")
    for number, side in enumerate((near, far), 1):
        ip(side, f"address add 10.9.0.{number}/24 dev wire")
        ip(side, "link set lo up")
        ip(side, "link set wire up")
    yield near, far
    for holder in holders:
        holder.communicate()


def ip(side, command):
    subprocess.run([*side, "ip", *command.split()], check=True)


def test_the_side_with_the_coordinator_trains_on_and_the_other_rejoins(covey, cluster, course, unbroken, sides):
    def ask(*words):
        return cluster(*words, prefix=near).stdout.strip()

    def start(name, side):
        env = cluster.env | {"COVEY_TOKEN": token} | launcher_timeouts(silence=3)
        cluster.start_node(name, "--accept=elastic", env=env, prefix=side)

    near, far = sides
    cluster.start_server("--host=10.9.0.1", prefix=near)
    token = ask("token", "create", "--role=node")
    start("far", far)
    job = ask("launch", "--detach", "--nnodes=1:2", *course.script(each_step=CRAWL))
    course.next()
    start("near", near)
    leader = psutil.Process(course.next(lambda step: (step.world, step.rank) == (2, 0), count=5).pid)

    ip(near, "link set wire down")
    course.next(lambda step: step.world == 1, count=3)
    wait_until(lambda: not living([leader]))  # rank 0 was on the far side, and does not train on by itself
    ip(near, "link set wire up")
    course.next(lambda step: step.world == 2, count=3)
    course.open("run")
    ask("wait", job)

    assert [world for world, _ in course.starts()] == [1, 2, 1, 2]
    assert all(step for _, step in course.starts()[1:])
    assert json.loads(ask("show", job, "--json"))["training"]["restarts"] == 0
    course.assert_close_to(unbroken)
