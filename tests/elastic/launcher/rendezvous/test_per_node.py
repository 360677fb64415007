"""One `covey launch` on each node, with no coordinator. A node is a folder of its own here, or shares one."""

import asyncio
import json
import re
import signal
import socket

import psutil
import pytest

from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.launcher.rendezvous.keys import KEY_VARIABLE, certificate_from
from covey.elastic.messages.peers import PartsAnswer, PartsRequest, SnapshotId
from tests.conftest import Command
from tests.elastic.course import CRAWL, STEPS_IN_AN_EPOCH, launcher_timeouts
from tests.elastic.launcher.test_partition import ip, sides  # noqa: F401
from tests.processes import wait_until

KEY = {KEY_VARIABLE: "a key that is long enough"}
SHOW = """
    import json, os, sys, time
    names = "RANK WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT AIP_MODEL_DIR COVEY_RENDEZVOUS_KEY".split()
    os.write(1, (json.dumps({name: os.environ.get(name) for name in names}) + "\\n").encode())
    exec(sys.argv[1] if sys.argv[1:] else "")
"""
SHARDED = """
    import os, sys, time, torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from covey import elastic

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(64, 4)
    model = fully_shard(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    state = elastic.State(model=model, optimizer=optimizer, save_every=1)
    for step in state.steps(40):
        print(step, flush=True)
        time.sleep(60 * (step == 20 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
        optimizer.zero_grad()
        loss = (model(x) - x[:, :2]).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1e-4
    dist.destroy_process_group()
"""
HOLD = "while not os.path.exists('../go'): time.sleep(0.02)"


class Nodes:
    """Starts commands that meet at one port."""

    def __init__(self, folder):
        self.folder, self.commands = folder, {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.endpoint = f"--rdzv-endpoint=127.0.0.1:{self.port}"

    def start(self, disk, *words, env=None, **options):
        if disk not in self.commands:
            self.commands[disk] = Command(self.folder / disk)
            self.commands[disk].write("show.py", SHOW)
        env = {"XDG_CONFIG_HOME": str(self.folder / disk / "config"), "OMP_NUM_THREADS": "1"} | (env or {})
        return self.commands[disk].start("launch", *words, env=env, **options)

    def ranked(self, disk, rank, *words, count=2, **options):
        flags = [f"--nnodes={count}", f"--node-rank={rank}", "--master-addr=localhost", f"--master-port={self.port}"]
        return self.start(disk, *flags, *words, **options)

    def await_host(self):
        wait_until(lambda: any(one.laddr.port == self.port for one in psutil.net_connections() if not one.raddr))


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path)
    yield nodes
    for command in nodes.commands.values():
        command.close()


def ended(process, status=0):
    stdout, stderr = process.communicate(timeout=40)
    assert process.returncode == status, stderr
    assert 'File "/' not in stderr or "/covey/" not in stderr, stderr
    return stdout, stderr


def shown(process):
    return [json.loads(line) for line in ended(process)[0].splitlines()]


def test_flags_and_variables_form_one_job_in_any_order_and_leave_no_folder(nodes):
    variables = {"NNODES": "3", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(nodes.port)}
    variables = {f"PET_{name}": value for name, value in (variables | {"NPROC_PER_NODE": "2"}).items()}
    (nodes.folder / "b/runs/show-6").mkdir(parents=True)
    last = nodes.ranked("a", 2, "show.py", count=3, env=KEY | {"PET_NODE_RANK": "0"})  # the flag wins
    middle = nodes.start("b", "show.py", env=KEY | variables)
    first = nodes.ranked("a", 0, "show.py", count=3, env=KEY)
    by_node = [shown(one) for one in (first, middle, last)]
    assert [sorted(one["RANK"] for one in node) for node in by_node] == [["0"], ["1", "2"], ["3"]]
    workers = [one for node in by_node for one in node]
    assert {(one["WORLD_SIZE"], one["MASTER_ADDR"], one[KEY_VARIABLE]) for one in workers} == {("4", "127.0.0.1", None)}
    assert len({one["MASTER_PORT"] for one in workers}) == 1
    assert all(one["AIP_MODEL_DIR"].endswith("/runs/show-7/model/") for one in workers)
    assert not (nodes.folder / "a/runs").exists()


def test_every_command_exits_as_the_job_does_even_one_that_stands_by(nodes):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", nodes.endpoint, "--node-rank=7", "show.py"]
    commands = [nodes.start(disk, *flags, f"{HOLD}\nsys.exit(3 * int(os.environ['RANK']))") for disk in "ab"]
    assert all(one.stdout.readline() for one in commands)
    spare = nodes.start("c", *flags)
    assert "stands by" in spare.stderr.readline()
    (nodes.folder / "go").touch()
    for one in (*commands, spare):
        assert re.search(r"error: rank 1 on .* exited with status 3", ended(one, 1)[1])


