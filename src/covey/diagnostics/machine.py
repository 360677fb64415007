"""Checking this machine."""

import os
import platform
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import covey
from covey.core import linux
from covey.core.errors import CoveyError
from covey.core.process.hardware import accelerators
from covey.core.storage import places
from covey.core.text.units import show_size
from covey.diagnostics import Diagnosis
from covey.runtimes.execution import requirements, tools, uv
from covey.runtimes.execution.containers import engine

_LITTLE, _NO_ROOM = 1 << 30, 8 << 20  # bytes
_FEW_FILES = 1024
_ESCAPE = """
import subprocess, sys
print(subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(60)"], start_new_session=True).pid)
"""


def findings() -> Iterator[Diagnosis]:
    """Run each check of this machine, and yield its findings. A check that raises is reported as broken."""
    for check in (_python, _supervisor, _cgroups, _memory, _shm, _disks, _files, _uv, _containers, _gpus, _extras):
        try:
            yield from check()
        except (OSError, CoveyError) as error:
            advice = "mend that, and check again; Covey needs Linux, with /proc mounted"
            yield Diagnosis(check.__name__.lstrip("_"), "broken", str(error), advice)


def _python() -> Iterator[Diagnosis]:
    detail = f"Covey {covey.__version__} on Python {platform.python_version()}, {sys.executable}"
    lacking = requirements.missing(requirements.of_covey())
    if lacking:
        detail = f"{detail}; packages are missing or too old"
        yield Diagnosis("python", "warning", detail, f"run: {requirements.pip(lacking)}")
    else:
        yield Diagnosis("python", "ok", detail)


def _supervisor() -> Iterator[Diagnosis]:
    """Check that a process which leaves its session is still ended. That takes a subreaper, /proc and memfd."""
    answer = tools.call([sys.executable, "-S", "-c", _ESCAPE], timeout=30)
    advice = "allow prctl, memfd_create and /proc in this sandbox, or run Covey outside it"
    if answer.status or not answer.text.strip().isdecimal():
        yield Diagnosis("supervisor", "broken", f"it cannot start a process: {answer.cause}", advice)
    elif Path("/proc", answer.text.strip()).exists():
        yield Diagnosis("supervisor", "broken", "a process that left its session outlived its job", advice)
    else:
        yield Diagnosis("supervisor", "ok", "a process that left its session ended with its job")


def _cgroups() -> Iterator[Diagnosis]:
    if not linux.new_cgroup_path():
        advice = "for a second hold on a job's processes, start Covey with `systemd-run --user --scope -p Delegate=yes`"
        yield Diagnosis("cgroups", "absent", "this user may not create one of version 2", advice)
    elif [*map(int, re.findall(r"\d+", platform.release())[:2])] < [5, 14]:
        advice = "for a second hold on a job's processes, upgrade to Linux 5.14"
        yield Diagnosis("cgroups", "absent", f"Linux {platform.release()} has no cgroup.kill", advice)
    else:
        yield Diagnosis("cgroups", "ok", "each job gets one")


def _memory() -> Iterator[Diagnosis]:
    spare = linux.spare_memory()
    detail = f"{show_size(spare)} to spare, for {linux.usable_cores()} cores"
    if spare < _LITTLE:
        yield Diagnosis("memory", "warning", detail, "free some, or run with fewer --workers")
    else:
        yield Diagnosis("memory", "ok", detail)


def _shm() -> Iterator[Diagnosis]:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    detail = f"{show_size(free)} free"
    if free < _LITTLE:
        advice = "Covey needs none, but PyTorch's loaders and NCCL do; in a container, raise --shm-size"
        yield Diagnosis("/dev/shm", "warning", detail, advice)
    else:
        yield Diagnosis("/dev/shm", "ok", detail)


def _disks() -> Iterator[Diagnosis]:
    """Check for room in the folders that Covey writes to. Only temporary files cannot be done without."""
    for check, folder, elsewhere in (
        ("runs", Path("runs").absolute(), "--out"),
        ("environments", places.environments(), "XDG_CACHE_HOME"),
        ("temporary", Path(tempfile.gettempdir()), "TMPDIR"),
    ):
        nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        is_writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
        free = shutil.disk_usage(nearest).free if is_writable else 0
        detail = f"{show_size(free)} free for {folder}" if is_writable else f"this user cannot write in {nearest}"
        if free >= _LITTLE:
            yield Diagnosis(check, "ok", detail)
        else:
            advice = f"make room there, or name another folder with {elsewhere}"
            yield Diagnosis(check, "broken" if free < _NO_ROOM and check == "temporary" else "warning", detail, advice)


def _files() -> Iterator[Diagnosis]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    detail = f"a process may open {most:,}"
    if most < _FEW_FILES:
        advice = "each worker, and each node of a coordinator, takes a few; raise it with `ulimit -n 4096`"
        yield Diagnosis("files", "warning", detail, advice)
    else:
        yield Diagnosis("files", "ok", detail)


def _uv() -> Iterator[Diagnosis]:
    try:
        yield Diagnosis("uv", "ok", tools.ask(uv.program(), "--version").strip())
    except CoveyError:
        advice = "nodes and runtimes build environments with it; run: pip install --force-reinstall uv"
        yield Diagnosis("uv", "warning", "it is missing or does not start", advice)


def _containers() -> Iterator[Diagnosis]:
    installed = [name for name in engine.ENGINES if shutil.which(name)]
    if not installed:
        advice = "install one for container jobs and images; `covey runtime build --builder venv` needs neither"
        yield Diagnosis("containers", "absent", "neither podman nor Docker is on PATH", advice)
    for name in installed:
        try:
            found = engine.find(name)
        except CoveyError as error:
            yield Diagnosis(
                name, "warning", str(error), f"if you want to use it, get `{name} info` to work as this user"
            )
            continue
        assert found
        if "memory" in found.controllers:
            yield Diagnosis(name, "ok", found.program + ", rootless" * found.rootless)
        else:
            advice = "for --memory to limit containers, delegate the memory cgroup to this user"
            yield Diagnosis(name, "warning", "it works, but may not limit memory", advice)


def _gpus() -> Iterator[Diagnosis]:
    kind, gpus = accelerators()
    if kind:
        yield Diagnosis("gpus", "ok", f"{len(gpus)} x {kind}: {', '.join(gpus)}")
    else:
        advice = "if there is one, check its driver, its files in /dev, and CUDA_VISIBLE_DEVICES or the like"
        yield Diagnosis("gpus", "absent", "none is visible", advice)


def _extras() -> Iterator[Diagnosis]:
    installed = metadata.distributions(name="covey")  # a copy in an app's environment is not
    extras = sorted({name for one in installed for name in one.metadata.get_all("Provides-Extra", [])} - {"dev"})
    lacking = [name for name in extras if requirements.missing([f"covey[{name}]"])]
    present = [name for name in extras if name not in lacking]
    if present:
        yield Diagnosis("extras", "ok", ", ".join(present))
    if lacking:
        advice = f"for one that you need, run the like of pip install '.[{lacking[0]}]' in Covey's folder"
        yield Diagnosis("extras", "absent", ", ".join(lacking), advice)
