"""The engine commands that both the node and the shim use, and sharing folders with a container."""

import csv
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from covey.runtimes.execution.replica_context import Mount

OWNER_LABEL = "covey.owner"
SECRET = "COVEY_CONTAINER_SECRET_"  # disguises a secret until the one command that needs it


def label_of(owner: str) -> str:
    """The value of the label that marks a container as this owner's."""
    return os.fsencode(owner).hex()  # the engines split labels and filters at commas


def common_options(name: str, owner: str) -> list[str]:
    """The options that every container of ours is created with."""
    return [
        f"--name={name}",
        f"--label={OWNER_LABEL}={label_of(owner)}",
        "--pull=never",
        "--no-healthcheck",
        "--log-driver=none",  # the node keeps the log, with the secrets taken out
        "--security-opt=label=disable",  # under SELinux, the other way to mount a folder is to relabel it for good
    ]


def mount_option(mount: Mount) -> str:
    """The `--mount` option for a bind mount, quoted so that a path may hold commas."""
    fields = ["type=bind", f"source={mount.source.absolute()}", f"target={mount.target}"]
    row = io.StringIO()
    csv.writer(row).writerow(fields if mount.writable else [*fields, "readonly"])
    return "--mount=" + row.getvalue().removesuffix("\r\n")


def removal(program: str, *containers: str) -> list[str]:
    """The command that kills and removes these containers."""
    # Docker kills at once. podman would first wait for 10 s, but for the `--stop-timeout` that the shim gives.
    return [program, "rm", "--force", "--volumes", "--", *containers]


def entries(roots: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    """All that lies in the roots, as paths through open descriptors, which no running container can redirect."""
    for root in map(os.path.realpath, roots):
        with suppress(OSError):
            yield from _entry(root)
            for _, folders, files, parent in os.fwalk(root):
                for name in (*folders, *files):
                    yield from _entry(name, parent)


def _entry(name: str, parent: int | None = None) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            yield f"/proc/self/fd/{fd}", os.fstat(fd)
        finally:
            os.close(fd)


def share_with_group(roots: Sequence[str]) -> None:
    """Let the image's user write there, whoever it is: every container is put in the node's group."""
    for path, found in entries(roots):
        if found.st_uid == os.geteuid() and not stat.S_ISLNK(found.st_mode):
            with suppress(OSError):
                Path(path).chmod(stat.S_IMODE(found.st_mode) | (found.st_mode & stat.S_IRWXU) >> 3)