def test_a_command_that_does_not_fit_is_refused_and_the_job_goes_on(nodes):
    job = [nodes.ranked(disk, rank, "show.py", HOLD, env=KEY) for rank, disk in enumerate("ab")]
    assert all(one.stdout.readline() for one in job)
    refused = {
        "--node-rank 0 is given twice": nodes.ranked("c", 0, "show.py", env=KEY),
        "--node-rank 1 is given twice": nodes.ranked("c", 1, "show.py", env=KEY),
        "has --nnodes 2, not 3": nodes.ranked("c", 2, "show.py", count=3, env=KEY),
        "another --rdzv-id than 'other'": nodes.ranked("c", 1, "--rdzv-id=other", "show.py", env=KEY),
        "has a key, and this node has none": nodes.ranked("c", 1, "show.py"),
        "another key than this node": nodes.ranked("c", 1, "show.py", env={KEY_VARIABLE: "x" * 16}),
    }
    for message, command in refused.items():
        stdout, stderr = ended(command, 2)
        assert message in stderr
        assert not stdout
    assert not (nodes.folder / "c/runs").exists()
    (nodes.folder / "go").touch()
    assert "is given twice" in ended(job[0])[1]
    assert "0 restarts" in ended(job[1])[1]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_late_node_that_cannot_be_reached_is_turned_away_and_the_job_is_not_disturbed(nodes):
    flags = ["--rdzv-conf=last_call_timeout=0", "show.py", HOLD]
    host = nodes.ranked("a", 0, *flags, count="1:2", env=launcher_timeouts(report=0.1))
    assert host.stdout.readline()
    # It listens for IPv6 alone, and this address leads to IPv4's loopback.
    late = nodes.ranked("b", 1, "--local-addr=0:0:0:0:0:ffff:7f00:1", *flags, count="1:2")
    assert "cannot reach this node" in ended(late, 2)[1]
    (nodes.folder / "go").touch()
    assert not ended(host)[0]  # its worker was not started again


def test_srun_does_not_submit_a_job_from_each_node_to_a_coordinator(nodes):
    env = {"COVEY_SERVER": f"http://127.0.0.1:{nodes.port}", "SLURM_STEP_NUM_NODES": "2"}
    command = nodes.start("a", "--nnodes=2", "--rdzv-backend=c10d", nodes.endpoint, "show.py", env=env)
    assert "unset COVEY_SERVER" in ended(command, 2)[1]


def test_waiting_ends_with_what_was_missing(nodes):
    brief = "--rdzv-conf=join_timeout=1"
    assert "for --node-rank 0 to host" in ended(nodes.ranked("a", 1, brief, "show.py"), 1)[1]
    assert "for nodes: 1 of 2" in ended(nodes.ranked("a", 0, brief, "show.py"), 1)[1]
    with socket.create_server(("127.0.0.1", nodes.port)):
        taken = nodes.ranked("a", 0, "show.py", env=launcher_timeouts(silence=0.5))
        assert "another program has the port" in ended(taken, 2)[1]
    waiting = nodes.ranked("a", 0, "show.py")
    nodes.await_host()
    waiting.terminate()
    ended(waiting, 128 + signal.SIGTERM)
    assert not (nodes.folder / "a/runs").exists()


@pytest.mark.parametrize("disk", "ab")
def test_another_runs_folder_on_any_node_ends_all_commands(nodes, disk):
    (nodes.folder / disk / "out/model").mkdir(parents=True)
    (nodes.folder / disk / "out/model/weights").touch()
    for command in [nodes.ranked(disk, rank, "--out=out", "show.py") for rank, disk in enumerate("ab")]:
        stdout, stderr = ended(command, 2)
        assert "out holds another run" in stderr
        assert not stdout


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_nodes_meet_over_ipv6_and_reach_the_first_at_its_local_addr(nodes):
    flags = ["--nnodes=2", f"--rdzv-endpoint=[::1]:{nodes.port}"]
    for local, address in (([], "::1"), (["--local-addr=127.0.0.2"], "127.0.0.2")):
        job = [nodes.start("a", *flags, "--node-rank=0", *local, "show.py")]
        job.append(nodes.start("b", *flags, "--node-rank=1", "show.py"))
        assert [shown(command)[0]["MASTER_ADDR"] for command in job] == [address] * 2


async def _is_answered(port, key):
    try:
        connection = await PeerConnection.connect("127.0.0.1", port, certificate_from(key))
    except PeerLost:
        return False
    try:
        connection.send(PartsRequest(SnapshotId(0)))
        return bool(await connection.receive(PartsAnswer))
    except PeerLost:
        return False
    finally:
        connection.close()


def serves_state(command, nodes, key=None):
    """Whether a launcher answers a caller with this key who asks for state."""
    listening = [one for one in psutil.Process(command.pid).net_connections() if one.status == psutil.CONN_LISTEN]
    (port,) = {one.laddr.port for one in listening} - {nodes.port}
    return asyncio.run(_is_answered(port, key))


