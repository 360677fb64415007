"""Every call that only Linux has. Keepers import this file, so it imports next to nothing."""

import ctypes
import os
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYNC_FILE_RANGE_WRITE = 2
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Become a subreaper: a descendant whose parent dies becomes our child, not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_death(parent: int, number: int) -> None:
    """Have the kernel send us a signal when `parent`, which must have one thread, dies."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def memory_file(name: str) -> int:
    """Open a file in RAM that has no name to leak and does not count against the size of /dev/shm."""
    return os.memfd_create(name)


def keep_freed_memory(most: int = 64 << 20) -> None:
    """Stop glibc from handing arrays of up to 32 MB back to the kernel, only to fault them in again."""
    if hasattr(_libc, "mallopt"):  # musl has none
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, most)


def share_one_heap() -> None:
    """Stop glibc from giving each thread a heap of its own, which then keeps its own peak."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Hand back what `keep_freed_memory` has kept, wherever in the heap it lies."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def yield_to_waker() -> None:
    """Do not take the core from the process that wakes us, which may have others to wake. Our share stays."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def offer_to_oom_killer() -> None:
    """When memory runs out, have the kernel kill this process, which is replaced, before its supervisors."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("500")


def start_writeback(fd: int) -> None:
    """Have the disk begin on what has been written so far, so that a later sync has less to wait for."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def nvidia_gpu_count() -> int:
    """Count the GPUs without loading CUDA. A container has a device file for those it was granted."""
    return sum(name.startswith("nvidia") and name[6:].isdigit() for name in os.listdir("/dev"))


def new_cgroup_path() -> str | None:
    """Name a cgroup below our own, or return None where the version 2 hierarchy is not ours to write."""
    with open("/proc/self/cgroup") as groups:
        own = next((line[3:].strip() for line in groups if line.startswith("0::")), "/")
    for root in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"):
        if os.path.exists(f"{root}/cgroup.controllers") and os.access(root + own, os.W_OK):
            return os.path.join(root + own, f"covey-{os.urandom(8).hex()}")
    return None


def enter_cgroup(path: str) -> None:
    """Create the cgroup and move into it. If that is refused, the subreaper alone holds the tree."""
    with suppress(OSError):
        os.mkdir(path)
        with open(f"{path}/cgroup.procs", "w") as members:
            members.write("0")


def kill_cgroup(path: str) -> None:
    """Kill every member at once, so that none can escape by forking. Needs Linux 5.14."""
    with suppress(OSError), open(f"{path}/cgroup.kill", "w") as switch:
        switch.write("1")


def remove_cgroup(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
