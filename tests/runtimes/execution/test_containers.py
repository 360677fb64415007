import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from covey.core.errors import CoveyError, UsageError
from covey.core.process.hardware import Accelerator
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers.engine import Container, ContainerEngine, find
from covey.runtimes.execution.replica_context import Mount
from tests.containers import with_one_docker
from tests.processes import living, wait_until

PLAIN = Container("replica", "/a node, here", "image", (), (), {}, (), (), {}, 1, None, None, (), 30)
WAITING = "import time; print('ready', flush=True); time.sleep(600)"
PODMAN = pytest.param("podman", marks=pytest.mark.services)
DOCKER = pytest.param("docker", marks=[pytest.mark.services, with_one_docker])


class Harness:
    """Runs one container at a time under a real engine."""

    def __init__(self, real, folder):
        self.real, self.engine, self.runner = real, find(), CommandRunner()
        self.log = folder / "log"
        self.output = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.threads = ThreadPoolExecutor()

    def container(self, code=None, **changes):
        return replace(
            PLAIN, **{"image": self.real.image, "command": ["python3", "-c", code] if code else (), **changes}
        )

    def start(self, code=None, values=None, **changes):
        container = self.container(code, secrets=list(values or {}), **changes)
        return self.threads.submit(self.engine.run, container, self.runner, values or {}, self.output)

    def run(self, *args, **options):
        return self.start(*args, **options).result()

    def ready(self):
        wait_until(lambda: "ready" in self.log.read_text())

    def owner(self, container, prefix=()):
        """Run it from another process."""
        code = f"""
from pathlib import PosixPath
from covey.runtimes.execution.containers.engine import *
raise SystemExit(find().run({container!r}, CommandRunner(), {{}}, 1))
"""
        return subprocess.Popen([*prefix, sys.executable, "-c", code], stdout=self.output)


@pytest.fixture(params=[PODMAN, DOCKER])
def harness(request, monkeypatch, tmp_path):
    real = request.getfixturevalue(request.param)
    for name, value in real.env.items():
        monkeypatch.setenv(name, value)
    harness = Harness(real, tmp_path)
    assert harness.engine.name == request.param
    yield harness
    harness.runner.stop()
    harness.threads.shutdown()
    os.close(harness.output)
    print(harness.log.read_text()[-3000:])
    assert not real.containers()
    assert str(real.folder) not in Path("/proc/self/mounts").read_text()


def oom_kills():
    return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["oom_kill"])


def test_a_container_gets_its_own_words_and_none_of_the_nodes(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "of the node")
    monkeypatch.setenv("COVEY_TOKEN", "of the node")
    monkeypatch.setenv("STUDY", "passed on")
    monkeypatch.setattr("covey.core.process.variables._passed_on", frozenset({"STUDY", "TEXT"}))
    folder = tmp_path / 'a, b:c="d" é'
    folder.mkdir()
    variables = {"TEXT": 'one,\n"two" = $HOME ', "EMPTY": ""}
    code = """
import json, os, socket, sys
json.dump({
    "arguments": sys.argv[1:], "environment": dict(os.environ), "writable": os.access("/in", os.W_OK),
    "shm": os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_bsize,
}, open("/o,u:t/seen", "w"))
print("ready", flush=True)
socket.create_connection(("algo-1", int(sys.argv[1]))).recv(1)
print("x" * 1_000_000)
sys.exit(125)
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        arguments = [str(server.getsockname()[1]), "--rm", "", "a\nb"]
        secret = f"{os.urandom(8).hex()}\nsecond line"
        variables |= {"HF_TOKEN": secret, "SOURCE": f"https://me:{secret[:16]}@host/rows"}
        mounts = [Mount(folder, "/o,u:t", True), Mount(folder, "/in", False)]
        status = harness.start(
            code,
            {"KEY": secret},
            arguments=arguments,
            variables=variables,
            mounts=mounts,
            hosts={"algo-1": "127.0.0.1"},
        )
        with server.accept()[0]:
            assert not [p for p in psutil.process_iter(["cmdline"]) if secret[:16] in str(p.info["cmdline"])]
    assert status.result() == 125  # the engines' own status for a failure to start
    seen = json.loads((folder / "seen").read_text())
    assert (seen["arguments"], seen["writable"]) == (arguments, False)
    assert seen["environment"].items() >= {**variables, "KEY": secret, "STUDY": "passed on"}.items()
    assert "of the node" not in seen["environment"].values()
    assert seen["shm"] > 256 << 20
    assert harness.log.read_text() == f"ready\n{'x' * 1_000_000}\n"


def test_the_command_and_arguments_replace_the_images(harness):
    image = harness.real.build(f'FROM {harness.real.image}\nENTRYPOINT ["echo", "entry"]\nCMD ["default"]')
    for changes in ({}, {"arguments": ["given"]}, {"command": ["echo", "other"]}):
        assert harness.run(image=image, **changes) == 0
    assert harness.log.read_text() == "entry default\nentry given\nother\n"


def test_a_program_with_no_handler_dies_of_sigterm(harness):
    status = harness.start(WAITING)
    harness.ready()
    harness.runner.stop()
    assert status.result() == -signal.SIGTERM


@pytest.mark.parametrize(("saving", "grace", "expected"), [(1, 30, 0), (600, 1.5, -signal.SIGKILL)])
def test_a_handler_hears_one_sigterm_and_has_the_grace_period(harness, saving, grace, expected):
    code = f"""
