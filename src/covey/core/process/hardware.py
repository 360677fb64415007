"""Giving each worker its share of the machine."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

from covey.core import linux
from covey.core.process.variables import without_tokens

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# After each product OpenBLAS spins for 2^28 cycles by default, on cores that other processes need.
BRIEF_BLAS_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "18"}
# JAX and TensorFlow would each take a whole GPU's memory, which workers have to share.
_SHARE_GPU_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# TPUs and Gaudi, Trainium, Cambricon, Moore Threads, Tecorigin, and any GPU under WSL.
_OTHER_DEVICES = ("accel*", "vfio/[0-9]*", "neuron*", "cambricon*", "mtgpu*", "tcaicard*", "dxg")


class Accelerator(StrEnum):
    """The makers of the accelerators that Covey can share out."""

    NVIDIA = "nvidia"
    AMD = "amd"
    ASCEND = "ascend"


VISIBLE_DEVICES = {
    Accelerator.NVIDIA: "CUDA_VISIBLE_DEVICES",
    Accelerator.AMD: "ROCR_VISIBLE_DEVICES",
    Accelerator.ASCEND: "ASCEND_RT_VISIBLE_DEVICES",
}


def accelerators() -> tuple[Accelerator | None, list[str]]:
    """This machine's accelerators: those in its visible-devices variable, or else all of the first kind present."""
    present = {
        Accelerator.NVIDIA: linux.count_devices("nvidia"),
        Accelerator.AMD: linux.count_amd_gpus(),
        Accelerator.ASCEND: linux.count_devices("davinci"),
    }
    # Slurm sets CUDA's variable for AMD's GPUs too, so a kind that is really there goes first.
    for kind in sorted(present, key=lambda kind: not present[kind]):
        devices = visible_devices(os.environ, VISIBLE_DEVICES[kind], present[kind])
        if devices:
            return kind, list(dict.fromkeys(devices))
    return None, []


def without_accelerator() -> dict[str, str]:
    """The variables for a distributed job that has none of our accelerators, unless the machine may have another kind.

    On CPUs, Accelerate and transformers have each rank train alone unless they are told otherwise.
    """
    is_found = any(next(Path("/dev").glob(pattern), None) for pattern in _OTHER_DEVICES)
    if is_found or _has_intel_runtime():
        return {}
    # Accelerate's own choice is "cpu:0", onto which transformers 4 cannot load a checkpoint.
    return {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}


def _has_intel_runtime() -> bool:
    """Nearly any machine has /dev/dri, but torch computes on an Intel GPU only through Level Zero."""
    folders = ("lib64", "lib/*-linux-gnu")
    return any(next(Path("/usr").glob(f"{folder}/libze_intel_gpu.so*"), None) for folder in folders)


def interface_with(host: str) -> str | None:
    """The network interface that has this address. A name is not looked up, which could hold up a start."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == host.partition("%")[0] for entry in addresses):
            return name
    return None


def thread_variables(threads: int) -> dict[str, str]:
    """The environment variables that limit numerical libraries to this many threads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def worker_environment(number: int, threads: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of a simulation's worker: its threads, and one of the GPUs in turn."""
    ours, environment = thread_variables(threads), without_tokens(environment)
    gpus = visible_devices(environment, "CUDA_VISIBLE_DEVICES", linux.count_devices("nvidia"))
    if gpus:
        return {**_SHARE_GPU_MEMORY, **environment, **ours, "CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]}
    return {**environment, **ours}


def visible_devices(environment: Mapping[str, str], variable: str, present: int) -> list[str]:
    """The devices that `variable` lists, or all that are present if it is not set."""
    listed = environment.get(variable)
    if listed is None:
        return [str(number) for number in range(present)]
    gpus = [gpu.strip() for gpu in listed.split(",") if gpu.strip()]
    return gpus[: gpus.index("-1")] if "-1" in gpus else gpus  # CUDA stops reading there


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Give tasks in this process the threads that they would have in a worker, and so the same bits."""
    before = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
    os.environ.update(thread_variables(threads))  # for libraries that a task loads
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    try:
        with _thread_pools(len(sys.modules)).limit(limits=threads):
            if torch:
                torch.set_num_threads(threads)
            yield
    finally:
        if torch:
            torch.set_num_threads(torch_threads)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> Any:
    """Finding the libraries is slow, so it is done again only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
