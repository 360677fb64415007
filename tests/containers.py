"""A real podman and a real Docker daemon, each private to one test process and unable to reach a public registry."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from covey.core.process.supervisor import ProcessTree
from tests.processes import wait_until

with_one_docker = pytest.mark.xdist_group("docker")  # these tests go to one worker, so that one daemon serves them all

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"  # Debian's own programs, and not a client that came without a daemon
_PROGRAMS = ("python3", "sh", "cat", "chmod", "chown", "echo", "env", "id", "ls", "mkdir", "sleep", "touch")
_NEVER_IMPORTED = re.compile(r"/(config-.*|test|distutils|ensurepip|idlelib|lib2to3|pydoc_data|tkinter|turtledemo)$")
_FOR_WHEELS = ("stdc++.so.6", "gcc_s.so.1", "pthread.so.0", "dl.so.2", "rt.so.1")

# runc, because crun refuses hybrid cgroups. A relative parent keeps containers within the limits of the tests.
_PODMAN = """#!/bin/sh
verb=$1; shift
case $verb in
  create|run) set -- --cgroups=no-conmon --cgroup-parent={cgroup} "$@";;
  pull) case "$*" in *" 127.0.0.1:"*) ;; *) offline="/usr/bin/unshare --net";; esac;;
esac
export CONTAINERS_CONF={folder}/containers.conf CONTAINERS_STORAGE_CONF={folder}/storage.conf PATH={path}
export BUILDAH_ISOLATION=chroot
exec $offline "${{0##*/}}" "$verb" "$@"
"""
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]  # podman's own are more than root may have in a sandbox
[network]
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
tmp_dir = "{folder}/tmp"
"""
_STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{folder}/root"
runroot = "{folder}/run"
[storage.options.overlay]
skip_mount_home = "true"
"""
# The daemon has a network of its own, since even with --bridge=none it deletes a docker0 that it finds.
# Its runtime alone is shown ours, which so becomes the "host" network of its containers.
_DOCKERD = """
mount -t tmpfs tmpfs /run
ip link set lo up
exec dockerd --config-file={folder}/daemon.json --host=unix://{folder}/docker.sock --data-root={folder}/root \
  --exec-root=/run/docker --bridge=none --iptables=false --ip-forward=false --ip-masq=false \
  --exec-opt=native.cgroupdriver=cgroupfs --cgroup-parent={cgroup} \
  --add-runtime=ours={folder}/runtime --default-runtime=ours
"""
_RUNTIME = """#!/bin/sh
host=/run/docker/netns/default
exec unshare --mount --propagation=slave \
  sh -c "mount --bind /proc/{pid}/ns/net $host 2>/dev/null; "'exec runc "$@"' - "$@"
"""


class Engine:
    """`env` is what a process needs to find this engine, and no other, under its usual name."""

    image = "localhost/covey-test:base"

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        self._built = 0
        other = {"podman": "docker", "docker": "podman"}[name]
        self.write(f"bin/{other}", f"#!/bin/sh\necho these tests use {name} >&2; exit 1\n")

    def __call__(self, *arguments):
        done = subprocess.run([self.folder / "bin" / self.name, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def build(self, containerfile, files=None):
        """Return the name of a new image. `files` maps names to text, and all of them are executable."""
        self._built += 1
        context, image = f"build-{self._built}", f"localhost/covey-test:{self._built}"
        for name, text in {"Dockerfile": containerfile, **(files or {})}.items():
            self.write(f"{context}/{name}", text)
        options = ["--isolation=chroot", "--pull-never"] if self.name == "podman" else []
        self("build", *options, "--force-rm", "--network=host", f"--tag={image}", self.folder / context)
        return image

    def containers(self):
        return self("ps", "--all", "--format={{.Names}}").split()

    def fill(self, template):
        return template.format(folder=self.folder, cgroup=self.folder.name, path=_PATH, pid=os.getpid())


@contextmanager
def podman():
    with _prepared("podman", "podman", "runc", "catatonit") as engine:
        for program in ("podman", "buildah"):
            engine.write(f"bin/{program}", engine.fill(_PODMAN))
        engine.write("containers.conf", engine.fill(_CONTAINERS_CONF))
        engine.write("storage.conf", engine.fill(_STORAGE_CONF))
        with _stocked(engine):
            yield engine


@contextmanager
def docker():
    with _prepared("docker", "dockerd", "docker") as engine:
        settings = "DOCKER_HOST=unix://{folder}/docker.sock DOCKER_CONFIG={folder}/client DOCKER_BUILDKIT=0"
        engine.write("bin/docker", engine.fill(f'#!/bin/sh\nexport {settings}\nexec /usr/bin/docker "$@"\n'))
        engine.write("runtime", engine.fill(_RUNTIME))
        engine.write("daemon.json", f'{{"deprecated-key-path": "{engine.folder}/key.json"}}')
        command = ["unshare", "--net", "--mount", "sh", "-ec", engine.fill(_DOCKERD)]
        log = engine.folder / "daemon.log"
        with log.open("w") as output, ProcessTree(command, env={"PATH": _PATH}, output=output.fileno()) as daemon:
            wait_until(lambda: "API listen on" in log.read_text() or daemon.poll() is not None, 60)
            assert daemon.poll() is None, log.read_text()
            inside = psutil.Process(daemon.pid).children(recursive=True)[-1]
            engine.in_its_network = ["nsenter", f"--net=/proc/{inside.pid}/ns/net"]
            with _stocked(engine):
                yield engine


@contextmanager
def _prepared(name, *programs):
    missing = [program for program in (*programs, "python3") if not shutil.which(program, path=_PATH)]
    if missing or os.geteuid():
        pytest.skip(f"needs root, and Debian's {', '.join(programs)} and python3")
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:  # short, for the sockets in it
        try:
            yield Engine(name, Path(folder))
        finally:
            for root, groups, _ in os.walk("/sys/fs/cgroup", topdown=False):
                for group in (Path(root, group) for group in groups):
                    with suppress(OSError):
                        if Path(folder).name in group.parts:
                            group.rmdir()


@contextmanager
def _stocked(engine):
    pack(engine.folder / "base.tar")
    engine("import", "--change=ENV PATH=/usr/bin", engine.folder / "base.tar", engine.image)
    try:
        yield
    finally:
        if left := engine.containers():
            engine("rm", "--force", *left)


def pack(path):
    """Make a root file system of this machine's Python and shell, which takes less than sharing one would."""
    programs = [Path("/usr/bin", name) for name in _PROGRAMS]
    library = Path("/usr/lib", programs[0].resolve().name)
    linked = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    with tarfile.open(path, "w", dereference=True) as tar:
        beside = Path(re.search(r"(/\S+)/libc.so", linked.stdout)[1])
        for file in {*programs, *re.findall(r"(/\S+) \(0x", linked.stdout), *(f"{beside}/lib{n}" for n in _FOR_WHEELS)}:
            tar.add(file)
        tar.add(library, filter=lambda entry: None if _NEVER_IMPORTED.search(entry.name) else entry)
        tar.add("/bin/sh")
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(scratch)