import signal, sys, time
def save(*_):
    print("saving", flush=True)
    time.sleep(1)
    print("still saving", flush=True)
    time.sleep({saving} - 1)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
{WAITING}
"""
    status = harness.start(code, grace=grace)
    harness.ready()
    harness.runner.stop()
    assert status.result() == expected
    assert harness.log.read_text() == "ready\nsaving\nstill saving\n"


def test_a_stop_is_heard_at_any_moment_of_the_start(harness):
    for delay in (0.05, 0.25, 0.4, 0.6):
        harness.runner = CommandRunner()
        status = harness.start(WAITING, grace=600)
        time.sleep(delay)
        harness.runner.stop()
        assert status.result(60) == -signal.SIGTERM
        assert not harness.real.containers()


def test_too_much_memory_is_a_kill_by_the_kernel(harness):
    before = oom_kills()
    assert harness.run("b'x' * (200 << 20)", memory=64 << 20) == -signal.SIGKILL
    assert oom_kills() > before


@pytest.mark.parametrize("victim", ["owner", "keeper"])
def test_nothing_is_left_after_a_kill(harness, victim):
    mark = os.urandom(8).hex()
    with harness.owner(harness.container(WAITING, arguments=[mark])) as owner:
        harness.ready()
        tree = psutil.Process(owner.pid).children(recursive=True)
        marked = [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
        (owner if victim == "owner" else tree[0].children()[0]).kill()
        wait_until(lambda: not living([*tree, *marked]))


def test_an_image_with_its_own_user_writes_to_the_mounts(harness, tmp_path):
    image = harness.real.build(f"FROM {harness.real.image}\nUSER 4321:4321")
    out = tmp_path / "out"
    out.mkdir(mode=0o700)
    (out / "checkpoint").write_text("1")
    private = tmp_path / "private"
    private.touch(mode=0o600)
    (out / "link").symlink_to(private)
    command = ["sh", "-ec", "id -u >> /out/checkpoint; mkdir /out/new"]
    assert harness.run(image=image, command=command, mounts=[Mount(out, "/out", True)]) == 0
    assert (out / "checkpoint").read_text() == "14321\n"
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


@pytest.mark.parametrize("harness", [DOCKER], indirect=True)
def test_a_node_that_is_not_root_is_given_what_root_has_written(harness, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    os.chown(out, 65534, 65534)
    os.chown(harness.real.folder / "docker.sock", 65534, -1)
    harness.real.folder.chmod(0o711)
    # It may still read everything, since the interpreter may lie where other users cannot.
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = ["sh", "-ec", "umask 077; mkdir /out/model; touch /out/model/weights"]
    assert harness.owner(harness.container(command=command, mounts=[Mount(out, "/out", True)]), nobody).wait() == 0
    assert [path.stat().st_uid for path in out.rglob("*")] == [65534, 65534]


def test_a_container_that_cannot_start_says_why(harness, tmp_path):
    with pytest.raises(CoveyError, match=r"could not start a container of '--help': .*invalid reference"):
        harness.run("pass", image="--help")
    (tmp_path / "file").touch()
    with pytest.raises(CoveyError, match="could not start a container"):
        harness.run("pass", mounts=[Mount(tmp_path / "file", "/usr/lib", False)])
    assert "not a directory" in harness.log.read_text()


def test_only_a_missing_image_is_pulled(harness):
    harness.engine.fetch(harness.real.image, harness.runner, harness.output)
    assert not harness.log.read_text()
    with pytest.raises(CoveyError, match=r"could not pull the image '--help': .*invalid reference"):
        harness.engine.fetch("--help", harness.runner, harness.output)
    assert "invalid reference" in harness.log.read_text()


def test_a_sweep_removes_this_nodes_containers_alone(harness):
    for name, owner in (("ours", PLAIN.owner), ("theirs", PLAIN.owner + "2")):
        harness.real("create", *harness.engine.creation(harness.container(WAITING, name=name, owner=owner)))
    harness.real("start", "ours")
    harness.engine.sweep(PLAIN.owner)
    assert harness.real.containers() == ["theirs"]
    harness.engine.sweep(PLAIN.owner + "2")


def test_an_engine_has_to_be_there_and_to_work(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find() is None
    (tmp_path / "docker").write_text("""#!/bin/sh\necho '{"ServerErrors": ["Cannot connect to the daemon"]}'""")
    (tmp_path / "docker").chmod(0o755)
    assert find() is None
    for name, cause in (("docker", "Cannot connect"), ("podman", "not on PATH"), ("lxc", "podman, docker")):
        with pytest.raises(UsageError, match=cause):
            find(name)


@pytest.mark.parametrize(
    ("engine", "accelerator", "expected"),
    [
        ("docker", Accelerator.NVIDIA, ['--gpus="device=2,5"', "--env=CUDA_VISIBLE_DEVICES=0,1"]),
        ("podman", Accelerator.NVIDIA, ["--device=nvidia.com/gpu=2", "--device=nvidia.com/gpu=5"]),
        ("docker", Accelerator.AMD, ["--device=/dev/kfd", "--device=/dev/dri", "--env=ROCR_VISIBLE_DEVICES=2,5"]),
        ("podman", Accelerator.ASCEND, ["--device=/dev/davinci5", "--env=ASCEND_RT_VISIBLE_DEVICES=0,1"]),
        ("docker", None, ["--env=NVIDIA_VISIBLE_DEVICES=void"]),
    ],
)
def test_accelerators_are_asked_for_in_their_vendors_words(engine, accelerator, expected):
    container = replace(PLAIN, accelerator=accelerator, gpus=["2", "5"] if accelerator else [])
    assert set(ContainerEngine(engine, engine).creation(container)) >= set(expected)


@pytest.mark.parametrize("name", ["*", "A=B", "LD_PRELOAD", "DOCKER_HOST", "https_proxy"])
def test_a_secret_that_would_steer_the_engine_is_refused(name):
    with pytest.raises(CoveyError, match="a container cannot have a"):
        ContainerEngine("podman", "podman").creation(replace(PLAIN, secrets=[name]))
