"""The processes that descend from this one: what each is, on which host, and of which job."""

import os
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.processes import living

HOST_VARIABLE = "CHAOS_HOST"  # which all that a host starts inherits, also once it is an orphan
_ROLES = {
    "covey.core.process.keeper import": "keeper",
    "remote.server_process import": "leader",
    "remote.worker import": "task worker",
    "launcher.on_node import": "launcher",
    "workers.warm import": "warm parent",
    "covey server --dir": "coordinator",
    "covey node --dir d": "device",
    "covey node --dir": "node",
    "custom.py": "replica",
}


class Resident(NamedTuple):
    process: psutil.Process
    role: str
    host: str | None
    marks: str  # its arguments, folder and variables, among which is its job's id or folder

    def __str__(self):
        return f"{self.role} {self.process.pid}" + (f" on {self.host}" if self.host else "")

    def is_of(self, job):
        return bool(job.id and job.id in self.marks) or f"{job.folder}/" in self.marks


def role_of(argv):
    return next((role for sign, role in _ROLES.items() if sign in " ".join(argv)), "other")


def take():
    found, below = [], {}
    for process in reversed(living(psutil.Process().children(recursive=True))):  # children before their parents
        with suppress(psutil.Error, ProcessLookupError):
            argv, variables = process.cmdline(), process.environ()
            if argv:
                role = _role_of_fork(process) if role_of(argv) == "warm parent" else role_of(argv)
                marks = " ".join([*argv, process.cwd() + "/", *variables.values()])
                if role == "keeper":  # which has nothing of its job but its child
                    marks += below.get(process.pid, "")
                below[process.ppid()] = marks
                found.append(Resident(process, role, variables.get(HOST_VARIABLE), marks))
    return found


def _role_of_fork(process):
    """They all have the warm parent's arguments. Only keepers lead a session, and only torch starts threads."""
    if os.getsid(process.pid) == process.pid:
        return "keeper"
    if role_of(psutil.Process(process.ppid()).cmdline()) == "keeper":
        return "warm parent"
    return "elastic worker" if process.num_threads() > 1 else "spare"
