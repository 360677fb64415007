"""Every call that only Linux has. Keepers import this file, so it imports next to nothing."""

import ctypes
import os
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_WRITE = 23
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
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)  # conda's and older uv's Pythons have none in `os`
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def fault_in(address: int, size: int) -> None:
    """Map pages before they are written, without the GIL and in pieces that hold no fork up. Needs Linux 5.14."""
    piece = 8 << 20
    for start in range(0, size, piece):
        _libc.madvise(ctypes.c_void_p(address + start), ctypes.c_size_t(min(piece, size - start)), _MADV_POPULATE_WRITE)


def spare_memory() -> int:
    """Bytes that can be taken without swapping, and within the limit of a container that we are in."""
    with open("/proc/meminfo") as lines:
        spare = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))
    for folder, limit, used in (
        ("", "max", ("anon", "shmem")),
        ("memory/", "limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        stem = f"/sys/fs/cgroup/{folder}memory"
        with suppress(OSError, ValueError), open(f"{stem}.{limit}") as most, open(f"{stem}.stat") as counters:
            taken = sum(int(line.split()[1]) for line in counters if line.split()[0] in used)
            spare = min(spare, int(most.read()) - taken)
    return spare


def holds_accelerator() -> bool:
    """Whether this process has opened an accelerator. Its forks then cannot use it."""
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if path_of(int(fd)).startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/davinci", "/dev/dxg")):
                return True
    return False


def keep_freed_memory(most: int = 64 << 20) -> None:
    """Stop glibc from handing arrays of up to 32 MB back to the kernel, only to fault them in again."""
    if hasattr(_libc, "mallopt"):  # musl has none
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, most)


def fix_mmap_threshold() -> None:
    """Have glibc hand each array of 128 kB or more back to the kernel when it is freed, so that none leaves a hole."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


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
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0))


def count_devices(prefix: str) -> int:
    """Count accelerators without loading a driver. A container has a device file for those it was granted."""
    return sum(name.startswith(prefix) and name[len(prefix) :].isdigit() for name in os.listdir("/dev"))


def count_amd_gpus() -> int:
    """Count AMD GPUs in the kernel's compute topology. That lists CPUs too, which have no SIMD units."""
    count, nodes = 0, "/sys/class/kfd/kfd/topology/nodes"
    for node in os.listdir(nodes) if os.path.isdir(nodes) else ():
        with suppress(OSError), open(f"{nodes}/{node}/properties") as properties:
            count += any(line.startswith("simd_count ") and int(line.split()[1]) for line in properties)
    return count


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted, in any cgroup."""
    with open("/proc/vmstat") as counters:
        return next((int(line.split()[1]) for line in counters if line.startswith("oom_kill ")), 0)


def unreclaimable_memory(pid: int, *, exact: bool) -> int:
    """Bytes that no file backs. Unless `exact`, which is slow, a page counts in full for each process that has it."""
    file, fields = ("smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")) if exact else ("status", ("RssAnon:", "RssShmem:"))
    with suppress(OSError), open(f"/proc/{pid}/{file}", errors="replace") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))
    return 0


def peak_memory(pid: int) -> int:
    """The most that a process has ever had resident, less what files back now, or 0 if it is gone."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/status", errors="replace") as lines:
        most, of_files = (int(line.split()[1]) << 10 for line in lines if line.startswith(("VmHWM:", "RssFile:")))
        return most - of_files
    return 0


def bytes_moved(pid: int) -> int:
    """How much a process has read and written so far, or 0 if the kernel will not say."""
    with suppress(OSError), open(f"/proc/{pid}/io") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith(("rchar:", "wchar:")))
    return 0


def has_writer(fd: int) -> bool | None:
    """Whether any process has this file open for writing, or None if the kernel will not say."""
    import fcntl
    import signal

    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes just now would otherwise kill us
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def new_inotify() -> int:
    """A descriptor that reports changes in folders and never blocks, or -1 if the kernel gives no more."""
    return int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def watch_folder(inotify: int, path: str, events: int) -> int:
    """Have `inotify` report these events in a folder. Return the number that they will carry."""
    number = int(_libc.inotify_add_watch(inotify, os.fsencode(path), events))
    if number < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return number


def path_of(fd: int) -> str:
    """Where an open file really is, whatever links led to it."""
    return os.readlink(f"/proc/self/fd/{fd}")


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
    """Remove a cgroup and those below it, as far as they are empty."""
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