@pytest.mark.services
def test_with_no_key_and_no_shared_disk_a_killed_host_rejoins_and_sigterm_saves(nodes, course, reference):
    def start(rank, *flags):
        script = course.script("--save-every=1", each_step=f"state.log(seen=step); {CRAWL}")
        return nodes.ranked("ab"[rank], rank, *flags, *script)

    job = [start(0), start(1)]
    course.next(lambda step: step.step >= 2)
    for home in "ab":  # neither node's home key is the job's
        assert not serves_state(job[1], nodes, (nodes.folder / home / "state/covey/rendezvous.key").read_text())
    assert not serves_state(job[1], nodes)
    job[0].kill()
    job[0].wait()
    for path in nodes.folder.glob("a/runs/*/checkpoints/*"):
        path.unlink()
    job[0] = start(0)
    course.next(lambda step: step.attempt, count=3)
    for command in job:
        command.terminate()
    said = [ended(command, 128 + signal.SIGTERM)[1] for command in job]
    stopped_at = max(step.step for step in course.steps()) + 1
    assert f"--resume goes on from step {stopped_at}, in runs/trainee-1" in said[0]
    assert all(step for _, step in course.starts()[1:])

    course.open("run")
    before = len(course.steps())
    for command in [start(1, "--resume"), start(0, "--resume")]:
        ended(command)
    assert course.steps()[before].step == stopped_at
    assert hash(course.bytes()) == hash(reference(2).bytes())  # pytest would take minutes to show a difference
    lines = (nodes.folder / "a/runs/trainee-1/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["seen"] for line in lines] == list(range(3 * STEPS_IN_AN_EPOCH))
    assert [path.name for path in nodes.folder.glob("[ab]/runs/*")] == ["trainee-1"] * 2


def test_with_a_key_file_launchers_answer_only_callers_that_have_the_key(nodes):
    key = nodes.folder / "a/config/covey/rendezvous.key"
    key.parent.mkdir(parents=True)
    key.write_text(KEY[KEY_VARIABLE] + "\n")
    key.chmod(0o644)
    assert "is open to other users" in ended(nodes.ranked("a", 0, "show.py"), 2)[1]
    key.chmod(0o600)
    job = [nodes.ranked("a", rank, "show.py", HOLD) for rank in range(2)]
    assert all(one.stdout.readline() for one in job)
    assert serves_state(job[1], nodes, KEY[KEY_VARIABLE])
    assert not serves_state(job[1], nodes)


@pytest.mark.services
def test_across_a_network_a_node_joins_is_cut_off_rejoins_and_leaves(nodes, course, unbroken, sides):  # noqa: F811
    def start(rank, address, side):
        flags = ["--nnodes=1:2", f"--node-rank={rank}", f"--master-addr={address}", "--rdzv-conf=last_call_timeout=0"]
        return nodes.start("a", *flags, *script, env=KEY | launcher_timeouts(silence=3), prefix=side)

    def has_repeated_steps(earlier):
        steps = [step.step for step in course.steps()[earlier:] if not step.rank]
        return steps != sorted(set(steps))

    (near, far), script = sides, course.script(each_step=CRAWL)
    host = start(0, "0.0.0.0", near)  # it reaches itself over loopback, as where a machine's own name stands for that
    course.next()
    guest = start(1, "10.9.0.1", far)
    assert "--node-rank 0 is given twice" in ended(start(0, "10.9.0.1", far), 2)[1]
    course.next(lambda step: step.world == 2, count=3)
    assert not has_repeated_steps(0)  # a planned change saves first
    ip(near, "link set wire down")
    course.next(lambda step: step.world == 1)
    since_cut = len(course.steps())
    ip(near, "link set wire up")
    course.next(lambda step: step.world == 2, count=3)
    guest.terminate()
    assert "has the state of step" in ended(guest, 128 + signal.SIGTERM)[1]
    course.next(lambda step: step.world == 1)
    course.open("run")
    assert "0 restarts" in ended(host)[1]
    assert [world for world, _ in course.starts()] == [1, 2, 1, 2, 1]
    assert all(step for _, step in course.starts()[1:])
    assert not has_repeated_steps(since_cut)
    assert [path.name for path in nodes.folder.glob("a/runs/*")] == ["trainee-1"]
    course.assert_close_to(unbroken)


@pytest.mark.services
def test_sharded_state_is_refused_with_no_key_and_survives_a_node_with_a_shared_home(nodes):
    def start(rank, home):
        return nodes.ranked("ab"[rank], rank, script, env={"XDG_STATE_HOME": str(nodes.folder / home)})

    script = Command(nodes.folder).write("sharded.py", SHARDED)
    for command in [start(0, "one"), start(1, "other")]:
        stdout, stderr = ended(command, 1)
        assert KEY_VARIABLE in stderr
        assert not stdout

    host, guest = start(0, "one"), start(1, "one")
    for command in (host, guest):
        assert "20\n" in iter(command.stdout.readline, "")
    assert "share a home folder" in ended(start(1, "other"), 2)[1]
    guest.kill()
    guest.wait()
    assert int(ended(start(1, "one"))[0].split()[0]) in (19, 20)
    assert "40 steps, 0 restarts" in ended(host)[1]
